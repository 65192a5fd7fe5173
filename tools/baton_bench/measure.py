"""One point of a benchmark: a pass over the work, with the server watched, scored and diagnosed."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from statistics import median
from time import monotonic, thread_time

from baton_bench.diagnosis import Evidence, diagnose
from baton_bench.driver import Run
from baton_bench.outcome import Targets
from baton_bench.result import Point
from baton_bench.scorecard import Price, Scorecard, score
from baton_bench.timeline import timeline
from baton_bench.watch import Watch, sum_up

_SHORTEST_CPU_READING_S = 1.0
_LONG_TAIL = 0.25  # of a run
_LAST_READING_TIMEOUT_S = 2.0  # someone may be waiting after Ctrl-C, and the server may hang


class Measurement:
    """If `take` is cancelled, `point` still gives what was measured until then."""

    def __init__(self, run: Run, watch: Watch) -> None:
        self.run, self._watch = run, watch
        self._client_cpu: float | None = None

    async def take(self) -> None:
        await self._watch.read()
        watching = asyncio.create_task(self._watch.keep_reading())
        began, cpu_began = monotonic(), thread_time()
        try:
            await self.run.finish()
        finally:
            if (elapsed_s := monotonic() - began) >= _SHORTEST_CPU_READING_S:
                self._client_cpu = (thread_time() - cpu_began) / elapsed_s
            watching.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_READING_TIMEOUT_S):
                    await self._watch.read()

    def point(self, label: str, targets: Targets, price: Price | None = None) -> Point:
        run, outcomes = self.run, self.run.outcomes
        card = score(outcomes, targets, price)
        served = [outcome for outcome in outcomes if outcome.output_tokens]
        facts = sum_up(
            self._watch.readings,
            typical_prompt_tokens=median([outcome.prompt_tokens for outcome in outcomes] or [0]),
            typical_output_tokens=median([outcome.output_tokens for outcome in served] or [0]),
        )
        if run.is_closed_loop:  # the server sets the pace
            card = replace(card, offered_per_s=None)
        if facts.preemptions is not None:  # routes miss those of cancelled requests, and count failures too
            card = replace(card, preemptions=facts.preemptions)
        placement = next((reading.placement for reading in self._watch.readings), None)
        evidence = Evidence(
            outcomes, card, facts, targets, self._client_cpu, run.workload.concurrency, run.is_closed_loop, placement
        )
        caveats = Counter(outcome.caveat for outcome in outcomes if outcome.caveat)
        notes = [f"{count} of {card.requests} requests {caveat}." for caveat, count in caveats.items()]
        notes += [*run.workload.warnings, *_tail_notes(run, card)]
        if len({sum(map(len, reading.stages)) for reading in self._watch.readings}) > 1:
            notes.append("Workers joined or left meanwhile.")
        return Point(
            label=label,
            scorecard=card,
            server=facts,
            client_cpu=self._client_cpu,
            verdict=diagnose(evidence),
            notes=notes,
            timeline=timeline(outcomes),
        )


def _tail_notes(run: Run, card: Scorecard) -> list[str]:
    """A short open loop completes less than it offers even on an idle server, and its queue has no time to grow."""
    looks_good = card.accepted > card.completed / 2 and not card.unfinished
    if not run.workload.span_s or not looks_good:
        return []
    if (tail := 1 - run.workload.span_s / card.duration_s) < _LONG_TAIL:
        return []
    return [
        f"{tail:.0%} of the run came after its last request was due, so it does not show that the server can keep up "
        "this rate. Raise --num-prompts to find out."
    ]
