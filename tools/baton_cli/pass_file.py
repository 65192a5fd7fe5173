"""A running scheduler leaves its user a pass, with which `baton status` and `baton drain` need no secret of their own.

The scheduler keeps the file locked, so one that outlasts it counts for nothing.
"""

import fcntl
import json
import os
import stat
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from baton.settings import ClusterSettings

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "127.0.0.1", "localhost": "127.0.0.1"}


class Pass(NamedTuple):
    address: str  # where the scheduler takes internal calls
    cluster: ClusterSettings


def local_address(listening: str) -> str:
    """Where this machine reaches a server that listens at `listening`."""
    host, _, port = listening.rpartition(":")
    return f"{_LOOPBACK.get(host, host)}:{port}"


def leave_pass(listening: str, given: Pass, stack: ExitStack) -> None:
    """The pass holds until `stack` is closed, or the process ends. Raises OSError."""
    folder = _folders()[0]
    folder.mkdir(0o700, exist_ok=True)
    path = _path(folder, listening)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # which only its owner can read
    file = stack.enter_context(os.fdopen(descriptor, "w"))
    fcntl.flock(file, fcntl.LOCK_EX)
    # A command may run in another folder.
    files = {
        name: os.path.abspath(path) for name, path in asdict(given.cluster).items() if path and name.endswith("_file")
    }
    print(json.dumps([given.address, asdict(given.cluster) | files]), file=file, flush=True)
    os.replace(draft, path)
    stack.callback(_remove, path, os.fstat(descriptor))


def find_pass(address: str) -> Pass | None:
    """That of the scheduler whose gRPC port is at `address`, if this user runs it on this machine."""
    for folder in _folders():
        with suppress(OSError), _path(folder, address).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                internal, cluster = json.load(file)
                return Pass(internal, ClusterSettings(**cluster))
    return None


def _remove(path: Path, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(path.stat(), ours):  # else it is a successor's
            path.unlink()


def _folders() -> list[Path]:
    """The best first. A scheduler that runs as a system's service has no runtime folder, though its user may."""
    roots = os.environ.get("XDG_RUNTIME_DIR", ""), tempfile.gettempdir()
    return [Path(root, f"baton-{os.getuid()}") for root in roots if os.access(root, os.W_OK)]


def _path(folder: Path, address: str) -> Path:
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder of this user's alone")
    return folder / f"{local_address(address).replace('/', '_')}.json"
