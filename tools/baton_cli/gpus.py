"""The GPUs as the driver tells of them. Asking it through NVML needs neither torch nor a CUDA context."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from baton.errors import StartError

GIB = 2**30
IDLE_BYTES = GIB  # what a display or the driver may hold on a GPU that nobody computes on


class NoDriverError(Exception):
    """NVIDIA's driver is missing or does not answer. The message is its own."""


@dataclass(frozen=True)
class Gpu:
    number: int  # as nvidia-smi shows it
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    used_bytes: int

    def has_room(self, utilization: float) -> bool:
        """Whether other programs leave the share that a worker fills."""
        return self.used_bytes <= max((1 - utilization) * self.total_bytes, IDLE_BYTES)


@contextmanager
def driver() -> Iterator[Any]:
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoDriverError(str(error)) from error


def visible_gpus() -> list[Gpu]:
    """In the order of `cuda:N`, if CUDA_DEVICE_ORDER is PCI_BUS_ID."""
    with driver() as nvml:
        gpus = [_describe(nvml, number) for number in range(nvml.nvmlDeviceGetCount())]
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    visible = []
    for name in names.split(","):
        found = _named(gpus, name.strip())
        if len(found) != 1:
            break  # as CUDA does
        visible += found
    return visible


def allowed_among(gpus: Sequence[Gpu], allow_list: str | None) -> list[Gpu]:
    if allow_list is None:
        return list(gpus)
    allowed = set()
    for entry in allow_list.replace(" ", "").split(","):
        if match := re.fullmatch(r"([0-9]{1,4})-([0-9]{1,4})", entry):
            names = [str(number) for number in range(int(match[1]), int(match[2]) + 1)]
        else:
            names = [entry]
        found = [_named(gpus, name) for name in names]
        if not found or any(len(matches) != 1 for matches in found):
            raise StartError(
                f"--allowed-gpus has {entry!r}, but the GPUs here are {numbers(gpus)}; list their numbers or UUIDs, "
                "such as 0,1,4-7."
            )
        allowed |= {matches[0] for matches in found}
    return [gpu for gpu in gpus if gpu in allowed]


def numbers(gpus: Sequence[Gpu]) -> str:
    return ", ".join(str(gpu.number) for gpu in gpus)


def _named(gpus: Sequence[Gpu], name: str) -> list[Gpu]:
    """By number, or by the start of a UUID."""
    return [gpu for gpu in gpus if name == str(gpu.number) or (name.startswith("GPU-") and gpu.uuid.startswith(name))]


def _describe(nvml: Any, number: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(number)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    return Gpu(
        number=number,
        uuid=nvml.nvmlDeviceGetUUID(handle),
        name=nvml.nvmlDeviceGetName(handle),
        capability=tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)),
        total_bytes=memory.total,
        used_bytes=memory.used,
    )
