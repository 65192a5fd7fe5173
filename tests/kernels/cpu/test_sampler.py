"""The sampler against the reference set."""

import numpy as np
import pytest
import torch

from baton.core.plan import Draw, LogitEdits
from baton.core.request import Sampling
from baton.kernels.cpu import CpuKernels
from baton.kernels.reference import ReferenceKernels
from tests.support.batches import draws_on

OPTIONS = [
    {},
    {"temperature": 0.0},
    {"temperature": 1e-40, "top_p": 0.5},
    {"temperature": 1e-5},
    {"temperature": 1e-5, "top_k": 4},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.7, "top_k": 3},
    {"temperature": 30.0, "top_k": 1500},
    {"top_k": 1},
    {"top_k": 2**31},
    {"top_p": 0.9},
    {"temperature": 5.0, "top_p": 0.999},
    {"top_p": 1e-9},
    {"top_p": 0.0},
    {"temperature": 2.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.2},
    {"min_p": 1.0},
]


def sample(logits, draws, threads=1):
    kernels = CpuKernels(torch.bfloat16)
    with kernels.step(threads):
        return kernels.sample(logits, draws_on("cpu", draws, logits.shape[1]))


def random_edits(rng, vocab):
    count = vocab // 3 + 1
    values = rng.normal(0, 4, count), rng.uniform(0.5, 2, count), rng.normal(0, 2, count)
    return LogitEdits(rng.permutation(vocab)[:count].astype(np.int32), *(each.astype(np.float32) for each in values))


def mask_of(allowed, vocab):
    bits = np.zeros(-(-vocab // 32) * 32, np.uint8)
    bits[allowed] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def varied_case(vocab, rules):
    """Every option on a plain row, a row full of ties and a row with forbidden tokens."""
    rng = np.random.default_rng(vocab)
    logits = torch.from_numpy(3 * rng.standard_normal((3, vocab + 5), np.float32))
    logits[1] = logits[1].round()
    logits[2, 1::2] = -torch.inf
    logits[:, vocab:] = 100  # between the rows, where nothing may look
    draws = []
    for index, options in enumerate(OPTIONS * 3):
        edits = random_edits(rng, vocab) if rules and index % 2 else None
        mask = mask_of([0, *rng.permutation(vocab)[: 4 * index]], vocab) if rules and index % 5 < 2 else None
        sampling = Sampling(seed=2**64 - 1 - index, logprobs=index % 21, **options)
        draws.append(Draw(index % 3, sampling, index % 2, 10 + index, edits, mask))
    return logits[:, :vocab], draws


@pytest.mark.parametrize("vocab", [1, 15, 32, 9001])
@pytest.mark.parametrize("rules", [False, True])
def test_tokens_and_logprobs(vocab, rules):
    logits, draws = varied_case(vocab, rules)
    before = logits.clone()
    ours, expected = sample(logits, draws), ReferenceKernels().sample(logits, draws_on("cpu", draws, vocab))
    assert ours.token_ids.tolist() == expected.token_ids.tolist()
    assert ours.top_ids.tolist() == expected.top_ids.tolist()
    torch.testing.assert_close(ours.logprobs, expected.logprobs, atol=1e-5, rtol=1e-6)
    assert torch.equal(logits, before)


def test_the_shortcut_through_the_noise_skips_no_winner():
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 2000), np.float32))
    draws = [Draw(0, Sampling(seed=seed), 0, 0) for seed in range(500)]
    expected = ReferenceKernels().sample(logits, draws_on("cpu", draws, 2000))
    assert sample(logits, draws).token_ids.tolist() == expected.token_ids.tolist()


def test_a_draw_has_the_same_bits_alone_and_on_any_number_of_threads():
    logits, draws = varied_case(9001, rules=True)
    together = sample(logits, draws, threads=3)
    for index, draw in enumerate(draws):
        alone = sample(logits, [draw])
        assert alone.token_ids[0] == together.token_ids[index]
        assert torch.equal(alone.logprobs[0], together.logprobs[index, : 1 + draw.sampling.logprobs])


@pytest.mark.parametrize("options", OPTIONS)
def test_rows_that_are_not_numbers_give_valid_ids_and_leave_the_others_alone(options):
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((5, 100), np.float32))
    draws = [Draw(row, Sampling(logprobs=2, **options), 0, 0) for row in range(5)]
    clean = sample(logits, draws)
    logits[0], logits[1], logits[2, 37], logits[3, :99] = torch.nan, -torch.inf, torch.inf, torch.nan
    sampled = sample(logits, draws)
    assert sampled.token_ids.tolist() == [0, 0, 37, 99, clean.token_ids[4]]
    assert ((sampled.top_ids >= 0) & (sampled.top_ids < 100)).all()
    assert torch.equal(sampled.logprobs[4], clean.logprobs[4])
