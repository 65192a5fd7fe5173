"""The metrics of placement, of links and of workers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import get_args

from baton.rpc.stubs import fleet_pb2
from baton_scheduler.metrics import buckets
from baton_scheduler.metrics.series import Labels, Page
from baton_scheduler.policy.dispatcher import Cause, Dispatcher
from baton_scheduler.policy.links import PairState, Verdict
from baton_scheduler.policy.placement import Kind, Site
from baton_scheduler.policy.workers import DEFAULT_POOL, Worker, WorkerState
from baton_scheduler.vitals import Vitals

WORKER = ("worker", "role", "pool")
ROLES = ("prefill", "decode")
TRANSPORTS = ("nixl", "grpc")

# The metric, its field of DeviceUse, and its meaning.
_GPU_GAUGES = (
    ("baton:gpu_memory_used_bytes", "memory_used_bytes", "The GPU's memory in use, by any process."),
    ("baton:gpu_memory_total_bytes", "memory_total_bytes", "The GPU's memory."),
    ("baton:gpu_compute_utilization", "compute_use", "The share of time in which a kernel ran."),
    ("baton:gpu_memory_bandwidth_utilization", "bandwidth_use", "The share of time in which memory was in use."),
    ("baton:gpu_power_watts", "power_watts", "The power that the GPU draws."),
)


class FleetMetrics:
    """Counts the fleet's events."""

    def __init__(self, page: Page) -> None:
        counter, histogram, moved = page.counter, page.histogram, ("pool", "transport")
        self._placements = counter("baton:placements_total", "Attempts placed.", ("pool", "reason"))
        self.preemptions = counter("vllm:num_preemptions_total", "Times that a request gave way.", ("pool",))
        self._replays = counter("baton:replays_total", "Attempts sent back to the queue.", ("pool", "cause"))
        self._lost = counter("baton:workers_lost_total", "Workers that left without draining.", ("pool", "role"))
        self._handoffs = counter("baton:handoffs_total", "Finished hand-offs.", moved)
        self._handoff_bytes = counter("baton:handoff_bytes_total", "The KV that hand-offs moved.", moved)
        self._handoff_times = histogram(
            "baton:handoff_seconds", "The part of a copy that prefill did not hide.", moved, buckets.STEP_S
        )
        self._steps = (
            histogram("vllm:iteration_tokens_total", "The tokens of a step.", WORKER, buckets.STEP_TOKENS),
            histogram("baton:step_admitted_sequences", "Sequences new in a step.", WORKER, buckets.STEP_SEQUENCES),
            histogram("baton:step_seconds", "The time of a step.", WORKER, buckets.STEP_S),
        )
        self._namesakes: Counter[Labels] = Counter()  # a worker that dials again overlaps with its old stay
        self.start_at_zero(DEFAULT_POOL)

    def start_at_zero(self, pool: str) -> None:
        self.preemptions.of(pool)
        for counter, values in (
            (self._placements, get_args(Kind)),
            (self._replays, get_args(Cause)),
            (self._lost, ROLES),
            (self._handoffs, TRANSPORTS),
            (self._handoff_bytes, TRANSPORTS),
        ):
            for value in values:
                counter.of(pool, value)
        for transport in TRANSPORTS:
            self._handoff_times.of(pool, transport)

    def joined(self, worker: Worker) -> None:
        self._namesakes[_labels(worker)] += 1
        for histogram in self._steps:
            histogram.of(*_labels(worker))

    def left(self, worker: Worker) -> None:
        self._lost.of(worker.pool, worker.role).value += not worker.draining
        self._namesakes -= Counter([_labels(worker)])
        if _labels(worker) not in self._namesakes:
            for histogram in self._steps:
                del histogram.series[_labels(worker)]

    def stepped(self, worker: Worker, steps: fleet_pb2.Steps) -> None:
        tokens, admitted, times = (histogram.of(*_labels(worker)) for histogram in self._steps)
        for count, sequences, duration_ms in zip(steps.tokens, steps.admitted, steps.duration_ms, strict=True):
            tokens.observe(count)
            admitted.observe(sequences)
            times.observe(duration_ms / 1000)

    def placed(self, site: Site) -> None:
        self._placements.of(site.decode.pool, site.kind).value += 1

    def retried(self, pool: str, cause: Cause) -> None:
        self._replays.of(pool, cause).value += 1
        self.preemptions.of(pool).value += cause == "preempted"

    def handed_off(self, worker: Worker, moved: fleet_pb2.HandedOff) -> None:
        labels = worker.pool, worker.link.transport
        self._handoffs.of(*labels).value += 1
        self._handoff_bytes.of(*labels).value += moved.kv_bytes
        self._handoff_times.of(*labels).observe(moved.handoff_ms / 1000)


