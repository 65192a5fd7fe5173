"""From the outcomes of a run to its figures. A figure that cannot be known is None, and never 0."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from baton_bench.outcome import Outcome, Targets

_MOST_ERRORS = 5


@dataclass(frozen=True)
class Spread:
    """Milliseconds. Percentiles interpolate linearly between samples."""

    count: int
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True)
class Price:
    gpus: float
    per_gpu_hour: float


@dataclass(frozen=True)
class Cost:
    """Every GPU is paid for the whole run, so idle time, retries and failures are in each figure."""

    gpu_hours: float
    total: float
    per_million_output_tokens: float | None
    per_million_tokens: float | None  # of prompts and outputs together
    per_accepted_response: float | None


@dataclass(frozen=True)
class Band:
    """The requests whose prompt, or output, had from `min_tokens` to `max_tokens` tokens."""

    min_tokens: int
    max_tokens: int
    requests: int
    completed: int
    accepted: int
    ttft_ms: Spread | None
    itl_ms: Spread | None
    queue_ms: Spread | None
    e2e_ms: Spread | None


@dataclass(frozen=True)
class Scorecard:
    duration_s: float  # from when the first request was due until the last one ended
    requests: int  # the sum of the next five
    completed: int
    cancelled: int
    rejected: int
    failed: int
    unfinished: int
    accepted: int  # completed within the targets
    retries: int
    preemptions: int | None
    prompt_tokens: int  # this and the next leave out rejected and failed requests
    output_tokens: int
    cached_tokens: int | None
    offered_per_s: float | None  # None when all were due at once
    completed_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float
    ttft_ms: Spread | None
    itl_ms: Spread | None
    queue_ms: Spread | None
    e2e_ms: Spread | None  # of completed requests
    late_ms: Spread | None  # how long after they were due the client sent them
    longest_pause_ms: float | None
    errors: dict[str, int]  # the commonest messages of rejections and failures
    cost: Cost | None
    by_prompt_length: list[Band]
    by_output_length: list[Band]  # of completed requests: the others never reached their length


def score(outcomes: Sequence[Outcome], targets: Targets, price: Price | None = None) -> Scorecard:
    dues = [outcome.due_s for outcome in outcomes]
    duration_s = max(outcome.ended_s for outcome in outcomes) - min(dues) if outcomes else 0.0
    endings = Counter(outcome.ending for outcome in outcomes)
    served = [outcome for outcome in outcomes if outcome.ending not in ("rejected", "failed")]
    prompt_tokens = sum(outcome.prompt_tokens for outcome in served)
    output_tokens = sum(outcome.output_tokens for outcome in served)
    accepted = {id(outcome) for outcome in outcomes if targets.met_by(outcome)}
    accepted_count = sum(id(outcome) in accepted for outcome in outcomes)
    pauses = spread(_longest_pause_s(outcome) for outcome in outcomes)
    completed = [outcome for outcome in outcomes if outcome.ending == "completed"]
    return Scorecard(
        duration_s=duration_s,
        requests=len(outcomes),
        completed=endings["completed"],
        cancelled=endings["cancelled"],
        rejected=endings["rejected"],
        failed=endings["failed"],
        unfinished=endings["unfinished"],
        accepted=accepted_count,
        retries=sum(outcome.retries for outcome in outcomes),
        preemptions=_known_sum(outcome.preemptions for outcome in outcomes),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        cached_tokens=_known_sum(outcome.cached_tokens for outcome in served),
        offered_per_s=_ratio(len(dues) - 1, max(dues) - min(dues)) if dues else None,
        completed_per_s=_ratio(len(completed), duration_s) or 0.0,
        output_tokens_per_s=_ratio(output_tokens, duration_s) or 0.0,
        goodput_per_s=_ratio(accepted_count, duration_s) or 0.0,
        **_latencies(outcomes),
        late_ms=spread(outcome.late_s for outcome in outcomes),
        longest_pause_ms=pauses.max if pauses else None,
        errors=dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common(_MOST_ERRORS)),
        cost=_cost(price, duration_s, prompt_tokens, output_tokens, accepted_count) if price else None,
        by_prompt_length=_bands(outcomes, lambda outcome: outcome.prompt_tokens, accepted),
        by_output_length=_bands(completed, lambda outcome: outcome.output_tokens, accepted),
    )


def spread(seconds: Iterable[float | None]) -> Spread | None:
    """The spread of the known values, in milliseconds."""
    return _spread(np.fromiter((value for value in seconds if value is not None), np.float64))


def _spread(seconds: np.typing.NDArray[np.float64]) -> Spread | None:
    if not seconds.size:
        return None
    p50, p95, p99, highest = (np.percentile(seconds, [50, 95, 99, 100]) * 1000).tolist()
    return Spread(seconds.size, float(seconds.mean()) * 1000, p50, p95, p99, highest)


def _latencies(outcomes: Sequence[Outcome]) -> dict[str, Spread | None]:
    gaps = [np.asarray(outcome.gaps_s, np.float64) for outcome in outcomes]
    return {
        "ttft_ms": spread(outcome.ttft_s for outcome in outcomes),
        "itl_ms": _spread(np.concatenate(gaps)) if gaps else None,
        "queue_ms": spread(outcome.queue_s for outcome in outcomes),
        "e2e_ms": spread(outcome.ended_s - outcome.due_s for outcome in outcomes if outcome.ending == "completed"),
    }


def _longest_pause_s(outcome: Outcome) -> float | None:
    return max(outcome.gaps_s, default=None) if outcome.longest_pause_s is None else outcome.longest_pause_s


def _bands(outcomes: Sequence[Outcome], length: Callable[[Outcome], int], accepted: set[int]) -> list[Band]:
    """Bands end at 32, 128, 512 and so on, whatever the work, so that those of two runs line up."""
    by_end: dict[int, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        end = 32
        while end < length(outcome):
            end *= 4
        by_end[end].append(outcome)
    return [
        Band(
            min_tokens=end // 4 + 1 if end > 32 else 0,
            max_tokens=end,
            requests=len(members),
            completed=sum(outcome.ending == "completed" for outcome in members),
            accepted=sum(id(outcome) in accepted for outcome in members),
            **_latencies(members),
        )
        for end, members in sorted(by_end.items())
    ]


def _cost(price: Price, duration_s: float, prompt_tokens: int, output_tokens: int, accepted: int) -> Cost:
    gpu_hours = price.gpus * duration_s / 3600
    total = gpu_hours * price.per_gpu_hour
    return Cost(
        gpu_hours=gpu_hours,
        total=total,
        per_million_output_tokens=_ratio(total * 1e6, output_tokens),
        per_million_tokens=_ratio(total * 1e6, prompt_tokens + output_tokens),
        per_accepted_response=_ratio(total, accepted),
    )


def _known_sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per > 0 else None
