"""An axis of a chart: round ticks, and where a value lies between its ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_MOST_TICKS = 7


@dataclass(frozen=True)
class Axis:
    ticks: list[float]  # the first and the last are its ends
    logarithmic: bool = False

    def place(self, value: float) -> float:
        """From 0 to 1."""
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)


def axis_over(values: Sequence[float], *, may_be_logarithmic: bool = False) -> Axis:
    """Linear from 0, unless that would press the small values flat."""
    low, high = min(values), max(values)
    if may_be_logarithmic and low > 0 and high / low > 30:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        stride = math.ceil((last - first) / (_MOST_TICKS - 1))
        return Axis([10.0**power for power in range(first, last + stride, stride)], logarithmic=True)
    high = high if high > 0 else 1
    unit = 10.0 ** math.floor(math.log10(high) - 1)
    step = next(unit * size for size in (1, 2, 5, 10, 20) if high <= unit * size * (_MOST_TICKS - 1))
    return Axis([step * index for index in range(math.ceil(high / step) + 1)])


def doubling_axis(values: Sequence[float]) -> Axis:
    """For a sweep, whose values often double: each is then a tick."""
    ticks = sorted(set(values))
    if len(ticks) < 2 or ticks[0] <= 0 or ticks[-1] / ticks[0] < 8:
        return axis_over(values)
    whole = Axis(ticks, logarithmic=True)
    spaced = [ticks[0]]
    for tick in ticks[1:-1]:
        if min(whole.place(tick) - whole.place(spaced[-1]), 1 - whole.place(tick)) > 0.1:
            spaced.append(tick)
    return Axis([*spaced, ticks[-1]], logarithmic=True)


def tick_label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= max(size, 10_000):
            return f"{value / size:.3g}{suffix}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
