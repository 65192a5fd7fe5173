"""Fills the templates. They escape every value, and the page forbids itself scripts and any use of the network."""

import re
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from baton_bench.greedy import GreedyComparison
from baton_bench.report import measures
from baton_bench.report.axes import tick_label
from baton_bench.report.figures import figure, gibibytes, run_name, share, targets_text
from baton_bench.report.scorecards import card_of
from baton_bench.report.side_by_side import side_by_side
from baton_bench.report.sweeps import limiting_point, sweep_charts, sweep_table
from baton_bench.result import Result

# Controls, halves of surrogate pairs, and marks that would reverse the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def render(results: Sequence[Result]) -> str:
    """The report of one run, or of several side by side."""
    return _fill(
        "report.html",
        results=results,
        comparison=side_by_side(results) if len(results) > 1 else None,
        sweep_charts=sweep_charts(results),
    )


def render_greedy(comparison: GreedyComparison) -> str:
    return _fill("greedy.html", comparison=comparison)


def _fill(template: str, **values: object) -> str:
    page = _environment().get_template(template).render(values)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], page)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("baton_bench.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    texts = (figure, gibibytes, run_name, share, targets_text, tick_label)
    views = (measures.best_point, card_of, limiting_point, sweep_table)
    environment.filters.update({function.__name__: function for function in (*texts, *views)})
    environment.globals["measures"] = measures
    return environment
