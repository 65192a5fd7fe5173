"""Which points a benchmark has, and in which order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.errors import StartError
from baton_bench.result import Point
from baton_bench.settings import SweepSettings

_MOST_DOUBLINGS = 12
_LEAST_GAIN = 1.15  # in completed requests a second, from twice the offered rate


@dataclass(frozen=True)
class Step:
    label: str
    value: float | None = None
    returning: bool = False


def swept_values(settings: SweepSettings) -> list[float]:
    """Checks the settings. Empty where there is no sweep, or where the rates are to be found."""
    sweep, command = settings.sweep, settings.serve_command
    sweeps_flag = sweep not in (None, "rate")
    if sweep is None and settings.sweep_values is not None:
        raise StartError("--sweep-values needs a --sweep, which says what they are values of.")
    if sweeps_flag and (settings.sweep_values is None or "{}" not in (command or "")):
        raise StartError(
            f"A sweep of --{sweep} starts the server anew for each value, so it needs --sweep-values, such as 16,64, "
            f"and a command with {{}} for the value, such as --serve-command 'baton up --{sweep} {{}}'."
        )
    if not sweeps_flag and "{}" in (command or ""):
        raise StartError("--serve-command has {} for a swept flag's value, but --sweep names no flag.")
    if settings.sweep_values is None:
        return []
    return [_value(word, whole=sweeps_flag) for word in settings.sweep_values.split(",")]


def rate_steps(rates: Sequence[float], first_rate: float, points: Sequence[Point]) -> Iterator[Step]:
    """Up and back down. Without `rates` it doubles, and the caller adds each step's point to `points`."""
    way_up = []
    for rate in sorted(set(rates)) or [first_rate * 2**doublings for doublings in range(_MOST_DOUBLINGS + 1)]:
        way_up.append(rate)
        yield Step(f"{rate:.4g} requests/s", rate)
        if not rates and len(points) > 1 and _is_saturated(points[-2], points[-1]):
            break
    for rate in reversed(way_up[:-1]):
        yield Step(f"{rate:.4g} requests/s, back", rate, returning=True)


def _is_saturated(before: Point, after: Point) -> bool:
    return after.scorecard.completed_per_s <= _LEAST_GAIN * before.scorecard.completed_per_s


def _value(word: str, *, whole: bool) -> float:
    try:
        value = int(word) if whole else float(word)
        if math.isfinite(value) and value > 0:
            return value
    except (ValueError, OverflowError):
        pass
    kind = "whole numbers" if whole else "numbers"
    raise StartError(f"--sweep-values has {word.strip()!r}, but takes {kind} above 0 with commas between them.")
