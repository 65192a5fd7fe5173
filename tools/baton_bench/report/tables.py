"""Tables, as values that the templates draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton_bench.outcome import Targets
from baton_bench.report.figures import figure
from baton_bench.report.measures import Measure
from baton_bench.result import Point


class Cell(NamedTuple):
    text: str
    note: str = ""  # says in words what the tone says in colour
    tone: Literal["", "good", "bad"] = ""


class Row(NamedTuple):
    name: str
    cells: Sequence[Cell] = ()  # none: the heading of the rows below


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Row]
    groups: Sequence[tuple[str, int]] = field(default_factory=list)  # headings above the head, with their widths


def latency_cell(value: float | None, target: float | None) -> Cell:
    if value is not None and target is not None and value > target:
        return Cell(f"▲\xa0{figure(value)}", tone="bad")
    return Cell(figure(value))


def measured_cell(measure: Measure, point: Point, targets: Targets) -> Cell:
    value = measure.of(point)
    return Cell(measure.absent) if value is None else latency_cell(value, measure.target(targets))
