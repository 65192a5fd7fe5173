"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    """Calls things in the order of their times, and in the order of asking where those are equal."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = count()

    def at(self, time_s: float, call: Callable[[], object]) -> None:
        heappush(self._due, (max(time_s, self.now_s), next(self._numbers), call))

    def after(self, delay_s: float, call: Callable[[], object]) -> None:
        self.at(self.now_s + delay_s, call)

    def run(self, until: Callable[[], bool] = bool) -> None:
        """Returns when nothing is left to happen, or `until` says so."""
        while self._due and not until():
            self.now_s, _, call = heappop(self._due)
            call()
