"""Sampling in a few passes over the vocabulary, without sorting it."""

import math

import numpy as np

from baton.kernels.cpu.language import Floats, Ints, inline
from baton.kernels.cpu.target import LANES
from baton.kernels.cpu.vector import (
    any_at_least,
    exp,
    from_bits,
    keep_bits,
    largest,
    load,
    load_first,
    maximum,
    splat,
    store,
    to_bits,
    total,
    where_at_least,
)
from baton.kernels.noise import LARGEST_UNIFORM, MIX_FIRST, MIX_SECOND

_LOWEST = -3.4028234663852886e38  # the lowest finite float32
_RUN = 32 * LANES  # so many terms are added in float32 before their sum joins one in float64


@inline
def _mass(scores: Floats, weights: Floats, count: int, floor: float) -> float:
    """The weight of the scores that reach `floor`."""
    mass = 0.0
    for run in range(0, count, _RUN):
        sums = splat(0)
        for i in range(run, min(run + _RUN, count), LANES):
            sums = sums + where_at_least(load(scores + i), floor, load(weights + i))
        mass += total(sums)
    return mass


@inline
def _keep_from(scores: Floats, weights: Floats, ids: Ints, count: int, floor: float) -> int:
    """Moves the tokens whose scores reach `floor` to the front, in order. Returns how many they are."""
    kept = 0
    for first in range(0, count, LANES):
        if any_at_least(load(scores + first), floor):
            for i in range(first, first + LANES):
                score = scores[i]
                scores[kept], weights[kept], ids[kept] = score, weights[i], ids[i]
                kept += score >= floor
    store(scores + kept, -math.inf)
    return kept


@inline
def _truncate(scores: Floats, weights: Floats, ids: Ints, count: int, wanted: float) -> int:
    """Keeps the highest scores that together have the `wanted` weight, and their ties. Returns how many that is."""
    floor = -2.0  # a rough cut first, which leaves few scores for the bisection
    while floor > -256 and _mass(scores, weights, count, floor) < wanted:
        floor *= 2
    floor = floor if floor > -256 else _LOWEST
    count = _keep_from(scores, weights, ids, count, floor)

    low, high = 0, to_bits(-floor)  # scores are at most 0, so the bits of their magnitudes are ordered as integers
    while low < high:
        middle = (low + high) // 2
        if _mass(scores, weights, count, -from_bits(middle)) >= wanted:
            high = middle
        else:
            low = middle + 1
    return _keep_from(scores, weights, ids, count, -from_bits(high))


@inline
def _keep_top(scores: Floats, weights: Floats, ids: Ints, vocab: int, top_k: int, top_p: float) -> int:
    """Top-k is top-p with a weight of 1 for every token. Returns how many tokens are left at the front."""
    for i in range(vocab):
        ids[i] = i
    count = vocab
    if top_k > 0:
        for i in range(0, count, LANES):
            store(weights + i, 1)
        count = _truncate(scores, weights, ids, count, np.float64(top_k))
    if top_p < 1:
        for i in range(0, count, LANES):
            store(weights + i, exp(load(scores + i)))
        count = _truncate(scores, weights, ids, count, top_p * _mass(scores, weights, count, _LOWEST))
    return count


@inline
def _first_of(scores: Floats, vocab: int, peak: float) -> int:
    token = 0
    while token + LANES < vocab and not any_at_least(load(scores + token), peak):
        token += LANES
    while token + 1 < vocab and scores[token] != peak:
        token += 1
    return token


@inline
def _mix(x: np.uint32) -> np.uint32:
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(MIX_FIRST))
    x = np.uint32((x ^ (x >> np.uint32(15))) * np.uint32(MIX_SECOND))
    return np.uint32(x ^ (x >> np.uint32(16)))


@inline
def _uniform(token: int, first: int, second: int) -> np.float32:
    bits = _mix(np.uint32(_mix(np.uint32(token ^ first)) + np.uint32(second)))
    return min((np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-32), np.float32(LARGEST_UNIFORM))


