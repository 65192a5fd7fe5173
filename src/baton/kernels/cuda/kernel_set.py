"""Chooses the kernel and the tile for each call of the interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from baton.errors import StartError
from baton.kernels.cuda import attention, rowwise, sampling, tiles
from baton.kernels.cuda.matmul import matmul
from baton.kernels.interface import Batch
from baton.kernels.reference import Dense

HEAD_SIZES = (16, 32, 64, 128, 256)
INTERPRETED_GPU = tiles.Gpu(processors=8, shared_bytes=227 * 1024)


class CudaKernels:
    """With `deterministic`, no bit of a token's result depends on the other tokens in its step."""

    kv_format = "token-major"

    def __init__(self, gpu: tiles.Gpu, *, deterministic: bool) -> None:
        self._gpu, self._deterministic = gpu, deterministic
        self._splits: dict[int | None, attention.Split] = {}  # by window; the layers of a step share them

    @classmethod
    def for_device(cls, device: torch.device, head_size: int, *, deterministic: bool) -> Self:
        if head_size not in HEAD_SIZES:
            raise StartError(f"The model's head size is {head_size}; on a GPU, use a model with one of {HEAD_SIZES}.")
        if device.type != "cuda":
            return cls(INTERPRETED_GPU, deterministic=deterministic)
        found = torch.cuda.get_device_properties(device)
        if found.major < 8:
            raise StartError(f"{found.name} is too old; use a GPU of compute capability 8.0 or later, or --device cpu.")
        shared_bytes = found.shared_memory_per_block_optin  # type: ignore[attr-defined]  # missing from torch's stubs
        return cls(tiles.Gpu(found.multi_processor_count, shared_bytes), deterministic=deterministic)

    add_norm = staticmethod(rowwise.add_norm)
    rope_store = staticmethod(rowwise.rope_store)
    silu_multiply = staticmethod(rowwise.silu_multiply)
    sample = staticmethod(sampling.sample)

    @contextmanager
    def step(self, threads: int) -> Iterator[None]:
        try:
            yield
        finally:
            self._splits.clear()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Dense:
        return Dense(weight, bias)

    def embed(self, table: Dense, token_ids: Tensor) -> Tensor:
        return table.weight.index_select(0, token_ids)

    def linear(self, x: Tensor, weight: Dense) -> Tensor:
        return self._matmul(x, weight, x.dtype) if self._deterministic else functional.linear(x, *weight)

    def logits(self, x: Tensor, rows: Tensor, weight: Dense) -> Tensor:
        x = x.index_select(0, rows)
        if self._deterministic:
            return self._matmul(x, weight, torch.float32)
        if x.is_cuda and x.dtype != torch.float32:  # only cuBLAS gives the sums unrounded
            return torch.mm(x, weight.weight.T, out_dtype=torch.float32)
        return functional.linear(x, weight.weight).float()

    def attend(self, queries: Tensor, batch: Batch, pool: Tensor, layer: int, window: int | None) -> Tensor:
        out = queries.new_empty(queries.shape)
        operands = out, queries, batch, pool, layer, window
        head_bytes = pool.shape[-1] * pool.element_size()
        if self._deterministic:
            attention.attend_chunks(*operands, tiles.exact_tile(head_bytes), first=0, exact=True)
            return out
        if batch.single_count:
            tile = tiles.decode_tile(head_bytes)
            if window not in self._splits:
                goal = tiles.split_goal(self._gpu, kv_heads=pool.shape[1])
                self._splits[window] = attention.plan_split(batch, window, tile, goal)
            attention.attend_singles(*operands, tile, self._splits[window])
        if batch.longest_query > 1:
            tile = tiles.prefill_tile(self._gpu, head_bytes)
            attention.attend_chunks(*operands, tile, first=batch.single_count, exact=False)
        return out

    def _matmul(self, x: Tensor, weight: Dense, dtype: torch.dtype) -> Tensor:
        tile = tiles.matmul_tile(self._gpu, x.shape[0], weight.weight.shape[0], x.element_size())
        return matmul(x, weight.weight, weight.bias, dtype, tile)
