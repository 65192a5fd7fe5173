"""Checks that time and memory grow no faster than the work, with ten times the prompt or ten times the connections.

Run from the repository's root on a quiet machine, on Linux: python -m benchmarks.growth
The model is tiny, so that its arithmetic hides nothing else. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import re
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from math import prod
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from baton.models.config import read_spec
from baton.models.weights import weight_shapes
from benchmarks.stress import model
from benchmarks.stress.asks import Ask, words
from benchmarks.stress.callers import Callers
from benchmarks.stress.fleet import SCHEDULER, Fleet
from benchmarks.stress.scores import Scores

FACTOR = 10
NOISE = 1.25  # by which a ratio may exceed that of the work
LEAST_RISE_MIB = 1  # a smaller rise cannot be told from the allocator's own moves, and counts as this

POOL_TOKENS = 2**16
_WORKER = ("--kv-cache-tokens", POOL_TOKENS)
FLAGS = {SCHEDULER: ("--placement", "split"), "prefill-0": _WORKER, "decode-0": _WORKER}


class Batch(NamedTuple):
    """Requests that are sent at once, each on a connection of its own, half to each front."""

    connections: int
    prompt_tokens: int
    output_tokens: int


class Cost(NamedTuple):
    wall_s: float
    cpu_s: dict[str, float]
    peak_mib: dict[str, float]  # since the process began, or `forget_peaks`


class Meter:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._draw = fleet, Random(0)
        self._processes = {name: psutil.Process(process.pid) for name, process in fleet.processes.items()}

    def forget_peaks(self) -> dict[str, float]:
        """Returns the memory in use."""
        for process in self._processes.values():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return self._each(_peak_mib)

    async def cost(self, batch: Batch) -> Cost:
        options = {"max_tokens": batch.output_tokens, "ignore_eos": True, "temperature": 0}
        fronts = ["grpc", "http"] * (batch.connections // 2)
        asks = [Ask(words(self._draw, batch.prompt_tokens), options, front) for front in fronts]
        began_s, cpu_s = time.monotonic(), self._each(_cpu_s)
        async with AsyncExitStack() as stack:
            callers = [await stack.enter_async_context(Callers(self._fleet)) for _ in asks]
            answers = await asyncio.gather(*map(Callers.ask, callers, asks))
        if errors := [answer.error for answer in answers if answer.error]:
            raise RuntimeError(f"{len(errors)} requests failed, the first with {errors[0]}")
        used_s = {name: now_s - cpu_s[name] for name, now_s in self._each(_cpu_s).items()}
        return Cost(time.monotonic() - began_s, used_s, self._each(_peak_mib))

    def _each(self, read: Callable[[psutil.Process], float]) -> dict[str, float]:
        return {name: read(process) for name, process in self._processes.items()}


async def compare(folder: Path, usual: Batch, large: Batch, prefill_work: float, scores: Scores) -> None:
    """On a new fleet, whose allocators have little spare. All work but the prefill worker's grows by FACTOR."""
    async with Fleet(folder, FLAGS) as fleet:
        meter = Meter(fleet)
        # A pool has a fixed size, but its pages count as memory only once they are written.
        for _ in range(POOL_TOKENS // 500):
            await meter.cost(Batch(connections=2, prompt_tokens=260, output_tokens=2))
        idle_mib = meter.forget_peaks()
        first, big = await meter.cost(usual), await meter.cost(large)
        smalls = [first] + [await meter.cost(usual) for _ in range(FACTOR - 1)]  # one alone is too short to time

    def judge(name: str, small: float, big: float, work: float) -> None:
        figure = f"{small:.2f} to {big:.2f}: {big / small:.1f}×"
        scores.judge(f"  {name}", figure, f"the work's {work:.0f}×", big / small <= NOISE * work)

    print(f"From {usual} to {large}")
    judge("wall time, s", sum(small.wall_s for small in smalls) / FACTOR, big.wall_s, prefill_work)
    for name in FLAGS:
        work = prefill_work if name == "prefill-0" else FACTOR
        judge(f"{name}: CPU, s", sum(small.cpu_s[name] for small in smalls) / FACTOR, big.cpu_s[name], work)
        rises = (max(cost.peak_mib[name] - idle_mib[name], LEAST_RISE_MIB) for cost in (first, big))
        judge(f"{name}: peak memory above idle, MiB", *rises, FACTOR)


def prefill_products(folder: Path, tokens: int) -> float:
    """The multiplications of a prompt: each token by the layers' weights, and by every earlier key and value."""
    spec = read_spec(folder)
    weights = sum(prod(shape) for name, shape in weight_shapes(spec).items() if ".layers." in name)
    return tokens * weights + tokens**2 * spec.layers * spec.query_heads * spec.head_size


def _cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _peak_mib(process: psutil.Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    scores = Scores()
    with model.checkpoint(None) as folder:
        usual = Batch(connections=40, prompt_tokens=1000, output_tokens=16)
        large = usual._replace(prompt_tokens=FACTOR * usual.prompt_tokens)
        work = prefill_products(folder, large.prompt_tokens) / prefill_products(folder, usual.prompt_tokens)
        asyncio.run(compare(folder, usual, large, work, scores))
        usual = Batch(connections=200, prompt_tokens=100, output_tokens=32)
        asyncio.run(compare(folder, usual, usual._replace(connections=FACTOR * usual.connections), FACTOR, scores))
    sys.exit(scores.missed)


if __name__ == "__main__":
    main()
