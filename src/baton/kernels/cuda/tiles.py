"""Tile sizes and launch options. They come from `benchmarks.gpu_tiles` on an H100; the kernel report checks the fit."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Gpu:
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most shared memory that one program may have

    @property
    def roomy(self) -> bool:
        """Hopper and Blackwell's data-centre chips. The others get tiles that fit in 99 KiB."""
        return self.shared_bytes >= 200 * 1024


class AttentionTile(NamedTuple):
    rows: int  # query tokens times the query heads of one KV head
    keys: int
    warps: int
    stages: int


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def decode_tile(head_bytes: int) -> AttentionTile:
    return AttentionTile(16, 128, 4, 2) if head_bytes <= 256 else AttentionTile(16, 32, 4, 2)


def prefill_tile(gpu: Gpu, head_bytes: int) -> AttentionTile:
    if head_bytes > 256:
        return AttentionTile(32, 32, 4, 2)
    return AttentionTile(64, 64, 4, 2) if gpu.roomy else AttentionTile(128, 32, 8, 3)


def exact_tile(head_bytes: int) -> AttentionTile:
    """One tile for prefill and decode, since the order of every sum follows from it."""
    return AttentionTile(64, 64, 4, 2) if head_bytes <= 256 else AttentionTile(32, 32, 4, 2)


def split_goal(gpu: Gpu, kv_heads: int) -> int:
    """Into how many parts, over all sequences, a decode step's contexts are cut so that they fill the GPU."""
    return min(max(2 * gpu.processors // kv_heads, 1), 128)  # merging more would not fit in registers


def matmul_tile(gpu: Gpu, rows: int, columns: int, element_bytes: int) -> MatmulTile:
    """Every tile has at least 64 rows, so all use the same tensor-core instruction and give the same bits."""
    if element_bytes > 2:
        return MatmulTile(64, 64, 32, 4, 2)
    if not gpu.roomy:
        return MatmulTile(64, 64, 64, 4, 4) if rows <= 128 else MatmulTile(128, 128, 64, 8, 3)
    if rows <= 64:
        return MatmulTile(64, 32, 128, 4, 6) if columns <= 32 * gpu.processors else MatmulTile(64, 64, 128, 4, 4)
    if rows <= 256:
        return MatmulTile(64, 128, 128, 4, 4) if columns <= 64 * gpu.processors else MatmulTile(128, 128, 64, 8, 5)
    return MatmulTile(128, 256, 64, 8, 3)
