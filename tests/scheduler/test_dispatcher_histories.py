"""The dispatcher under random histories, with orders and reports delayed and workers failing at any point."""

from collections import Counter, deque
from functools import partial
from random import Random

import pytest

from baton.core.request import Attempt, Rank, Record, Sampling
from baton_scheduler.errors import AttemptsExhausted, DeadlineTooNear, NoWorker, Overloaded
from baton_scheduler.policy.decision import Cancel
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.links import Verdict
from baton_scheduler.policy.roles import Roles
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.policy.tenants import Tenant, TenantRules
from baton_scheduler.policy.workers import Link, Worker


def true_token(request_id, choice, position):
    return int(request_id) * 10_000 + choice * 100 + position


class Peer:
    """A worker that never gives work up by itself, so a missing Cancel shows as work left over."""

    def __init__(self, worker):
        self.worker = worker
        self.orders, self.reports = deque(), deque()
        self.jobs = {}  # attempt -> (start, each choice's next position)
        self.leases = set()
        self.check = None


class World:
    def __init__(self, seed, placement=None):
        self.random = Random(seed)
        pick = self.random.choice
        policy = pick(["fcfs", "priority", "shortest", "deadline"])
        rules = QueueRules(6, pick([80, 999]), pick([2, 999]), policy, pick([0, 0.4]), 20, pick([0, 1, 999]))
        self.dispatcher = Dispatcher(Fleet(placement or ("split" if seed % 3 else "colocate")), rules)
        self.tenants = [Tenant(str(weight), TenantRules(weight)) for weight in range(1, pick([2, 4]))]
        self.peers = {}
        self.records, self.received, self.stop_at = {}, {}, {}
        self.endings, self.attempts, self.seen = {}, set(), Counter()
        self.now_s, self.verified = 0, set()

    def join(self, role=None):
        pick = self.random.choice
        link = Link(1, "w", "bfloat16", "plain", 16, "nixl" if role else pick(["nixl", "nixl", "grpc"]))
        worker = Worker("w", "b", role or pick(["prefill", "decode"]), link, pick([3, 9]), pick([1, 2, 8]), 32, 999)
        self.peers[worker] = Peer(worker)
        self.dispatcher.join(worker)

    def kill(self, peer):
        del self.peers[peer.worker]
        self.dispatcher.leave(peer.worker)

    def drain(self, peer):
        if not peer.worker.draining:
            self.dispatcher.drain(peer.worker)

    def answer_check(self, peer):
        pair, peer.check = peer.check, None
        if passed := self.random.random() < 0.6:
            self.verified.add((pair.prefill, pair.decode))
        self.dispatcher.link_checked(peer.worker, Verdict(failure="" if passed else "no"), self.now_s)

    def submit(self):
        id, between = str(len(self.records)), self.random.randint
        choices, rank = tuple(range(between(1, 3))), Rank(between(0, 1), int(id))
        record = Record(Attempt(id, 0), rank, (1,) * between(1, 40), Sampling(), between(1, 6), choices=choices)
        tenant, deadline_s = self.random.choice(self.tenants), self.random.choice([None, None, self.now_s + 1])
        try:
            self.dispatcher.submit(record, 16, self.now_s, tenant=tenant, deadline_s=deadline_s)
        except (NoWorker, Overloaded, DeadlineTooNear):
            return
        self.records[id] = record
        for choice in choices:
            self.received[id, choice], self.stop_at[id, choice] = [], between(1, 12)

    def abandon(self):
        if live := sorted(self.records.keys() - self.endings.keys()):
            self.endings[id := self.random.choice(live)] = "abandoned"
            self.dispatcher.abandon(id)

    def take_order(self, peer):
        order = peer.orders.popleft()
        if not isinstance(order, Cancel):
            record = order.record
            peer.jobs[record.attempt] = order, dict.fromkeys(record.choices, len(record.emitted_ids))
        elif not order.choices:
            peer.jobs.pop(order.attempt, None)
            peer.leases.discard(order.attempt)
        elif order.attempt in peer.jobs:
            self.drop(peer, order.attempt, order.choices)

    def drop(self, peer, attempt, choices):
        positions = peer.jobs[attempt][1]
        for choice in choices:
            positions.pop(choice, None)
        if not positions:
            del peer.jobs[attempt]

    def step(self, peer):
        dispatcher, worker = self.dispatcher, peer.worker
        for attempt, ((record, site), positions) in list(peer.jobs.items()):
            if len(record.emitted_ids) in positions.values():
                if worker is site.prefill:
                    peer.reports.append(partial(dispatcher.prefilled, worker, attempt))
                elif (source := self.peers.get(site.prefill)) and attempt in source.leases:
                    source.leases.remove(attempt)
                    peer.reports.append(partial(dispatcher.handed_off, worker, attempt))
                else:
                    continue
            for choice, position in list(positions.items()):
                last = position + 1 == record.max_tokens
                peer.reports.append(partial(self.deliver, worker, attempt, choice, position, last))
                positions[choice] += 1
                if last or worker is not site.decode:
                    self.drop(peer, attempt, [choice])
            if worker is not site.decode:
                peer.leases.add(attempt)

    def give_back(self, peer):
        attempt = self.random.choice(list(peer.jobs))
        (_, site), positions = peer.jobs[attempt]
        choices = [self.random.choice(list(positions))] if peer.worker is site.decode and self.coin() else []
        self.drop(peer, attempt, choices or list(positions))
        report = partial(self.dispatcher.returned, peer.worker, attempt, choices, preempted=self.coin(), reason="")
        peer.reports.append(report)

    def coin(self):
        return self.random.random() < 0.5

    def deliver(self, worker, attempt, choice, position, last):
        id = attempt.request_id
        if not self.dispatcher.token(worker, attempt, choice, position, true_token(id, choice, position), last):
            self.seen["dropped"] += 1
            return
        assert id not in self.endings
        self.received[id, choice].append(true_token(id, choice, position))
        if position + 1 == self.stop_at[id, choice] and not last:
            self.dispatcher.stop(attempt, choice)

    def decide(self):
        for pair in self.dispatcher.links.start_checks(self.now_s):
            under_way = [peer.check for peer in self.peers.values() if peer.check]
            assert not any(other.prefill is pair.prefill or other.decode is pair.decode for other in under_way)
            self.peers[pair.decode].check = pair
        decision = self.dispatcher.decide(self.now_s)
        self.seen.update("role changed" for tuning in decision.tunings if tuning.role_changed)
        for cancel in decision.cancels:
            self.peers[cancel.worker].orders.append(cancel)
        self.seen.update("made room" for retry in decision.retries if "needed its room" in retry.reason)
        for start in decision.starts:
            record, site = start
            assert record.attempt not in self.attempts
            self.attempts.add(record.attempt)
            assert all(self.received[record.attempt.request_id, c] == list(record.emitted_ids) for c in record.choices)
            assert len(record.choices) == 1 or not record.emitted_ids
            assert site.prefill.link == site.decode.link
            assert site.prefill is site.decode or site[:2] in self.verified
            assert not any(worker.draining for worker in site[:2])
            self.seen["no link"] += site.kind == "no_link"
            assert site.decode.sequences <= site.decode.max_num_seqs
            self.seen["replayed"] += bool(record.emitted_ids)
            for worker in dict.fromkeys(site[:2]):
                self.peers[worker].orders.append(start)
        for id, error in decision.ends:
            assert id not in self.endings
            assert not (isinstance(error, Overloaded | DeadlineTooNear) and Attempt(id, 1) in self.attempts)
            self.endings[id] = type(error) if error else "ok"

    def act(self, *, calm):
        self.now_s += 0 if calm else 0.05
        moves = [] if calm else [(3, self.submit), (0.3, self.abandon), (0.3, self.join)]
        for peer in self.peers.values():
            moves += [(4 * bool(peer.orders), partial(self.take_order, peer))]
            moves += [(6 * bool(peer.reports), lambda peer=peer: peer.reports.popleft()())]
            moves += [(2 * bool(peer.jobs), partial(self.step, peer))]
            moves += [(3 * bool(peer.check), partial(self.answer_check, peer))]
            if not calm:
                moves += [(0.04, partial(self.drain, peer))]
                moves += [(0.1, partial(self.kill, peer)), (0.5 * bool(peer.jobs), partial(self.give_back, peer))]
        if moves := [move for move in moves if move[0]]:
            weights, actions = zip(*moves, strict=True)
            self.random.choices(actions, weights)[0]()
            self.decide()
        return bool(moves)


