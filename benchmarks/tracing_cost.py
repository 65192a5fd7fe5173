"""What tracing every request costs in throughput.

A shared machine's speed can drift by more than the cost within seconds. So several `baton up` serve the same endless
work, half of them exporting to an OTLP receiver, and all but one are frozen at any time. Each has the whole machine for
a turn of 0.1 s, and its throughput is its tokens over the sum of its turns. Copies of one kind differ only by chance,
which gives the interval. The receiver runs on the same cores, which counts against tracing.

Run from the repository's root on a quiet machine: python -m benchmarks.tracing_cost
Exits with 1 unless the whole 95% interval is under the target.
"""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import fmean

from scipy.stats import ttest_ind

from baton.settings import ModelSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster
from tests.support.collector import Collector

TARGET = 0.03
CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 64, (16, 48)  # equal lengths would let each copy lock into its own rhythm
TURN_S, WARM_UP_S = 0.1, 1.5
FLAGS = ("--device", "cpu", "--kv-cache-tokens", 4096, "--placement", "split")
EXPORT_EVERY_MS = 5000  # OpenTelemetry's default
SERVICES = {"baton-scheduler", "baton-prefill", "baton-decode"}


class Copy:
    """One Baton and its callers."""

    def __init__(self, baton: Cluster) -> None:
        self._baton, self._processes = baton, baton.up.children()
        self._tokens = [0] * CLIENTS
        self._leaving = threading.Event()
        self.trace_ids: list[str] = []
        self.running_s = 0.0

    @property
    def tokens(self) -> int:
        return sum(self._tokens)

    @contextmanager
    def loaded_and_frozen(self) -> Iterator[None]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            self._freeze()
            callers = [pool.submit(self._keep_asking, caller) for caller in range(CLIENTS)]
            try:
                yield
            finally:
                self._leaving.set()
                self._thaw()
            for caller in callers:
                caller.result()

    def take_turn(self) -> None:
        began = time.perf_counter()
        self._thaw()
        time.sleep(TURN_S)
        self._freeze()
        self.running_s += time.perf_counter() - began

    def _keep_asking(self, caller: int) -> None:
        draw = random.Random(caller)
        for seed in count():
            ids, length = draw.choices(range(10, 250), k=PROMPT_TOKENS), draw.randint(*OUTPUT_TOKENS)
            fields = {"token_ids": {"ids": ids}, "max_tokens": length, "ignore_eos": True, "sampling": {"seed": seed}}
            for reply in self._baton.stream(**fields):
                self._tokens[caller] += sum(len(choice.token_ids) for choice in reply.choices)
                if self._leaving.is_set():
                    return
            self.trace_ids.append(reply.route.trace_id)

    def _freeze(self) -> None:
        for process in self._processes:
            process.suspend()

    def _thaw(self) -> None:
        for process in self._processes:
            process.resume()


def tokens_per_s(copies: list[Copy], each_s: float) -> dict[Copy, float]:
    """The order changes with each round, so that no copy always follows the same one."""
    before = {copy: (copy.tokens, copy.running_s) for copy in copies}
    draw = random.Random(0)
    for _ in range(round(each_s / TURN_S)):
        for copy in draw.sample(copies, len(copies)):
            copy.take_turn()
    return {copy: (copy.tokens - tokens) / (copy.running_s - seconds) for copy, (tokens, seconds) in before.items()}


def measure(model: str, copies: int, each_s: float) -> tuple[list[float], list[float]]:
    """The output tokens/s of the copies that are not traced, and of those that are."""
    with Collector() as collector, ExitStack() as stack:
        # The export's timer runs on while a copy is frozen.
        tracing = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": str(EXPORT_EVERY_MS * 2 * copies)}
        every = [Copy(stack.enter_context(Cluster(model, *FLAGS, env=env))) for env in [{}, tracing] * copies]
        for copy in every:
            stack.enter_context(copy.loaded_and_frozen())
        tokens_per_s(every, WARM_UP_S)
        rates = tokens_per_s(every, each_s)
    plain, traced = every[::2], every[1::2]
    arrived = {(span.trace_id.hex(), service) for service, span in collector.received}
    if not arrived >= {(id_, service) for copy in traced for id_ in copy.trace_ids for service in SERVICES}:
        sys.exit("A request was not traced by all three services.")
    return [rates[copy] for copy in plain], [rates[copy] for copy in traced]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--toy", action="store_true", help="a model that costs next to nothing; no target applies")
    parser.add_argument("--copies", type=int, choices=range(2, 9), default=3, help="of each kind")
    parser.add_argument("--seconds", type=float, default=8, help="that each copy runs")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]

    with tempfile.TemporaryDirectory() as folder:
        model = str(write_checkpoint(Path(folder), tokenizer=True)) if options.toy else options.model
        plain, traced = measure(model, options.copies, options.seconds)
    for name, rates in (("not traced", plain), ("traced", traced)):
        print(f"{name:11}{''.join(f'{rate:9.1f}' for rate in rates)} output tokens/s")
    base = fmean(plain)
    low, high = (bound / base for bound in ttest_ind(plain, traced).confidence_interval(0.95))
    print(f"throughput lost: {1 - fmean(traced) / base:+.1%} (95%: {low:+.1%} to {high:+.1%})")
    if not options.toy and high >= TARGET:
        verdict = "MISSED" if low >= TARGET else "too noisy to tell; raise --seconds or --copies"
        sys.exit(f"target under {TARGET:.0%}: {verdict}")


if __name__ == "__main__":
    main()
