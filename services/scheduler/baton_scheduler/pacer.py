"""Gives streams their turns to send."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

SURE_TURN_EVERY_S = 0.0005  # however busy the event loop is
MOST_IN_A_ROUND = 16


class Pacer:
    """Runs jobs in order, in the time that the event loop has left over. An idle loop gets to them at once.

    One job runs in every other round of the loop. Each gRPC write ends in an event, and once a few hundred are unread,
    grpcio hands over just one a round. Writes that came any faster would keep reports and new calls behind them.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._running = False

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        if not self._running:
            self._running = True
            loop = asyncio.get_running_loop()
            loop.call_soon(self._run, loop, time.monotonic())

    def _run(self, loop: asyncio.AbstractEventLoop, since_s: float) -> None:
        began_s = time.monotonic()
        owed = max(1, int((began_s - since_s) / SURE_TURN_EVERY_S))
        try:
            for _ in range(min(owed, MOST_IN_A_ROUND, len(self._jobs))):
                self._jobs.popleft()()
        finally:
            self._running = bool(self._jobs)
            if self._running:
                loop.call_soon(loop.call_soon, self._run, loop, time.monotonic())
