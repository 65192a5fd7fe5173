"""Results as tables for a terminal."""

import sys
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.table import Table

from baton_bench.report.measures import best_point
from baton_bench.result import Point, Result
from baton_bench.scorecard import Band, Spread
from baton_cli.terminal import printable

Row = tuple[str, Callable[[Point], object]]

_MOST_COLUMNS = 3
_ROWS: tuple[Row, ...] = (
    ("offered requests/s", lambda point: point.scorecard.offered_per_s or "-"),
    ("completed requests/s", lambda point: point.scorecard.completed_per_s),
    ("goodput, requests/s", lambda point: point.scorecard.goodput_per_s),
    ("output tokens/s", lambda point: point.scorecard.output_tokens_per_s),
    ("first token, ms *", lambda point: point.scorecard.ttft_ms),
    ("gap, ms *", lambda point: point.scorecard.itl_ms),
    ("queue, ms *", lambda point: point.scorecard.queue_ms),
    ("end to end, ms *", lambda point: point.scorecard.e2e_ms),
    ("longest pause, ms", lambda point: point.scorecard.longest_pause_ms),
    ("requests", lambda point: point.scorecard.requests),
    ("  completed", lambda point: point.scorecard.completed),
    ("    within the targets", lambda point: point.scorecard.accepted),
    ("  cancelled", lambda point: point.scorecard.cancelled),
    ("  rejected", lambda point: point.scorecard.rejected),
    ("  failed", lambda point: point.scorecard.failed),
    ("  unfinished", lambda point: point.scorecard.unfinished),
    ("retries", lambda point: point.scorecard.retries),
    ("preemptions", lambda point: point.scorecard.preemptions),
    ("cached prompt tokens", lambda point: point.scorecard.cached_tokens),
    ("peak memory, GiB", lambda point: (size := point.server.peak_memory_bytes) and size / 2**30),
    ("bottleneck", lambda point: point.verdict.bottleneck),
)
_COST_ROWS: tuple[Row, ...] = (
    ("GPU-hours", lambda point: (cost := point.scorecard.cost) and cost.gpu_hours),
    ("cost per 1M output tokens", lambda point: (cost := point.scorecard.cost) and cost.per_million_output_tokens),
    ("cost per 1M tokens", lambda point: (cost := point.scorecard.cost) and cost.per_million_tokens),
    ("cost per accepted response", lambda point: (cost := point.scorecard.cost) and cost.per_accepted_response),
)


def show_run(result: Result) -> None:
    say(f"\n{result.work.name} on {result.server.model} at {result.server.url}")
    say(f"Targets: {_cell(result.targets.ttft_ms)} ms to the first token, {_cell(result.targets.itl_ms)} ms a gap")
    show_side_by_side([(point.label, point) for point in result.points])
    if len(result.points) == 1:
        _show_bands("prompt tokens", result.points[0].scorecard.by_prompt_length)
        _show_bands("output tokens", result.points[0].scorecard.by_output_length)
    for point in result.points:
        say(f"\nBottleneck at {point.label}: {point.verdict.bottleneck}. {point.verdict.evidence}")
        if point.verdict.advice:
            say(f"  Try next: {point.verdict.advice}")
        for note in [*point.notes, *(f"{count} × {error}" for error, count in point.scorecard.errors.items())]:
            say(f"  {note}")
    if len(result.points) > 1 and (best := best_point(result)):
        say(f"\nThe best goodput is at {best.label}." if best.scorecard.accepted else "\nNo request met the targets.")


def show_side_by_side(columns: Sequence[tuple[str, Point]]) -> None:
    rows = _ROWS + (_COST_ROWS if any(point.scorecard.cost for _, point in columns) else ())
    for start in range(0, len(columns), _MOST_COLUMNS):
        names, points = zip(*columns[start : start + _MOST_COLUMNS], strict=True)
        _show(["* p50 / p95 / p99", *names], ([name, *map(figure, points)] for name, figure in rows))


def say(text: str) -> None:
    print(printable(text))


def _show_bands(title: str, bands: Sequence[Band]) -> None:
    rows = (
        [f"{band.min_tokens}–{band.max_tokens}", f"{band.accepted} of {band.requests}", band.ttft_ms, band.itl_ms]
        for band in bands
    )
    _show([title, "within the targets", "first token, ms *", "gap, ms *"], rows)


def _show(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, head in enumerate(heads):
        table.add_column(printable(head), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    print()
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def _cell(value: object) -> str:
    match value:
        case None:
            return "unknown"
        case Spread():
            return " / ".join(map(_cell, (value.p50, value.p95, value.p99)))
        case float() if abs(value) < 100:
            return f"{value:.3g}"
        case int() | float():
            return f"{value:,.0f}"
    return printable(str(value))
