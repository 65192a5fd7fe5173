"""What is needed to repeat a run: its command, its settings and its machine. No key is in any of them."""

import platform
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import pynvml

from baton_bench.result import Machine

HIDDEN = "[key]"
_PACKAGES = ("baton-llm", "aiohttp", "grpcio", "numpy")
# In --serve-command: `--api-key X`, `--cluster-token=X`, `HF_TOKEN=X` and the like.
_SECRET = re.compile(
    r"""((?:--[\w-]*(?:key|token|secret|password)(?:=|\s+))|\b\w*(?:KEY|TOKEN|SECRET|PASSWORD)=)("[^"]*"|'[^']*'|\S+)"""
)


def recorded_command(arguments: Sequence[str]) -> str:
    shown = [
        HIDDEN if before == "--api-key" else _hidden(argument)
        for before, argument in zip(["", *arguments], arguments, strict=False)
    ]
    return shlex.join(["baton", *shown])


def recorded_settings(*groups: Any) -> dict[str, Any]:
    settings = {name: value for group in groups for name, value in asdict(group).items() if name != "api_key"}
    return {name: _hidden(value) if isinstance(value, str) else value for name, value in settings.items()}


def this_machine() -> Machine:
    return Machine(
        system=platform.platform(),
        cpu=_cpu_name(),
        cores=psutil.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        gpus=_gpu_names(),
        versions={"python": platform.python_version()} | {package: version(package) for package in _PACKAGES},
    )


def _hidden(text: str) -> str:
    """Also replaces the bytes of a file's name that are not UTF-8, which JSON cannot hold."""
    return _SECRET.sub(rf"\1{HIDDEN}", text).encode(errors="replace").decode()


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def _gpu_names() -> list[str]:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        names = [pynvml.nvmlDeviceGetName(handle) for handle in handles]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return names
