"""Charts, as values that the templates draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton_bench.report.axes import Axis, axis_over, doubling_axis

COLOURS = 6  # of the style sheet


@dataclass(frozen=True)
class Series:
    name: str
    points: list[tuple[float, float]]
    colour: int
    dashed: bool = False


@dataclass(frozen=True)
class Lines:
    title: str
    x_title: str
    series: list[Series]
    x: Axis
    y: Axis
    target: float | None


class Bar(NamedTuple):
    label: str
    value: float | None
    colour: int


@dataclass(frozen=True)
class Bars:
    title: str
    bars: list[Bar]
    target: float | None = None

    @property
    def longest(self) -> float:
        return max(bar.value or 0 for bar in self.bars) or 1


def series(name: str, points: Sequence[tuple[float | None, float | None]], colour: int, dashed: bool = False) -> Series:
    return Series(name, [(x, y) for x, y in points if x is not None and y is not None], colour % COLOURS, dashed)


def lines(
    title: str, x_title: str, drawn: Sequence[Series], *, target: float | None = None, swept: bool = False
) -> Lines | None:
    """None if there is nothing to draw."""
    drawn = [one for one in drawn if one.points]
    if not drawn:
        return None
    xs, ys = zip(*(point for one in drawn for point in one.points), strict=True)
    if target is not None and target > 10 * max(ys):
        target = None  # it would press the lines flat
    y = axis_over(ys if target is None else [*ys, target], may_be_logarithmic=swept)
    return Lines(title, x_title, drawn, doubling_axis(xs) if swept else axis_over(xs), y, target)


def bars(title: str, drawn: Sequence[Bar], target: float | None = None) -> Bars | None:
    return Bars(title, list(drawn), target) if any(bar.value is not None for bar in drawn) else None
