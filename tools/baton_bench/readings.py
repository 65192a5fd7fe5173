"""One look at a server's state: from Baton's status, or from metrics with vLLM's names."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from baton_bench.status import Status

# The parser is slow, and most of a page is buckets.
_WANTED_LINES = re.compile(r"^(?:vllm|baton):\w+(?<!_bucket)[{ ].*$", re.MULTILINE)


@dataclass(frozen=True)
class Load:
    """Of one worker."""

    sequences: int | None
    kv_usage: float | None
    kv_free_tokens: int | None = None
    max_num_seqs: int | None = None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """None is what the server does not say."""

    queued: int | None = None
    stages: list[list[Load]] = field(default_factory=list)  # a request needs room on one worker of each, in its pool
    peak_memory_bytes: int | None = None
    max_num_batched_tokens: int | None = None
    slow_link: str | None = None
    placement: str | None = None
    # Totals since the server began.
    preemptions: float | None = None
    queue_s: float | None = None
    queue_count: float | None = None
    prepare_s: float | None = None
    prepare_count: float | None = None


def from_status(status: Status) -> Reading:
    stages: dict[tuple[str, str, str], list[Load]] = defaultdict(list)
    for worker in status.workers:
        stages[worker.model, worker.pool, worker.role if status.placement == "split" else ""].append(
            Load(
                sequences=worker.running + worker.waiting,
                kv_usage=worker.kv_blocks_held / worker.kv_blocks_total if worker.kv_blocks_total else None,
                kv_free_tokens=(worker.kv_blocks_total - worker.kv_blocks_held) * worker.block_size
                if worker.block_size
                else None,
                max_num_seqs=worker.max_num_seqs or None,
            )
        )
    return Reading(
        queued=status.queued,
        stages=list(stages.values()),
        peak_memory_bytes=sum(worker.peak_memory_bytes or 0 for worker in status.workers) or None,
        max_num_batched_tokens=max((worker.max_num_batched_tokens for worker in status.workers), default=0) or None,
        slow_link=next((str(link) for link in status.links if link.state == "slow"), None),
        placement=status.placement,
        preemptions=status.preemptions,
        prepare_s=status.prepare_seconds,
        prepare_count=status.requests_prepared,
    )


def from_metrics(page: str) -> Reading | None:
    """None if it has no metric that is known here."""
    series: dict[str, list[float]] = defaultdict(list)
    for line in _WANTED_LINES.findall(page):
        with suppress(ValueError):
            for family in text_string_to_metric_families(line):
                for sample in family.samples:
                    series[sample.name] += [sample.value] if math.isfinite(sample.value) else []
    if not series:
        return None

    def total(name: str) -> float | None:
        return sum(series[name]) if series[name] else None

    def highest(name: str) -> float | None:
        return max(series[name], default=None)

    # Older versions of vLLM have the second name.
    kv_usage = max(series["vllm:kv_cache_usage_perc"] or series["vllm:gpu_cache_usage_perc"], default=None)
    busiest = Load(_whole(highest("vllm:num_requests_running")), kv_usage, None, _whole(highest("baton:max_num_seqs")))
    return Reading(
        queued=_whole(total("vllm:num_requests_waiting")),
        stages=[[busiest]],
        peak_memory_bytes=_whole(total("baton:worker_peak_memory_bytes")),
        max_num_batched_tokens=_whole(highest("baton:max_num_batched_tokens")),
        preemptions=total("vllm:num_preemptions_total"),
        queue_s=total("vllm:request_queue_time_seconds_sum"),
        queue_count=total("vllm:request_queue_time_seconds_count"),
        prepare_s=total("baton:request_prepare_seconds_sum"),
        prepare_count=total("baton:request_prepare_seconds_count"),
    )


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