def show_workers(page: Page, dispatcher: Dispatcher, vitals: Mapping[Worker, Vitals]) -> None:
    def states() -> Iterator[tuple[Labels, float]]:
        counts = Counter((worker.pool, worker.role, dispatcher.state_of(worker)) for worker in dispatcher.workers)
        pools = sorted({DEFAULT_POOL, *(worker.pool for worker in dispatcher.workers)})
        return ((labels, counts[labels]) for labels in product(pools, ROLES, get_args(WorkerState)))

    def gauge(name: str, meaning: str, read: Callable[[Worker], float | None]) -> None:
        page.gauge(name, meaning, WORKER, lambda: ((_labels(worker), read(worker)) for worker in vitals))

    def of_gpus(field: str) -> Callable[[], list[tuple[Labels, float | None]]]:
        return lambda: [((*_labels(w), v.use.gpu_uuid), v.measured(field)) for w, v in vitals.items() if v.use.gpu_uuid]

    page.gauge("baton:workers", "Workers in each state.", ("pool", "role", "state"), states)
    gauge("vllm:num_requests_running", "Sequences in the worker's batch.", lambda w: w.running)
    gauge("baton:worker_waiting_sequences", "Sequences that wait in the worker.", lambda w: vitals[w].waiting)
    gauge("baton:max_num_seqs", "The most sequences in its batch.", lambda w: w.max_num_seqs)
    gauge("baton:max_num_batched_tokens", "The most tokens in a step.", lambda w: w.max_num_batched_tokens)
    gauge("vllm:kv_cache_usage_perc", "The share of KV blocks held.", lambda w: w.kv_blocks_held / w.kv_blocks_total)
    gauge("baton:kv_cache_tokens", "The size of the KV pool.", lambda w: w.kv_blocks_total * w.link.block_size)
    gauge(
        "baton:worker_peak_memory_bytes", "Its highest memory use.", lambda w: vitals[w].measured("memory_peak_bytes")
    )
    for name, field, meaning in _GPU_GAUGES:
        page.gauge(name, meaning, (*WORKER, "gpu"), of_gpus(field))


def show_links(page: Page, dispatcher: Dispatcher) -> None:
    def states() -> Iterator[tuple[Labels, float]]:
        counts = dispatcher.links.overview.counts
        return (((state,), counts[state]) for state in get_args(PairState))

    def gauge(name: str, meaning: str, read: Callable[[Verdict], float | None]) -> None:
        def series() -> Iterator[tuple[Labels, float | None]]:
            for pair in dispatcher.links.overview.worst:
                if pair.verdict and not pair.verdict.failure:
                    yield (pair.prefill.id, pair.decode.id, pair.decode.link.transport), read(pair.verdict)

        page.gauge(name, meaning, ("prefill_worker", "decode_worker", "transport"), series)

    page.gauge("baton:links", "Pairs of workers, by what their check has found.", ("state",), states)
    gauge("baton:link_slow", "1 if the link is slow.", lambda found: bool(found.slow_cause))
    gauge("baton:link_bytes_per_second", "The link's speed in its check.", lambda found: found.gb_per_s * 1e9)
    gauge(
        "baton:link_plain_copy_bytes_per_second",
        "The speed that the link is held against.",
        lambda found: found.plain_copy_gb_per_s * 1e9 or None,
    )


def _labels(worker: Worker) -> Labels:
    return worker.id, worker.role, worker.pool
