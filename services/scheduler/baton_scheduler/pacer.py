"""Gives streams their turns to send."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

ROUNDS_PER_JOB = 6
SURE_TURN_EVERY_S = 0.001  # however busy the event loop is
MOST_IN_A_ROUND = 16


class Pacer:
    """Runs jobs in order, in the time that the event loop has left over. An idle loop gets to them at once.

    Between two jobs the loop goes round a few times, which takes microseconds if it has nothing else to do. A report or
    a new call needs several rounds. And each gRPC write ends in an event: once a few hundred are unread, grpcio hands
    over just one a round, so writes that came faster than rounds would keep everything else waiting behind them.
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

    def _rest(self, loop: asyncio.AbstractEventLoop, since_s: float, rounds: int) -> None:
        if rounds:
            loop.call_soon(self._rest, loop, since_s, rounds - 1)
        else:
            self._run(loop, since_s)

    def _run(self, loop: asyncio.AbstractEventLoop, since_s: float) -> None:
        owed = max(1, int((time.monotonic() - since_s) / SURE_TURN_EVERY_S))
        try:
            for _ in range(min(owed, MOST_IN_A_ROUND, len(self._jobs))):
                self._jobs.popleft()()
        finally:
            self._running = bool(self._jobs)
            if self._running:
                self._rest(loop, time.monotonic(), ROUNDS_PER_JOB)
