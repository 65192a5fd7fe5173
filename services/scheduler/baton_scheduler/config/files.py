"""Reads each file of a configuration once, and remembers what it held."""

import errno
import os
import stat
from pathlib import Path

MAX_BYTES = 2**20
_MISSING = f"cannot be read ({os.strerror(errno.ENOENT)})"


class UnreadableFile(Exception):
    """The message goes on from the file's name."""


class Files:
    """Contents are compared, and not times: a mounted volume changes by a swap of links, and `cp -p` keeps the time."""

    def __init__(self) -> None:
        self.contents: dict[Path, bytes | str] = {}  # or why there are none
        self._used: set[Path] = set()

    def text(self, path: Path) -> str:
        self._used.add(path)
        if path not in self.contents:
            self.contents[path] = _read(path)
        if isinstance(content := self.contents[path], str):
            raise UnreadableFile(content)
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UnreadableFile("is not UTF-8 text") from None

    def is_missing(self, path: Path) -> bool:
        return self.contents.get(path) == _MISSING

    def forget_unused(self) -> None:
        self.contents = {path: self.contents[path] for path in self._used}

    def again(self) -> "Files":
        """The same files, as they are now."""
        files = Files()
        files.contents = {path: _read(path) for path in self.contents}
        return files


def _read(path: Path) -> bytes | str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would block, and cannot be read twice
            return "is not a plain file"
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except ValueError:
        return "is not a file's name"
    return content if len(content) <= MAX_BYTES else f"is larger than {MAX_BYTES // 2**20} MiB"
