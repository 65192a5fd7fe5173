"""Gives each of a host's workers a GPU of its own, through a file lock for each GPU in a folder that they share.

The kernel drops a lock when its process ends, however it ends, so no claim is ever stale.
"""

import asyncio
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import structlog

from baton.errors import StartError
from baton.settings import EngineSettings, WorkerSettings
from baton_cli.gpus import (
    GIB,
    Gpu,
    NoDriverError,
    allowed_among,
    named_by_device,
    number_for_cuda,
    numbers,
    visible_gpus,
)

log = structlog.get_logger()

SETTLE_S = 15  # by then, the workers that were started together have all made their claims
GPUS_PER_PREFILL_WORKER = 4


@contextmanager
def claimed_gpu(role: str, engine: EngineSettings, settings: WorkerSettings) -> Iterator[EngineSettings]:
    """The settings with the claimed GPU as their device. Enter it on the event loop, before CUDA starts."""
    if settings.gpu_lock_dir is None and settings.allowed_gpus is not None:
        raise StartError("--allowed-gpus needs --gpu-lock-dir; give both, or name one GPU with --device cuda:N.")
    if settings.gpu_lock_dir is None or not (visible := _gpus_for(engine.device)):
        yield engine
        return
    number_for_cuda(visible)
    allowed = allowed_among(visible, settings.allowed_gpus)
    wanted = [gpu for gpu in named_by_device(visible, engine.device) if gpu in allowed]
    if not wanted:
        raise StartError(f"--device is {engine.device!r}, but the GPUs to claim are {numbers(allowed)}; use auto.")
    # A pool of a given size does not fill a share of the GPU, and is checked when the model is loaded.
    claims = Claims(Path(settings.gpu_lock_dir), 0 if engine.kv_cache_tokens else engine.gpu_memory_utilization)
    gpu, lock = claims.take(wanted, role)
    log.info("claimed a GPU", gpu=gpu.number, name=gpu.name, uuid=gpu.uuid)
    hint = asyncio.get_running_loop().call_later(SETTLE_S, claims.mention_idle, allowed, gpu)
    with lock:
        yield replace(engine, device=f"cuda:{visible.index(gpu)}")
    hint.cancel()


class Claims:
    """A GPU's file holds its worker's role. The file `latest` names the GPU that was claimed last."""

    def __init__(self, folder: Path, utilization: float) -> None:
        self._folder, self._utilization = folder, utilization

    def take(self, gpus: Sequence[Gpu], role: str) -> tuple[Gpu, TextIO]:
        """The first free GPU, and the file that holds the claim while it is open."""
        with self._turn() as latest:
            holders = self._holders(gpus)
            if not (free := self._free(gpus, holders)):
                reasons = ", ".join(self._obstacle(gpu, holders) for gpu in gpus)
                raise StartError(
                    f"No GPU is free: {reasons}; start fewer workers, free a GPU, or widen --allowed-gpus."
                )
            lock = self._open(f"{free[0].uuid}.lock")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _rewrite(lock, role)
            _rewrite(latest, free[0].uuid)
            return free[0], lock

    def mention_idle(self, gpus: Sequence[Gpu], own: Gpu) -> None:
        """Only the last worker to have come speaks, so that the log says it once."""
        with self._turn() as latest:
            if latest.read() != own.uuid:
                return
            holders = self._holders(gpus)
        if idle := self._free(gpus, holders):
            command = _command_for(list(holders.values()), len(idle))
            log.warning(f"GPUs are left idle; to use them all, run: {command}", idle_gpus=numbers(idle))

    def _free(self, gpus: Sequence[Gpu], holders: dict[Gpu, str]) -> list[Gpu]:
        return [gpu for gpu in gpus if not self._obstacle(gpu, holders)]

    def _obstacle(self, gpu: Gpu, holders: dict[Gpu, str]) -> str:
        """Why it is not free. Empty if it is."""
        if gpu in holders:
            return f"GPU {gpu.number} has a {holders[gpu]} worker"
        if gpu.is_too_old:  # such as the one for the display
            return f"GPU {gpu.number} is too old ({gpu.name})"
        if not gpu.has_room(self._utilization):
            return f"another program holds {gpu.used_bytes / GIB:.0f} GiB of GPU {gpu.number}"
        return ""

    def _holders(self, gpus: Sequence[Gpu]) -> dict[Gpu, str]:
        holders = {}
        for gpu in gpus:
            with self._open(f"{gpu.uuid}.lock") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    holders[gpu] = file.read()
        return holders

    @contextmanager
    def _turn(self) -> Iterator[TextIO]:
        """One worker at a time, since testing a lock takes it for a moment, which another would mistake for a claim."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._open("latest") as latest:
                fcntl.flock(latest, fcntl.LOCK_EX)
                yield latest
        except OSError as error:
            raise StartError(
                f"GPUs cannot be claimed in {self._folder} ({error.strerror}); give --gpu-lock-dir a local folder "
                "that every worker can write to."
            ) from error

    def _open(self, name: str) -> TextIO:
        return open(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666), "r+", errors="replace")


def _gpus_for(device: str) -> list[Gpu]:
    """None for a worker that will run on the CPU."""
    if device == "cpu":
        return []
    try:
        gpus, reason = visible_gpus(), "none is visible"
    except NoDriverError as error:
        gpus, reason = [], f"NVIDIA's driver says: {error}"
    if not gpus and device != "auto":
        raise StartError(f"There is no GPU to claim ({reason}); see why with `baton doctor`, or use --device cpu.")
    return gpus


def _rewrite(file: TextIO, text: str) -> None:
    file.truncate(0)
    file.write(text)
    file.flush()


def _command_for(roles: list[str], idle: int) -> str:
    """Keeps the workers that there are."""
    total, decode = len(roles) + idle, roles.count("decode")
    prefill = max(roles.count("prefill"), min(max(total // GPUS_PER_PREFILL_WORKER, 1), total - decode))
    return f"docker compose up -d --scale prefill={prefill} --scale decode={total - prefill}"
