"""Made-up steps that compile every kernel and reach the peak of memory before the first request does."""

from collections.abc import Iterator

import numpy as np

from baton.core.plan import Chunk, Draw, LogitEdits, StepPlan, pending
from baton.core.request import MAX_TOP_LOGPROBS, Sampling
from baton.engine.runner import Runner

EVERY_OPTION = Sampling(top_k=2, top_p=0.5, min_p=0.1, logprobs=MAX_TOP_LOGPROBS)


def rehearse(runner: Runner, *, at_full_size: bool) -> None:
    """Touches only the scratch block."""
    for plan, draws in made_up_steps(runner, at_full_size=at_full_size):
        runner.forward(plan, runner.threads)
        runner.sample(draws).wait()


def made_up_steps(runner: Runner, *, at_full_size: bool) -> Iterator[tuple[StepPlan, list[Draw]]]:
    limits, vocab_size = runner.limits, runner.spec.vocab_size
    scratch = [runner.block_count] * -(-limits.max_model_len // limits.block_size)

    def plan(tokens: int, sequences: int) -> StepPlan:
        """As many sequences as allowed, the first ones as long as they can be."""
        chunks, tokens = [], min(tokens, limits.max_num_batched_tokens)
        for others in reversed(range(min(sequences, limits.max_num_seqs, tokens))):
            length = min(tokens - others, limits.max_model_len)
            chunks.append(Chunk(0, [pending(0)] * length, scratch, logit_rows=1))
            tokens -= length
        return StepPlan(chunks)

    def hardest(count: int, edited: int) -> list[Draw]:
        ones = np.ones(edited, np.float32)
        edits = LogitEdits(np.arange(edited, dtype=np.int32), ones, ones, ones)
        return [Draw(0, EVERY_OPTION, 0, 1, edits, np.full(-(-vocab_size // 32), -1, np.int32))] * count

    yield plan(1, 1), [Draw(0, Sampling(), 0, 1)]
    yield plan(3, 2), hardest(2, edited=1)
    yield plan(1, 1), [hardest(1, edited=1)[0]._replace(sampling=Sampling(), mask=None)]  # a penalty alone
    if at_full_size:
        largest = plan(limits.max_num_batched_tokens, limits.max_num_seqs)
        yield largest, hardest(limits.max_draws, edited=min(vocab_size, limits.max_model_len))
        for power in range(2, limits.max_num_batched_tokens.bit_length()):  # matmul tiles go by the number of rows
            yield plan(2**power, 2**power // 2), [Draw(0, Sampling(top_p=0.5, logprobs=0), 0, 1)]
