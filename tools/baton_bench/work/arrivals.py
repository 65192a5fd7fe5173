"""When requests are due."""

from collections.abc import Iterator
from random import Random


def arrival_times(rate: float, burstiness: float, seed: int) -> Iterator[float]:
    """Seconds from 0 on, with gaps from a gamma distribution of shape `burstiness`, which at 1 is a Poisson process."""
    random, now_s = Random(f"arrivals {seed}"), 0.0
    while True:
        yield now_s
        now_s += random.gammavariate(burstiness, 1 / burstiness) / rate
