"""The soak's rule, on made-up runs of 15 minutes at 40 requests a second."""

from random import Random

import pytest

from benchmarks.stress.flatness import MOST_RISE, Reading, floors


def risen(bytes_a_request=0, threads_a_minute=0, descriptors_a_minute=0):
    """Beside the leaks, caches fill for three minutes, and load adds up to 20 MiB and 12 connections."""
    draw, readings = Random(0), []
    for second in range(900):
        memory_mib = 150 + min(second, 180) / 10 + 20 * draw.random() ** 2 + second * 40 * bytes_a_request / 2**20
        threads, descriptors = 20 + threads_a_minute * second // 60, 30 + descriptors_a_minute * second // 60
        readings.append(Reading(memory_mib, threads, descriptors + draw.randint(0, 12)))
    rows = zip(Reading._fields, *floors(readings), MOST_RISE, strict=True)
    return [what for what, middle, last, most in rows if last - middle > most]


@pytest.mark.parametrize(
    ("leak", "found"),
    [
        ({}, []),
        ({"bytes_a_request": 250}, ["memory_mib"]),
        ({"threads_a_minute": 1}, ["threads"]),
        ({"descriptors_a_minute": 1}, ["descriptors"]),
    ],
)
def test_a_small_leak_fails_it_and_load_and_warming_do_not(leak, found):
    assert risen(**leak) == found
