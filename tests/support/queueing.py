"""A dispatcher, a clock, and one replica without a model that gives each of its sequences a token a tick."""

from itertools import count

from baton.core.request import Attempt, Rank, Record, Sampling
from baton_scheduler.errors import Overloaded
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.policy.workers import Link, Worker

TICK_S = 0.05


class Shop:
    def __init__(self, seats=1, *, cost=None, blocks=2**20, **rules):
        self.dispatcher = Dispatcher(Fleet("colocate"), QueueRules(**rules))
        link = Link(1, "w", "bfloat16", "plain", 16, "nixl")
        self.worker = Worker("w", "w", "decode", link, blocks, seats, 8192, 2**20, cost=cost)
        self.dispatcher.join(self.worker)
        self.now_s = 0.0
        self.started, self.preempted = [], []  # names, in order
        self.sent_s, self.started_s, self.ends, self.ranks = {}, {}, {}, {}
        self.tunings = []
        self._running = {}  # by attempt: the record, and its next position
        self._arrivals = count()

    def submit(self, name=None, prompt=10, output=4, *, priority=0, tenant=None, timeout_s=None):
        arrival = next(self._arrivals)
        name = name or str(arrival)
        record = Record(Attempt(name, 0), Rank(priority, arrival), (1,) * prompt, Sampling(), output)
        deadline_s = None if timeout_s is None else self.now_s + timeout_s
        self.dispatcher.submit(record, 16, self.now_s, tenant=tenant, deadline_s=deadline_s)
        self.sent_s[name] = self.now_s
        self.decide()
        return name

    def offer(self, *arguments, **options):
        """The refusal, or None."""
        try:
            self.submit(*arguments, **options)
        except Overloaded as refusal:
            return refusal
        return None

    def decide(self):
        decision = self.dispatcher.decide(self.now_s)
        for cancel in decision.cancels:
            del self._running[cancel.attempt]
        self.preempted += [retry.attempt.request_id for retry in decision.retries]
        self.tunings += decision.tunings
        for record, _ in decision.starts:
            name = record.attempt.request_id
            self._running[record.attempt] = record, len(record.emitted_ids)
            self.started.append(name)
            self.started_s.setdefault(name, self.now_s)
            self.ranks[name] = record.rank
        for name, error in decision.ends:
            assert name not in self.ends
            self.ends[name] = error

    def tick(self):
        self.now_s += TICK_S
        for attempt, (record, position) in list(self._running.items()):
            if position == len(record.emitted_ids):
                self.dispatcher.prefilled(self.worker, attempt)
            assert self.dispatcher.token(self.worker, attempt, 0, position, 7, position + 1 == record.max_tokens)
            self._running[attempt] = record, position + 1
            if position + 1 == record.max_tokens:
                del self._running[attempt]
        self.decide()

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.tick()

    def finish(self):
        for _ in range(100_000):
            if not self._running and not self.dispatcher.queued:
                return
            self.tick()
        raise AssertionError("some requests never end")
