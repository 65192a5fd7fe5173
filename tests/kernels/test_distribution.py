"""Sampled tokens follow the distribution that transformers' processors define, by a chi-squared test."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from baton.core.penalties import Penalties
from baton.core.plan import Draw
from baton.core.request import Sampling
from baton.kernels import noise
from baton.kernels.cpu import CpuKernels
from baton.kernels.reference import ReferenceKernels
from tests.support.batches import draws_on

VOCAB, DRAWS = 100, 20_000
UNLIKELY = 1e-3  # the seeds are fixed, so a test that passes once passes always
LOGITS = torch.from_numpy(1.5 * np.random.default_rng(0).standard_normal((1, VOCAB), np.float32))
PROMPT = [*LOGITS[0].topk(3).indices.tolist(), *range(20)]
CASES = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.8, "top_k": 12},
    {"top_p": 0.8},
    {"temperature": 1.4, "min_p": 0.1},
    {"repetition_penalty": 1.5, "logit_bias": ((3, 4.0), (50, -2.0))},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2},
]


def their_probabilities(options):
    """In the order of `generate`."""
    sampling = Sampling(**options)
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(id,): bias for id, bias in sampling.logit_bias} or {(1,): 0.0}),
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or VOCAB),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    return processors(torch.tensor([PROMPT]), LOGITS.clone())[0].double().softmax(0).numpy()


def sample(kernels, options, keys):
    """A token for each (seed, choice, position)."""
    edits = Penalties(Sampling(**options), PROMPT).edits
    samplings = {seed: Sampling(seed=seed, **options) for seed in {key[0] for key in keys}}
    draws = [Draw(0, samplings[seed], choice, position, edits) for seed, choice, position in keys]
    with kernels.step(1):
        sampled = kernels.sample(LOGITS, draws_on("cpu", draws, VOCAB))
    return sampled.token_ids.numpy()


def p_value(outcomes, probabilities):
    counts, expected = np.bincount(outcomes, minlength=len(probabilities)), probabilities * len(outcomes)
    if counts[expected == 0].any():
        return 0.0
    rare, common = (expected > 0) & (expected < 5), expected >= 5  # the test needs a few in every bin
    bins = [[*values[common], *([values[rare].sum()] if rare.any() else [])] for values in (counts, expected)]
    return stats.chisquare(*bins).pvalue


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    return CpuKernels(torch.bfloat16) if request.param == "cpu" else ReferenceKernels()


@pytest.mark.parametrize("options", CASES, ids=str)
def test_the_distribution(kernels, options):
    tokens = sample(kernels, options, [(7, 0, position) for position in range(DRAWS)])
    assert p_value(tokens, their_probabilities(options)) > UNLIKELY


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"temperature": 1.05}, {}),
        ({"top_k": 11}, {"top_k": 12}),
        ({"top_k": 13}, {"top_k": 12}),
        ({"top_p": 0.78}, {"top_p": 0.8}),
        ({"min_p": 0.12}, {"min_p": 0.1}),
        ({"repetition_penalty": 1.05}, {}),
    ],
    ids=str,
)
def test_a_slightly_wrong_distribution_would_fail(ours, theirs):
    tokens = sample(CpuKernels(torch.bfloat16), ours, [(7, 0, position) for position in range(DRAWS)])
    assert p_value(tokens, their_probabilities(theirs)) < UNLIKELY


@pytest.mark.parametrize("neighbour", [(1, 0, 0), (0, 1, 0), (0, 0, 1)], ids=["seed", "choice", "position"])
def test_neighbouring_draws_are_independent(neighbour):
    kernels, options = CpuKernels(torch.bfloat16), {"top_k": 6}
    keys = np.array([(2 * (i % 100), 0, 2 * (i // 100)) for i in range(DRAWS)])
    first, second = (sample(kernels, options, each.tolist()) for each in (keys, keys + neighbour))
    alone = their_probabilities(options)
    assert p_value(first * VOCAB + second, np.outer(alone, alone).ravel()) > UNLIKELY


def test_the_noise_has_the_far_tail_that_a_large_vocabulary_needs():
    """The highest of n standard Gumbel values is a standard Gumbel value plus log n."""
    zeros = np.zeros(200, np.uint64)
    keys = noise.draw_keys(np.arange(200, dtype=np.uint64), zeros, zeros)
    peaks = [noise.gumbel(key[None], 150_000).max() - np.log(150_000) for key in keys]
    assert stats.kstest(peaks, stats.gumbel_r.cdf).pvalue > UNLIKELY
