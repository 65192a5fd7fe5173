from dataclasses import replace
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from baton.core.hashing import block_hashes
from baton_bench.work.builtin import RECIPES
from baton_bench.work.load import load_workload
from baton_bench.work.prompts import block_names, token_ids
from baton_bench.work.request import Request, Segment, WorkError
from baton_bench.work.scaling import resized
from baton_bench.work.settings import WorkSettings

IDS = range(100, 2**31)
prompts = st.lists(st.builds(Segment, st.integers(0, 2), st.sampled_from([1, 3, 4, 8, 9])), min_size=1, max_size=4)


def work(**chosen):
    workload = load_workload(WorkSettings(**chosen))
    return workload, list(workload.requests())


def shared(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def test_the_flag_offers_each_recipe():
    assert get_args(get_args(WorkSettings.__annotations__["workload"])[0]) == tuple(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_the_seed_fixes_the_work_and_the_summary_is_true(name):
    workload, requests = work(workload=name)
    assert requests == list(workload.requests()) == work(workload=name)[1] != work(workload=name, seed=1)[1]
    assert (workload.count, workload.span_s) == (len(requests), requests[-1].due_s)
    assert workload.longest_tokens == max(r.prompt_tokens + r.output_tokens for r in requests) <= 4096
    assert all(a.due_s <= b.due_s for a, b in pairwise(requests))


@pytest.mark.parametrize(
    ("name", "concurrency", "shapes"),
    [
        ("single", 1, [(0, 64, 128)]),
        ("long", 4, [(0, 2048, 32)] * 6),
        ("agent", 16, [(0, 1088, 48)] * 32),
        ("stall", None, [(0, 32, 400)] * 8 + [(1, 2048, 2), (2.5, 2048, 2), (4, 2048, 2)]),
    ],
)
def test_the_fixed_workloads(name, concurrency, shapes):
    workload, requests = work(workload=name)
    assert (workload.concurrency, [(r.due_s, r.prompt_tokens, r.output_tokens) for r in requests]) == (
        concurrency,
        shapes,
    )
    assert len({r.prompt for r in requests}) == len(requests)


def test_chat():
    workload, requests = work(workload="chat")
    assert (workload.count, workload.concurrency, workload.span_s) == (64, 32, 0)
    requests = work(workload="chat", num_prompts=3000)[1]
    assert {r.prompt_tokens for r in requests} == set(range(32, 192))
    assert {r.output_tokens for r in requests[::10]} == {256}
    assert {r.output_tokens for index, r in enumerate(requests) if index % 10} == set(range(32, 96))


@pytest.mark.parametrize("scale", [1, 0.25])
def test_the_agents_prefix_is_warmed(scale):
    workload, requests = work(workload="agent", prompt_scale=scale)
    (warm,) = workload.warm_up
    assert {shared(token_ids(warm.prompt, IDS), token_ids(r.prompt, IDS)) for r in requests} == {1024 * scale}


def test_a_sessions_turn_repeats_its_last_prompt():
    prompts = [request.prompt for request in work(workload="shared-prefix")[1]]
    assert len({prompt[0] for prompt in prompts}) == 2
    later_turns = [(index, prompt) for index, prompt in enumerate(prompts) if len(prompt) > 2]
    assert len(later_turns) > 30
    assert all(prompt[:-1] in prompts[:index] for index, prompt in later_turns)


def test_callers_leave_before_the_end():
    requests = work(workload="bursts", num_prompts=2000, output_scale=0.05)[1]
    leaving = [r for r in requests if r.cancel_after_tokens is not None]
    assert len(leaving) == pytest.approx(400, rel=0.15)
    assert all(0 < r.cancel_after_tokens < r.output_tokens for r in leaving)
    assert sum(r.cancel_after_s is not None for r in requests) == pytest.approx(200, rel=0.2)


@pytest.mark.parametrize("burstiness", [0.2, 1, 5])
def test_gaps_are_gamma_distributed_at_the_rate(burstiness):
    workload, requests = work(num_prompts=2000, request_rate=8, burstiness=burstiness)
    gaps = np.diff([request.due_s for request in requests])
    assert workload.offered_rate == pytest.approx(8)
    assert stats.kstest(gaps, stats.gamma(burstiness, scale=1 / 8 / burstiness).cdf).pvalue > 0.01


def test_the_pace_does_not_change_the_requests():
    closed, at_once = work(max_concurrency=3)
    opened, spread_out = work(workload="chat", request_rate=5)
    assert (closed.concurrency, closed.offered_rate, opened.concurrency) == (3, None, None)
    assert [replace(r, due_s=0) for r in work(request_rate=50)[1]] == at_once
    assert [replace(r, due_s=0) for r in spread_out] == work(workload="chat")[1]
    assert work(request_rate=float("inf"))[1] == at_once


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"workload": "mix", "trace": "a.csv"}, "--workload and --trace exclude"),
        ({"request_rate": 1, "time_scale": 2}, "--request-rate and --time-scale exclude"),
        ({"request_rate": 0}, "--request-rate is 0"),
        ({"prompt_scale": 0}, "--prompt-scale is 0"),
        ({"workload": "chat", "burstiness": 0.5}, "give a --request-rate"),
    ],
)
def test_settings_that_make_no_work(chosen, message):
    with pytest.raises(WorkError, match=message):
        work(**chosen)


@settings(derandomize=True)
@given(prompts, prompts)
def test_block_names_are_shared_where_real_hashes_are(one, other):
    hashes = [block_hashes(token_ids(prompt, IDS), 4, b"") for prompt in (one, other)]
    names = [block_names(prompt, 4) for prompt in (one, other)]
    assert [len(some) for some in names] == [len(some) for some in hashes]
    assert len(set(names[0]) & set(names[1])) == shared(*names) == shared(*hashes)


@settings(derandomize=True)
@given(prompts, prompts, prompts, st.floats(0.01, 20), st.none() | st.integers(1, 40))
def test_scaling_keeps_a_shared_prefix(prefix, one, other, scale, limit):
    def length(prompt):
        return min(max(1, round(sum(segment.tokens for segment in prompt) * scale)), limit or 10**6)

    chosen = WorkSettings(prompt_scale=scale, max_prompt_tokens=limit)
    ids = [token_ids(resized(Request(0, (*prefix, *rest), 1), chosen).prompt, IDS) for rest in (one, other)]
    assert len(ids[0]) == length(prefix + one)
    assert shared(*ids) >= length(prefix)


def test_a_salt_gives_fresh_ids_in_the_vocabulary():
    first, second = (token_ids([Segment(1, 500)], range(10, 20), salt) for salt in (0, 1))
    assert first != second
    assert set(first) == set(second) == set(range(10, 20))
