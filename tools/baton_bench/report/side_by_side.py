"""Several runs beside each other, each at its best point, with the first as the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_bench.conditions import differences
from baton_bench.report import measures
from baton_bench.report.charts import COLOURS, Bar, Bars, bars
from baton_bench.report.figures import UNKNOWN, figure, run_name
from baton_bench.report.measures import Measure, best_point
from baton_bench.report.tables import Cell, Row, Table
from baton_bench.result import Point, Result

_NOTABLE_CHANGE = 0.05


@dataclass(frozen=True)
class SideBySide:
    differences: list[str]
    table: Table
    charts: list[Bars]


def side_by_side(results: Sequence[Result]) -> SideBySide:
    points = [best_point(result) for result in results]
    groups = {
        "Throughput": measures.THROUGHPUT,
        "Latency": [measures.latency(kind, p) for kind in measures.LATENCIES for p in measures.PERCENTILES],
        "Requests": [*measures.REQUESTS, *measures.TOKENS],
        "Load": measures.LOAD,
        "Cost": measures.COST,
    }
    rows = [
        Row("Point", [Cell(point.label if point else "none") for point in points]),
        Row("Bottleneck", [Cell(point.verdict.bottleneck if point else UNKNOWN) for point in points]),
    ]
    for name, group in groups.items():
        if known := [measure for measure in group if any(value is not None for value in _values(measure, points))]:
            rows += [Row(name), *(_row(measure, points) for measure in known)]
    charts = [
        _chart(measure, results, points)
        for measure in (measures.GOODPUT, measures.OUTPUT, measures.FIRST_TOKEN, measures.GAP)
    ]
    return SideBySide(
        differences(results),
        Table(["", *map(run_name, results)], rows),
        [chart for chart in charts if chart],
    )


def _values(measure: Measure, points: Sequence[Point | None]) -> list[float | None]:
    return [measure.of(point) if point else None for point in points]


def _row(measure: Measure, points: Sequence[Point | None]) -> Row:
    baseline, *others = _values(measure, points)
    return Row(measure.title, [Cell(figure(baseline)), *(_against(baseline, value, measure) for value in others)])


def _against(baseline: float | None, value: float | None, measure: Measure) -> Cell:
    if baseline is None or value is None or value == baseline or not measure.better:
        return Cell(figure(value))
    ratio = f"{value / baseline:,.2f}×" if baseline else ""
    if abs(value - baseline) < _NOTABLE_CHANGE * baseline:
        return Cell(figure(value), ratio)
    if (value > baseline) == (measure.better == "higher"):
        return Cell(figure(value), f"better, {ratio}".rstrip(", "), "good")
    return Cell(figure(value), f"worse, {ratio}".rstrip(", "), "bad")


def _chart(measure: Measure, results: Sequence[Result], points: Sequence[Point | None]) -> Bars | None:
    pairs = enumerate(zip(results, _values(measure, points), strict=True))
    return bars(measure.title, [Bar(run_name(result), value, index % COLOURS) for index, (result, value) in pairs])
