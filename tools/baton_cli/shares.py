"""Divides one machine's GPUs and cores among its workers."""

import math
import os
from dataclasses import replace
from pathlib import Path

from baton.settings import EngineSettings


def share_out(engine: EngineSettings, *, workers: int, gpus: int, cores: int) -> list[EngineSettings]:
    """Each worker's settings. GPUs are named, never hidden: CUDA IPC needs a worker to see its peer's."""
    if engine.device == "cpu" or (engine.device == "auto" and not gpus):
        # Spare cores go to the first workers, which are the prefill ones: their work is bound by compute.
        threads = [max(cores // workers + (i < cores % workers), 1) for i in range(workers)]
        return [replace(engine, device="cpu", threads=engine.threads or count) for count in threads]
    if engine.device in ("auto", "cuda") and gpus:
        devices = [f"cuda:{i % gpus}" for i in range(workers)]
    else:
        devices = [engine.device] * workers  # a worker refuses a device that is not there
    utilization = engine.gpu_memory_utilization
    return [replace(engine, device=name, gpu_memory_utilization=utilization / devices.count(name)) for name in devices]


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Those that this process may run on, or fewer if a container's quota pays for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
    except (OSError, ValueError):  # no cgroup v2, or its quota is "max"
        return cores
    return min(cores, math.ceil(quota / period))
