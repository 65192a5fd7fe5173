"""The limits of a host or container that cripple UCX. Docker's defaults are below both."""

import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

ENOUGH_SHARED_BYTES = 2**28


def shortages(devices: Path = Path("/dev"), enough_shared_bytes: int = ENOUGH_SHARED_BYTES) -> Iterator[str]:
    """One sentence for each, with its remedy."""
    shared = devices / "shm"
    if (free := shutil.disk_usage(shared).free if shared.is_dir() else 0) < enough_shared_bytes:
        yield (
            f"{shared} has {free // 2**20} MiB free, too little for UCX's queues between workers; "
            "start the container with --shm-size 1g"
        )
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if (devices / "infiniband").exists() and locked != resource.RLIM_INFINITY:  # only RDMA locks memory
        yield (
            f"only {locked // 2**10} KiB of memory may be locked, too little for RDMA; "
            "use `ulimit -l unlimited`, or start the container with --ulimit memlock=-1"
        )
