"""A trace of any format, as requests in order of arrival."""

import hashlib
import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from baton_bench.work.request import Request, WorkError
from baton_bench.work.traces.azure import header_in, read_azure
from baton_bench.work.traces.lines import Entry, Line, read_lines, shown
from baton_bench.work.traces.mooncake import read_mooncake
from baton_bench.work.traces.objects import read_objects
from baton_bench.work.traces.recording import is_as_written, is_recording, read_recording, without_cut_lines

MAX_TITLE_LINES = 100
REORDER_LINES = 5000  # how far a line may be from its place in time


def trace_sha256(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise WorkError(f"{path}: is a folder or a pipe; a trace must be a file, as it is read more than once.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise WorkError(f"{path}: cannot be read: {error.strerror}.") from None


def read_trace(path: Path, seed: int, warn: Callable[[str], None]) -> Iterator[Request]:
    """The first request is due at 0. `warn` is told of each line that is left out."""
    start_s = None
    try:
        for request in _by_arrival(_entries(read_lines(path), seed, warn)):
            start_s = request.due_s if start_s is None else start_s
            yield replace(request, due_s=round(request.due_s - start_s, 6))
    except WorkError as error:
        raise WorkError(f"{path}: {error}") from None
    if start_s is None:
        raise WorkError(f"{path}: holds no requests.")


def _entries(lines: Iterator[Line], seed: int, warn: Callable[[str], None]) -> Iterator[Entry]:
    """The content tells the format, whatever the file's name."""
    title = None
    for line in islice(lines, MAX_TITLE_LINES):
        text = line.text.strip()
        if is_as_written(line):
            return _json_entries(without_cut_lines(chain([line], lines), warn), seed)
        if text.lstrip("[ ").startswith(("{", '"{')) or text == "[":
            return _json_entries(chain([line], lines), seed)
        if header := header_in(line):
            return read_azure(header, lines, seed)
        if text and not title:
            title = line
    if not title:
        return iter(())
    raise WorkError(
        f"line {title.number}: {shown(title.text.strip())} starts no known trace; expected JSON objects, "
        "or the header TIMESTAMP,ContextTokens,GeneratedTokens."
    )


def _json_entries(lines: Iterator[Line], seed: int) -> Iterator[Entry]:
    objects = read_objects(lines)
    if (first := next(objects, None)) is None:
        return iter(())
    read = read_recording if is_recording(first) else read_mooncake
    return read(chain([first], objects), seed)


def _by_arrival(entries: Iterator[Entry]) -> Iterator[Request]:
    """Holds back a fixed number of lines, and in a recording all that arrived while some request was still open."""
    held: list[tuple[float, int, Request]] = []
    released_s = -math.inf
    for index, (line, request, complete_until_s) in enumerate(entries):
        if request.due_s < released_s:
            raise WorkError(f"line {line}: is earlier than over {REORDER_LINES} lines above it; sort the file by time.")
        heapq.heappush(held, (request.due_s, index, request))
        while len(held) > REORDER_LINES and held[0][0] <= complete_until_s:
            released_s, _, earliest = heapq.heappop(held)
            yield earliest
    while held:
        yield heapq.heappop(held)[2]
