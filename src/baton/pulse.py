"""How a thread shows that it gets on with its work. `baton.worker.watchdog` reads it."""

import threading
from collections.abc import Callable
from typing import NamedTuple


class Beat(NamedTuple):
    """The start of one piece of work."""

    thread: threading.Thread
    expected_s: Callable[[], float] | None  # asked only if the work lasts. None: it is no step, and so is brief.
    on_device: bool  # the thread may sleep while a GPU does it


class Pulse:
    def __init__(self, name: str) -> None:
        self.name = name
        self.latest: Beat | None = None  # None: it has nothing to do

    def beat(self, expected_s: Callable[[], float] | None = None, *, on_device: bool = False) -> None:
        self.latest = Beat(threading.current_thread(), expected_s, on_device)

    def rest(self) -> None:
        self.latest = None
