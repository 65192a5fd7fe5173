"""Serves unruly clients for a long time, and checks that memory, threads and file descriptors stay flat.

Run from the repository's root: make soak, or python -m benchmarks.soak [--minutes 15]
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from random import Random

import psutil

from benchmarks.stress import model
from benchmarks.stress.asks import Ask, draw_ask
from benchmarks.stress.callers import Callers
from benchmarks.stress.flatness import MOST_RISE, Reading, floors
from benchmarks.stress.fleet import SCHEDULER, Fleet
from benchmarks.stress.scores import Scores
from benchmarks.stress.unruly import Failure, Unruly
from tests.support.collector import Collector

CLIENTS, STALLING_CLIENTS = 12, 4
WORKER_FLAGS = ("--kv-cache-tokens", 8192)  # small, so that the pools and their prefix caches fill early
ENDINGS = ("finished", "cancelled", "out of time", "dropped", "stalled, then read", "stalled, then left")

Manner = Callable[[Ask], Awaitable[str]]


class Soak:
    def __init__(self, fleet: Fleet, collector: Collector, seed: int) -> None:
        self.endings: Counter[str] = Counter()
        self.failures: list[str] = []
        self.readings: dict[str, list[Reading]] = {name: [] for name in fleet.processes}
        self.spans = 0
        self._fleet, self._collector, self._draw = fleet, collector, Random(seed)

    async def run(self, seconds: float) -> None:
        async with Callers(self._fleet) as callers, asyncio.TaskGroup() as group:
            unruly = Unruly(self._fleet, callers, self._draw)
            hasty = [unruly.finish, unruly.cancel, unruly.run_out_of_time, unruly.drop]
            manners = [hasty] * CLIENTS + [[unruly.stall]] * STALLING_CLIENTS
            clients = [group.create_task(self._call(its)) for its in manners]
            await self._watch(seconds)
            for client in clients:
                client.cancel()

    async def _call(self, manners: list[Manner]) -> None:
        while not asyncio.current_task().cancelling():  # `wait_for` may swallow a cancellation
            try:
                self.endings[await self._draw.choice(manners)(draw_ask(self._draw))] += 1
            except Failure as failure:
                self.failures.append(str(failure))

    async def _watch(self, seconds: float) -> None:
        processes = {name: psutil.Process(process.pid) for name, process in self._fleet.processes.items()}
        began_s = time.monotonic()
        for second in range(1, round(seconds) + 1):
            await asyncio.sleep(began_s + second - time.monotonic())
            if ended := self._fleet.ended():
                raise RuntimeError(f"{ended[0]} has ended; see {self._fleet.logs}")
            for name, process in processes.items():
                self.readings[name].append(Reading.of(process))
            self.spans += len(self._collector.received)
            self._collector.received.clear()
            if second % 30 == 0:
                memory = ", ".join(f"{name} {its[-1].memory_mib:.1f}" for name, its in self.readings.items())
                print(f"{second:4} s, {self.endings.total():6} requests; MiB: {memory}", flush=True)


async def measure(folder: Path, minutes: float, seed: int, scores: Scores) -> None:
    flags = {SCHEDULER: ("--placement", "split"), "prefill-0": WORKER_FLAGS, "decode-0": WORKER_FLAGS}
    with Collector() as collector:
        async with Fleet(folder, flags, env=collector.env) as fleet:
            soak = Soak(fleet, collector, seed)
            await soak.run(60 * minutes)
            left_over = await fleet.left_over()

    for failure, count in Counter(soak.failures).most_common(5):
        print(f"{count} failed with {failure}")
    scores.judge("Requests that failed", f"{len(soak.failures)} of {soak.endings.total()}", "0", not soak.failures)
    for ending in ENDINGS:
        scores.judge(f"  {ending}", soak.endings[ending], "some", soak.endings[ending] > 0)
    scores.judge("Spans exported", soak.spans, "some", soak.spans > 0)
    scores.judge("Blocks, sequences and requests left over", left_over, "0", not left_over)
    for name, readings in soak.readings.items():
        for what, middle, last, most in zip(Reading._fields, *floors(readings), MOST_RISE, strict=True):
            figure = f"{round(middle, 1):g} to {round(last, 1):g}"
            scores.judge(f"{name}: {what}", figure, f"a rise of {most} at most", last - middle <= most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help=model.HELP)
    arguments, scores = parser.parse_args(), Scores()
    if arguments.minutes < 0.5:
        parser.error("--minutes must be 0.5 or more")
    with model.checkpoint(arguments.model) as folder:
        asyncio.run(measure(folder, arguments.minutes, arguments.seed, scores))
    sys.exit(scores.missed)


if __name__ == "__main__":
    main()
