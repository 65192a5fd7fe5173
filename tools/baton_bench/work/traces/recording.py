"""What `baton scheduler --record-trace` writes: a header, then an object for each request, in order of ending."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, pairwise

from baton.core.request import MAX_CHOICES
from baton_bench.work.request import Request
from baton_bench.work.traces.blocks import prompt_of
from baton_bench.work.traces.lines import BadValue, Entry, Line, on_line, shown
from baton_bench.work.traces.objects import Fields

VERSION = 1
_HEADER_START = '{"baton_trace"'


def is_as_written(first: Line) -> bool:
    """Whether the file begins as a scheduler's does, with whole objects on single lines."""
    return first.text.startswith((_HEADER_START, '{"arrival_ms"')) and "}" in first.text


def is_recording(first: Fields) -> bool:
    """One that has lost its header, as the end of a longer file has, is still known by its keys."""
    return "baton_trace" in first or "arrival_ms" in first


def without_cut_lines(lines: Iterator[Line], warn: Callable[[str], None]) -> Iterator[Line]:
    """A crash can cut short the last line that a scheduler wrote: the file's last, or that above the next header."""
    for line, following in pairwise(chain(lines, [Line(0, _HEADER_START)])):
        # After a power cut, what was never written reads as zeros.
        is_cut = line.text.startswith(("{", "\0")) and "}" not in line.text
        if is_cut and following.text.startswith(_HEADER_START):
            warn(f"line {line.number} was cut short, as by a crash, and is left out.")
        else:
            yield line


def read_recording(objects: Iterator[Fields], seed: int) -> Iterator[Entry]:
    index = 0
    for fields in objects:
        with on_line(fields.line):
            if "baton_trace" in fields:  # each start of the scheduler writes one
                if (version := fields.whole("baton_trace")) != VERSION:
                    raise BadValue(f"the recording has version {version}, and this Baton reads {VERSION}; upgrade it.")
                continue
            choices = fields.whole("n", 1, least=1, most=MAX_CHOICES)
            request = _request(fields, choices, seed, index)
            entry = Entry(fields.line, request, fields.number("oldest_open_ms", math.inf) / 1000)
        index += 1
        yield from [entry] * choices


def _request(fields: Fields, choices: int, seed: int, index: int) -> Request:
    block_ids = fields.ids("block_ids")
    block_tokens = fields.whole("block_tokens", least=1) if block_ids else 1
    emitted = math.ceil(fields.whole("output_tokens") / choices)
    request = Request(
        fields.number("arrival_ms") / 1000,
        prompt_of(fields.whole("prompt_tokens", least=1), block_ids, block_tokens, seed, index),
        max(1, emitted),
        priority=fields.whole("priority", 0, least=-(2**63), most=2**63),
        tenant=fields.text("tenant"),
        model=fields.text("model"),
    )
    outcome = (fields.text("outcome") or "").strip().lower()
    if outcome not in ("ok", "cancelled", "rejected", "failed"):
        found = shown(outcome) if outcome else "missing"
        raise BadValue(f"outcome is {found}, but must be ok, cancelled, rejected or failed.")
    if outcome == "ok":
        return request
    # Where an unfinished request would have stopped is unknown, so it may go as far as its caller allowed.
    request = replace(request, output_tokens=max(fields.whole("max_tokens", least=1), emitted))
    if outcome != "cancelled":
        return request
    if emitted == 0:
        return replace(request, cancel_after_s=fields.number("duration_ms") / 1000)
    return replace(request, output_tokens=max(request.output_tokens, emitted + 1), cancel_after_tokens=emitted)
