"""Sampling noise as a pure function of (seed, choice, position, token id).

No generator has state, so a token does not depend on what was sampled beside it, before it or where. Every kernel set
computes `gumbel` from the same integer bits.
"""

import numpy as np
from numpy.typing import NDArray

# Multipliers of Chris Wellons's lowbias32 hash, and of SplitMix64's finaliser (both public domain).
MIX_FIRST, MIX_SECOND = 0x7FEB352D, 0x846CA68B
_WIDE_FIRST, _WIDE_SECOND, _WIDE_STEP = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15

LARGEST_UNIFORM = 1 - 2.0**-24


def _mix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(_WIDE_STEP)
    x = (x ^ (x >> 30)) * np.uint64(_WIDE_FIRST)
    x = (x ^ (x >> 27)) * np.uint64(_WIDE_SECOND)
    return x ^ (x >> np.uint64(31))


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> 16)) * np.uint32(MIX_FIRST)
    x = (x ^ (x >> 15)) * np.uint32(MIX_SECOND)
    return x ^ (x >> np.uint32(16))


def draw_keys(
    seeds: NDArray[np.uint64], choices: NDArray[np.uint64], positions: NDArray[np.uint64]
) -> NDArray[np.int32]:
    """[draws, 2]: 64 bits for each draw, from which a kernel derives the noise of every token."""
    return _mix64(_mix64(seeds) ^ (choices << np.uint64(32) | positions)).view(np.int32).reshape(-1, 2)


def gumbel(keys: NDArray[np.int32], vocab_size: int) -> NDArray[np.float32]:
    """[draws, vocabulary] standard Gumbel noise.

    The winners of a large vocabulary come from the far tail, so that tail is mapped to the uniforms near 0, where
    float32 is dense.
    """
    first, second = keys.view(np.uint32).T[:, :, None]
    bits = _mix32(_mix32(np.arange(vocab_size, dtype=np.uint32) ^ first) + second)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2.0**-32), np.float32(LARGEST_UNIFORM))
    noise: NDArray[np.float32] = -np.log(-np.log1p(-uniform))
    return noise
