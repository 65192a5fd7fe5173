from random import Random

import pytest

from baton.core.cost import TYPICAL_CPU, CoreWait, CostFit, Shape, StepCost
from baton.core.plan import Chunk, StepPlan

TRUE = StepCost(0.012, 4e-4, 3e-4, 2e-6, 1e-7)


def shape_of(*chunks):
    return Shape.of(StepPlan([Chunk(start, [0] * count, (), 1) for start, count in chunks]))


def decode_step(random):
    return shape_of(*[(random.randint(20, 2000), 1)] * random.randint(1, 32))


def prompt_step(random):
    return shape_of((random.randint(0, 2000), random.randint(2, 512)))


def feed(fit, cost, kinds, steps=1500, pauses=0.0):
    random = Random(0)
    for _ in range(steps):
        shape = random.choice(kinds)(random)
        fit.observe(shape, cost.step_s(shape) * random.gauss(1, 0.05) * (40 if random.random() < pauses else 1))
    return fit


def ratios(fit, cost, kind):
    random, fitted = Random(1), fit.cost()
    return [fitted.step_s(shape) / cost.step_s(shape) for shape in (kind(random) for _ in range(50))]


def test_a_shape_counts_decodes_prompt_tokens_context_and_pairs():
    assert shape_of((9, 1), (4, 3)) == Shape(1, 3, 10 + 7, 5 + 6 + 7)


@pytest.mark.parametrize(("tokens", "cached"), [(0, 5), (100, 0), (512, 64), (1300, 1024)])
def test_a_prefill_takes_as_long_as_its_steps(tokens, cached):
    steps = [shape_of((cached + start, min(512, tokens - start))) for start in range(0, tokens, 512)]
    assert TRUE.prefill_s(tokens, cached_tokens=cached, budget=512) == pytest.approx(sum(map(TRUE.step_s, steps)))


def test_there_is_no_fit_before_the_first_step_and_one_after_it():
    fit = CostFit(TYPICAL_CPU)
    fit.observe(Shape(1, 0, 10), 0.0)
    assert fit.cost() is None
    fit.observe(Shape(1, 0, 10), 0.02)
    assert fit.cost().step_s(Shape(1, 0, 10)) == pytest.approx(0.02)


@pytest.mark.parametrize("kind", [decode_step, prompt_step])
def test_the_fit_sees_through_noise_and_pauses(kind):
    fit = feed(CostFit(TYPICAL_CPU), TRUE, [decode_step, prompt_step], pauses=0.05)
    assert ratios(fit, TRUE, kind) == pytest.approx([1] * 50, abs=0.06)


@pytest.mark.parametrize(("seen", "unseen"), [(decode_step, prompt_step), (prompt_step, decode_step)])
def test_a_kind_of_step_that_was_never_seen_gets_a_sane_guess(seen, unseen):
    slower = StepCost(*(10 * term for term in TRUE))
    fit = feed(CostFit(TYPICAL_CPU), slower, [seen])
    assert ratios(fit, slower, seen) == pytest.approx([1] * 50, abs=0.06)
    assert all(1 / 3 < ratio < 3 for ratio in ratios(fit, slower, unseen))


def test_the_fit_follows_a_drift_in_decode_and_remembers_prompts():
    fit = feed(CostFit(TYPICAL_CPU), TRUE, [decode_step, prompt_step])
    drifted = TRUE._replace(decode_s=2 * TRUE.decode_s)
    feed(fit, drifted, [decode_step], steps=5000)
    for kind in decode_step, prompt_step:
        assert ratios(fit, drifted, kind) == pytest.approx([1] * 50, abs=0.08)


def test_no_term_is_negative_even_if_larger_steps_were_faster():
    fit = CostFit(TYPICAL_CPU)
    for decodes in range(1, 33):
        fit.observe(Shape(decodes, 0, 100 * decodes), 0.1 - 0.002 * decodes)
    assert min(fit.cost()) > 0


def test_noise_does_not_wipe_out_a_term_that_only_rose_together_with_another():
    fit, random = CostFit(TYPICAL_CPU), Random(0)
    for decodes in range(1, 33):
        busy_host = random.uniform(0.8, 1.3)  # for a while, so that it does not average out
        for context in range(140, 180):
            shape = Shape(decodes, 0, decodes * context)
            fit.observe(shape, TYPICAL_CPU.step_s(shape) * busy_host)
    long_contexts = Shape(16, 0, 16 * 2000)
    assert fit.cost().step_s(long_contexts) / TYPICAL_CPU.step_s(long_contexts) == pytest.approx(1, abs=0.3)


def test_the_wait_for_a_core_is_that_of_crowded_times_however_rare_they_were():
    wait = CoreWait()
    assert wait.share == 0
    for seconds in [1.0] * 50 + [1.2] * 5:
        wait.observe(seconds, 1.0)
    wait.observe(0.03, 0.01)  # too little to tell by
    assert wait.share == pytest.approx(0.2)
    for _ in range(60):
        wait.observe(1.0, 1.0)
    assert wait.share == 0
