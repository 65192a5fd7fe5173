"""A sweep's points as a table, and the sweeps of one or more runs as charts."""

from collections.abc import Sequence

from baton_bench.report import measures
from baton_bench.report.charts import Lines, Series, lines, series
from baton_bench.report.figures import run_name, share
from baton_bench.report.measures import Measure, best_point
from baton_bench.report.tables import Cell, Row, Table, measured_cell
from baton_bench.result import Point, Result

_CHARTED = (
    measures.GOODPUT,
    measures.OUTPUT,
    measures.FIRST_TOKEN,
    measures.GAP,
    measures.COMPLETED,
    measures.RESPONSE_COST,
)
_COLUMNS = (
    measures.OFFERED,
    measures.COMPLETED,
    measures.GOODPUT,
    measures.OUTPUT,
    measures.FIRST_TOKEN,
    measures.GAP,
    measures.REJECTED,
    measures.FAILED,
)


def sweep_table(result: Result) -> Table:
    rows = []
    for point in result.points:
        cells = [measured_cell(measure, point, result.targets) for measure in _COLUMNS]
        accepted = Cell(share(point.scorecard.accepted, point.scorecard.requests))
        rows.append(Row(point.label, [*cells, accepted, Cell(point.verdict.bottleneck)]))
    return Table(["Point", *(measure.title for measure in _COLUMNS), "Accepted", "Bottleneck"], rows)


def limiting_point(result: Result) -> Point | None:
    """Where the best point has no bottleneck, the first one after it that has."""
    best = best_point(result)
    if best is None or best.verdict.bottleneck != "none":
        return None
    later = result.points[result.points.index(best) :]
    return next((point for point in later if not point.returning and point.verdict.bottleneck != "none"), None)


def sweep_charts(results: Sequence[Result]) -> list[Lines]:
    """Runs that sweep the same thing share their charts. A run's colour is its place among `results`."""
    charts = []
    for sweep in dict.fromkeys(result.sweep for result in results if result.sweep):
        runs = {colour: result for colour, result in enumerate(results) if result.sweep == sweep}
        x_title = "offered requests/s" if sweep == "rate" else f"--{sweep}"
        for measure in _CHARTED:
            drawn = [one for colour, run in runs.items() for one in _ways(run, measure, colour, len(results) > 1)]
            targets = {measure.target(run.targets) for run in runs.values()}
            target = targets.pop() if len(targets) == 1 else None
            charts.append(lines(measure.title, x_title, drawn, target=target, swept=True))
    return [chart for chart in charts if chart]


def _ways(result: Result, measure: Measure, colour: int, named: bool) -> list[Series]:
    ahead = [(point.value, measure.of(point)) for point in result.points if not point.returning]
    back = [(point.value, measure.of(point)) for point in result.points if point.returning]
    ahead.sort(key=lambda point: point[0] or 0)
    if not back:
        return [series(run_name(result) if named else "", ahead, colour)]
    name = f"{run_name(result)}, " if named else ""
    return [series(f"{name}going up", ahead, colour), series(f"{name}coming back", ahead[-1:] + back, colour, True)]
