"""From settings to a workload: where its requests come from, their sizes and their pace."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

from baton_bench.work.arrivals import arrival_times
from baton_bench.work.builtin import RECIPES, Recipe
from baton_bench.work.request import Request, WorkError, Workload
from baton_bench.work.scaling import resized
from baton_bench.work.settings import WorkSettings
from baton_bench.work.traces.trace import read_trace, trace_sha256

Source = Callable[[], Iterator[Request]]

_EXCLUSIVE = (("workload", "trace"), ("burstiness", "trace"), ("request_rate", "time_scale"))


def load_workload(settings: WorkSettings) -> Workload:
    """Goes through the requests once, so that a bad line is found before the run and not in it."""
    _check(settings)
    return _built_in(settings) if settings.trace is None else _replayed(Path(settings.trace).expanduser(), settings)


def _check(settings: WorkSettings) -> None:
    for one, other in _EXCLUSIVE:
        if getattr(settings, one) is not None and getattr(settings, other) is not None:
            raise WorkError(f"{_flag(one)} and {_flag(other)} exclude each other; give one of them.")
    for name in ("request_rate", "prompt_scale", "output_scale"):
        if (value := getattr(settings, name)) is not None and value < 1e-6:
            raise WorkError(f"{_flag(name)} is {value:g}, but must be at least 0.000001.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _replayed(path: Path, settings: WorkSettings) -> Workload:
    sha256 = trace_sha256(path)
    found: set[str] = set()
    source = partial(read_trace, path, settings.seed, found.add)
    workload = _surveyed(path.name, source, settings.num_prompts, settings)
    warnings = tuple(f"The trace's {warning}" for warning in sorted(found))
    workload = replace(workload, concurrency=settings.max_concurrency, trace_sha256=sha256, warnings=warnings)
    return _paced(workload, _time_scale(workload, settings, own_rate=None))


def _built_in(settings: WorkSettings) -> Workload:
    name = settings.workload or "short-chat"
    recipe = RECIPES[name]
    source: Source = partial(recipe.requests, settings.seed)
    if settings.request_rate or (recipe.rate and not _is_closed_loop(settings)):
        source = partial(_at_random_times, recipe, settings)
        recipe = replace(recipe, concurrency=None)
    elif settings.burstiness:
        raise WorkError("--burstiness shapes random arrivals, and this work has none; give a --request-rate too.")
    workload = _surveyed(name, source, settings.num_prompts or recipe.count, settings)
    workload = replace(workload, concurrency=settings.max_concurrency or recipe.concurrency)
    if recipe.first_segment_is_cached:
        first = next(workload.requests())
        workload = replace(workload, warm_up=(Request(0.0, first.prompt[:1], 1),))
    return _paced(workload, _time_scale(workload, settings, recipe.rate))


def _at_random_times(recipe: Recipe, settings: WorkSettings) -> Iterator[Request]:
    times = arrival_times(settings.burstiness or recipe.burstiness, settings.seed)
    return (replace(request, due_s=next(times)) for request in recipe.requests(settings.seed))


def _surveyed(name: str, source: Source, limit: int | None, settings: WorkSettings) -> Workload:
    def requests(limit: int | None) -> Iterator[Request]:
        return (resized(request, settings) for request in islice(source(), limit))

    count, span_s, longest_tokens = 0, 0.0, 0
    for request in requests(limit):
        count, span_s = count + 1, request.due_s
        longest_tokens = max(longest_tokens, request.prompt_tokens + request.output_tokens)
    return Workload(name, partial(requests, count), count, span_s, longest_tokens)  # a recording may still be growing


def _is_closed_loop(settings: WorkSettings) -> bool:
    return bool(settings.max_concurrency) and settings.request_rate is None and settings.time_scale is None


def _time_scale(workload: Workload, settings: WorkSettings, own_rate: float | None) -> float:
    """A rate is met exactly over the whole run, however the gaps fell."""
    if _is_closed_loop(settings):
        return 0.0
    scale = 1.0 if settings.time_scale is None else settings.time_scale
    rate = settings.request_rate or own_rate
    if rate and workload.offered_rate:
        return scale * workload.offered_rate / rate
    if rate and settings.trace and workload.count > 1:
        raise WorkError(
            f"These {workload.count} requests of {workload.name} all arrive at once, so they have no rate to change; "
            "raise --num-prompts, or leave out --request-rate."
        )
    return scale


def _paced(workload: Workload, time_scale: float) -> Workload:
    def requests() -> Iterator[Request]:
        stream = (replace(request, due_s=request.due_s * time_scale) for request in workload.requests())
        return chain([next(stream)], stream)  # a trace's first request takes many lines: read them before the run

    return replace(workload, requests=requests, span_s=workload.span_s * time_scale)
