"""Overloads a real Baton of two CPU workers, and checks that it stays orderly.

Run from the repository's root on a quiet machine: python -m benchmarks.overload [FLAGS]
It offers three times the capacity, and then has one tenant flood beside another. Exits with 1 on a miss.
"""

import argparse
import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np
import psutil

from baton.settings import ModelSettings
from baton_bench.clients.connect import connect
from baton_bench.driver import Driver
from baton_bench.outcome import Outcome, Targets
from baton_bench.prompting import find_prompter
from baton_bench.work.request import Request, Segment, Workload
from tests.support.cluster import Cluster

TARGETS = Targets(ttft_ms=2500, itl_ms=150)
MAX_QUEUE_WAIT_MS = 1500
KEYS = {"light": "light-key", "flood": "flood-key"}

LEAST_GOODPUT = 0.9  # of the peak
LONGEST_REFUSAL_MS = 50
MOST_MEMORY_GROWTH = 0.02
LONGEST_RECOVERY_S = 5
MOST_SLOWDOWN = 2


class Lengths(NamedTuple):
    prompt: tuple[int, int]
    output: tuple[int, int]


CHAT = Lengths((32, 191), (32, 95))
LIGHT, LIGHT_REQUESTS = Lengths((128, 128), (16, 16)), 20
LIGHT_SHARE = 0.2  # of one worker's time, that the light tenant's prompts take
FLOODS = {"chat": CHAT, "long prompts": Lengths((1024, 2048), (8, 32)), "long outputs": Lengths((16, 32), (200, 300))}
FLOOD_RATE = 40.0

random = Random(0)


def request(due_s: float, lengths: Lengths, tenant: str = "flood") -> Request:
    prompt = Segment(random.getrandbits(63), random.randint(*lengths.prompt))
    return Request(due_s, (prompt,), random.randint(*lengths.output), tenant=tenant)


def arrivals(rate: float, from_s: float, to_s: float, lengths: Lengths, tenant: str = "flood") -> list[Request]:
    """Poisson arrivals, but exactly as many as the rate says."""
    return [request(random.uniform(from_s, to_s), lengths, tenant) for _ in range(round(rate * (to_s - from_s)))]


async def run(driver: Driver, requests: Sequence[Request], concurrency: int | None = None) -> list[Outcome]:
    ordered = sorted(requests, key=lambda request: request.due_s)
    workload = Workload("overload", lambda: iter(ordered), len(ordered), ordered[-1].due_s, 0, concurrency)
    outcomes = await driver.run(workload)
    if failures := [outcome.error for outcome in outcomes if outcome.ending == "failed"]:
        sys.exit(f"{len(failures)} requests failed, the first with: {failures[0]}")
    return outcomes


def judge(holds: bool, line: str) -> bool:
    print(line + ("" if holds else "  MISSED"), flush=True)
    return holds


def first_tokens_ms(outcomes: Sequence[Outcome], from_s: float, to_s: float) -> list[float]:
    """A request that was refused counts as a minute."""
    return [1000 * (outcome.ttft_s or 60) for outcome in outcomes if from_s <= outcome.due_s < to_s]


def goodput(outcomes: Sequence[Outcome], load: str, from_s: float, to_s: float) -> float:
    """Counts by the requests' ends, so that what merely piles up does not count."""
    ended = [outcome for outcome in outcomes if from_s <= outcome.ended_s < to_s]
    good = sum(map(TARGETS.met_by, ended)) / (to_s - from_s)
    completed = [outcome for outcome in ended if outcome.ending == "completed"]
    print(
        f"{load}: goodput {good:.1f}/s of {len(completed) / (to_s - from_s):.1f}/s completed "
        f"({sum(map(TARGETS.slow_start, completed))} slow starts, {sum(map(TARGETS.slow_stream, completed))} slow "
        f"streams), {len(ended) - len(completed)} refused",
        flush=True,
    )
    return good


async def capacity(driver: Driver, scale: float) -> float:
    """Requests a second that 64 patient clients get, while all of them are busy."""
    count = 64 + round(128 * scale)
    outcomes = await run(replace(driver, max_retries=100), [request(0, CHAT) for _ in range(count)], 64)
    ends_s = sorted(outcome.ended_s for outcome in outcomes)
    first, last = count // 6, count - 48
    return (last - first) / (ends_s[last] - ends_s[first])


async def memory_at(process: psutil.Process, delay_s: float) -> float:
    await asyncio.sleep(delay_s)
    return process.memory_info().rss / 2**20


