"""Goodput, cost and the breakdowns, on outcomes whose figures can be worked out by hand."""

import pytest

from baton_bench.outcome import Outcome, Targets
from baton_bench.scorecard import Price, score
from baton_bench.timeline import timeline


def outcome(ending="completed", ttft_s=0.1, gaps_s=(0.01,) * 99, due_s=0.0, prompt_tokens=100, **fields):
    return Outcome(
        ending=ending,
        due_s=due_s,
        first_token_s=due_s + ttft_s,
        ended_s=due_s + ttft_s + sum(gaps_s),
        gaps_s=gaps_s,
        prompt_tokens=prompt_tokens,
        output_tokens=len(gaps_s) + 1,
        **fields,
    )


@pytest.mark.parametrize(
    ("request_", "accepted"),
    [
        (outcome(), True),
        (outcome(gaps_s=()), True),
        (outcome(gaps_s=[0.01] * 96 + [9.0] * 4), True),  # its p95 is quick, although its mean is not
        (outcome(gaps_s=[0.001] * 94 + [0.06] * 6), False),  # the reverse
        (outcome(ttft_s=0.6), False),
        (outcome("cancelled"), False),
        (outcome("failed"), False),
    ],
)
def test_goodput_takes_the_first_token_and_a_request_s_own_p95_gap(request_, accepted):
    assert score([request_], Targets(500, 50)).accepted == accepted


def test_cost_counts_idle_time_and_what_was_wasted():
    hour = [outcome(), outcome("failed", retries=2), outcome(ttft_s=1.0, gaps_s=[1.0] * 99, due_s=3500)]
    card = score(hour, Targets(500, 50), Price(gpus=2, per_gpu_hour=3))
    assert (card.cost.gpu_hours, card.cost.total, card.retries) == (2, 6, 2)
    assert card.cost.per_million_output_tokens == 6e6 / 200
    assert card.cost.per_million_tokens == 6e6 / 400
    assert card.cost.per_accepted_response == 6
    assert score(hour, Targets(1, 1), Price(2, 3)).cost.per_accepted_response is None


def test_bands_part_requests_by_length():
    requests = [outcome(prompt_tokens=n, ttft_s=n / 1000, gaps_s=[0.01] * (n // 10)) for n in (32, 33, 128, 3000)]
    card = score(requests, Targets(100))
    assert [(b.min_tokens, b.max_tokens, b.requests, b.accepted) for b in card.by_prompt_length] == [
        (0, 32, 1, 1),
        (33, 128, 2, 1),
        (2049, 8192, 1, 0),
    ]
    assert [(b.max_tokens, round(b.ttft_ms.max)) for b in card.by_output_length] == [(32, 128), (512, 3000)]


def test_the_timeline_puts_each_token_where_it_came():
    slices = timeline([outcome(ttft_s=0.1, gaps_s=[0.1, 1.3, 0.5]), outcome(due_s=0.6, ttft_s=0.2, gaps_s=())])
    assert [s.output_tokens_per_s / 2 for s in slices] == [2, 1, 0, 2]
    assert [s.in_flight for s in slices] == [1, 1, 1, 0]
    assert [s.ttft_p95_ms and round(s.ttft_p95_ms) for s in slices] == [100, 200, None, None]
