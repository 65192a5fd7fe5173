"""All that the report says about one point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton_bench.outcome import Targets
from baton_bench.report import measures
from baton_bench.report.charts import Bar, Bars, Lines, bars, lines, series
from baton_bench.report.figures import figure, share
from baton_bench.report.measures import LATENCIES, PERCENTILES, Measure
from baton_bench.report.tables import Cell, Row, Table, latency_cell, measured_cell
from baton_bench.result import Point
from baton_bench.scorecard import Band


@dataclass(frozen=True)
class Card:
    point: Point
    latencies: Table
    figures: list[Table]
    timeline: list[Lines]
    bands: list[Table]
    band_charts: list[Bars]


def card_of(point: Point, targets: Targets) -> Card:
    score = point.scorecard
    groups = {
        "Throughput": [*measures.THROUGHPUT, *measures.TOKENS],
        "Requests": measures.REQUESTS,
        "Load": measures.LOAD,
        "Cost": measures.COST if score.cost else [],
    }
    by_length = {"Prompt": score.by_prompt_length, "Output": score.by_output_length}
    band_charts = [
        _band_chart("ttft_ms", "prompt", score.by_prompt_length, targets.ttft_ms),
        _band_chart("e2e_ms", "output", score.by_output_length, None),
    ]
    return Card(
        point,
        _latencies(point, targets),
        [_figures(name, group, point) for name, group in groups.items() if group],
        _timeline(point, targets),
        [_bands(name, bands, targets) for name, bands in by_length.items() if bands],
        [chart for chart in band_charts if chart],
    )


def _figures(name: str, group: Sequence[Measure], point: Point) -> Table:
    return Table([name, ""], [Row(measure.title, [Cell(measure.text(measure.of(point)))]) for measure in group])


def _latencies(point: Point, targets: Targets) -> Table:
    columns = ("mean", *PERCENTILES, "max")
    rows = []
    for kind, name in LATENCIES.items():
        cells = [measured_cell(measures.latency(kind, column), point, targets) for column in columns]
        target, samples = getattr(targets, kind, None), measures.latency(kind, "count").of(point)
        rows.append(Row(name, [*cells, Cell("" if target is None else f"{target:,g}"), Cell(figure(samples or 0))]))
    return Table(["Latency, ms", *columns, "target", "samples"], rows)


def _timeline(point: Point, targets: Targets) -> list[Lines]:
    def chart(title: str, fields: dict[str, str], target: float | None = None) -> Lines | None:
        drawn = [
            series(name, [(part.start_s, getattr(part, field)) for part in point.timeline], colour)
            for colour, (name, field) in enumerate(fields.items())
        ]
        return lines(title, "seconds into the run", drawn, target=target)

    charts = [
        chart("Requests/s", {"completed": "completed_per_s", "offered": "offered_per_s"}),
        chart("Output, tokens/s", {"": "output_tokens_per_s"}),
        chart("Requests in flight", {"": "in_flight"}),
        chart("First token p95, ms", {"": "ttft_p95_ms"}, targets.ttft_ms),
    ]
    drawn = [one for one in charts if one and len(one.series[0].points) > 1]
    return [replace(one, x=drawn[0].x) for one in drawn]  # so that they can be read against each other


def _band_name(band: Band) -> str:
    return f"{band.min_tokens:,}–{band.max_tokens:,}" if band.min_tokens else f"up to {band.max_tokens:,}"


def _percentile(band: Band, kind: str, percentile: str) -> float | None:
    return getattr(getattr(band, kind), percentile, None)


def _bands(name: str, bands: Sequence[Band], targets: Targets) -> Table:
    rows = []
    for band in bands:
        cells = [Cell(figure(band.requests)), Cell(share(band.accepted, band.requests))]
        for kind in LATENCIES:
            spread = getattr(band, kind)
            target = getattr(targets, kind, None)
            cells += [latency_cell(_percentile(band, kind, p), target) if spread else Cell("–") for p in PERCENTILES]
        rows.append(Row(_band_name(band), cells))
    groups = [("", 3), *((f"{title}, ms", len(PERCENTILES)) for title in LATENCIES.values())]
    return Table([f"{name} tokens", "requests", "accepted", *PERCENTILES * len(LATENCIES)], rows, groups)


def _band_chart(kind: str, length: str, bands: Sequence[Band], target: float | None) -> Bars | None:
    drawn = [Bar(f"{_band_name(band)} tokens", _percentile(band, kind, "p95"), 0) for band in bands]
    return bars(f"{LATENCIES[kind]} p95 by {length} length, ms", drawn, target)
