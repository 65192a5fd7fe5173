"""The figures of a point that the report shows, each named once for tiles, tables and charts."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from baton_bench.outcome import Targets
from baton_bench.report.figures import UNKNOWN, figure, gibibytes
from baton_bench.result import Point, Result

LATENCIES = {"ttft_ms": "First token", "itl_ms": "Token gap", "queue_ms": "Queue", "e2e_ms": "End to end"}
PERCENTILES = ("p50", "p95", "p99")


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str
    of: Callable[[Point], float | None]
    better: Literal["higher", "lower"] | None = None
    target: Callable[[Targets], float | None] = lambda _: None
    absent: str = UNKNOWN  # what None means

    def text(self, value: float | None) -> str:
        return self.absent if value is None else figure(value)

    @property
    def title(self) -> str:
        return f"{self.name}, {self.unit}" if self.unit else self.name


def _path(*names: str) -> Callable[[Point], float | None]:
    """Follows attributes from a point, and gives None where one of them is None."""

    def follow(point: Point) -> float | None:
        value = getattr(point, names[0])
        for name in names[1:]:
            value = None if value is None else getattr(value, name)
        return value  # type: ignore[no-any-return]

    return follow


def latency(kind: str, percentile: str) -> Measure:
    target = attrgetter(kind) if kind in ("ttft_ms", "itl_ms") else lambda _: None
    return Measure(f"{LATENCIES[kind]} {percentile}", "ms", _path("scorecard", kind, percentile), "lower", target)


def _percent(of: Callable[[Point], float | None]) -> Callable[[Point], float | None]:
    return lambda point: None if (part := of(point)) is None else 100.0 * part


def _preemptions(point: Point) -> int | None:
    return point.scorecard.preemptions if point.server.preemptions is None else point.server.preemptions


OFFERED = Measure("Offered", "requests/s", _path("scorecard", "offered_per_s"), absent="all at once")
COMPLETED = Measure("Completed", "requests/s", _path("scorecard", "completed_per_s"), "higher")
GOODPUT = Measure("Goodput", "requests/s", _path("scorecard", "goodput_per_s"), "higher")
OUTPUT = Measure("Output", "tokens/s", _path("scorecard", "output_tokens_per_s"), "higher")
FIRST_TOKEN, GAP = latency("ttft_ms", "p95"), latency("itl_ms", "p95")
REJECTED = Measure("Rejected", "", _path("scorecard", "rejected"), "lower")
FAILED = Measure("Failed", "", _path("scorecard", "failed"), "lower")
RESPONSE_COST = Measure("Cost per accepted response", "", _path("scorecard", "cost", "per_accepted_response"), "lower")

THROUGHPUT = [OFFERED, COMPLETED, GOODPUT, OUTPUT, Measure("Duration", "s", _path("scorecard", "duration_s"))]
REQUESTS = [
    Measure("Sent", "", _path("scorecard", "requests")),
    Measure("Completed", "", _path("scorecard", "completed")),
    Measure("Accepted: within the targets", "", _path("scorecard", "accepted")),
    Measure("Cancelled by the work", "", _path("scorecard", "cancelled")),
    REJECTED,
    FAILED,
    Measure("Unfinished", "", _path("scorecard", "unfinished"), "lower"),
    Measure("Retries", "", _path("scorecard", "retries"), "lower"),
]
TOKENS = [
    Measure("Prompt tokens", "", _path("scorecard", "prompt_tokens")),
    Measure("Of those, cached", "", _path("scorecard", "cached_tokens")),
    Measure("Output tokens", "", _path("scorecard", "output_tokens")),
]
LOAD = [
    Measure("Preemptions", "", _preemptions, "lower"),
    Measure("Peak memory", "GiB", lambda point: gibibytes(point.server.peak_memory_bytes), "lower"),
    Measure("Peak KV use", "%", _percent(_path("server", "peak_kv_usage"))),
    Measure("Peak running on a worker", "", _path("server", "peak_running")),
    Measure("Peak queued", "", _path("server", "peak_queued")),
    Measure("Longest pause in a stream", "ms", _path("scorecard", "longest_pause_ms"), "lower"),
    Measure("Client's lateness p99", "ms", _path("scorecard", "late_ms", "p99")),
    Measure("Client's CPU", "% of a core", _percent(_path("client_cpu"))),
]
COST = [
    Measure("GPU-hours", "", _path("scorecard", "cost", "gpu_hours")),
    Measure("Cost of the run", "", _path("scorecard", "cost", "total")),
    Measure("Cost per million tokens", "", _path("scorecard", "cost", "per_million_tokens"), "lower"),
    Measure("Cost per million output tokens", "", _path("scorecard", "cost", "per_million_output_tokens"), "lower"),
    RESPONSE_COST,
]


def best_point(result: Result) -> Point | None:
    """The point that stands for its run: the highest goodput, or the highest output where all are equal in that."""
    ahead = [point for point in result.points if not point.returning] or result.points
    return max(ahead, key=attrgetter("scorecard.goodput_per_s", "scorecard.output_tokens_per_s"), default=None)
