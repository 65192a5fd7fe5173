"""The logprobs of the sampled token and of the likeliest ones."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from baton.kernels.cuda.vocabulary import TILE, first_best, load_tile, tile_maxima, tiles_of


@triton.jit
def _after(values: tensor, ids: tensor, last: tensor, last_id: tensor) -> tensor:
    """Hides the tokens that rank no lower than the last one listed."""
    return tl.where((values < last) | ((values == last) & (ids > last_id)), values, -float("inf"))


@triton.jit(do_not_specialize=["wanted"])
def _logprobs(
    out: tensor, top_ids: tensor, logits: tensor, rows: tensor, token_ids: tensor, maxima: tensor, sums: tensor,
    wanted: tensor, VOCAB: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    draw, tiles = tl.program_id(0), tl.arange(0, TILES)
    row, real = tl.load(rows + draw), tiles < tl.cdiv(VOCAB, TILE)
    tops = tl.load(maxima + draw * TILES + tiles, real, -float("inf"))
    top = tl.max(tops)
    log_total = tl.log(tl.sum(tl.load(sums + draw * TILES + tiles, real, 0.0) * tl.exp(tops - top)))
    out += draw * (wanted + 1)
    tl.store(out, tl.load(logits + row.to(tl.int64) * VOCAB + tl.load(token_ids + draw)) - top - log_total)

    # `tops` holds each tile's best token that is not yet listed, so each round reads one tile.
    last, last_id = tl.full([], float("inf"), tl.float32), tl.full([], -1, tl.int32)
    for rank in range(wanted):
        best, tile = first_best(tops, tiles, TILES)
        ids, values = load_tile(logits, row, tile, VOCAB)
        _, last_id = first_best(_after(values, ids, last, last_id), ids, VOCAB)
        last = best
        tops = tl.where(tiles == tile, tl.max(_after(values, ids, last, last_id)), tops)
        tl.store(out + 1 + rank, best - top - log_total)
        tl.store(top_ids + draw * wanted + rank, last_id)


def logprobs(logits: Tensor, rows: Tensor, token_ids: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    """`Sampled.logprobs` and `Sampled.top_ids`."""
    count, vocab = len(rows), logits.shape[1]
    padded = tiles_of(vocab)[1]
    sums = logits.new_empty((count, padded))
    maxima = tile_maxima(logits, rows, count, sums)
    out, top_ids = logits.new_empty((count, 1 + wanted)), rows.new_empty((count, wanted))
    _logprobs[(count,)](out, top_ids, logits, rows, token_ids, maxima, sums, wanted, vocab, padded)
    return out, top_ids
