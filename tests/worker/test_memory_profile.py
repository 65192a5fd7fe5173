"""The steps that size a GPU's pool must be no smaller than any that the batcher plans."""

from baton.core.batcher import Batcher
from baton.core.request import MAX_CHOICES, MAX_TOP_LOGPROBS, Sampling
from baton.engine.rehearsal import made_up_steps
from tests.support.checkpoints import runner_for
from tests.support.toy_records import make_record


def size_of(plan, draws):
    return {
        "tokens": sum(len(chunk.token_ids) for chunk in plan.chunks),
        "sequences": len(plan.chunks),
        "logit rows": sum(chunk.logit_rows for chunk in plan.chunks),
        "draws": len(draws),
        "logprobs": sum(draw.sampling.logprobs or 0 for draw in draws),
        "edits": sum(len(draw.edits.token_ids) for draw in draws if draw.edits),
    }


def test_a_full_batch_of_the_longest_prompts_with_most_logprobs_was_rehearsed(tiny_model):
    runner = runner_for(tiny_model, max_model_len=64, max_num_seqs=4, max_num_batched_tokens=200)
    rehearsed = max((size_of(*step) for step in made_up_steps(runner, at_full_size=True)), key=lambda s: s["tokens"])

    batcher = Batcher(runner.block_count, runner.limits)
    sampling = Sampling(top_p=0.9, repetition_penalty=1.2, logprobs=MAX_TOP_LOGPROBS)
    for number, choices in enumerate([1, 1, 1, 1, MAX_CHOICES, 1]):
        batcher.submit(make_record(number, range(100 * number, 100 * number + 62), 2, sampling=sampling, n=choices))
    sizes = []
    while plan := batcher.plan():
        runner.forward(plan, runner.threads)
        draws = batcher.draws()
        sizes.append(size_of(plan, draws))
        batcher.commit(runner.sample(draws).wait())

    largest = {name: max(size[name] for size in sizes) for name in rehearsed}
    assert largest.pop("edits") <= rehearsed.pop("edits")
    assert largest == rehearsed
    assert batcher.pool.held == 0
