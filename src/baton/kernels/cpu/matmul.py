"""Products with packed weights.

Weights are [panel, term, TILE_COLUMNS] with terms interleaved, in the order that a tile reads them. Operands are
[tile, strip, TILE_ROWS, LANES], so that a tile reads them in order too. Both are padded with zeros to whole strips.
"""

from baton.kernels.cpu.language import Floats, Ints, Operands, Stored, inline
from baton.kernels.cpu.target import LANES, TILE_COLUMNS, TILE_ROWS
from baton.kernels.cpu.vector import interleave, load, local, local_longs, store, tile

BLOCK_ROWS = 96  # enough to hide the reading of weights from memory
_BLOCK_OPERANDS = 64 * 1024  # so many stay in the second-level cache while the weights pass by
_PREFETCH_ELEMENTS = 4096


@inline
def operand_row(operands: Operands, row: int, depth: int) -> Operands:
    """The strip that starts with term `i` of this row lies `i * TILE_ROWS` further on."""
    return operands + (row // TILE_ROWS * TILE_ROWS * depth + row % TILE_ROWS * LANES)


def linear(
    task: int, x: Operands, weights: Stored, bias: Floats, out: Floats, rows: int, depth: int, panels: int, shares: int
) -> None:
    """A task is one block of rows and one of so many shares of the panels."""
    block, share = task // shares, task % shares
    x, out = x + block * BLOCK_ROWS * depth, out + block * BLOCK_ROWS * panels * TILE_COLUMNS
    rows, stride = min(rows - block * BLOCK_ROWS, BLOCK_ROWS), panels * TILE_COLUMNS
    tiles, step = (rows + TILE_ROWS - 1) // TILE_ROWS, TILE_COLUMNS * interleave(weights)

    slabs = (rows * depth + _BLOCK_OPERANDS - 1) // _BLOCK_OPERANDS
    slab_strips = (depth // LANES + slabs - 1) // slabs
    strips = local_longs(slab_strips)
    for strip in range(slab_strips):
        strips[strip] = strip * LANES * TILE_COLUMNS

    for slab in range(slabs):
        term = slab * slab_strips * LANES
        count = min(slab_strips, (depth - term) // LANES)
        for panel in range(share * panels // shares, (share + 1) * panels // shares):
            source, column = weights + (panel * depth + term) * TILE_COLUMNS, panel * TILE_COLUMNS
            for index in range(tiles):
                row = index * TILE_ROWS
                target = (out + (row * stride + column), stride)
                start = target if slab else (bias + column, 0)
                # Several tiles each fetch a part of the next panel, so that memory works while all of them do.
                ahead = (source + (depth + index * count * LANES // tiles) * TILE_COLUMNS, (step + tiles - 1) // tiles)
                if tiles == 1:
                    ahead = (source + _PREFETCH_ELEMENTS, step)
                operands = x + (row * depth + term * TILE_ROWS)
                height = min(rows - row, TILE_ROWS)
                tile(height, operands, source, (strips, count), (step // 2, step), start, target, ahead)


def embed(task: int, table: Stored, token_ids: Ints, out: Floats, depth: int) -> None:
    """A token's embedding is a column of the packed table, which the output head can therefore share."""
    token, pair = token_ids[task], interleave(table)
    column = table + (token // TILE_COLUMNS * depth * TILE_COLUMNS + token % TILE_COLUMNS * pair)
    strip = local(table, LANES)
    for first in range(0, depth, LANES):
        for lane in range(LANES):
            strip[lane] = column[(first + lane - lane % pair) * TILE_COLUMNS + lane % pair]
        store(out + (task * depth + first), load(strip))


def select_rows(task: int, x: Operands, rows: Ints, out: Operands, depth: int) -> None:
    source, target = operand_row(x, rows[task], depth), operand_row(out, task, depth)
    for i in range(0, depth, LANES):
        store(target + i * TILE_ROWS, load(source + i * TILE_ROWS))
