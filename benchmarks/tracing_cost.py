"""What tracing every request costs in throughput.

Two `baton up` run side by side, one exporting to an OTLP receiver and one with no endpoint. They take turns at the same
short rounds of work, in the order ABBA, so that the machine's drift falls on both. Both are then started anew, as two
starts of one program differ a little too. The receiver runs on the same cores, which counts against tracing.

Run from the repository's root on a quiet machine: python -m benchmarks.tracing_cost
Exits with 1 unless the whole 95% interval is under the target.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from baton.settings import ModelSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster, wait_for
from tests.support.collector import Collector

TARGET = 0.03
CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 64, 32
SERVICES = {"baton-scheduler", "baton-prefill", "baton-decode"}


@dataclass(frozen=True)
class Round:
    wall_s: float
    cpu_s: float  # of all of Baton's processes, until the last span has been sent


def cpu_s(baton: Cluster) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in baton.up.children())


def serve_round(baton: Cluster, prompts: list[list[int]], collector: Collector | None) -> Round:
    def ask(ids: list[int]) -> str:
        *_, last = baton.stream(token_ids={"ids": ids}, max_tokens=OUTPUT_TOKENS, ignore_eos=True, sampling={"seed": 0})
        return last.route.trace_id

    def arrived(trace_ids: list[str]) -> bool:
        seen = {(span.trace_id.hex(), service) for service, span in list(collector.received)}
        return all((trace_id, service) in seen for trace_id in trace_ids for service in SERVICES)

    cpu_before, began = cpu_s(baton), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        trace_ids = list(clients.map(ask, prompts))
    wall_s = time.perf_counter() - began
    time.sleep(0.25)  # the last export must not fall into the other side's round
    if collector:
        wait_for(lambda: arrived(trace_ids), "a request was not traced by all three services", 10)
        collector.received.clear()
    return Round(wall_s, cpu_s(baton) - cpu_before)


def pairs_of_one_start(model: str, requests: int, count: int, traced_first: bool) -> Iterator[dict[bool, Round]]:
    """Each has a round for True, which is traced, and for False."""
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        flags = ("--device", "cpu", "--kv-cache-tokens", 4096)
        order = [traced_first, not traced_first]
        sides = {on: stack.enter_context(Cluster(model, *flags, env=collector.env if on else {})) for on in order}
        for index in range(-2, count):  # the first two fill the pools and the caches
            draw = random.Random(index + 2)
            prompts = [draw.choices(range(10, 250), k=PROMPT_TOKENS) for _ in range(requests)]
            pair = {on: serve_round(sides[on], prompts, collector if on else None) for on in order}
            order.reverse()
            if index >= 0:
                yield pair


def throughput_lost(pairs: list[dict[bool, Round]]) -> float:
    return 1 - sum(pair[False].wall_s for pair in pairs) / sum(pair[True].wall_s for pair in pairs)


def interval(starts: list[list[dict[bool, Round]]]) -> tuple[float, float]:
    """A 95% bootstrap interval, which draws starts and then pairs within each."""
    draw = random.Random(0)

    def redrawn() -> list[dict[bool, Round]]:
        return [pair for start in draw.choices(starts, k=len(starts)) for pair in draw.choices(start, k=len(start))]

    low, *_, high = statistics.quantiles([throughput_lost(redrawn()) for _ in range(4000)], n=40)
    return low, high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--toy", action="store_true", help="a model that costs next to nothing; no target applies")
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=12, help="of rounds, for each start")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]

    requests, starts = 64 if options.toy else 24, []
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_checkpoint(Path(folder), tokenizer=True)) if options.toy else options.model
        for index in range(options.starts):
            starts.append(list(pairs_of_one_start(model, requests, options.pairs, traced_first=index % 2 == 0)))
            each = " ".join(f"{throughput_lost([pair]):+.0%}" for pair in starts[-1])
            print(f"start {index + 1}: {throughput_lost(starts[-1]):+.1%} lost; by pair {each}", flush=True)

    pairs = [pair for start in starts for pair in start]
    served = requests * len(pairs)
    for on, name in ((False, "not traced"), (True, "traced")):
        rate = served * OUTPUT_TOKENS / sum(pair[on].wall_s for pair in pairs)
        cpu_ms = 1e3 * sum(pair[on].cpu_s for pair in pairs) / served
        print(f"{name:11}{rate:8.0f} output tokens/s{cpu_ms:8.2f} ms of CPU a request")
    low, high = interval(starts)
    print(f"throughput lost: {throughput_lost(pairs):+.1%} (95%: {low:+.1%} to {high:+.1%}) over {len(pairs)} pairs")
    if not options.toy and high >= TARGET:
        sys.exit(f"target under {TARGET:.0%}: {'MISSED' if low >= TARGET else 'too noisy to tell; raise --starts'}")


if __name__ == "__main__":
    main()
