"""From a checkpoint and settings to a runner that is ready for its first step."""

import gc
import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from baton.engine import memory
from baton.engine.cuda_device import CudaDevice
from baton.engine.device import CpuDevice, Device
from baton.engine.rehearsal import rehearse
from baton.engine.runner import Limits, Runner
from baton.errors import StartError
from baton.kernels.interface import Kernels
from baton.kernels.reference import ReferenceKernels
from baton.models.config import context_limit, read_spec
from baton.models.rope import rope_table
from baton.models.source import Checkpoint
from baton.models.spec import ModelSpec
from baton.models.weights import build_decoder, dummy_weights, stored_weights, weight_bytes
from baton.settings import EngineSettings, ModelSettings

BLOCK_SIZES = (16, 32, 64, 128)


def load_runner(
    checkpoint: Checkpoint,
    model: ModelSettings,
    settings: EngineSettings,
    progress: Callable[[str], None],
    device: Device | None = None,
) -> Runner:
    """Loads the weights, sizes the pool and compiles the kernels, on `device` or the one that the settings name."""
    if settings.block_size not in BLOCK_SIZES:
        raise StartError(f"--block-size is {settings.block_size}; use one of {', '.join(map(str, BLOCK_SIZES))}.")
    try:
        return _load(checkpoint, model, settings, progress, device or open_device(settings.device))
    except torch.OutOfMemoryError as error:
        raise StartError(
            "The GPU ran out of memory while the worker started; stop what else is using it, or lower "
            "--gpu-memory-utilization or --max-num-batched-tokens."
        ) from error


def open_device(name: str) -> Device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CpuDevice()
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise StartError(f"--device is {name!r}; use auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        build = "" if torch.version.cuda else " (this build of torch has no CUDA)"
        raise StartError(f"--device is {name}, but torch sees {count} GPUs{build}; name one of them or use cpu.")
    return CudaDevice(torch.device("cuda", index))


def _load(
    checkpoint: Checkpoint,
    model: ModelSettings,
    settings: EngineSettings,
    progress: Callable[[str], None],
    device: Device,
) -> Runner:
    spec, target = read_spec(checkpoint.folder), device.target
    on_gpu = target.type == "cuda"
    dtype: torch.dtype = getattr(torch, spec.dtype if settings.dtype == "auto" else settings.dtype)
    token_budget = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
    limits = Limits(settings.block_size, settings.max_num_seqs, token_budget, context_limit(spec, model.max_model_len))
    threads = settings.threads or _usable_cores()
    if not on_gpu:
        torch.set_num_threads(threads)  # or workers that pack their weights side by side spin on each other's cores
        progress("compiling kernels")  # Numba does so as its set opens, Triton at each kernel's first launch
    kernels = _open_kernels(settings, spec, dtype, target)

    block_shape = (spec.kv_heads, spec.layers, 2, limits.block_size, spec.head_size)
    block_bytes = math.prod(block_shape) * dtype.itemsize
    wanted = settings.kv_cache_tokens and -(-settings.kv_cache_tokens // limits.block_size)
    weights_size = weight_bytes(spec, dtype)
    if on_gpu:
        memory.require_room_for_weights(weights_size, torch.cuda.mem_get_info(target)[0], str(target))
    else:
        available = memory.available_host_memory()
        blocks = memory.cpu_pool_blocks(
            available=available, weights=weights_size, block_bytes=block_bytes, wanted=wanted
        )

    progress("loading weights")
    if model.load_format == "dummy":
        weights = dummy_weights(spec, dtype, target)
    else:
        weights = stored_weights(checkpoint.folder, spec, dtype, target)
    decoder = build_decoder(spec, weights, kernels, rope_table(spec, limits.max_model_len, target))

    def runner_with(blocks: int) -> Runner:
        pool = device.allocate_pool((blocks + 1, *block_shape), dtype)
        return Runner(spec, decoder, device, pool, limits, threads)

    if on_gpu:
        progress("compiling kernels")
        peak = _peak_memory(lambda: rehearse(runner_with(0), at_full_size=True))
        free, total = torch.cuda.mem_get_info(target)
        blocks = memory.gpu_pool_blocks(
            total=total,
            free=free,
            peak=peak,
            held=torch.cuda.memory_reserved(target),
            utilization=settings.gpu_memory_utilization,
            block_bytes=block_bytes,
            wanted=wanted,
        )
        progress("capturing graphs")
    runner = runner_with(blocks)
    rehearse(runner, at_full_size=on_gpu)
    return runner


def _peak_memory(work: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work()
    peak = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    return peak


def _open_kernels(settings: EngineSettings, spec: ModelSpec, dtype: torch.dtype, target: torch.device) -> Kernels[Any]:
    """Imports only the set in use: Numba and Triton are each slow to load, and Triton may be absent."""
    name = target.type if settings.kernels == "auto" else settings.kernels
    interpreted = name == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    if (name == "cuda") != (target.type == "cuda") and not interpreted:
        raise StartError(f"--kernels {name} does not run on {target}; leave it at auto or change --device.")
    if name == "cuda":
        from baton.kernels.cuda import CudaKernels

        return CudaKernels.for_device(target, spec.head_size, deterministic=settings.deterministic)
    if name == "cpu":
        from baton.kernels.cpu import CpuKernels

        return CpuKernels(dtype)
    return ReferenceKernels()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