@inline
def _race(scores: Floats, ids: Ints, count: int, floor: float, key: Ints, bounds: Floats) -> int:
    """The token with the highest score plus noise, which is worked out only where a cheap bound lets it win.

    The noise is below -log(uniform), and a float's bits, read as an integer, are a lower bound of its logarithm.
    """
    first, second = key[0], key[1]
    for i in range(count):
        bits = np.float32(to_bits(_uniform(ids[i], first, second)))
        bounds[i] = scores[i] + np.float32(127.01 * math.log(2)) - bits * np.float32(math.log(2) / 2**23)
    store(bounds + count, -math.inf)
    winner, best = 0, np.float32(_LOWEST)
    for start in range(0, count, LANES):
        if any_at_least(load(bounds + start), best):
            for i in range(start, start + LANES):
                if bounds[i] >= best and scores[i] >= floor:
                    value = scores[i] - math.log(-math.log1p(-_uniform(ids[i], first, second)))
                    if value > best:
                        winner, best = ids[i], value
    return winner


def sample(
    task: int,
    tasks: int,
    draws: int,
    logits: Floats,
    stride: int,
    vocab: int,
    rows: Ints,
    keys: Ints,
    temperature: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    edited: int,
    edit_starts: Ints,
    edit_ids: Ints,
    bias: Floats,
    scale: Floats,
    penalty: Floats,
    masked: int,
    mask_rows: Ints,
    masks: Ints,
    scores: Floats,  # these three are [tasks, room], with room for a vector past the vocabulary
    weights: Floats,
    ids: Ints,
    room: int,
    out: Ints,
) -> None:
    """NaN counts as minus infinity, and a draw with nothing to choose from gives token 0."""
    scores, weights, ids = scores + task * room, weights + task * room, ids + task * room
    for draw in range(task * draws // tasks, (task + 1) * draws // tasks):
        raw = logits + rows[draw] * stride
        for i in range(0, vocab, LANES):
            store(scores + i, load_first(raw + i, vocab - i, -math.inf))
        if edited:
            for edit in range(edit_starts[draw], edit_starts[draw + 1]):
                biased = raw[edit_ids[edit]] + bias[edit]
                scores[edit_ids[edit]] = (biased / scale[edit] if biased > 0 else biased * scale[edit]) - penalty[edit]
        if masked and mask_rows[draw] >= 0:
            mask = masks + mask_rows[draw] * ((vocab + 31) // 32)
            for i in range(0, vocab, LANES):
                store(scores + i, keep_bits(load(scores + i), mask[i // 32] >> (i % 32), -math.inf))
        peaks = splat(-math.inf)
        for i in range(0, vocab, LANES):
            peaks = maximum(load(scores + i), peaks)
        peak = largest(peaks)

        if temperature[draw] == 0 or math.isinf(peak):
            out[draw] = _first_of(scores, vocab, peak) if peak > -math.inf else 0
            continue
        for i in range(0, vocab, LANES):
            store(scores + i, maximum((load(scores + i) - peak) / temperature[draw], -math.inf))
        count = _keep_top(scores, weights, ids, vocab, top_k[draw], top_p[draw])
        out[draw] = _race(scores, ids, count, math.log(min_p[draw]), keys + 2 * draw, weights)


def logprobs(
    task: int, logits: Floats, stride: int, vocab: int, rows: Ints, sampled: Ints, top: int, out: Floats, top_ids: Ints
) -> None:
    """A task is a draw."""
    raw, out, top_ids = logits + rows[task] * stride, out + task * (top + 1), top_ids + task * top
    peaks, best, found = splat(-math.inf), out + 1, 0
    for first in range(0, vocab, LANES):
        x = load_first(raw + first, vocab - first, -math.inf)
        peaks = maximum(x, peaks)
        if found < top or (top and any_at_least(x, best[top - 1])):
            for token in range(first, min(first + LANES, vocab)):
                if found < top or raw[token] > best[top - 1]:
                    found = min(found + 1, top)
                    place = found - 1
                    while place and raw[token] > best[place - 1]:
                        best[place], top_ids[place] = best[place - 1], top_ids[place - 1]
                        place -= 1
                    best[place], top_ids[place] = raw[token], token

    peak, mass = largest(peaks), 0.0
    for run in range(0, vocab, _RUN):
        sums = splat(0)
        for i in range(run, min(run + _RUN, vocab), LANES):
            sums = sums + exp(load_first(raw + i, vocab - i, -math.inf) - peak)
        mass += total(sums)
    out[0] = raw[sampled[task]]
    for i in range(top + 1):
        out[i] = out[i] - peak - math.log(mass)
