"""Two workers that prefill for each other, with their steps, messages and reads interleaved at random.

The batchers, leases and hand-offs are the real ones. The toy model fails on any block that holds the wrong KV.
"""

from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.events import Offered, Recalled, Reserved, Returned
from baton.core.handoff import HandOff
from baton.core.lease import Lease, Outcome, Verdict
from baton.core.request import Attempt
from baton.core.sequence import Part
from baton.engine.loop import EngineLoop
from tests.support.toy_model import ToyRunner, constrain_odd_seeds, expected_tokens
from tests.support.toy_records import limits, pool_sizes, records

TERM_S = 8


class Node:
    """A worker, wired as its services wire it."""

    def __init__(self, world, block_count, limits, overlaps):
        self.world, self.leases, self.hand_offs, self.held = world, {}, {}, 0
        self.runner = ToyRunner(block_count, limits, overlaps)
        self.loop = EngineLoop(
            self.runner, lambda news: world.send((self, "news"), self.hear, news), constrain_odd_seeds
        )

    def post(self, command):
        self.loop.post(command)
        self.wake()

    def wake(self):
        if not self.world.lanes.get((self, "engine")):
            self.world.send((self, "engine"), lambda: self.loop.iterate() and self.wake())

    def report(self, call, *arguments):
        self.world.send((self, "reports"), call, *arguments)

    def hear(self, news):
        self.held = news.blocks_held
        for emitted in news.tokens:
            self.report(self.world.token, emitted)
        for event in news.events:
            attempt = event.attempt
            match event:
                case Offered() if attempt in self.leases:
                    self.lease(attempt, Lease.offer, event)
                case Reserved():
                    self.hand_off(attempt, HandOff.reserved, event)
                case Recalled() if attempt in self.leases:
                    self.lease(attempt, Lease.end, Verdict(Outcome.PREEMPTED))
                case Recalled():
                    self.hand_off(attempt, HandOff.end, Verdict(Outcome.PREEMPTED))
                case Returned():
                    self.report(self.world.returned, event)

    def cancel(self, attempt, choices):
        if attempt in self.leases:
            self.lease(attempt, Lease.cancel, choices)
        elif attempt in self.hand_offs and not self.hand_offs[attempt].settled:
            self.hand_off(attempt, HandOff.cancel, choices)
        else:
            self.post(lambda batcher: batcher.cancel(attempt, choices))

    def begin_lease(self, attempt, change, *arguments):
        self.leases.setdefault(attempt, Lease(attempt, TERM_S, self.world.now_s))
        self.lease(attempt, change, *arguments, self.world.now_s)

    def lease(self, attempt, change=None, *arguments):
        if not (lease := self.leases.get(attempt)):
            return
        if change:
            change(lease, *arguments)
        decision = lease.decide(self.world.now_s)
        if decision.compute:
            self.post(lambda batcher: batcher.submit(decision.compute, Part.SOURCE))
        if decision.release:
            self.post(lambda batcher: batcher.cancel(attempt))
        if decision.offer:
            self.tell(attempt, self.peer.from_source, HandOff.offer, decision.offer)
        if decision.verdict:
            self.tell(attempt, self.peer.from_source, HandOff.end, decision.verdict)
        if decision.returned:
            self.report(self.world.returned, decision.returned)
        if lease.over:
            del self.leases[attempt]

    def renewed(self, attempt):
        self.lease(attempt, Lease.renew, self.world.now_s)
        self.tell(attempt, self.peer.from_source)

    def tell(self, attempt, call, *arguments):
        self.world.send((self, attempt), call, attempt, *arguments)

    def from_source(self, attempt, *change):
        if attempt in self.hand_offs:
            self.hand_offs[attempt].hear(self.world.now_s)
            self.hand_off(attempt, *change)

    def begin_hand_off(self, record):
        self.hand_offs[record.attempt] = HandOff(record, TERM_S, self.world.now_s)
        self.tell(record.attempt, self.peer.begin_lease, Lease.open)
        self.hand_off(record.attempt)

    def hand_off(self, attempt, change=None, *arguments):
        if not (hand_off := self.hand_offs.get(attempt)):
            return
        if change:
            change(hand_off, *arguments)
        decision = hand_off.decide(self.world.now_s)
        if decision.reserve:
            self.post(lambda batcher: batcher.submit(hand_off.record, Part.DESTINATION))
        if decision.read:
            for remote, local in zip(*decision.read, strict=True):
                self.world.send((self, attempt, "read"), self.land, remote, local)
            self.world.send((self, attempt, "read"), self.end_read, attempt)
        if decision.renew:
            self.tell(attempt, self.peer.renewed)
        if decision.all_read:
            self.tell(attempt, self.peer.lease, Lease.end, Verdict(Outcome.CONFIRMED))
        if decision.adopt:
            self.post(lambda batcher: batcher.adopt(attempt, decision.adopt))
        if decision.release:
            self.post(lambda batcher: (batcher.pool.hold(decision.pin), batcher.cancel(attempt)))
        if decision.unpin:
            self.post(lambda batcher: batcher.pool.release(decision.unpin))
        if decision.returned:
            self.report(self.world.returned, decision.returned)
        if hand_off.settled:
            self.tell(attempt, self.peer.lease, Lease.end, Verdict(Outcome.NEEDLESS))
        if hand_off.over:
            del self.hand_offs[attempt]

    def land(self, remote, local):
        assert local not in self.runner.blocks_in_use()
        self.runner.pool[local] = list(self.peer.runner.pool[remote])

    def end_read(self, attempt):
        self.hand_off(attempt, HandOff.read_ended, "broken" if self.world.mishap(0.05) else None)