async def check_goodput(driver: Driver, scheduler: psutil.Process, scale: float) -> list[bool]:
    rate = await capacity(driver, scale)
    print(f"capacity: {rate:.1f} requests/s", flush=True)
    calm_s, begin_s, end_s, over_s = (seconds * scale for seconds in (4, 20, 44, 51))
    requests = arrivals(rate / 2, 0, calm_s, CHAT) + arrivals(1.2 * rate, calm_s, begin_s, CHAT)
    requests += arrivals(3 * rate, begin_s, end_s, CHAT) + arrivals(rate / 2, end_s, over_s, CHAT)
    settled_s = begin_s + calm_s
    outcomes, early_mb, late_mb = await asyncio.gather(
        run(driver, requests), memory_at(scheduler, settled_s), memory_at(scheduler, end_s)
    )
    near, held = goodput(outcomes, "1.2x", (calm_s + begin_s) / 2, begin_s), goodput(outcomes, "3x", settled_s, end_s)
    share = held / max(rate, near, held)  # no lighter load can have more goodput than the capacity
    refusals_ms = [1000 * (outcome.ended_s - outcome.due_s) for outcome in outcomes if outcome.ending == "rejected"]
    median_ms, p99_ms, most_ms = np.percentile(refusals_ms or [np.inf], [50, 99, 100])
    slow = sum(ms >= LONGEST_REFUSAL_MS for ms in refusals_ms)
    calm_ms = np.mean(first_tokens_ms(outcomes, 0, calm_s))
    recovery_s = next(
        (
            at_s - end_s
            for at_s in np.arange(end_s, over_s - 2, 0.25)
            if np.mean(first_tokens_ms(outcomes, at_s, at_s + 2) or [np.inf]) <= 2 * calm_ms
        ),
        np.inf,
    )
    return [
        judge(share >= LEAST_GOODPUT, f"goodput at 3x: {share:.0%} of the peak"),
        judge(
            p99_ms < LONGEST_REFUSAL_MS,
            f"{len(refusals_ms)} refusals: median {median_ms:.1f} ms, p99 {p99_ms:.1f}, longest {most_ms:.0f}; "
            f"{slow} took {LONGEST_REFUSAL_MS} ms or more",
        ),
        judge(late_mb <= (1 + MOST_MEMORY_GROWTH) * early_mb, f"scheduler: {early_mb:.1f} MiB, then {late_mb:.1f}"),
        judge(
            recovery_s <= LONGEST_RECOVERY_S,
            f"first tokens are within twice their {calm_ms:.0f} ms again after {recovery_s:.2f} s",
        ),
    ]


async def check_flood(driver: Driver, scale: float) -> list[bool]:
    probes = await run(driver, [request(0, LIGHT, "light") for _ in range(5)], 1)
    light_rate = LIGHT_SHARE * 1000 / float(np.median(first_tokens_ms(probes, 0, np.inf)))
    print(f"the light tenant sends {light_rate:.2f} requests/s, and the flood {FLOOD_RATE:.0f}", flush=True)

    async def light_tenant_ms(flood: Lengths | None) -> Sequence[float]:
        begin_s, end_s = 1.0, 1 + LIGHT_REQUESTS * scale / light_rate
        requests = [request(0, LIGHT, "light"), *arrivals(light_rate, begin_s, end_s, LIGHT, "light")]
        requests += arrivals(FLOOD_RATE, begin_s, end_s, flood) if flood else []
        outcomes = await run(driver, requests)
        if flood:
            endings = [outcome.ending for outcome in outcomes if outcome.tenant == "flood"]
            print(f"  of the flood, {endings.count('completed')} completed and {endings.count('rejected')} refused")
        light = [outcome for outcome in outcomes if outcome.tenant == "light"]
        return np.percentile(first_tokens_ms(light, begin_s, end_s), [50, 95]).tolist()

    median_ms, p95_ms = alone = await light_tenant_ms(None)
    print(f"alone: first token in {median_ms:.0f} ms, p95 {p95_ms:.0f}", flush=True)
    results = []
    for name, lengths in FLOODS.items():
        median_ms, p95_ms = beside = await light_tenant_ms(lengths)
        ratios = np.divide(beside, alone)
        line = f"beside {name}: {median_ms:.0f} ms ({ratios[0]:.2f}x), p95 {p95_ms:.0f} ({ratios[1]:.2f}x)"
        results.append(judge(max(ratios) < MOST_SLOWDOWN, line))
    return results


async def measure(baton: Cluster, arguments: argparse.Namespace) -> list[bool]:
    async with connect(baton.url if arguments.http else baton.address, KEYS["flood"]) as client:
        driver = Driver(client, replace(await find_prompter(client), tenant_keys=KEYS))
        await run(replace(driver, max_retries=100), [request(0, CHAT) for _ in range(16)], 8)
        scheduler = next(child for child in baton.up.children() if "scheduler" in child.cmdline())
        # In this order, as the light tenant would be shielded for a while after its last request.
        results = await check_goodput(driver, scheduler, arguments.scale) if arguments.only != "flood" else []
        return results + (await check_flood(driver, arguments.scale) if arguments.only != "goodput" else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("goodput", "flood"))
    parser.add_argument("--placement", default="auto", choices=("auto", "split", "colocate"))
    parser.add_argument("--http", action="store_true", help="call the OpenAI routes, not gRPC")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of each stage")
    arguments = parser.parse_args()
    flags = ["--device", "cpu", "--placement", arguments.placement, "--max-queue-wait-ms", MAX_QUEUE_WAIT_MS]
    flags += ["--ttft-slo-ms", int(TARGETS.ttft_ms), "--itl-slo-ms", int(TARGETS.itl_ms)]
    flags += [part for key in KEYS.values() for part in ("--api-key", key)]
    with Cluster(ModelSettings().model, *flags) as baton:
        results = asyncio.run(measure(baton, arguments))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
