"""Decides how many blocks a worker's pool gets."""

from pathlib import Path

import psutil

from baton.errors import StartError

GIB = 2**30
LARGEST_DEFAULT_CPU_POOL = 4 * GIB
# What a worker takes on a GPU that torch does not count: the CUDA context, loaded kernels, graphs and UCX's buffers.
DRIVER_BYTES = GIB


def gpu_pool_blocks(
    *, total: int, free: int, peak: int, held: int, utilization: float, block_bytes: int, wanted: int | None
) -> int:
    """`peak` is the most that torch reserved in the worst step; `free` was read while it reserved `held`."""
    blocks = wanted or int(total * utilization - peak - DRIVER_BYTES) // block_bytes - 1
    if blocks < 1:
        raise StartError(
            f"The model and its largest step take {_gib(peak + DRIVER_BYTES)} of the {_gib(total * utilization)} that "
            "this worker may use; raise --gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs."
        )
    room = free - (peak - held)
    if (blocks + 1) * block_bytes > room:
        flag = "--kv-cache-tokens" if wanted else "--gpu-memory-utilization"
        raise StartError(
            f"The KV pool needs {_gib((blocks + 1) * block_bytes)}, but the GPU has {_gib(max(room, 0))} left; "
            f"lower {flag} or stop what else is using the GPU."
        )
    return blocks


def cpu_pool_blocks(*, available: int, weights: int, block_bytes: int, wanted: int | None) -> int:
    """`available` is read before the weights are loaded."""
    require_room_for_weights(weights + 2 * block_bytes, available, "this machine")
    blocks = wanted or max(min((available - weights) // 4, LARGEST_DEFAULT_CPU_POOL) // block_bytes, 1)
    if weights + blocks * block_bytes > available:
        raise StartError(
            f"The KV pool needs {_gib(blocks * block_bytes)} of memory, but {_gib(available - weights)} is left beside "
            "the weights; lower --kv-cache-tokens."
        )
    return blocks


def require_room_for_weights(weights: int, available: int, place: str) -> None:
    if weights > available:
        raise StartError(
            f"The weights need {_gib(weights)} of memory, but {place} has {_gib(available)} free; "
            "free some, or use a smaller model."
        )


def available_host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """What the machine has free, or what a container's limit leaves if that is less."""
    available = int(psutil.virtual_memory().available)
    try:
        limit = int((cgroup / "memory.max").read_text())
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no cgroup v2, or its limit is "max"
        return available
    return min(available, limit - int(usage["anon"]))


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
