"""Prompts fill a step that has streams only up to its target."""

import pytest

from baton.core.batcher import Batcher
from baton.core.cost import Shape, StepCost
from baton.core.pace import LEAST_TOKENS, Budget, Pace
from baton.core.request import Token
from tests.core.test_batcher import prompt
from tests.support.toy_model import Limits
from tests.support.toy_records import make_record

COST = StepCost(8e-3, 6e-4, 5e-4, 1e-6, 2.5e-6)
STREAMS = Shape(4, 0, 400)


def steps(target_s, streams, *prompt_lengths):
    """The shapes of the steps that compute the prompts."""
    batcher = Batcher(1000, Limits(block_size=16, max_num_seqs=64, max_num_batched_tokens=512, max_model_len=4000))
    batcher.pace.learn(COST)
    batcher.pace.limit(target_s, None)

    def step():
        plan = batcher.plan()
        return plan and batcher.commit([Token(1) for _ in batcher.draws()]).prompt_chunks and Shape.of(plan)

    for index in range(streams):
        batcher.submit(make_record(index, prompt(2, index), max_tokens=3000))
    step()
    for index, length in enumerate(prompt_lengths, streams):
        batcher.submit(make_record(index, prompt(length, index), max_tokens=1))
    return list(iter(lambda: step() or None, None))


@pytest.mark.parametrize("start", [0, 100, 5000])
def test_a_budget_affords_the_longest_chunk_that_fits(start):
    count = Budget(512, 0.05, COST).affords(start, 512)
    assert COST.chunk_s(start, count) <= 0.05 < COST.chunk_s(start, count + 1)


def test_chunks_shrink_as_attention_grows_and_every_step_keeps_to_the_target():
    shapes = steps(0.05, 4, 900, 300)
    assert all(0.035 < COST.step_s(shape) <= 0.05 for shape in shapes[:-1])
    assert shapes[0].prompt_tokens > 3 * shapes[-2].prompt_tokens


def test_without_streams_or_a_target_the_token_budget_is_used():
    assert steps(0.05, 0, 900)[0].prompt_tokens == 512
    assert steps(None, 4, 900)[0].prompt_tokens == 508


def test_a_prompt_advances_though_the_streams_alone_miss_the_target():
    assert [shape.prompt_tokens for shape in steps(0.001, 4, 40)] == [LEAST_TOKENS] * 10


def test_steps_that_run_over_shorten_the_next_but_pauses_do_not_stop_them():
    def seconds(*misses):
        pace = Pace()
        pace.learn(COST)
        pace.limit(0.1, None)
        for miss in misses:
            pace.observe(STREAMS, miss * COST.step_s(STREAMS))
        return pace.budget(512, STREAMS).seconds + COST.step_s(STREAMS)

    assert seconds(*[1] * 70) == pytest.approx(0.1)
    assert seconds(*[2] * 70) == pytest.approx(0.05)
    assert seconds(*[1] * 70, 50, 50, 50) > 0.07
