"""What the sampling kernels share: rows of logits, read in tiles."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

TILE = constexpr(1024)


def tiles_of(vocab: int) -> tuple[int, int]:
    """The number of tiles in a row, and that number padded to a power of two."""
    tiles = -(-vocab // int(TILE))
    return tiles, 1 << (tiles - 1).bit_length()


@triton.jit
def load_tile(logits: tensor, row: tensor, tile: tensor, VOCAB: constexpr) -> tuple[tensor, tensor]:
    ids = tile * TILE + tl.arange(0, TILE)
    return ids, tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, -float("inf"))


@triton.jit
def depths(logits: tensor, top: tensor, temperature: tensor) -> tensor:
    """How far below the best score each score lies. A token's weight is exp(-depth)."""
    return (top - logits) / temperature


@triton.jit
def first_best(values: tensor, ids: tensor, COUNT: constexpr) -> tuple[tensor, tensor]:
    """The highest value and the lowest id that has it. The id is below COUNT even when all values are NaN."""
    best = tl.max(values)
    return best, tl.minimum(tl.min(tl.where(values == best, ids, COUNT)), COUNT - 1)


@triton.jit
def _tile_maxima(
    maxima: tensor, sums: tensor, logits: tensor, rows: tensor, VOCAB: constexpr, TILES: constexpr
) -> None:
    tile, draw = tl.program_id(0), tl.program_id(1)
    _, values = load_tile(logits, draw if rows is None else tl.load(rows + draw), tile, VOCAB)
    top = tl.max(values)
    tl.store(maxima + draw * TILES + tile, top)
    if sums is not None:
        tl.store(sums + draw * TILES + tile, tl.sum(tl.where(values > -float("inf"), tl.exp(values - top), 0.0)))


def tile_maxima(logits: Tensor, rows: Tensor | None, count: int, sums: Tensor | None = None) -> Tensor:
    """[draws, padded tiles]. `sums`, of the same shape, gets each tile's sum of exp(logit - its maximum)."""
    tiles, padded = tiles_of(logits.shape[1])
    maxima = logits.new_empty((count, padded))
    _tile_maxima[(tiles, count)](maxima, sums, logits, rows, logits.shape[1], padded, num_warps=2)
    return maxima
