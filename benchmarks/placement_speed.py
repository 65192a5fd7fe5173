"""How long the scheduler takes to queue and place one request among 256 busy workers with warm caches.

Run from the repository's root: python -m benchmarks.placement_speed
Only the policy runs; the workers are its records of them. Exits with 1 if `auto`'s p99 is 1 ms or more.
"""

import gc
import sys
import time
from collections import deque
from random import Random

import numpy as np

from baton.core.cost import TYPICAL_GPU
from baton.core.request import Attempt, Rank, Record, Sampling
from baton_bench.work.prompts import block_names
from baton_bench.work.request import Segment
from baton_scheduler.policy.decision import Start
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet, Targets
from baton_scheduler.policy.links import Verdict
from baton_scheduler.policy.placement import Mode
from baton_scheduler.policy.workers import Link, Worker

WORKERS, BLOCK_SIZE, TARGET_MS = 256, 16, 1.0
STREAMS, PROMPTS, TIMED = 2560, 96, 1000  # that run, that are being computed, and that are timed after those
RATE = 3000


def fleet_of(placement: Mode) -> Dispatcher:
    dispatcher = Dispatcher(Fleet(placement, Targets(1.0, 0.025)))
    link = Link(0, "weights", "bfloat16", "plain", BLOCK_SIZE, "nixl")
    for index in range(WORKERS):
        name, role = str(index), "prefill" if index % 2 else "decode"
        dispatcher.join(Worker(name, name, role, link, 25_000, 256, 8192, 131_072, device="cuda", cost=TYPICAL_GPU))
    while pairs := dispatcher.links.start_checks(0):
        for pair in pairs:
            dispatcher.link_checked(pair.decode, Verdict(160), 0)
    return dispatcher


def times_ms(placement: Mode) -> list[float]:
    """Prompts have one of four system prompts, which most workers come to hold, and up to 3,000 tokens more."""
    dispatcher, random, took_ms = fleet_of(placement), Random(0), []
    prompts: deque[Start] = deque()
    streams: deque[Start] = deque()
    for index in range(STREAMS + TIMED):
        now_s, prompt = index / RATE, (Segment(random.randrange(4), 512), Segment(9 + index, random.randint(16, 3000)))
        ids, hashes = (0,) * sum(segment.tokens for segment in prompt), block_names(prompt, BLOCK_SIZE)
        record = Record(Attempt(str(index), 0), Rank(0, index), ids, Sampling(), 200, block_hashes=hashes)
        began = time.thread_time()
        dispatcher.submit(record, BLOCK_SIZE, now_s)
        starts = dispatcher.decide(now_s).starts
        took_ms.append(1000 * (time.thread_time() - began))
        assert len(starts) == 1, "the fleet has room"
        prompts += starts
        if len(prompts) > PROMPTS:
            streams.append(start := prompts.popleft())
            dispatcher.prefilled(start.site.prefill, start.record.attempt)
            dispatcher.handed_off(start.site.decode, start.record.attempt)
            for worker in start.site[:2]:
                worker.cached.update(start.record.block_hashes)
        if len(streams) > STREAMS:
            dispatcher.abandon(streams.popleft().record.attempt.request_id)
        dispatcher.decide(now_s)
    return took_ms[-TIMED:]


def main() -> None:
    gc.disable()  # a collection's pause belongs to no one request
    p99_ms = {}
    for placement in "auto", "split", "colocate":
        median_ms, p99_ms[placement] = np.percentile(times_ms(placement), (50, 99))
        print(f"{placement:9} median {median_ms:.2f} ms, p99 {p99_ms[placement]:.2f} ms of CPU time", flush=True)
    sys.exit(bool(p99_ms["auto"] >= TARGET_MS))


if __name__ == "__main__":
    main()
