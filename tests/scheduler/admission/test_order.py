"""Who starts when: policies, ageing, the reserve, preemption and tenants' shares."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from baton.core.cost import TYPICAL_CPU
from baton_scheduler.policy.shares import MAX_PREEMPTIONS, PRESENT_S
from baton_scheduler.policy.tenants import Tenant, TenantRules
from tests.support.queueing import Shop

POLICIES = ("fcfs", "priority", "shortest", "deadline")


@pytest.mark.parametrize(("policy", "order"), [*zip(POLICIES, ("abcd", "bcda", "dcba", "cbda"), strict=True)])
def test_each_policy_has_its_order(policy, order):
    shop = Shop(policy=policy)
    shop.submit("running")
    shop.submit("a", 10, priority=1, timeout_s=10)
    shop.submit("b", 300, timeout_s=30)
    shop.submit("c", 200, timeout_s=20)
    shop.submit("d", 100)
    shop.finish()
    assert "".join(shop.started[1:]) == order


@pytest.mark.parametrize("policy", POLICIES[1:])
@pytest.mark.parametrize("seed", range(2))
def test_nobody_starves_under_an_endless_stream_of_favourites(policy, seed):
    random, shop = Random(seed), Shop(4, policy=policy)
    tenants = [Tenant("a"), Tenant("b")][: 1 + seed % 2]
    favourite = {"priority": -(2**31) * (policy == "priority"), "timeout_s": 500}

    def keep_busy(ticks):
        for _ in range(ticks):
            while shop.dispatcher.queued < 12:
                shop.submit(None, 10, random.randint(1, 6), tenant=tenants[0], **favourite)
            shop.tick()

    keep_busy(5)
    unloved = [shop.submit(None, 40, 8, tenant=random.choice(tenants)) for _ in range(5)]
    keep_busy(250)
    assert all(shop.ends.get(name, "open") is None for name in unloved)
    if len(tenants) == 1:
        assert min(shop.started_s[name] for name in unloved) > 5


def test_an_aged_backlog_leaves_most_starts_to_a_higher_priority():
    shop = Shop()
    shop.submit("running", output=130, priority=-1)
    for index in range(20):
        shop.submit(f"low {index}")
    shop.wait(6)
    for index in range(9):
        shop.submit(f"high {index}", priority=-1)
    shop.finish()
    assert "".join(name[0] for name in shop.started[1:13]) == "hhhl" * 3


@pytest.mark.parametrize(("policy", "preempted"), [("priority", ["lowest"]), ("shortest", ["lowest"]), ("fcfs", [])])
def test_a_higher_priority_preempts_the_lowest_and_no_more(policy, preempted):
    shop = Shop(3, policy=policy)
    for name, priority in ("low", 1), ("lowest", 2), ("equal", 0):
        shop.submit(name, output=20, priority=priority)
    shop.tick()
    shop.submit("high")
    assert (shop.preempted, "high" in shop.started) == (preempted, bool(preempted))
    shop.finish()
    assert (shop.preempted, list(shop.ends.values())) == (preempted, [None] * 4)


def test_a_request_is_preempted_only_so_often():
    shop = Shop()
    shop.submit("low", output=100, priority=1)
    for _ in range(2 * MAX_PREEMPTIONS):
        shop.submit(output=1)
        shop.wait(0.1)
    assert shop.preempted == ["low"] * MAX_PREEMPTIONS


def test_the_reserve_is_kept_from_long_requests():
    shop = Shop(4, short_share=0.25, short_tokens=20, max_requests=100)
    refusals = [shop.offer(output=100) for _ in range(100)]
    assert (len(shop.started), refusals.count(None)) == (3, 3 + 75)
    shop.submit("short")
    assert shop.started[-1] == "short"


def test_short_requests_may_use_more_than_their_reserve():
    shop = Shop(4, short_share=0.25)
    for _ in range(4):
        shop.submit()
    assert len(shop.started) == 4


@pytest.mark.parametrize(("seed", "policy"), [*enumerate(POLICIES)])
def test_tokens_follow_the_weights(policy, seed):
    random, shop, names = Random(seed), Shop(8, policy=policy), count()
    tenants = [Tenant(name, TenantRules(weight=random.choice([0.5, 1, 2, 4]))) for name in "abc"]
    scales, sizes = {tenant: random.choice([10, 40, 160]) for tenant in tenants}, {}
    for _ in range(500):
        for tenant in tenants:
            while shop.dispatcher.queued_by_tenant().get(tenant.name, 0) < 5:
                prompt, output = random.randint(1, scales[tenant]), random.randint(1, 8)
                sizes[shop.submit(f"{tenant.name}{next(names)}", prompt, output, tenant=tenant)] = prompt + output
        shop.tick()
    served = Counter()
    for name in shop.ends:
        served[name[0]] += sizes[name]
    weights = sum(tenant.rules.weight for tenant in tenants)
    for tenant in tenants:
        assert served[tenant.name] / served.total() == pytest.approx(tenant.rules.weight / weights, abs=0.02)


def test_a_tenant_earns_no_credit_while_it_is_away():
    shop, early, late = Shop(), Tenant("early"), Tenant("late")
    shop.submit(tenant=late)
    for index in range(60):
        shop.submit(f"e{index}", tenant=early)
    shop.wait(8)
    before = len(shop.started)
    for index in range(10):
        shop.submit(f"l{index}", tenant=late)
    shop.finish()
    assert 4 <= sum(name[0] == "l" for name in shop.started[before : before + 10]) <= 6


def test_a_priority_above_the_ceiling_is_served_at_the_ceiling():
    shop = Shop()
    shop.submit("running")
    shop.submit("capped", priority=-5, tenant=Tenant("capped", TenantRules(highest_priority=0)))
    shop.finish()
    assert (shop.preempted, shop.ranks["capped"].priority) == ([], 0)


def test_a_tenant_that_holds_every_seat_gives_one_up():
    shop, flood = Shop(4), Tenant("flood")
    for index in range(50):
        shop.submit(f"f{index}", output=30, tenant=flood)
    shop.tick()
    shop.submit("light", tenant=Tenant("light"))
    assert (shop.preempted, shop.started[-1]) == (["f3"], "light")
    shop.finish()
    assert list(shop.ends.values()) == [None] * 51


def test_a_flood_is_held_back_only_while_another_tenant_is_about():
    shop, flood, light = Shop(256, cost=TYPICAL_CPU), Tenant("flood"), Tenant("light")
    shop.submit("light", 128, tenant=light)
    shop.tick()
    for _ in range(400):
        shop.submit(None, 100, 100, tenant=flood)
        shop.tick()
    held = shop.worker.sequences
    assert held < 32
    assert 0 < shop.tunings[-1].prompt_tokens < 128
    assert shop.ranks[shop.started[-1]] > shop.ranks[shop.submit(tenant=light)]
    shop.wait(PRESENT_S + 1)
    assert shop.worker.sequences > 100
    assert shop.tunings[-1].prompt_tokens is None


def test_a_blocked_queue_is_not_offered_again_until_something_changes(monkeypatch):
    shop, asked = Shop(), []
    for _ in range(1000):
        shop.submit()
    choose = shop.dispatcher.fleet.choose
    monkeypatch.setattr(shop.dispatcher.fleet, "choose", lambda *arguments: asked.append(1) or choose(*arguments))
    for _ in range(100):
        shop.decide()
    assert not asked
    shop.now_s = shop.dispatcher.next_wake_s
    shop.decide()
    assert len(asked) == 1
