"""Numbers that cost next to nothing to update, and their page for Prometheus.

prometheus_client only writes the page. Its own metrics take a lock and walk the buckets for each value, which is too
much for every token. These need no lock, as only the event loop touches them.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Generic, Protocol, TypeVar

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

SAMPLES_PER_TURN = 64  # of the event loop, so that streams go on during a scrape

Labels = tuple[str, ...]


class Series(Protocol):
    def samples(self, name: str, labels: dict[str, str]) -> list[Sample]: ...


S = TypeVar("S", bound=Series)


@dataclass(slots=True)
class Count:
    value: int = 0

    def samples(self, name: str, labels: dict[str, str]) -> list[Sample]:
        return [Sample(name, labels, self.value)]


class Histogram:
    __slots__ = ("_bounds", "_counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def samples(self, name: str, labels: dict[str, str]) -> list[Sample]:
        buckets = [
            Sample(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
            for bound, count in zip((*self._bounds, float("inf")), accumulate(self._counts), strict=True)
        ]
        return [*buckets, Sample(f"{name}_count", labels, self.count), Sample(f"{name}_sum", labels, self.sum)]


class Family(Generic[S]):
    """The series of one metric. Each exists from the first time that it is asked for."""

    def __init__(self, name: str, label_names: Labels, make: Callable[[], S]) -> None:
        self._name, self._label_names, self._make = name, label_names, make
        self.series: dict[Labels, S] = {}

    def of(self, *labels: str) -> S:
        return self.series.get(labels) or self.series.setdefault(labels, self._make())

    def samples(self, common: dict[str, str]) -> Iterator[Sample]:
        for labels, series in list(self.series.items()):
            yield from series.samples(self._name, common | dict(zip(self._label_names, labels, strict=True)))


def total(family: Family[Count]) -> int:
    return sum(count.value for count in family.series.values())


class Page:
    """Every metric that is declared here has the `common` labels and its own, which take precedence."""

    def __init__(self, **common: str) -> None:
        self._common = common
        self._metrics: list[tuple[Metric, Callable[[dict[str, str]], Iterator[Sample]]]] = []
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)

    def counter(self, name: str, meaning: str, label_names: Labels) -> Family[Count]:
        family = Family(name, label_names, Count)
        self._metrics.append((Metric(name.removesuffix("_total"), meaning, "counter"), family.samples))
        return family

    def histogram(self, name: str, meaning: str, label_names: Labels, bounds: Iterable[float]) -> Family[Histogram]:
        ordered = tuple(sorted({float(bound) for bound in bounds}))
        family = Family(name, label_names, lambda: Histogram(ordered))
        self._metrics.append((Metric(name, meaning, "histogram"), family.samples))
        return family

    def gauge(
        self, name: str, meaning: str, label_names: Labels, read: Callable[[], Iterable[tuple[Labels, float | None]]]
    ) -> None:
        """Its series are those that `read` gives a value at each scrape, so none outlives what it measures."""

        def samples(common: dict[str, str]) -> Iterator[Sample]:
            for labels, value in dict(read()).items():
                if value is not None:
                    yield Sample(name, common | dict(zip(label_names, labels, strict=True)), value)

        self._metrics.append((Metric(name, meaning, "gauge"), samples))

    async def render(self) -> bytes:
        parts = [generate_latest(self._process)]
        for metric, read in self._metrics:
            parts.append(heading := _text(metric, []))
            samples = read(self._common)
            while some := list(islice(samples, SAMPLES_PER_TURN)):
                parts.append(_text(metric, some).removeprefix(heading))
                await asyncio.sleep(0)
        return b"".join(parts)


class _Excerpt(Metric):
    def collect(self) -> list[Metric]:
        return [self]


def _text(metric: Metric, samples: list[Sample]) -> bytes:
    excerpt = _Excerpt(metric.name, metric.documentation, metric.type)
    excerpt.samples = samples
    return generate_latest(excerpt)
