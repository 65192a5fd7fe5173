"""What continuous batching gains over static batching, on the same weights, kernels and batcher.

    python -m benchmarks.static_batching

The two differ in one rule: a static batch admits nobody until its last request has ended. It is spared what else makes
static batching slow: nothing is padded, a request that has ended costs nothing more, tokens stream, and a batch starts
without waiting to be full. They run in turns, and each one's fastest round counts. The clock adds up the steps' times
and skips idle time. The exit status is 1 if their tokens differ on the CPU, where no token depends on the batch.
"""

import argparse
import heapq
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from baton.core.batcher import Batcher
from baton.core.request import Attempt, Rank, Record, Sampling
from baton.engine.runner import Runner
from baton.engine.startup import load_runner
from baton.models.source import fetch
from baton.settings import EngineSettings, ModelSettings
from baton_bench.outcome import Outcome, Targets
from baton_bench.scorecard import Scorecard, score
from baton_bench.work.load import load_workload
from baton_bench.work.prompts import token_ids
from baton_bench.work.request import Workload
from baton_bench.work.settings import WorkSettings

SEATS = 32


@dataclass
class Stream:
    record: Record
    due_s: float
    ids: list[int] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)

    def outcome(self) -> Outcome:
        return Outcome(
            ending="completed",
            due_s=self.due_s,
            ended_s=self.times_s[-1],
            prompt_tokens=len(self.record.prompt_ids),
            output_tokens=len(self.ids),
            first_token_s=self.times_s[0],
            gaps_s=np.diff(self.times_s),
        )


def streams_of(workload: Workload, vocabulary: range) -> list[Stream]:
    streams = []
    for index, request in enumerate(workload.requests()):
        prompt = tuple(token_ids(request.prompt, vocabulary))
        record = Record(Attempt(str(index), 1), Rank(0, index), prompt, Sampling(seed=index), request.output_tokens)
        streams.append(Stream(record, request.due_s))
    return streams


def serve(
    runner: Runner, streams: list[Stream], callers: int, *, static: bool, clock: Callable[[], float] = time.perf_counter
) -> None:
    """Fills in the streams. Each of the callers sends its next request when its last has ended."""
    batcher = Batcher(runner.block_count, runner.limits)  # with an empty cache
    unsent, callers_free_s = deque(streams), [0.0] * callers
    running: dict[Attempt, Stream] = {}
    now_s = 0.0
    while unsent or running:
        if not running:
            now_s = max(now_s, unsent[0].due_s)
        began = clock()
        admits = not (static and running)
        while admits and unsent and callers_free_s and unsent[0].due_s <= now_s:
            if len(running) == runner.limits.max_num_seqs:
                break
            stream = unsent.popleft()
            stream.due_s = max(stream.due_s, heapq.heappop(callers_free_s))
            running[stream.record.attempt] = stream
            batcher.submit(stream.record)
        runner.forward(batcher.plan(), runner.threads)
        batcher.commit(runner.sample(batcher.draws()).wait())
        news = batcher.take_news()
        now_s += clock() - began
        for emitted in news.tokens if news else ():
            stream = running[emitted.attempt]
            stream.ids.append(emitted.token.id)
            stream.times_s.append(now_s)
            if emitted.finish:
                del running[emitted.attempt]
                heapq.heappush(callers_free_s, now_s)


def compare(runner: Runner, workload: Workload, rounds: int) -> tuple[Scorecard, Scorecard, bool]:
    """The static scorecard, the continuous one, and whether every round gave the same tokens."""
    cards: dict[bool, list[Scorecard]] = {True: [], False: []}
    outputs = set()
    for _ in range(rounds):
        for static in cards:
            streams = streams_of(workload, range(runner.spec.vocab_size))
            serve(runner, streams, workload.concurrency or workload.count, static=static)
            cards[static].append(score([stream.outcome() for stream in streams], Targets()))
            outputs.add(tuple(tuple(stream.ids) for stream in streams))
    static, continuous = (min(tries, key=lambda card: card.e2e_ms.mean) for tries in cards.values())
    return static, continuous, len(outputs) == 1


def figures(card: Scorecard) -> dict[str, float]:
    return {
        "output tokens/s": card.output_tokens_per_s,
        "first token p50, ms": card.ttft_ms.p50,
        "first token p95, ms": card.ttft_ms.p95,
        "gap between tokens p50, ms": card.itl_ms.p50,
        "gap between tokens p99, ms": card.itl_ms.p99,
        "end to end p50, ms": card.e2e_ms.p50,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--request-rate", type=float, default=4.0, help="of the open loop")
    options = parser.parse_args()

    model = ModelSettings(options.model)
    settings = EngineSettings(device=options.device, dtype="bfloat16", max_num_seqs=SEATS, kv_cache_tokens=SEATS * 1024)
    runner = load_runner(fetch(model, weights=True), model, settings, lambda _: None)
    runner.pool.zero_()  # or the first to run would pay for touching its pages
    works = {
        f"chat, {SEATS} at a time": WorkSettings(workload="chat"),
        f"short-chat, Poisson at {options.request_rate:g}/s": WorkSettings(
            workload="short-chat", num_prompts=48, request_rate=options.request_rate
        ),
    }
    print(f"{options.model} in bf16 on {options.device}, {runner.threads} threads, at most {SEATS} sequences")
    all_same = True
    for name, work in works.items():
        static, continuous, same = compare(runner, load_workload(work), options.rounds)
        print(f"\n{name:34}{'static':>10}{'continuous':>12}{'ratio':>8}")
        for (label, before), after in zip(figures(static).items(), figures(continuous).values(), strict=True):
            print(f"  {label:32}{before:10.1f}{after:12.1f}{after / before:7.2f}×")
        print(f"  The tokens {'are the same' if same else 'DIFFER'}.")
        all_same &= same
    return 0 if all_same or options.device != "cpu" else 1


if __name__ == "__main__":
    raise SystemExit(main())
