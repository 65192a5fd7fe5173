"""Memory for packed weights and for activations."""

import mmap
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu.target import LANES, TILE_COLUMNS, TILE_ROWS

_SLAB_BYTES = 64 << 20
_CACHE_LINE = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _pages(size: int) -> NDArray[np.uint8]:
    """Zeros that take no memory until they are written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # streaming is faster from huge pages, but not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class PackedMatrix(NamedTuple):
    panels: int  # the address of [panel, term or pair, TILE_COLUMNS, 1 or 2]
    bias: int  # the address of [panels * TILE_COLUMNS] float32
    columns: int
    terms: int
    memory: tuple[Tensor, Tensor]


class WeightArena:
    """Packs matrices back to back, since most are too small to get huge pages of their own."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._free = np.empty(0, np.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        columns, terms = weight.shape
        width, depth = round_up(columns, TILE_COLUMNS), round_up(terms, LANES)
        pair = 2 if self._dtype == torch.bfloat16 else 1
        panels = self._take(width * depth * self._dtype.itemsize).view(self._dtype)
        panels = panels.view(-1, depth // pair, TILE_COLUMNS, pair)

        whole = torch.int32 if pair == 2 else self._dtype  # a pair moves faster as one word
        group = max((1 << 20) // (TILE_COLUMNS * depth), 1)  # padding copies, so it takes a few panels at a time
        for source, target in zip(torch.split(weight, group * TILE_COLUMNS), torch.split(panels, group), strict=True):
            padded = torch.zeros(len(target) * TILE_COLUMNS, depth, dtype=self._dtype)
            padded[: len(source), :terms] = source
            target.view(whole)[..., 0] = padded.view(whole).view(len(target), TILE_COLUMNS, -1).transpose(1, 2)

        padded_bias = torch.zeros(width, dtype=torch.float32)
        if bias is not None:
            padded_bias[:columns] = bias
        return PackedMatrix(panels.data_ptr(), padded_bias.data_ptr(), columns, terms, (panels, padded_bias))

    def _take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = _pages(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[round_up(size, _CACHE_LINE) :]
        return torch.from_numpy(taken)


class Rows(NamedTuple):
    """An activation: float32 rows, or the operands of a product (see `matmul`)."""

    address: int
    tokens: int
    width: int
    stride: int  # the width with its padding
    memory: NDArray[np.uint8]


class Buffer:
    """Room for one kernel's result, which its next call overwrites."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._address = 0

    def rows(self, tokens: int, width: int, multiple: int) -> Rows:
        stride = round_up(width, multiple)
        size = 4 * round_up(tokens, TILE_ROWS) * stride
        if size > len(self._memory):
            self._memory = _pages(2 * size)
            self._address = self._memory.ctypes.data
        return Rows(self._address, tokens, width, stride, self._memory)
