"""Floods and preemption in a fleet that has prefill and decode workers."""

from itertools import count

import pytest

from baton.core.request import Attempt, Rank, Record, Sampling
from baton_scheduler.policy.shares import MAX_PREEMPTIONS
from baton_scheduler.policy.tenants import Tenant
from tests.scheduler.test_auto import Scene, worker


class Traffic:
    """Every request that starts is taken as far as its generating, and stays there."""

    def __init__(self, *workers, placement="auto"):
        self.dispatcher, self._arrivals = Scene(*workers, placement=placement).dispatcher, count()
        self.flood, self.light = Tenant("flood"), Tenant("light")
        self.now_s, self.preempted, self.records = 0.0, [], []

    def send(self, tenant, requests=1, *, priority=0, tokens=16, n=1):
        for _ in range(requests):
            arrival = next(self._arrivals)
            attempt, rank = Attempt(str(arrival), 0), Rank(priority, arrival)
            record = Record(attempt, rank, (arrival,) * tokens, Sampling(), 100, choices=tuple(range(n)))
            self.dispatcher.submit(record, 16, self.now_s, tenant=tenant)
        self.wait(0.2)
        return str(arrival)

    def wait(self, seconds):
        for _ in range(round(seconds / 0.01)):
            self.now_s += 0.01
            decision = self.dispatcher.decide(self.now_s)
            self.preempted += [retry.attempt.request_id for retry in decision.retries]
            for record, site in decision.starts:
                self.records.append(record)
                self.dispatcher.prefilled(site.prefill, record.attempt)
                self.dispatcher.handed_off(site.decode, record.attempt)

    def begin_flood(self, requests):
        self.dispatcher.abandon(self.send(self.light))
        self.send(self.flood, requests)


def test_a_flood_fills_the_decode_worker_and_leaves_the_prefill_worker_to_other_tenants():
    traffic = Traffic(prefill := worker("p"), decode := worker("d", max_num_seqs=40))
    traffic.begin_flood(60)
    traffic.wait(1)
    assert (prefill.sequences, decode.sequences) == (0, 40)


@pytest.mark.parametrize("priority", [0, 1])
def test_others_pass_a_waiting_flood_to_the_prefill_worker_and_it_cannot_preempt_them_there(priority):
    traffic = Traffic(prefill := worker("p", max_num_seqs=3), worker("d", max_num_seqs=4))
    traffic.begin_flood(9)
    for _ in range(3):
        traffic.send(traffic.light, priority=priority, tokens=1000)
    traffic.wait(2)
    assert prefill.sequences == 3
    assert traffic.dispatcher.queued_by_tenant() == {"flood": 5}
    assert not traffic.preempted


def test_a_flood_that_no_decode_worker_can_hold_is_held_back_on_the_prefill_worker():
    traffic = Traffic(prefill := worker("p", max_num_seqs=64), worker("d", kv_blocks_total=4))
    traffic.begin_flood(70)
    traffic.wait(1)
    assert 0 < prefill.sequences < 32


def test_nobody_is_preempted_for_a_request_that_waits_for_the_check_of_a_link():
    traffic = Traffic(prefill := worker("p"), worker("d"), placement="split")
    traffic.send(traffic.light, 5, priority=1)
    traffic.dispatcher.join(worker("p2"))
    traffic.dispatcher.drain(prefill)
    traffic.send(traffic.light)
    traffic.wait(2)
    assert (traffic.dispatcher.queued, traffic.preempted) == (1, [])


def test_a_request_whose_choices_run_apart_is_preempted_as_often_as_any_other():
    traffic = Traffic(replica := worker("d", max_num_seqs=12), placement="colocate")
    victim, rounds = traffic.send(traffic.light, priority=1, n=12), 0
    for choice in range(12):  # once they have tokens of their own, each goes on in a record of its own
        assert traffic.dispatcher.token(replica, traffic.records[0].attempt, choice, 0, choice, False)
    for _ in range(2 * MAX_PREEMPTIONS):
        traffic.preempted.clear()
        traffic.dispatcher.abandon(traffic.send(traffic.light, n=12))
        traffic.wait(1)
        rounds += victim in traffic.preempted
    assert rounds == MAX_PREEMPTIONS
