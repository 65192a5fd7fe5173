"""The Triton sampler against the reference set."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from baton.core.plan import Draw, LogitEdits
from baton.core.request import Sampling
from baton.kernels import noise
from baton.kernels.cuda.sampling import gumbel
from baton.kernels.cuda.truncation import truncation_depths
from baton.kernels.cuda.vocabulary import tile_maxima
from baton.kernels.reference import ReferenceKernels, sampling_scores
from tests.support.batches import draws_on

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, at infinities

OPTIONS = [
    {},
    {"temperature": 0.0},
    {"temperature": 1e-40, "top_p": 0.5},
    {"temperature": 1e-5},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.7, "top_k": 3},
    {"temperature": 3.0, "top_k": 1500},
    {"top_k": 2**31},
    {"top_p": 0.9},
    {"top_p": 1e-9},
    {"temperature": 2.0, "min_p": 0.1},
    {"min_p": 1.0},
]


@pytest.fixture
def vocab(device):
    return 151_936 if device.type == "cuda" else 9001


def random_edits(rng, vocab, count):
    values = rng.normal(0, 4, count), rng.uniform(0.5, 2, count), rng.normal(0, 2, count)
    return LogitEdits(rng.permutation(vocab)[:count].astype(np.int32), *(each.astype(np.float32) for each in values))


def mask_of(allowed, vocab):
    bits = np.zeros(-(-vocab // 32) * 32, np.uint8)
    bits[allowed] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


@triton.jit
def store_gumbel(out, key, COUNT: tl.constexpr):
    ids = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(out + ids, gumbel(key, ids))


def test_the_noise_is_the_shared_function(device):
    keys = noise.draw_keys(*(np.array([value], np.uint64) for value in (2**64 - 5, 3, 77)))
    out = torch.empty(2**15, device=device)
    store_gumbel[(8,)](out, torch.from_numpy(keys).to(device), 2**12)
    torch.testing.assert_close(out.cpu(), torch.from_numpy(noise.gumbel(keys, 2**15)[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("rules", [False, True])
def test_tokens_and_logprobs(fast, device, vocab, rules):
    rng = np.random.default_rng(0)
    logits = 3 * torch.randn(3, vocab, device=device)
    logits[2] = logits[2].round()  # ties everywhere
    draws = []
    for index, options in enumerate(OPTIONS * (8 if device.type == "cuda" else 1)):
        edits = random_edits(rng, vocab, 1500) if rules and index % 2 else None
        mask = mask_of(rng.permutation(vocab)[: 2 + 40 * index], vocab) if rules and index % 5 < 2 else None
        sampling = Sampling(seed=index, logprobs=index % 7, **options)
        draws.append(Draw(int(rng.integers(3)), sampling, index % 2, 10 + index, edits, mask))
    packed, before = draws_on(device, draws, vocab), logits.clone()

    ours, expected = fast.sample(logits, packed), ReferenceKernels().sample(logits, packed)
    assert ours.token_ids.tolist() == expected.token_ids.tolist()
    assert ours.top_ids.tolist() == expected.top_ids.tolist()
    torch.testing.assert_close(ours.logprobs, expected.logprobs, atol=1e-5, rtol=1e-6)
    assert torch.equal(logits, before)


def test_top_k_and_top_p_keep_exactly_the_reference_tokens(device, vocab):
    logits = 4 * torch.randn(1, vocab, device=device)
    options = [{"top_k": k} for k in (1, 5, 9, 700)] + [{"top_p": p} for p in (0.0, 0.6, 0.97)]
    options.append({"top_k": 40, "top_p": 0.8})
    draws = draws_on(device, [Draw(0, Sampling(**each), 0, 0) for each in options], vocab)
    limits = truncation_depths(logits, draws.rows, tile_maxima(logits, draws.rows, len(options)), draws)
    assert torch.equal(logits.max() - logits <= limits[:, None], sampling_scores(logits[draws.rows], draws).isfinite())


def test_a_row_of_nan_gives_a_valid_id_and_leaves_the_others_alone(fast, device, vocab):
    logits = torch.randn(2, vocab, device=device)
    draws = [Draw(row, Sampling(logprobs=2, **each), 0, 0) for row in (0, 1) for each in (OPTIONS[1], OPTIONS[4])]
    packed = draws_on(device, draws, vocab)
    clean = fast.sample(logits, packed)
    logits[0] = torch.nan
    sampled = fast.sample(logits, packed)
    assert all(0 <= each < vocab for each in sampled.token_ids.tolist() + sampled.top_ids.flatten().tolist())
    assert torch.equal(sampled.token_ids[2:], clean.token_ids[2:])
