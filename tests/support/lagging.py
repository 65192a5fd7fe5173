"""A CPU that behaves as a GPU does toward the host."""

from collections import Counter, deque

import torch

from baton.engine.device import CpuDevice


class LaggingDevice(CpuDevice):
    """Does work as late as it may: only when a fence behind it is waited for."""

    asynchronous = True

    def __init__(self):
        self.replays = Counter()  # by the graph's batch size
        self.steps_overlapped = 0
        self._queue = deque()

    def launch(self, work):
        self._queue.append(work)

    def download(self, source):
        return source.clone()

    def fence(self):
        passed = []
        self._queue.append(lambda: passed.append(True))

        def wait():
            while not passed:
                self._queue.popleft()()
            self.steps_overlapped += bool(self._queue)

        return wait

    def capture(self, forward):
        """`forward` keeps the views and host values that it was captured with, and its result keeps one address."""
        result = forward()

        def replay():
            self.replays[len(result)] += 1
            return result.copy_(forward())

        return replay

    def allocate_pool(self, shape, dtype):
        return torch.full(shape, torch.nan, dtype=dtype)
