"""What `baton up` costs before it does any work: its second start, its idle CPU, and each worker's own memory.

Run from the repository's root on a quiet machine: python -m benchmarks.footprint
Exits with 1 if a target is missed.
"""

import argparse
import sys
import time

import psutil
import torch

from baton.models.config import read_spec
from baton.models.source import fetch
from baton.models.weights import weight_bytes
from baton.settings import ModelSettings
from tests.support.cluster import Cluster

POOL_TOKENS = 4096
IDLE_S = 10


def fill_pools(baton: Cluster) -> None:
    """Pages count as resident only once written. Unwritten ones, subtracted with the pool, would flatter a worker."""
    prompts = [[100 + i] * 496 for i in range(POOL_TOKENS // 512 + 2)]
    for call in [baton.submit(token_ids={"ids": ids}, max_tokens=16, ignore_eos=True) for ids in prompts]:
        call.result()
    baton.wait_until_idle()


def idle_share(processes: list[psutil.Process]) -> float:
    def used_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used_s()
    time.sleep(IDLE_S)
    return (used_s() - before) / IDLE_S


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().model)
    model = parser.parse_args().model
    spec = read_spec(fetch(ModelSettings(model), weights=True).folder)
    dtype = getattr(torch, spec.dtype)
    pool_bytes = POOL_TOKENS * spec.layers * 2 * spec.kv_heads * spec.head_size * dtype.itemsize

    with Cluster(model, "--device", "cpu"):  # the first start compiles the kernels
        pass
    began = time.monotonic()
    with Cluster(model, "--device", "cpu"):
        results = [("second start to ready", time.monotonic() - began, 20, "s")]
    with Cluster(model, "--device", "cpu", "--kv-cache-tokens", POOL_TOKENS) as baton:
        fill_pools(baton)
        processes = [psutil.Process(baton.up.process.pid), *baton.up.children()]
        results.append((f"idle CPU of all {len(processes)} processes", 100 * idle_share(processes), 5, "% of a core"))
        for worker in baton.status().workers:
            own = psutil.Process(worker.pid).memory_info().rss - weight_bytes(spec, dtype) - pool_bytes
            results.append((f"{worker.id} beyond weights and pool", own / 1e6, 1000, "MB"))

    for name, value, target, unit in results:
        print(f"{name:36}{value:7.1f} {unit:12} target under {target}{'' if value < target else '  MISSED'}")
    sys.exit(any(value >= target for _, value, target, _ in results))


if __name__ == "__main__":
    main()
