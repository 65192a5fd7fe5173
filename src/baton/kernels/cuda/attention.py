"""Paged attention. A program takes one KV head, all its query heads, and a run of one sequence's tokens."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from baton.kernels.cuda.chaining import await_predecessor, chained
from baton.kernels.cuda.tiles import AttentionTile
from baton.kernels.interface import Batch

LOG2_E = constexpr(1.4426950408889634)
NO_WINDOW = 2**30
NOTHING_YET = constexpr(-1e30)  # a running maximum; being finite, it makes a fully masked tile change no bit

State = tuple[tensor, tensor, tensor]  # for each row: the highest score, the sum of weights, the weighted values


class Split(NamedTuple):
    """How the contexts of a step's one-token sequences are cut into parts, each for a program of its own."""

    owners: Tensor  # [sequences + goal] each part's sequence, or -1
    firsts: Tensor  # [sequences + 1] each sequence's first part
    goal: int  # no sequence has more parts than this


@triton.jit
def _accumulate(
    state: "State", q: tensor, positions: tensor, pages: tensor, table: tensor, begin: tensor, end: tensor,
    length: tensor, window: tensor, BLOCK_STRIDE: constexpr, BLOCK: constexpr, HEAD: constexpr, KEYS: constexpr,
    MASKED: constexpr,
) -> "State":  # fmt: skip
    """Online softmax over the keys in [begin, end). Scores are in base 2."""
    top, total, out = state
    scale: constexpr = LOG2_E / HEAD**0.5
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Slots past the end may hold NaN, which a zero weight would not stop. The last real one is read instead.
        slots = tl.minimum(keys, length - 1) if MASKED else keys
        blocks = tl.load(table + (start if KEYS <= BLOCK else slots) // BLOCK)
        rows = blocks.to(tl.int64) * BLOCK_STRIDE + slots % BLOCK * HEAD
        k_at = pages + rows[:, None] + tl.arange(0, HEAD)[None, :]
        k = tl.load(k_at)
        v = tl.load(k_at + BLOCK * HEAD)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            seen = (keys[None, :] <= positions[:, None]) & (keys[None, :] > positions[:, None] - window)
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        fade = tl.exp2(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
        top = new_top
    return top, total, out


@triton.jit
def _empty_state(ROWS: constexpr, HEAD: constexpr) -> "State":
    return tl.full([ROWS], NOTHING_YET, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD], tl.float32)


@chained
@triton.jit(do_not_specialize=["layer", "first", "count"])
def _prefill_attention(
    out_ptr: tensor, q_ptr: tensor, pool: tensor, query_starts: tensor, context_lengths: tensor, table_starts: tensor,
    block_tables: tensor, layer: tensor, window: tensor, first: tensor, count: tensor, Q_STRIDE: constexpr,
    KV_HEADS: constexpr, GROUP: constexpr, LAYERS: constexpr, BLOCK: constexpr, HEAD: constexpr, ROWS: constexpr,
    KEYS: constexpr, MASK_ALL: constexpr,
) -> None:  # fmt: skip
    """Serves the sequences in [first, count). Key tiles start at absolute positions, whatever the chunk."""
    await_predecessor()
    TOKENS: constexpr = ROWS // GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    # Sequence s owns the tiles from query_starts[s] // TOKENS + s on. Late tiles are the slow ones, so they go first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS + tl.load(query_starts + first) // TOKENS + first
    sequence, beyond = first, count
    while sequence + 1 < beyond:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    query_start, query_end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    token = query_start + (tile - query_start // TOKENS - sequence) * TOKENS
    if token >= query_end:
        return

    rows = tl.arange(0, ROWS)
    tokens = token + rows // GROUP
    real = (rows < TOKENS * GROUP) & (tokens < query_end)
    columns = ((kv_head * GROUP + rows % GROUP) * HEAD)[:, None] + tl.arange(0, HEAD)[None, :]
    q = tl.load(q_ptr + tokens.to(tl.int64)[:, None] * Q_STRIDE + columns, real[:, None], 0.0)

    length = tl.load(context_lengths + sequence)
    position = length - (query_end - token)
    positions = position + rows // GROUP
    table = block_tables + tl.load(table_starts + sequence)
    pages = pool + (kv_head * LAYERS + layer) * (2 * BLOCK * HEAD)
    stride: constexpr = KV_HEADS * LAYERS * 2 * BLOCK * HEAD
    state = _empty_state(ROWS, HEAD)
    if MASK_ALL:
        edge = tl.maximum(position + 1 - window, 0) // KEYS * KEYS
    else:
        edge = (position + 1) // KEYS * KEYS  # every row sees every key before this
        state = _accumulate(
            state, q, positions, pages, table, 0, edge, length, window, stride, BLOCK, HEAD, KEYS, False
        )
    end = tl.minimum(position + TOKENS, length)
    _, total, out = _accumulate(
        state, q, positions, pages, table, edge, end, length, window, stride, BLOCK, HEAD, KEYS, True
    )
    out_at = out_ptr + tokens.to(tl.int64)[:, None] * (KV_HEADS * GROUP * HEAD) + columns
    tl.store(out_at, out / total[:, None], real[:, None])


@triton.jit
def _visible_tiles(length: tensor, window: tensor, KEYS: constexpr) -> tuple[tensor, tensor]:
    """The first key tile that a sequence's last token sees, and how many it sees."""
    first = tl.maximum(length - window, 0) // KEYS
    return first, tl.cdiv(length, KEYS) - first


@triton.jit(do_not_specialize=["count"])
def _plan_split(
    owners: tensor, firsts: tensor, context_lengths: tensor, window: tensor, count: tensor, GOAL: constexpr,
    KEYS: constexpr, SEQUENCES: constexpr,
) -> None:  # fmt: skip
    """Program p finds the sequence of part p. A sequence's number of parts goes by its share of all the keys."""
    part = tl.program_id(0)
    sequences = tl.arange(0, SEQUENCES)
    _, tiles = _visible_tiles(tl.load(context_lengths + sequences, sequences < count, 0), window, KEYS)
    parts = tl.cdiv(tiles, tl.cdiv(tl.sum(tiles), GOAL))
    ends = tl.cumsum(parts, 0)
    owner = tl.sum((ends <= part).to(tl.int32))
    tl.store(owners + part, tl.where(owner < count, owner, -1))
    if part == 0:
        tl.store(firsts, 0)
        tl.store(firsts + 1 + sequences, ends, sequences < count)


@chained
@triton.jit(do_not_specialize=["layer"])
def _decode_attention(
    out_ptr: tensor, partials: tensor, q_ptr: tensor, pool: tensor, owners: tensor, firsts: tensor,
    context_lengths: tensor, table_starts: tensor, block_tables: tensor, layer: tensor, window: tensor,
    Q_STRIDE: constexpr, KV_HEADS: constexpr, GROUP: constexpr, LAYERS: constexpr, BLOCK: constexpr, HEAD: constexpr,
    ROWS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Serves one part of a one-token sequence. Such sequences come first, so the token's row is the sequence's."""
    await_predecessor()
    kv_head, part = tl.program_id(0), tl.program_id(1)
    sequence = tl.load(owners + part)
    if sequence < 0:
        return
    first = tl.load(firsts + sequence)
    parts = tl.load(firsts + sequence + 1) - first
    length = tl.load(context_lengths + sequence)
    table = block_tables + tl.load(table_starts + sequence)
    first_tile, tiles = _visible_tiles(length, window, KEYS)
    begin = (first_tile + tiles * (part - first) // parts) * KEYS
    end = (first_tile + tiles * (part - first + 1) // parts) * KEYS

    rows, dims = tl.arange(0, ROWS), tl.arange(0, HEAD)[None, :]
    heads, real = kv_head * GROUP + rows, rows < GROUP
    q = tl.load(q_ptr + sequence * Q_STRIDE + heads[:, None] * HEAD + dims, real[:, None], 0.0)
    pages = pool + (kv_head * LAYERS + layer) * (2 * BLOCK * HEAD)
    stride: constexpr = KV_HEADS * LAYERS * 2 * BLOCK * HEAD
    positions = tl.zeros([ROWS], tl.int32) + (length - 1)
    state = _empty_state(ROWS, HEAD)
    top, total, out = _accumulate(
        state, q, positions, pages, table, begin, end, length, window, stride, BLOCK, HEAD, KEYS, True
    )
    out /= total[:, None]
    if parts == 1:
        tl.store(out_ptr + (sequence * KV_HEADS * GROUP + heads[:, None]) * HEAD + dims, out, real[:, None])
    else:
        partial = partials + (part * KV_HEADS * GROUP + heads) * (HEAD + 16)
        tl.store(partial[:, None] + dims, out, real[:, None])
        tl.store(partial + HEAD, top + tl.log2(total), real)


@chained
@triton.jit
def _merge_parts(
    out_ptr: tensor, partials: tensor, firsts: tensor, HEADS: constexpr, HEAD: constexpr, PARTS: constexpr
) -> None:
    """Averages the parts' results, each weighted by its share of the softmax's sum."""
    await_predecessor()
    sequence = tl.program_id(0)
    first, beyond = tl.load(firsts + sequence), tl.load(firsts + sequence + 1)
    if beyond - first == 1:
        return
    head, parts, dims = tl.program_id(1), first + tl.arange(0, PARTS), tl.arange(0, HEAD)
    partial = partials + (parts * HEADS + head) * (HEAD + 16)
    log_totals = tl.load(partial + HEAD, parts < beyond, -float("inf"))
    outs = tl.load(partial[:, None] + dims[None, :], (parts < beyond)[:, None], 0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    tl.store(out_ptr + (sequence * HEADS + head) * HEAD + dims, tl.sum(outs * weights[:, None], 0) / tl.sum(weights))


def attend_chunks(
    out: Tensor, queries: Tensor, batch: Batch, pool: Tensor, layer: int, window: int | None,
    tile: AttentionTile, *, first: int, exact: bool,
) -> None:  # fmt: skip
    """Attention for the sequences from `first` on. With `exact`, all keys go through the same instructions."""
    shape = _shape(queries, pool, tile)
    count, tokens = len(batch.context_lengths), shape["ROWS"] // shape["GROUP"]
    tiles = len(queries) // tokens + count - (first // tokens + first)
    _prefill_attention[(tiles * shape["KV_HEADS"],)](
        out, queries, pool, batch.query_starts, batch.context_lengths, batch.table_starts, batch.block_tables,
        layer, window or NO_WINDOW, first, count, MASK_ALL=exact or window is not None, **shape,
    )  # fmt: skip


def plan_split(batch: Batch, window: int | None, tile: AttentionTile, goal: int) -> Split:
    """Made on the device, so that a graph's replay follows the lengths of its own step."""
    count = batch.single_count
    split = Split(batch.positions.new_empty(count + goal), batch.positions.new_empty(count + 1), goal)
    _plan_split[(count + goal,)](
        split.owners, split.firsts, batch.context_lengths, window or NO_WINDOW, count,
        GOAL=goal, KEYS=tile.keys, SEQUENCES=max(triton.next_power_of_2(count), 512),
    )  # fmt: skip
    return split


def attend_singles(
    out: Tensor, queries: Tensor, batch: Batch, pool: Tensor, layer: int, window: int | None,
    tile: AttentionTile, split: Split,
) -> None:  # fmt: skip
    shape = _shape(queries, pool, tile)
    heads, head_size = shape["KV_HEADS"] * shape["GROUP"], shape["HEAD"]
    # Each part's output, then the log of its softmax's sum, padded to keep the next one aligned.
    partials = queries.new_empty((len(split.owners), heads, head_size + 16), dtype=torch.float32)
    _decode_attention[(shape["KV_HEADS"], len(split.owners))](
        out, partials, queries, pool, split.owners, split.firsts,
        batch.context_lengths, batch.table_starts, batch.block_tables, layer, window or NO_WINDOW, **shape,
    )  # fmt: skip
    _merge_parts[(batch.single_count, heads)](
        out, partials, split.firsts, HEADS=heads, HEAD=head_size, PARTS=triton.next_power_of_2(split.goal)
    )


def _shape(queries: Tensor, pool: Tensor, tile: AttentionTile) -> dict[str, Any]:
    _, kv_heads, layers, _, block_size, head_size = pool.shape
    group = queries.shape[1] // (kv_heads * head_size)
    return {
        "Q_STRIDE": queries.stride(0),
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "LAYERS": layers,
        "BLOCK": block_size,
        "HEAD": head_size,
        "ROWS": max(tile.rows, 1 << (group - 1).bit_length()),
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
