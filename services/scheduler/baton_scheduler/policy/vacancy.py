"""The time for which requests wait for a worker's successor, when no other worker can take its place."""

import math

from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.workers import Worker


class Vacancy:
    def __init__(self, fleet: Fleet, wait_s: float) -> None:
        self.left_by: Worker | None = None  # the largest, if by several. None: nobody is waited for.
        self.until_s = math.inf  # the wait begins once that worker has gone, however long it drains
        self._fleet, self._wait_s = fleet, wait_s

    def open_for(self, worker: Worker) -> None:
        """For one that has begun to drain, or has left."""
        if self._fleet.has_served and worker.capacity > self._fleet.longest_sequence:
            if self.left_by is None or worker.capacity >= self.left_by.capacity:
                self.left_by = worker
            self.until_s = math.inf

    def review(self, now_s: float) -> bool:
        """Whether the wait has just ended in vain."""
        if self.left_by is None:
            return False
        if self.until_s == math.inf and self.left_by not in self._fleet.workers:
            self.until_s = now_s + self._wait_s
        filled = self._fleet.longest_sequence >= self.left_by.capacity
        if not filled and now_s < self.until_s:
            return False
        self.left_by, self.until_s = None, math.inf
        return not filled
