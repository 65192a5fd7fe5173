"""Top-k and top-p as one limit on depth for each draw, found by bisection among a short list of candidates."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from baton.kernels.cuda.vocabulary import TILE, depths
from baton.kernels.interface import Draws

SWEEP = constexpr(4096)  # logits read at a time
PROBE = constexpr(2048)  # candidates read at a time
INFINITY_BITS = constexpr(0x7F800000)


@triton.jit
def _weight_within(candidates: tensor, count: tensor, limit: tensor, BY_MASS: constexpr) -> tensor:
    """The mass, or the number, of the candidates no deeper than `limit`."""
    total = tl.zeros([PROBE], tl.float32)
    for start in range(0, count, PROBE):
        at = start + tl.arange(0, PROBE)
        depth = tl.load(candidates + at, at < count, float("nan"))
        total += tl.where(depth <= limit, tl.exp(-depth) if BY_MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _depth_that_holds(candidates: tensor, count: tensor, goal: tensor, BY_MASS: constexpr) -> tensor:
    """The least limit within which the weight reaches `goal`. Floats from 0 up are ordered as their bits are."""
    low, high = tl.full([], 0, tl.int32), tl.full([], INFINITY_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        reached = _weight_within(candidates, count, middle.to(tl.float32, bitcast=True), BY_MASS) >= goal
        low, high = tl.where(reached, low, middle + 1), tl.where(reached, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _truncate(
    limits: tensor, scratch: tensor, logits: tensor, rows: tensor, maxima: tensor, temperatures: tensor, top_ks: tensor,
    top_ps: tensor, VOCAB: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    draw = tl.program_id(0)
    temperature, top_k, top_p = tl.load(temperatures + draw), tl.load(top_ks + draw), tl.load(top_ps + draw)
    limit = tl.full([], float("inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
        row = logits + (draw if rows is None else tl.load(rows + draw)).to(tl.int64) * VOCAB
        candidates = scratch + draw.to(tl.int64) * VOCAB
        tiles = tl.arange(0, TILES)
        tops = tl.load(maxima + draw * TILES + tiles, tiles < tl.cdiv(VOCAB, TILE), -float("inf"))
        top = tl.max(tops)
        if top_k > 0:  # the k best tiles alone hold k tokens as good as the last of their maxima
            tl.store(candidates + tiles, depths(tops, top, temperature), tiles < tl.cdiv(VOCAB, TILE))
            tl.debug_barrier()
            limit = _depth_that_holds(candidates, tl.cdiv(VOCAB, TILE), top_k.to(tl.float32), False)
            tl.debug_barrier()
        else:  # all deeper tokens together have less mass than top-p leaves out
            limit = tl.log(VOCAB / (1 - top_p))

        count, masses = tl.full([], 0, tl.int32), tl.zeros([SWEEP], tl.float32)
        for start in range(0, VOCAB, SWEEP):
            ids = start + tl.arange(0, SWEEP)
            depth = depths(tl.load(row + ids, ids < VOCAB, -float("inf")), top, temperature)
            masses += tl.exp(-depth)
            kept = ((depth <= limit) & (depth < float("inf"))).to(tl.int32)
            tl.store(candidates + count + tl.cumsum(kept, 0) - 1, depth, kept != 0)
            count += tl.sum(kept)
        mass = tl.sum(masses)
        tl.debug_barrier()  # threads now read what other threads stored

        if top_k > 0:
            limit = _depth_that_holds(candidates, count, top_k.to(tl.float32), False)
            mass = _weight_within(candidates, count, limit, True)
        if top_p < 1:
            limit = tl.minimum(limit, _depth_that_holds(candidates, count, top_p * mass, True))
    tl.store(limits + draw, limit)


def truncation_depths(logits: Tensor, rows: Tensor | None, maxima: Tensor, draws: Draws) -> Tensor:
    """[draws]: the depth of the last token that top-k and top-p keep."""
    (count, padded), vocab = maxima.shape, logits.shape[1]
    limits, scratch = logits.new_empty(count), logits.new_empty((count, vocab))
    _truncate[(count,)](
        limits, scratch, logits, rows, maxima, draws.temperature, draws.top_k, draws.top_p, vocab, padded, num_warps=16
    )
    return limits