class World:
    """The scheduler, the network and the clock. Each lane keeps its order and has its own speed."""

    def __init__(self, seed, shapes):
        self.random, self.lanes, self.speeds, self.now_s, self.troubled = Random(seed), {}, {}, 0, True
        first, second = self.nodes = [Node(self, *shape) for shape in shapes]
        first.peer, second.peer = second, first
        self.records, self.running, self.outputs, self.cancelled = {}, {}, defaultdict(list), set()

    def mishap(self, chance):
        return self.troubled and self.random.random() < chance

    def send(self, lane, call, *arguments):
        self.lanes.setdefault(lane, deque()).append(partial(call, *arguments))
        self.speeds.setdefault(lane, self.random.choice([1, 10, 30]))

    def step(self):
        (lane,) = self.random.choices(list(self.lanes), [self.speeds[lane] for lane in self.lanes])
        call = self.lanes[lane].popleft()
        if not self.lanes[lane]:
            del self.lanes[lane]
        call()

    def run(self, steps):
        while self.lanes and steps:
            self.step()
            steps -= 1
            if self.mishap(0.01):
                self.pass_time(self.random.choice([TERM_S / 4, TERM_S]))
            if self.mishap(0.01):
                attempt = self.random.choice(list(self.running))
                choices = self.random.choice([{0}, {1, 2}, self.running[attempt]]) & self.running[attempt]
                self.cancelled |= {(attempt.request_id, choice) for choice in choices}
                self.withdraw(attempt, choices)

    def pass_time(self, seconds):
        self.now_s += seconds
        for node in self.nodes:
            for attempt in list(node.leases):
                self.send((node, "timers"), node.lease, attempt)
            for attempt in list(node.hand_offs):
                self.send((node, "timers"), node.hand_off, attempt)

    def place(self, record):
        self.records.setdefault(record.attempt.request_id, record)
        self.running[record.attempt] = set(record.choices)
        source = self.random.choice(self.nodes)
        if self.random.random() < 0.2:
            self.send((source, "orders"), source.post, lambda batcher: batcher.submit(record))
        else:
            self.send((source, "orders"), source.begin_lease, record.attempt, Lease.order, record)
            self.send((source.peer, "orders"), source.peer.begin_hand_off, record)

    def withdraw(self, attempt, choices):
        if choices:
            for node in self.nodes:
                self.send((node, "orders"), node.cancel, attempt, tuple(choices))
            self.running[attempt] = self.running[attempt] - choices

    def token(self, emitted):
        output = self.outputs[emitted.attempt.request_id, emitted.choice]
        if emitted.choice in self.running[emitted.attempt]:
            assert emitted.position <= len(output), "a token was skipped"
            if emitted.position == len(output):
                output.append(emitted.token.id)
            assert output[emitted.position] == emitted.token.id
            if emitted.finish:
                self.running[emitted.attempt] = self.running[emitted.attempt] - {emitted.choice}

    def returned(self, returned):
        request_id, running = returned.attempt.request_id, self.running[returned.attempt]
        choices = running.intersection(returned.choices or running)
        self.withdraw(returned.attempt, choices)
        for choice in sorted(choices):
            attempt, emitted_ids = Attempt(request_id, len(self.running)), tuple(self.outputs[request_id, choice])
            self.place(replace(self.records[request_id], attempt=attempt, choices=(choice,), emitted_ids=emitted_ids))


shapes = st.tuples(pool_sizes, limits, st.booleans())
workloads = st.sampled_from([6, 1, 2, 4]).flatmap(lambda count: st.tuples(*map(records, range(count))))


@settings(derandomize=True, deadline=None, max_examples=250)
@given(st.integers(0, 2**32), st.tuples(shapes, shapes), workloads)
def test_every_interleaving_gives_the_plain_answer_and_leaves_nothing_held(seed, shapes, requests):
    world = World(seed, shapes)
    for record in requests:
        world.place(record)
        world.run(world.random.choice([0, 10, 40]))
    world.run(200)

    # The clock now stands still, so a deadlock cannot be broken by a lease's expiry.
    world.troubled = False
    world.run(200_000)
    assert not world.lanes, "the work never ends"
    assert not any(world.running.values()), "a deadlock"
    for request_id, record in world.records.items():
        for choice in record.choices:
            output, expected = world.outputs[request_id, choice], expected_tokens(record, choice)
            assert output == (expected[: len(output)] if (request_id, choice) in world.cancelled else expected)
    assert [node.held for node in world.nodes] == [0, 0]

    world.pass_time(TERM_S)
    world.run(200_000)
    assert not any(node.leases or node.hand_offs for node in world.nodes)
