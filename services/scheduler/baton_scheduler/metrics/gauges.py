"""What is read from the pools at each scrape: queues, workers and links."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from typing import get_args

from baton_scheduler.catalog import Catalog
from baton_scheduler.metrics.fleet import POOL, ROLES, WORKER, worker_labels
from baton_scheduler.metrics.series import Labels, Page
from baton_scheduler.policy.links import PairState, Verdict
from baton_scheduler.policy.workers import Worker, WorkerState
from baton_scheduler.vitals import Vitals

Readings = Iterator[tuple[Labels, float | None]]

# The metric, its field of DeviceUse, and its meaning.
_GPU_GAUGES = (
    ("baton:gpu_memory_used_bytes", "memory_used_bytes", "The GPU's memory in use, by any process."),
    ("baton:gpu_memory_total_bytes", "memory_total_bytes", "The GPU's memory."),
    ("baton:gpu_compute_utilization", "compute_use", "The share of time in which a kernel ran."),
    ("baton:gpu_memory_bandwidth_utilization", "bandwidth_use", "The share of time in which memory was in use."),
    ("baton:gpu_power_watts", "power_watts", "The power that the GPU draws."),
)


def show_queues(page: Page, catalog: Catalog) -> None:
    """A removed pool may have a successor of its name, so these add up."""

    def requests() -> Readings:
        yield from _sums((pool.name, pool.dispatcher.queued) for pool in catalog.pools)

    def tokens() -> Readings:
        yield from _sums((pool.name, pool.dispatcher.queued_tokens) for pool in catalog.pools)

    def by_tenant() -> Readings:
        queues = ((pool.name, pool.dispatcher.queued_by_tenant()) for pool in catalog.pools)
        yield from _sums(((*name, tenant), count) for name, queue in queues for tenant, count in queue.items())

    page.gauge("vllm:num_requests_waiting", "Requests in the queue.", POOL, requests)
    page.gauge("baton:waiting_prompt_tokens", "Prompt tokens in the queue.", POOL, tokens)
    page.gauge("baton:tenant_requests_waiting", "A tenant's requests in the queue.", (*POOL, "tenant"), by_tenant)


def show_workers(page: Page, catalog: Catalog) -> None:
    def states() -> Readings:
        counts = Counter((*pool.name, w.role, pool.state_of(w)) for pool in catalog.pools for w in pool.vitals)
        usual = product((pool.name for pool in catalog.pools), ROLES, get_args(WorkerState))
        yield from (dict.fromkeys(((*name, role, state) for name, role, state in usual), 0) | counts).items()

    def workers() -> Iterator[tuple[Labels, Worker, Vitals]]:
        return ((worker_labels(pool.name, w), w, v) for pool in catalog.pools for w, v in pool.vitals.items())

    def gauge(name: str, meaning: str, read: Callable[[Worker, Vitals], float | None]) -> None:
        page.gauge(name, meaning, WORKER, lambda: ((labels, read(w, v)) for labels, w, v in workers()))

    def of_gpus(field: str) -> Callable[[], Readings]:
        return lambda: (((*labels, v.use.gpu_uuid), v.measured(field)) for labels, _, v in workers() if v.use.gpu_uuid)

    page.gauge("baton:workers", "Workers in each state.", (*POOL, "role", "state"), states)
    gauge("vllm:num_requests_running", "Sequences in the worker's batch.", lambda w, _: w.running)
    gauge("baton:worker_waiting_sequences", "Sequences that wait in the worker.", lambda _, v: v.waiting)
    gauge("baton:max_num_seqs", "The most sequences in its batch.", lambda w, _: w.max_num_seqs)
    gauge("baton:max_num_batched_tokens", "The most tokens in a step.", lambda w, _: w.max_num_batched_tokens)
    gauge("vllm:kv_cache_usage_perc", "The share of KV blocks held.", lambda w, _: w.kv_blocks_held / w.kv_blocks_total)
    gauge("baton:kv_cache_tokens", "The size of the KV pool.", lambda w, _: w.kv_blocks_total * w.link.block_size)
    gauge("baton:worker_peak_memory_bytes", "Its highest memory use.", lambda _, v: v.measured("memory_peak_bytes"))
    for name, field, meaning in _GPU_GAUGES:
        page.gauge(name, meaning, (*WORKER, "gpu"), of_gpus(field))


def show_links(page: Page, catalog: Catalog) -> None:
    def states() -> Readings:
        counts = ((pool.name.model, pool.dispatcher.links.overview.counts) for pool in catalog.pools)
        yield from _sums(((model, state), count[state]) for model, count in counts for state in get_args(PairState))

    def gauge(name: str, meaning: str, read: Callable[[Verdict], float | None]) -> None:
        def series() -> Readings:
            for pool in catalog.pools:
                for pair in pool.dispatcher.links.overview.worst:
                    if pair.verdict and not pair.verdict.failure:
                        labels = pool.name.model, pair.prefill.id, pair.decode.id, pair.decode.link.transport
                        yield labels, read(pair.verdict)

        page.gauge(name, meaning, ("model_name", "prefill_worker", "decode_worker", "transport"), series)

    page.gauge("baton:links", "Pairs of workers, by what their check has found.", ("model_name", "state"), states)
    gauge("baton:link_slow", "1 if the link is slow.", lambda found: bool(found.slow_cause))
    gauge("baton:link_bytes_per_second", "The link's speed in its check.", lambda found: found.gb_per_s * 1e9)
    gauge(
        "baton:link_plain_copy_bytes_per_second",
        "The speed that the link is held against.",
        lambda found: found.plain_copy_gb_per_s * 1e9 or None,
    )


def _sums(counts: Iterator[tuple[Labels, int]]) -> Readings:
    sums: Counter[Labels] = Counter()
    for labels, count in counts:
        sums[labels] += count
    yield from sums.items()
