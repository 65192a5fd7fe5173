"""Numbers and names as the report writes them."""

import math

from baton_bench.outcome import Targets
from baton_bench.result import Result

UNKNOWN = "unknown"


def figure(value: float | None, unit: str = "") -> str:
    """Whole numbers in full, and others to at least three digits."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    decimals = 0 if isinstance(value, int) or value == 0 else min(max(0, 2 - math.floor(math.log10(abs(value)))), 10)
    return f"{value:,.{decimals}f}" + (f"\xa0{unit}" if unit else "")


def share(part: float | None, whole: float = 1) -> str:
    """Never rounded to 0% or 100%, which would hide a few misses."""
    if part is None or not whole:
        return UNKNOWN
    percent = 100 * part / whole
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def gibibytes(count: int | None) -> float | None:
    return None if count is None else count / 2**30


def run_name(result: Result) -> str:
    return f"{result.name} (simulated)" if result.simulated else result.name


def targets_text(targets: Targets) -> str:
    limits = {"first token": targets.ttft_ms, "a request's p95 gap between tokens": targets.itl_ms}
    return ", ".join(f"{name} within {ms:,g}\xa0ms" for name, ms in limits.items() if ms is not None) or "none"
