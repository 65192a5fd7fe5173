"""The fused kernels between the matmuls. Each reads its input once and treats every token alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from baton.kernels.cuda.chaining import await_predecessor, chained
from baton.kernels.interface import Batch, HeadNorms, Rope


@chained
@triton.jit
def _add_norm(
    out: tensor, residual: tensor, update: tensor, weight: tensor, eps: tensor, WIDTH: constexpr, PADDED: constexpr
) -> None:
    await_predecessor()
    columns = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gain = tl.load(weight + columns, real).to(tl.float32)
    x = tl.load(residual + at, real, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, real, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, real)
    x = x.to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, real)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, width = residual.shape
    out, padded = torch.empty_like(residual), 1 << (width - 1).bit_length()
    _add_norm[(tokens,)](out, residual, update, weight, eps, width, padded, num_warps=min(max(padded // 512, 1), 16))
    return out


@triton.jit
def _rotated(
    at: tensor, real: tensor, cos: tensor, sin: tensor, norm: tensor, eps: tensor, HALF: constexpr
) -> tuple[tensor, tensor]:
    """The two halves of some heads, normed if there is a weight, and rotated. `at` is [heads, HALF]."""
    first, second = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + HALF, real, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        gain_at = norm + tl.arange(0, HALF)[None, :]
        first = first * scale * tl.load(gain_at).to(tl.float32)
        second = second * scale * tl.load(gain_at + HALF).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@chained
@triton.jit(do_not_specialize=["layer"])
def _rope_store(
    qkv: tensor, pool: tensor, positions: tensor, slots: tensor, cos_table: tensor, sin_table: tensor,
    query_norm: tensor, key_norm: tensor, eps: tensor, layer: tensor, KV_HEADS: constexpr, GROUP: constexpr,
    PADDED_GROUP: constexpr, LAYERS: constexpr, BLOCK: constexpr, HEAD: constexpr,
) -> None:  # fmt: skip
    await_predecessor()
    HALF: constexpr = HEAD // 2
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row = qkv + token.to(tl.int64) * ((GROUP + 2) * KV_HEADS * HEAD)
    half, members = tl.arange(0, HALF)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
    angles = tl.load(positions + token) * HALF + half
    slot = tl.load(slots + token)
    cos, sin = tl.load(cos_table + angles), tl.load(sin_table + angles)

    q_at, k_at = row + (kv_head * GROUP + members) * HEAD + half, row + (KV_HEADS * GROUP + kv_head) * HEAD
    q_first, q_second = _rotated(q_at, members < GROUP, cos, sin, query_norm, eps, HALF)
    k_first, k_second = _rotated(k_at + half, half < HALF, cos, sin, key_norm, eps, HALF)
    value = tl.load(k_at + KV_HEADS * HEAD + tl.arange(0, HEAD))

    page = ((slot // BLOCK).to(tl.int64) * KV_HEADS + kv_head) * LAYERS + layer
    home = pool + (page * 2 * BLOCK + slot % BLOCK) * HEAD
    tl.store(q_at, q_first, members < GROUP)
    tl.store(q_at + HALF, q_second, members < GROUP)
    tl.store(home + half, k_first)
    tl.store(home + HALF + half, k_second)
    tl.store(home + BLOCK * HEAD + tl.arange(0, HEAD), value)


def rope_store(qkv: Tensor, batch: Batch, pool: Tensor, layer: int, rope: Rope, norms: HeadNorms | None) -> Tensor:
    """Rotates the queries where they are, and returns a view of them."""
    _, kv_heads, layers, _, block_size, head_size = pool.shape
    tokens, width = qkv.shape
    group = width // (kv_heads * head_size) - 2
    query_norm, key_norm, eps = (norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)
    _rope_store[(tokens * kv_heads,)](
        qkv, pool, batch.positions, batch.slots, rope.cos, rope.sin, query_norm, key_norm, eps, layer,
        kv_heads, group, 1 << (group - 1).bit_length(), layers, block_size, head_size, num_warps=1,
    )  # fmt: skip
    return qkv[:, : kv_heads * group * head_size]


@chained
@triton.jit
def _silu_multiply(out: tensor, gate_up: tensor, WIDTH: constexpr, TILE: constexpr) -> None:
    await_predecessor()
    TILES: constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    at, real = gate_up + row * (2 * WIDTH) + columns, columns < WIDTH
    gate, up = tl.load(at, real, 0.0).to(tl.float32), tl.load(at + WIDTH, real, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, real)


def silu_multiply(gate_up: Tensor) -> Tensor:
    tokens, width, tile = gate_up.shape[0], gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty((tokens, width))
    _silu_multiply[(tokens * -(-width // tile),)](out, gate_up, width, tile)
    return out
