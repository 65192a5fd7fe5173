"""Looks at a server again and again during a run, and sums up what it saw."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from baton_bench.clients.interface import CallError, Client
from baton_bench.clients.over_http import HttpClient
from baton_bench.readings import Load, Reading, from_metrics, from_status
from baton_bench.result import ServerFacts
from baton_bench.status import read_status

N = TypeVar("N", int, float)

_STATUS_INTERVAL_S = 0.25
_METRICS_INTERVAL_S = 1.0  # a page of metrics costs a server far more
_FULL_KV = 0.9
_FEWEST_PLATEAU_READINGS = 3


class Watch:
    """Prefers Baton's status. `metrics` is a client whose URL is the page of metrics, if that is given."""

    def __init__(self, client: Client, metrics: Client | None = None) -> None:
        self._client, self._metrics = client, metrics
        self._has_status = metrics is None
        self.readings: list[Reading] = []

    async def read(self) -> None:
        if self._has_status and (status := await read_status(self._client)):
            self.readings.append(from_status(status))
        elif not (self._has_status and self.readings):
            self._has_status = False
            if reading := await self._read_metrics():
                self.readings.append(reading)

    async def keep_reading(self) -> None:
        """Until cancelled. A server that said nothing to the first `read` is left alone."""
        while self.readings:
            await asyncio.sleep(_STATUS_INTERVAL_S if self._has_status else _METRICS_INTERVAL_S)
            await self.read()

    async def _read_metrics(self) -> Reading | None:
        client = self._metrics or self._client
        if not isinstance(client, HttpClient):
            return None
        try:
            page = await client.get(client.url if self._metrics else f"{client.root}/metrics")
        except CallError:
            return None
        return from_metrics(page.decode(errors="replace"))


def sum_up(readings: Sequence[Reading], typical_prompt_tokens: float, typical_output_tokens: float = 0) -> ServerFacts:
    """The first reading is from before the run, and the last from after it."""
    if len(readings) < 2:
        return ServerFacts()
    first, *during, last = readings
    loads = [load for reading in during for stage in reading.stages for load in stage]
    peak_running = _highest(load.sequences for load in loads)
    cap = _highest(load.max_num_seqs for stage in last.stages for load in stage)
    waits = [reading for reading in during if reading.queued]

    def is_at_cap(load: Load) -> bool:
        # Where the server does not tell its cap, a batch that stays at its peak while requests wait shows it.
        return bool(load.sequences) and (load.sequences or 0) >= (load.max_num_seqs or peak_running or 0)

    def lacks_kv(load: Load) -> bool:
        # Baton admits a request only if it can grow beside the others, which have half of their output to go.
        needed = typical_prompt_tokens + typical_output_tokens * (1 + (load.sequences or 0) / 2)
        too_little = load.kv_free_tokens is not None and load.kv_free_tokens < needed
        return too_little or (load.kv_usage or 0) >= _FULL_KV

    peak_kv_usage = _highest(load.kv_usage for load in loads)
    can_tell_cap = peak_running is not None and (cap is not None or len(waits) >= _FEWEST_PLATEAU_READINGS)
    preemptions = _growth(first.preemptions, last.preemptions)
    return ServerFacts(
        preemptions=None if preemptions is None else round(preemptions),
        peak_memory_bytes=_highest(reading.peak_memory_bytes for reading in readings),
        peak_kv_usage=peak_kv_usage,
        peak_running=peak_running,
        peak_queued=_highest(reading.queued for reading in during),
        queued_at_cap=_share_blocked(waits, is_at_cap) if can_tell_cap else None,
        queued_for_kv=None if peak_kv_usage is None else _share_blocked(waits, lacks_kv),
        slow_link=last.slow_link,
        mean_queue_ms=_mean_ms(_growth(first.queue_s, last.queue_s), _growth(first.queue_count, last.queue_count)),
        mean_tokenize_ms=_mean_ms(
            _growth(first.prepare_s, last.prepare_s), _growth(first.prepare_count, last.prepare_count)
        ),
        max_num_seqs=cap,
        max_num_batched_tokens=last.max_num_batched_tokens,
    )


def _share_blocked(waits: Sequence[Reading], is_full: Callable[[Load], bool]) -> float | None:
    blocked = sum(any(all(map(is_full, stage)) for stage in reading.stages) for reading in waits)
    return blocked / len(waits) if waits else None


def _highest(values: Iterable[N | None]) -> N | None:
    return max((value for value in values if value is not None), default=None)


def _growth(before: float | None, after: float | None) -> float | None:
    """Unknown too if the counter fell, as the server has then started anew."""
    return None if before is None or after is None or after < before else after - before


def _mean_ms(seconds: float | None, count: float | None) -> float | None:
    return seconds * 1000 / count if seconds is not None and count else None
