"""The file of a recording. It only ever grows, and by whole lines."""

import fcntl
import json
import os
import stat
from contextlib import suppress
from pathlib import Path

from baton.errors import StartError

HEADER = {"baton_trace": 1}


class TraceFile:
    def __init__(self, name: str) -> None:
        """Goes on with an earlier recording, so that a scheduler can be restarted as it is. Raises StartError."""
        self.path = Path(name).expanduser()
        try:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o644)
        except OSError as error:
            raise StartError(
                f"{self.path} cannot be written ({error.strerror}); give --record-trace another file."
            ) from error
        try:
            # Written with the first line that the disk has room for.
            self._opening = self._check() + json.dumps(HEADER).encode() + b"\n"
        except StartError:
            self.close()
            raise

    def append(self, lines: bytes) -> None:
        """Writes all, or raises OSError and leaves the file as it was."""
        size, rest = os.fstat(self._descriptor).st_size, self._opening + lines
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, size)
            raise
        self._opening = b""

    def close(self) -> None:
        os.close(self._descriptor)

    def _check(self) -> bytes:
        """What the file lacks of the end of its last line."""
        found = os.fstat(self._descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise StartError(f"{self.path} is not a plain file; give --record-trace one.")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(f"Another scheduler records to {self.path}; give --record-trace another file.") from None
        except OSError:
            pass  # some network file systems have no locks
        if not found.st_size:
            return b""
        if not _is_header(os.pread(self._descriptor, 256, 0).partition(b"\n")[0]):
            raise StartError(
                f"{self.path} exists, and is no recording that this Baton can add to; give --record-trace a new file."
            )
        return b"" if os.pread(self._descriptor, 1, found.st_size - 1) == b"\n" else b"\n"


def _is_header(line: bytes) -> bool:
    try:
        return bool(json.loads(line.decode("utf-8-sig")) == HEADER)
    except ValueError:
        return False