def live_through(seed, placement=None):
    """Checks one history, and says what was seen in it."""
    world = World(seed, placement)
    world.join("prefill"), world.join("decode")
    world.decide()
    for _ in range(300):
        world.act(calm=False)
    assert not all(world.act(calm=True) for _ in range(5000)), f"seed {seed} never comes to rest"
    world.join("prefill"), world.join("decode")
    world.now_s += 9999
    world.decide()
    assert not all(world.act(calm=True) for _ in range(5000)), f"seed {seed} never comes to rest"

    assert world.endings.keys() == world.records.keys(), seed
    for (id, choice), tokens in world.received.items():
        length = min(world.records[id].max_tokens, world.stop_at[id, choice])
        expected = [true_token(id, choice, position) for position in range(length)]
        assert tokens == (expected if world.endings[id] == "ok" else expected[: len(tokens)]), seed
    assert (world.dispatcher.queued, world.dispatcher.queued_tokens, world.dispatcher.next_wake_s) == (0, 0, None)
    for worker, peer in world.peers.items():
        assert (worker.streams, worker.prompts, worker.promised, peer.leases) == ({}, {}, {}, set()), seed
        assert worker.sequences == worker.context_tokens == worker.most_growth_tokens == 0
    return world.seen + Counter(world.endings.values())


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_every_request_ends_once_with_its_own_tokens_and_leaves_nothing(first_seed):
    seen = sum(map(live_through, range(first_seed, first_seed + 100)), Counter())
    endings = {"ok", "abandoned", NoWorker, Overloaded, DeadlineTooNear, AttemptsExhausted}
    assert seen.keys() == endings | {"dropped", "replayed", "no link", "made room"}


def test_so_it_does_under_auto_while_roles_change_at_random(monkeypatch):
    def change(roles, outlooks, now_s):
        return [outlook.worker for outlook in outlooks if random.random() < 0.1]

    random = Random(0)
    monkeypatch.setattr(Roles, "change", change)
    seen = sum((live_through(seed, "auto") for seed in range(16)), Counter())
    assert seen.keys() >= {"ok", "replayed", "no link", "made room", "role changed"}
