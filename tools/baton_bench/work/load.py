"""From settings to a workload."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from baton_bench.work.arrivals import arrival_times
from baton_bench.work.builtin import RECIPES
from baton_bench.work.request import Request, Workload
from baton_bench.work.scaling import resized
from baton_bench.work.settings import WorkSettings


def load_workload(settings: WorkSettings) -> Workload:
    name = settings.workload or "short-chat"
    recipe = RECIPES[name]
    rate = settings.request_rate or (None if settings.max_concurrency else recipe.rate)

    def requests() -> Iterator[Request]:
        times = arrival_times(rate or 1, settings.burstiness or recipe.burstiness, settings.seed)
        for request in islice(recipe.requests(settings.seed), settings.num_prompts or recipe.count):
            yield resized(replace(request, due_s=next(times)) if rate else request, settings)

    all_ = list(requests())
    return Workload(
        name,
        requests,
        len(all_),
        all_[-1].due_s,
        max(r.prompt_tokens + r.output_tokens for r in all_),
        settings.max_concurrency or (None if rate else recipe.concurrency),
    )
