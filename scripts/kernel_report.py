"""Compiles every Triton kernel as the engine launches it, for GPUs that need not be present, and checks the result.

The engine's own start-up steps run on tensors without storage, and each launch is turned into a compilation.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.engine.device import CpuDevice
from baton.engine.rehearsal import made_up_steps
from baton.engine.runner import Limits, Runner
from baton.kernels.cuda import CudaKernels
from baton.kernels.cuda.tiles import Gpu
from baton.models.config import read_spec
from baton.models.rope import rope_table
from baton.models.weights import build_decoder, weight_shapes
from baton.settings import EngineSettings

SHAPES = Path(__file__).resolve().parent.parent / "benchmarks/shapes"
GPUS = {
    80: Gpu(processors=108, shared_bytes=163 * 1024),  # A100
    89: Gpu(processors=142, shared_bytes=99 * 1024),  # L40S
    90: Gpu(processors=132, shared_bytes=227 * 1024),  # H100
    100: Gpu(processors=148, shared_bytes=227 * 1024),  # B200
}
TELLING_CONSTANTS = ("LAYERS", "VOCAB", "WIDTH", "INNER", "ROWS", "COLUMNS", "KEYS")
TENSOR_CORE_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)")


@dataclass(frozen=True, order=True)
class Compiled:
    target: int
    name: str
    variant: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: str

    def faults(self) -> Iterator[str]:
        """Every kernel counts as hot: each runs in every layer or every step of some request."""
        if self.spilled_bytes:
            yield "spills"
        if self.shared_bytes > GPUS[self.target].shared_bytes:
            yield "too much shared memory"
        if self.name.endswith(("attention", "matmul")) and not self.tensor_cores:
            yield "no tensor cores"


class StoragelessDevice(CpuDevice):
    target = torch.device("meta")
    asynchronous = True


@dataclass(frozen=True)
class AbsentDriver:
    """As much of Triton's driver as compiling needs."""

    capability: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def run_engines(shapes: list[Path], gpu: Gpu) -> None:
    for shape, deterministic in product(shapes, (False, True)):
        run_engine(shape, CudaKernels(gpu, deterministic=deterministic))


def run_engine(shape: Path, kernels: CudaKernels) -> None:
    spec, device, defaults = read_spec(shape), StoragelessDevice(), EngineSettings()
    shapes = weight_shapes(spec)

    def empty(size: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=device.target)

    decoder = build_decoder(spec, lambda name: empty(shapes[name]), kernels, rope_table(spec, 1, device.target))
    del decoder.layers[2:]  # the rest launch the same kernels
    pool = empty((2**15, spec.kv_heads, spec.layers, 2, defaults.block_size, spec.head_size))
    runner = Runner(spec, decoder, device, pool, Limits(defaults.block_size, defaults.max_num_seqs, 8192, 8192), 1)
    for plan, draws in made_up_steps(runner, at_full_size=True):
        runner.forward(plan, 1)
        runner.sample(draws)


def compile_for(target: int, work: Callable[[Gpu], None]) -> list[Compiled]:
    """The kernels that `work` launches."""
    triton.runtime.driver.set_active(AbsentDriver(target))
    found, launch = {}, triton.JITFunction.run

    def only_compile(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        kernel = launch(function, *arguments, warmup=True, **options)
        found[kernel.hash] = kernel

    with patch.object(triton.JITFunction, "run", only_compile):
        work(GPUS[target])
    return [inspect(target, kernel) for kernel in found.values()]


def inspect(target: int, kernel: Any) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    constants = {kernel.src.fn.arg_names[path[0]]: value for path, value in kernel.src.constants.items()}
    variant = " ".join(f"{name}={value}" for name, value in constants.items() if name in TELLING_CONSTANTS)
    instruction = TENSOR_CORE_INSTRUCTION.search(kernel.asm["ptx"])
    return Compiled(
        target,
        kernel.name.lstrip("_"),
        variant,
        registers=used["REG"],
        spilled_bytes=used["STACK"] + used["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        tensor_cores=instruction[1] if instruction else "",
    )


def report(targets: list[int], work: Callable[[Gpu], None]) -> None:
    """Exits if any kernel has a fault."""
    with ProcessPoolExecutor(min(len(targets), os.cpu_count() or 1), get_context("spawn")) as pool:
        jobs = [pool.submit(compile_for, target, work) for target in targets]
        kernels = sorted({kernel for job in jobs for kernel in job.result()})

    print(f"{'target':7}{'kernel':19}{'variant':48}{'registers':>10}{'spilled':>9}{'shared':>8}  tensor cores")
    for each in kernels:
        figures = f"{each.registers:10}{each.spilled_bytes:9}{each.shared_bytes:8}  {each.tensor_cores or '-'}"
        faults = "".join(f"  FAULT: {fault}" for fault in each.faults())
        print(f"sm_{each.target:<4}{each.name:19}{each.variant:48}{figures}{faults}")
    if faulty := sum(any(each.faults()) for each in kernels):
        sys.exit(f"{faulty} of {len(kernels)} kernels have faults")
    print(f"{len(kernels)} kernels, no faults")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=int, nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--shape", type=Path, nargs="+", default=sorted(SHAPES.iterdir()), help="folders of configs")
    arguments = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    report(arguments.target, partial(run_engines, arguments.shape))


if __name__ == "__main__":
    main()
