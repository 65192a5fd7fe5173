"""Paged attention, read in place, with one arithmetic for prefill and decode.

A row is one query head of one token. Softmax runs over spans and lanes that are fixed by absolute position, and a
position that a row does not see adds an exact zero, so a row's bits do not depend on the rows beside it.
"""

import math

from baton.kernels.cpu.language import Floats, Ints, Longs, Operands, Stored, inline
from baton.kernels.cpu.matmul import operand_row
from baton.kernels.cpu.target import LANES, TILE_COLUMNS, TILE_ROWS
from baton.kernels.cpu.vector import (
    distance,
    exp,
    interleave,
    keep,
    largest,
    load,
    local,
    local_longs,
    maximum,
    prefetch_once,
    splat,
    store,
    tile,
    total,
)

TASK_ROWS = 48  # rows that share one reading of the context
_SPAN = 256  # positions whose scores stay in the first-level cache
_LOWEST = -3e38  # finite, so that a row that has seen nothing yet subtracts no infinities

# A row's state is a vector of its highest score so far, a vector of its total weight in each lane, and its weighted
# sums of values. One more vector follows, which a tile writes when the head has an odd number of them.
_WEIGHT, _SUMS = LANES, 2 * LANES


@inline
def _begin_row(query: Floats, operand: Operands, state: Floats, head_size: int) -> None:
    for i in range(0, head_size, LANES):
        store(operand + i * TILE_ROWS, load(query + i))
    store(state, _LOWEST)
    for i in range(_WEIGHT, _SUMS + head_size + LANES, LANES):
        store(state + i, 0)


@inline
def _end_row(state: Floats, out: Operands, head_size: int) -> None:
    weight = splat(total(load(state + _WEIGHT)))
    for i in range(0, head_size, LANES):
        store(out + i * TILE_ROWS, load(state + (_SUMS + i)) / weight)


@inline
def _weigh(
    scores: Floats, count: int, start: int, stop: int, scale: float, out: Operands, state: Floats, size: int
) -> None:
    """Takes one row through one span, of whose `count` scores it sees those from `start` up to `stop`."""
    old = load(state)
    peak = old
    for i in range(0, count, LANES):
        if i < start or i + LANES > stop:
            store(scores + i, keep(load(scores + i), start - i, stop - i, -math.inf))
        peak = maximum(load(scores + i), peak)
    peak = splat(largest(peak))
    store(state, peak)
    decay = exp((old - peak) * scale)
    for i in range(_WEIGHT, _SUMS + size, LANES):
        store(state + i, load(state + i) * decay)
    weight = load(state + _WEIGHT)
    for i in range(0, count, LANES):
        share = exp((load(scores + i) - peak) * scale)
        store(out + i * TILE_ROWS, share)
        weight = weight + share
    store(state + _WEIGHT, weight)


@inline
def _copy_written(values: Stored, tokens: int, head_size: int, out: Stored) -> None:
    """Copies a strip of V with zeros after so many tokens: a weight of zero would not silence a NaN there."""
    whole = tokens - tokens % interleave(values)
    for i in range(whole * head_size):
        out[i] = values[i]
    for i in range(whole * head_size, LANES * head_size):
        out[i] = 0
    for i in range(head_size if whole < tokens else 0):
        out[whole * head_size + 2 * i] = values[whole * head_size + 2 * i]


@inline
def _fetch_keys(pool: Stored, keys: Longs, first: int, end: int, head_size: int, block_size: int) -> None:
    """Asks early for the strips from `first` up to `end`: the CPU cannot guess where the next block lies."""
    for strip in range(first, end):
        for dimension in range(0, head_size, interleave(pool)):
            prefetch_once(pool + (keys[strip] + dimension * block_size))


