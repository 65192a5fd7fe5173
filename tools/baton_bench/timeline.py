"""How a run went over time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from baton_bench.outcome import Outcome
from baton_bench.result import Slice
from baton_bench.scorecard import spread

_MOST_SLICES = 60
_SHORTEST_SLICE_S = 0.5


def timeline(outcomes: Sequence[Outcome]) -> list[Slice]:
    end_s = max((outcome.ended_s for outcome in outcomes), default=0.0)
    if end_s <= 0:
        return []
    count = min(max(int(end_s / _SHORTEST_SLICE_S), 1), _MOST_SLICES)
    width_s = end_s / count

    def slices_of(moments: ArrayLike) -> np.typing.NDArray[np.int64]:
        return np.clip(np.asarray(moments, np.float64) / width_s, 0, count - 1).astype(np.int64)

    due_in = slices_of([outcome.due_s for outcome in outcomes])
    ended_in = slices_of([outcome.ended_s for outcome in outcomes])
    offered, ended = np.bincount(due_in, minlength=count), np.bincount(ended_in, minlength=count)
    completed = np.bincount(ended_in, [outcome.ending == "completed" for outcome in outcomes], count)
    in_flight = np.cumsum(offered - ended)
    tokens = np.zeros(count)
    ttfts: list[list[float | None]] = [[] for _ in range(count)]
    for outcome, index in zip(outcomes, due_in, strict=True):
        ttfts[index].append(outcome.ttft_s)
        if outcome.first_token_s is not None:
            tokens[slices_of(outcome.first_token_s)] += max(outcome.output_tokens - len(outcome.gaps_s), 0)
            tokens += np.bincount(slices_of(outcome.first_token_s + np.cumsum(outcome.gaps_s)), minlength=count)
    return [
        Slice(
            start_s=index * width_s,
            offered_per_s=float(offered[index] / width_s),
            completed_per_s=float(completed[index] / width_s),
            output_tokens_per_s=float(tokens[index] / width_s),
            in_flight=int(in_flight[index]),
            ttft_p95_ms=ttft.p95 if (ttft := spread(ttfts[index])) else None,
        )
        for index in range(count)
    ]
