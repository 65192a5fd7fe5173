"""Who is refused, when, and with what hint."""

from random import Random

import pytest

from baton.core.cost import TYPICAL_CPU, StepCost
from baton_scheduler.errors import DeadlineTooNear, InvalidRequest, Overloaded, RateLimited
from baton_scheduler.policy.tenants import Tenant, TenantRules
from tests.support.queueing import TICK_S, Shop


def backed_up(waiting=20, **rules):
    """Five requests start a second, and the dispatcher has seen that."""
    shop = Shop(**rules)
    for _ in range(100):
        while shop.dispatcher.queued < waiting and not shop.offer():
            pass
        shop.tick()
    return shop


@pytest.mark.parametrize(("bound", "cause"), [({"max_requests": 2}, "requests"), ({"max_tokens": 25}, "tokens")])
def test_a_full_queue_names_its_bound(bound, cause):
    shop = Shop(**bound)
    assert [shop.offer() for _ in range(3)] == [None] * 3
    refusal = shop.offer()
    assert (refusal.cause, f"--max-queued-{cause}" in str(refusal)) == (cause, True)


def test_an_empty_queue_takes_a_prompt_larger_than_its_bound():
    shop = Shop(max_tokens=5)
    assert [shop.offer() is None for _ in range(3)] == [True, True, False]


def test_the_defaults_take_a_batch_job_on_a_slow_cpu():
    shop = Shop(256, cost=StepCost(*(2 * seconds for seconds in TYPICAL_CPU)))
    assert not any(shop.offer(None, 200, 256) for _ in range(2000))


@pytest.mark.parametrize("seed", range(3))
def test_at_three_times_capacity_the_worker_stays_busy_and_refusals_come_at_once(seed):
    random, shop, refused = Random(seed), Shop(8, max_wait_s=2), 0
    for _ in range(1000):
        refused += sum(bool(shop.offer(output=random.randint(1, 15))) for _ in range(3))
        shop.tick()
        assert shop.now_s < 1 or shop.worker.sequences == 8
    late = [name for name, error in shop.ends.items() if error]
    assert len(late) < refused / 100
    assert max(shop.started_s[name] - shop.sent_s[name] for name in shop.started) <= 2


@pytest.mark.parametrize(
    ("rules", "options"), [({"max_wait_s": 4}, {}), ({"max_requests": 20}, {}), ({}, {"timeout_s": 1})]
)
def test_the_hint_is_long_enough_and_shorter_than_the_queue(rules, options):
    shop = backed_up(**rules)
    while not (refusal := shop.offer(**options)):
        pass
    shop.wait(refusal.retry_after_ms / 1000 + TICK_S)
    assert shop.dispatcher.queued or options
    assert refusal.retry_after_ms < 5000
    assert shop.offer(**options) is None


def test_a_deadline_is_held_against_the_wait_of_that_very_request():
    shop = backed_up()
    with pytest.raises(Overloaded, match="deadline"):
        shop.dispatcher.check_queue(shop.now_s, deadline_s=shop.now_s + 2)
    assert shop.offer(timeout_s=2).cause == "deadline"
    shop.submit("patient", timeout_s=6)
    shop.submit("urgent", timeout_s=2, priority=-1)
    shop.submit("of another", timeout_s=2, tenant=Tenant("other"))
    shop.finish()
    assert not any(shop.ends.values())


def test_a_prompt_that_takes_longer_than_its_deadline_never_starts():
    shop = Shop(cost=TYPICAL_CPU)
    with pytest.raises(DeadlineTooNear, match="leaves 500 ms"):
        shop.submit("hopeless", 4000, timeout_s=0.5)
    shop.submit("running", output=1000)
    shop.submit("waiting", 4000, timeout_s=5)
    shop.wait(3)
    assert (type(shop.ends["waiting"]), shop.started) == (DeadlineTooNear, ["running"])


def test_a_wait_ends_on_time_without_any_event():
    shop = Shop(max_wait_s=3)
    shop.submit("running")
    shop.submit("waiting")
    shop.now_s = shop.dispatcher.next_wake_s
    shop.decide()
    assert (shop.now_s, shop.ends["waiting"].cause, shop.dispatcher.next_wake_s) == (3, "wait", None)


def test_a_request_that_has_started_is_never_refused():
    shop = Shop(max_requests=1, max_wait_s=0.5)
    shop.submit("begun", output=10, priority=1)
    shop.tick()
    shop.submit("high", output=100)
    assert shop.offer(priority=-1, tenant=Tenant("other")).cause == "requests"
    shop.wait(2)
    shop.finish()
    assert (shop.preempted, shop.ends) == (["begun"], {"high": None, "begun": None})


def test_a_flood_cannot_fill_the_queue_against_another_tenant():
    shop, flood, other = Shop(max_requests=12), Tenant("flood"), Tenant("other", TenantRules(weight=2))
    for tenant, priority in (flood, -1), (other, 0), (flood, -1):
        for _ in range(20):
            shop.offer(tenant=tenant, priority=priority)
    assert shop.dispatcher.queued_by_tenant() == {"flood": 4, "other": 8}
    assert {name: error.cause for name, error in shop.ends.items()} == {str(n): "displaced" for n in range(5, 13)}


def test_a_higher_priority_takes_the_last_place_of_a_full_queue():
    shop = Shop(max_requests=2)
    for name, priority in ("running", 0), ("first", 1), ("last", 1), ("high", 0):
        shop.submit(name, priority=priority)
    assert (list(shop.ends), shop.dispatcher.queued) == (["last"], 2)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 3}, {"tokens_per_minute": 40}])
def test_a_rate_limit_holds_across_dispatchers_and_its_hint_is_exact(limit):
    shops, tenant = [Shop() for _ in range(4)], Tenant("a", TenantRules(**limit))
    *taken, refusal = (shop.offer(tenant=tenant) for shop in shops)
    assert (taken, type(refusal)) == ([None] * 3, RateLimited)
    with pytest.raises(RateLimited):
        tenant.check((refusal.retry_after_ms - 2) / 1000)
    shops[0].now_s = refusal.retry_after_ms / 1000
    assert shops[0].offer(tenant=tenant) is None


def test_a_tenant_pays_only_for_the_tokens_that_it_got():
    shop, tenant = Shop(), Tenant("a", TenantRules(tokens_per_minute=100))
    shop.submit("left early", output=1000, tenant=tenant)
    assert shop.offer(tenant=tenant)
    shop.tick()
    shop.dispatcher.abandon("left early")
    assert shop.offer(tenant=tenant) is None


def test_new_rules_keep_what_was_spent():
    tenant = Tenant("a", TenantRules(requests_per_minute=10))
    tenant.spend(0, requests=5)
    tenant.set_rules(TenantRules(requests_per_minute=6), 0)
    tenant.check(0)
    with pytest.raises(RateLimited):
        tenant.check(0, 2)
    with pytest.raises(InvalidRequest, match="has 7 prompts"):
        tenant.check(0, 7)
    tenant.set_rules(TenantRules(), 0)
    tenant.check(0, 1000)
