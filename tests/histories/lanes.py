"""Everything that is on its way: messages, engine steps and reads. Each lane keeps its order and has its own speed."""

from collections import deque
from functools import partial


class Lanes(dict):
    """A lane is (sender, receiver, topic). What a process does by itself it sends to itself."""

    def __init__(self, random):
        self.random = random
        self.frozen, self.cut_off, self.dead = set(), set(), set()
        self.repeatable = deque(maxlen=8)  # the latest that were delivered
        self._speeds = {}

    def send(self, lane, call, *arguments, repeatable=False):
        if lane[1] not in self.dead:
            self.setdefault(lane, deque()).append((partial(call, *arguments), repeatable))
            if lane not in self._speeds:
                self._speeds[lane] = self.random.choice([1, 10, 30])

    def deliver_one(self):
        """False if nothing can move."""
        lanes = list(filter(self._is_open, self) if self.frozen or self.cut_off else self)
        if not lanes:
            return False
        (lane,) = self.random.choices(lanes, [self._speeds[lane] for lane in lanes])
        call, repeatable = self[lane].popleft()
        if not self[lane]:
            del self[lane]
        if repeatable:
            self.repeatable.append((lane, call))
        call()
        return True

    def bury(self, process):
        """The end of what it has sent is lost too."""
        self.dead.add(process)
        for lane in [lane for lane in self if process in lane[:2]]:
            for _ in range(len(self[lane]) if lane[1] is process else self.random.randint(0, len(self[lane]))):
                self[lane].pop()
            if not self[lane]:
                del self[lane]

    def _is_open(self, lane):
        sender, receiver, _ = lane
        return receiver not in self.frozen and (sender is receiver or self.cut_off.isdisjoint((sender, receiver)))
