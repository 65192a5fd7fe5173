"""How fast the queue moves, and so how long a newcomer would wait."""

import math
from typing import NamedTuple

from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.queue import Ahead

# The pace is an average over at least this much time and this many starts, as seats often come free in waves.
SHORTEST_MEMORY_S, LONGEST_MEMORY_S = 5.0, 120.0
MEMORY_STARTS = 32
TRUSTED_STARTS = 8

# Until it is measured, the workers' step costs stand in. They know neither early stops nor prefixes yet to be cached.
UNMEASURED_DOUBT = 4


class Forecast(NamedTuple):
    wait_s: float = 0.0
    spread_s: float = 0.0  # its standard deviation, were starts to come at random


class Forecaster:
    """Counts only the time in which somebody waits: at other times it is demand that sets the pace."""

    def __init__(self, fleet: Fleet, max_wait_s: float) -> None:
        self._fleet = fleet
        self._memory_s = min(max(2 * max_wait_s, SHORTEST_MEMORY_S), LONGEST_MEMORY_S)
        self._starts = self._cost_s = self._worker_s = 0.0  # sums that fade
        self._waiting_since_s: float | None = None
        self._gap_s = 0.0  # of waiting since the last start, before `_waiting_since_s`

    def note_queue(self, now_s: float, *, waiting: bool) -> None:
        """After each decision."""
        if waiting and self._waiting_since_s is None:
            self._waiting_since_s = now_s
        elif not waiting and self._waiting_since_s is not None:
            self._gap_s += self._still_s(now_s)
            self._waiting_since_s = None

    def note_start(self, cost_s: float, now_s: float) -> None:
        if self._waiting_since_s is None:
            return
        gap_s = self._gap_s + self._still_s(now_s)
        kept = math.exp(-min(gap_s / self._memory_s, 1 / MEMORY_STARTS))
        self._starts = kept * self._starts + 1
        self._cost_s = kept * self._cost_s + cost_s
        self._worker_s = kept * self._worker_s + gap_s * self._workers
        self._waiting_since_s, self._gap_s = now_s, 0.0

    def forecast(self, ahead: Ahead, now_s: float) -> Forecast:
        if not ahead.requests:
            return Forecast()
        turns = ahead.requests + 1  # its own start needs room too
        if self._starts >= TRUSTED_STARTS and self._cost_s > 0:
            cost_s = ahead.cost_s + self._cost_s / self._starts
            wait_s = cost_s * self._worker_s / self._cost_s / self._workers
        else:
            wait_s = self._fleet.start_in_s(ahead.cost_s) / UNMEASURED_DOUBT
        # A queue that has stood still is taken to stay so for as long again.
        return Forecast(max(wait_s, self._still_s(now_s)), wait_s / math.sqrt(turns))

    def _still_s(self, now_s: float) -> float:
        return 0.0 if self._waiting_since_s is None else max(now_s - self._waiting_since_s, 0.0)

    @property
    def _workers(self) -> int:
        return max(len(self._fleet.usable), 1)
