"""The folder of a run. Nothing that was there before is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.errors import StartError


class NewFile:
    """A file that this run has made, and so may write again."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, content: bytes) -> None:
        """Whole or not at all."""
        draft = self.path.with_name(f".{self.path.name}.draft")
        try:
            draft.write_bytes(content)
            draft.replace(self.path)
        except OSError as error:
            raise StartError(f"Cannot write {self.path}: {error.strerror}.") from error


@contextmanager
def claim(path: Path, flag: str = "--out") -> Iterator[NewFile]:
    """Makes the file at once, so that no run is lost for want of it. It is removed again if nothing is written."""
    try:
        folder_is_new = not path.parent.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartError(f"Cannot make the folder {path.parent}: {error.strerror}; give another {flag}.") from error
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise StartError(f"{path} exists already, and is never overwritten; give another {flag}.") from None
    except OSError as error:
        raise StartError(f"Cannot write {path}: {error.strerror}; give another {flag}.") from error
    try:
        yield NewFile(path)
    finally:
        if path.exists() and not path.stat().st_size:
            path.unlink()
            if folder_is_new and not any(path.parent.iterdir()):
                path.parent.rmdir()
