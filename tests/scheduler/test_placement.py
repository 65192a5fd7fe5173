"""What the dispatcher decides, without sockets or time."""

from dataclasses import replace
from itertools import count

import pytest

from baton.core.hashing import block_hashes
from baton.core.request import Attempt, Rank, Record, Sampling
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.links import Verdict
from baton_scheduler.policy.workers import Link, Worker

LINK = Link(1, "w", "bfloat16", "plain", 16, "nixl")
ARRIVALS = count()


def worker(id, **fields):
    sizes = {"kv_blocks_total": 1024, "max_num_seqs": 64, "max_num_batched_tokens": 512, "max_model_len": 16384}
    return Worker(id, id, "prefill" if id.startswith("p") else "decode", **{"link": LINK} | sizes | fields)


def fleet_of(*workers, split=True, fails=lambda pair: False):
    dispatcher = Dispatcher(Fleet("split" if split else "colocate"))
    for member in workers:
        dispatcher.join(member)
    while pairs := dispatcher.links.start_checks(0):
        for pair in pairs:
            dispatcher.link_checked(pair.decode, Verdict(failure="no" if fails(pair) else ""), 0)
    return dispatcher


def submit(dispatcher, name, tokens=10, *, priority=0, n=1):
    ids = tuple(range(tokens))
    record = Record(Attempt(name, 0), Rank(priority, next(ARRIVALS)), ids, Sampling(), 8, choices=tuple(range(n)))
    dispatcher.submit(replace(record, block_hashes=tuple(block_hashes(ids, 16, b""))), 16, 0)


def started(dispatcher):
    return [start.record.attempt.request_id for start in dispatcher.decide(0).starts]


def test_the_queue_is_in_order_of_priority_then_arrival():
    dispatcher = fleet_of(worker("p"), worker("d"))
    for name, priority in ("a", 0), ("b", 1), ("c", -1), ("d", 0):
        submit(dispatcher, name, priority=priority)
    assert started(dispatcher) == ["c", "a", "d", "b"]


def test_a_prompt_leaves_when_under_a_step_of_work_is_queued():
    dispatcher = fleet_of(prefill := worker("p"), worker("d"))
    for name in "abcd":
        submit(dispatcher, name, 300)
    assert started(dispatcher) == ["a", "b"]
    dispatcher.prefilled(prefill, Attempt("a", 1))
    assert started(dispatcher) == ["c"]


@pytest.mark.parametrize("split", [True, False])
def test_a_short_prompt_does_not_wait_for_long_ones(split):
    workers = [worker("p"), worker("d")] if split else [worker("p")]
    dispatcher = fleet_of(*workers, split=split)
    for name, tokens in ("long", 6000), ("also long", 6000), ("medium", 600), ("short", 10):
        submit(dispatcher, name, tokens)
    assert started(dispatcher) == ["long", "medium", "short"]
    for name in ("long", "medium"):
        dispatcher.prefilled(workers[0], Attempt(name, 1))
    submit(dispatcher, "late", 600)
    assert started(dispatcher) == ["also long", "late"]


def test_nothing_passes_a_request_that_waits_for_blocks():
    dispatcher = fleet_of(worker("p"), decode := worker("d", kv_blocks_total=16))
    for name, tokens in ("first", 100), ("large", 200), ("small", 10):
        submit(dispatcher, name, tokens)
    assert started(dispatcher) == ["first"]
    dispatcher.handed_off(decode, Attempt("first", 1))
    decode.kv_blocks_held = 7
    assert started(dispatcher) == []
    dispatcher.abandon("first")
    decode.kv_blocks_held = 0
    assert started(dispatcher) == ["large", "small"]


@pytest.mark.parametrize("limit", [{"max_num_seqs": 3}, {"kv_blocks_total": 5}])
def test_choices_are_divided_when_no_worker_holds_them_all(limit):
    dispatcher = fleet_of(worker("p"), worker("d1", **limit), worker("d2", **limit))
    submit(dispatcher, "a", 40, n=8)
    assert [start.record.choices for start in dispatcher.decide(0).starts] == [(0, 1, 2), (3, 4, 5)]
    assert dispatcher.queued == 1


def test_returned_choices_share_a_record_only_until_they_emit():
    dispatcher = fleet_of(decode := worker("d"), split=False)
    submit(dispatcher, "a", n=4)
    attempt = dispatcher.decide(0).starts[0].record.attempt
    for choice in (1, 3):
        dispatcher.token(decode, attempt, choice, 0, 70 + choice, False)
    dispatcher.returned(decode, attempt, (), preempted=True, reason="full")
    records = [start.record for start in dispatcher.decide(0).starts]
    expected = [(2, (1,), (71,)), (3, (3,), (73,)), (4, (0, 2), ())]
    assert [(record.attempt.number, record.choices, record.emitted_ids) for record in records] == expected


def test_a_gap_in_the_tokens_fails_the_attempt():
    dispatcher = fleet_of(decode := worker("d"), split=False)
    submit(dispatcher, "a")
    dispatcher.decide(0)
    assert not dispatcher.token(decode, Attempt("a", 1), 0, 1, 7, False)
    assert [start.record.attempt.number for start in dispatcher.decide(0).starts] == [2]


def test_equal_workers_share_the_load():
    dispatcher = fleet_of(*map(worker, ("p1", "p2", "d1", "d2", "d3")))
    for name in "abcdef":
        submit(dispatcher, name)
    sites = [start.site for start in dispatcher.decide(0).starts]
    assert [site.prefill.id for site in sites] == ["p1", "p2"] * 3
    assert [site.decode.id for site in sites] == ["d1", "d2", "d3"] * 2


def test_a_cached_prefix_draws_requests_until_the_load_outweighs_it():
    warm = worker("d warm", cached=set(block_hashes(range(320), 16, b"")))
    dispatcher = fleet_of(worker("d cold"), warm, split=False)
    for name in "abcd":
        submit(dispatcher, name, 330)
    assert [start.site.decode is warm for start in dispatcher.decide(0).starts] == [True, True, True, False]


@pytest.mark.parametrize(("length", "cached"), [(33, 32), (32, 16)])
def test_the_reason_counts_the_cached_tokens_that_the_worker_will_use(length, cached):
    dispatcher = fleet_of(worker("d", cached=set(block_hashes(range(64), 16, b""))), split=False)
    submit(dispatcher, "a", length)
    assert dispatcher.decide(0).starts[0].site.reason.endswith(f"d has its first {cached} tokens cached")


def test_a_worker_is_not_given_hashes_made_for_another_block_size():
    dispatcher = fleet_of(worker("d", link=LINK._replace(block_size=32)), split=False)
    submit(dispatcher, "a", 100)
    assert dispatcher.decide(0).starts[0].record.block_hashes == ()


@pytest.mark.parametrize("limit", [{"kv_blocks_total": 2}, {"max_model_len": 39}])
def test_a_prompt_too_long_for_the_prefill_worker_is_computed_by_the_decode_worker(limit):
    dispatcher = fleet_of(worker("p", **limit), decode := worker("d"))
    submit(dispatcher, "a", 32)
    assert dispatcher.decide(0).starts[0].site[:2] == (decode, decode)
