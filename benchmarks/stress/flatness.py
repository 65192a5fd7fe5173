"""The rule by which a soak's readings count as flat.

The first third of the run is for caches to fill. The last third is then compared with the middle one, each by its
lowest tenth: load moves a reading up and down, but only a leak lifts its floor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import psutil


class Reading(NamedTuple):
    memory_mib: float
    threads: float
    descriptors: float

    @classmethod
    def of(cls, process: psutil.Process) -> "Reading":
        return cls(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


# gRPC's pool of threads, and the clients' open connections, come and go by a few.
MOST_RISE = Reading(memory_mib=2, threads=2, descriptors=3)


def floors(readings: Sequence[Reading]) -> tuple[Reading, Reading]:
    """Of the middle third and of the last."""
    third = len(readings) // 3
    return _floor(readings[third : 2 * third]), _floor(readings[2 * third :])


def _floor(readings: Sequence[Reading]) -> Reading:
    return Reading(*(sorted(values)[len(values) // 10] for values in zip(*readings, strict=True)))
