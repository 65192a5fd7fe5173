"""Picks each draw's token by a race of noisy scores, with no sort and no wait for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from baton.kernels import noise
from baton.kernels.cuda.logprobs import logprobs
from baton.kernels.cuda.truncation import truncation_depths
from baton.kernels.cuda.vocabulary import TILE, depths, first_best, load_tile, tile_maxima, tiles_of
from baton.kernels.interface import Draws, Sampled

MIX_FIRST, MIX_SECOND = constexpr(noise.MIX_FIRST), constexpr(noise.MIX_SECOND)
LARGEST_UNIFORM = constexpr(noise.LARGEST_UNIFORM)


@triton.jit
def _copy_allowed(
    out: tensor, logits: tensor, rows: tensor, mask_rows: tensor, masks: tensor, VOCAB: constexpr
) -> None:
    draw = tl.program_id(1)
    ids, values = load_tile(logits, tl.load(rows + draw), tl.program_id(0), VOCAB)
    if masks is not None:
        mask_row = tl.load(mask_rows + draw)
        words = tl.load(masks + mask_row * tl.cdiv(VOCAB, 32) + ids // 32, (ids < VOCAB) & (mask_row >= 0), -1)
        values = tl.where((words >> ids % 32) & 1 != 0, values, -float("inf"))
    tl.store(out + draw.to(tl.int64) * VOCAB + ids, values, ids < VOCAB)


@triton.jit
def _edit(
    logits: tensor, starts: tensor, token_ids: tensor, bias: tensor, scale: tensor, penalty: tensor, VOCAB: constexpr
) -> None:
    draw = tl.program_id(0)
    end = tl.load(starts + draw + 1)
    for start in range(tl.load(starts + draw), end, TILE):
        edits = start + tl.arange(0, TILE)
        real = edits < end
        at = logits + draw.to(tl.int64) * VOCAB + tl.load(token_ids + edits, real, 0)
        biased = tl.load(at, real, 0.0) + tl.load(bias + edits, real, 0.0)
        factor = tl.load(scale + edits, real, 1.0)
        tl.store(at, tl.where(biased > 0, biased / factor, biased * factor) - tl.load(penalty + edits, real, 0.0), real)


@triton.jit
def _mix(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST
    x = (x ^ (x >> 15)) * MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def gumbel(key: tensor, ids: tensor) -> tensor:
    """`baton.kernels.noise.gumbel`, for the two words at `key`."""
    first, second = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))  # where 1 - u would lose u's digits
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _race(
    best_scores: tensor, best_ids: tensor, logits: tensor, rows: tensor, maxima: tensor, keys: tensor,
    temperatures: tensor, min_ps: tensor, limits: tensor, VOCAB: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    """Finds the winner within one tile."""
    tile, draw = tl.program_id(0), tl.program_id(1)
    ids, values = load_tile(logits, draw if rows is None else tl.load(rows + draw), tile, VOCAB)
    temperature = tl.load(temperatures + draw)
    if temperature > 0:
        tiles = tl.arange(0, TILES)
        top = tl.max(tl.load(maxima + draw * TILES + tiles, tiles < tl.cdiv(VOCAB, TILE), -float("inf")))
        depth = depths(values, top, temperature)
        limit = tl.maximum(-tl.log(tl.load(min_ps + draw)), 0.0)
        if limits is not None:
            limit = tl.minimum(limit, tl.load(limits + draw))
        values = tl.where(depth <= limit, gumbel(keys + 2 * draw, ids) - depth, -float("inf"))
    score, winner = first_best(values, ids, VOCAB)
    tl.store(best_scores + draw * TILES + tile, score)
    tl.store(best_ids + draw * TILES + tile, winner)


@triton.jit
def _pick(token_ids: tensor, best_scores: tensor, best_ids: tensor, VOCAB: constexpr, TILES: constexpr) -> None:
    draw, tiles = tl.program_id(0), tl.arange(0, TILES)
    at, real = draw * TILES + tiles, tiles < tl.cdiv(VOCAB, TILE)
    _, winner = first_best(tl.load(best_scores + at, real, -float("inf")), tl.load(best_ids + at, real, VOCAB), VOCAB)
    tl.store(token_ids + draw, winner)


def sample(logits: Tensor, draws: Draws) -> Sampled:
    count, vocab = len(draws.rows), logits.shape[1]
    tiles, padded = tiles_of(vocab)
    edited, rows = _apply_rules(logits, draws)
    maxima = tile_maxima(edited, rows, count)
    limits = truncation_depths(edited, rows, maxima, draws) if draws.truncates else None

    best_scores, best_ids = torch.empty_like(maxima), torch.empty_like(maxima, dtype=torch.int32)
    _race[(tiles, count)](
        best_scores, best_ids, edited, rows, maxima, draws.keys, draws.temperature, draws.min_p, limits, vocab, padded
    )
    token_ids = torch.empty_like(draws.rows)
    _pick[(count,)](token_ids, best_scores, best_ids, vocab, padded, num_warps=1)
    if draws.top_logprobs is None:
        return Sampled(token_ids)
    return Sampled(token_ids, *logprobs(logits, draws.rows, token_ids, draws.top_logprobs))


def _apply_rules(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor | None]:
    """The logits after masks and edits, and each draw's row in them; None when draw i has row i."""
    if draws.edits is None and draws.masks is None:
        return logits, draws.rows
    count, vocab = len(draws.rows), logits.shape[1]
    edited = logits.new_empty((count, vocab))
    _copy_allowed[(tiles_of(vocab)[0], count)](edited, logits, draws.rows, draws.mask_rows, draws.masks, vocab)
    if edits := draws.edits:
        _edit[(count,)](edited, edits.starts, edits.token_ids, edits.bias, edits.scale, edits.penalty, vocab)
    return edited, None