def attend(
    task: int,
    queries: Floats,
    out: Operands,
    positions: Ints,
    query_starts: Ints,
    table_starts: Ints,
    block_tables: Ints,
    tokens: int,
    singles: int,
    task_tokens: int,
    pool: Stored,  # at this layer
    head_stride: int,
    query_heads: int,
    kv_heads: int,
    head_size: int,
    block_size: int,
    window: int,
) -> None:
    """A task is one KV head of one of the `singles`, or of `task_tokens` of the tokens after them."""
    head, piece, group = task % kv_heads, task // kv_heads, query_heads // kv_heads
    first = piece if piece < singles else singles + (piece - singles) * task_tokens
    end = first + 1 if piece < singles else min(first + task_tokens, tokens)
    sequence, pool = min(piece, singles), pool + head * head_stride
    pair, scale, width = interleave(pool), 1 / math.sqrt(head_size), query_heads * head_size

    most_rows, state_size = (end - first) * group, _SUMS + head_size + LANES
    states, packed = local(queries, most_rows * state_size), local(out, (most_rows + TILE_ROWS) * head_size)
    scores, shares = local(queries, TILE_ROWS * _SPAN), local(out, TILE_ROWS * _SPAN)
    zeros, last_values = local(queries, TILE_COLUMNS), local(pool, LANES * head_size)
    dimensions, keys, values = local_longs(head_size // LANES), local_longs(_SPAN // LANES), local_longs(_SPAN // LANES)
    store(zeros, 0)
    store(zeros + LANES, 0)
    for strip in range(head_size // LANES):
        dimensions[strip] = strip * LANES * block_size

    while first < end:  # once for each sequence that the task's tokens belong to
        while query_starts[sequence + 1] <= first:
            sequence += 1
        count, table = min(end, query_starts[sequence + 1]) - first, block_tables + table_starts[sequence]
        rows, position = count * group, positions[first]
        for row in range(rows):
            query = queries + ((first + row // group) * width + (head * group + row % group) * head_size)
            _begin_row(query, operand_row(packed, row, head_size), states + row * state_size, head_size)

        oldest, length = max(position + 1 - window, 0), position + count
        for span in range(oldest // _SPAN * _SPAN, length, _SPAN):
            # Where in the pool each strip of the span has its keys and its values.
            for strip in range(max(oldest - span, 0) // LANES, (min(length - span, _SPAN) + LANES - 1) // LANES):
                at = span + strip * LANES
                block, offset = table[at // block_size] * kv_heads * head_stride, at % block_size
                keys[strip], values[strip] = block + offset * pair, block + (block_size + offset) * head_size
                if length - at < LANES:
                    _copy_written(pool + values[strip], length - at, head_size, last_values)
                    values[strip] = distance(pool, last_values)

            # A tile of rows sees the strips from `low` up to `high`: score them, weigh them, add up their values.
            for top in range(0, rows, TILE_ROWS):
                height, state = min(rows - top, TILE_ROWS), states + top * state_size
                low = max(position + top // group + 1 - window - span, 0) // LANES
                high = (min(position + (top + height - 1) // group + 1 - span, _SPAN) + LANES - 1) // LANES
                if low >= high:
                    continue
                for strip in range(low, high, 2):
                    if rows < TILE_ROWS:  # decoding, which is bound by memory
                        upcoming = strip + 2 if strip > low else low
                        _fetch_keys(pool, keys, upcoming, min(strip + 4, high), head_size, block_size)
                    steps = (keys[min(strip + 1, high - 1)] - keys[strip], block_size * pair)
                    tile(
                        height,
                        packed + top * head_size,
                        pool + keys[strip],
                        (dimensions, head_size // LANES),
                        steps,
                        (zeros, 0),
                        (scores + (strip - low) * LANES, _SPAN),
                        (pool + values[strip], LANES * pair),  # the values come from memory meanwhile
                    )
                for row in range(height):
                    stop = position + (top + row) // group + 1 - span - low * LANES
                    _weigh(
                        scores + row * _SPAN,
                        (high - low) * LANES,
                        stop - window,
                        stop,
                        scale,
                        shares + row * LANES,
                        state + row * state_size,
                        head_size,
                    )
                for i in range(0, head_size, TILE_COLUMNS):
                    sums = (state + (_SUMS + i), state_size)
                    steps = (LANES * pair if i + LANES < head_size else 0, head_size * pair)
                    tile(height, shares, pool + i * pair, (values + low, high - low), steps, sums, sums, (pool, 0))

        for row in range(rows):
            token, column = first + row // group, (head * group + row % group) * head_size
            _end_row(states + row * state_size, operand_row(out, token, width) + column * TILE_ROWS, head_size)
        first += count
