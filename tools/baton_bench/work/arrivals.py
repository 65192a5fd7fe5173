"""When requests are due."""

from collections.abc import Iterator
from random import Random


def arrival_times(burstiness: float, seed: int) -> Iterator[float]:
    """From 0 on, one a second on average. Gaps are gamma-distributed with shape `burstiness`: 1 is Poisson."""
    random, now_s = Random(f"arrivals {seed}"), 0.0
    while True:
        yield now_s
        now_s += random.gammavariate(burstiness, 1 / burstiness)
