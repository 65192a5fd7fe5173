"""Azure's LLM inference traces: a table of TIMESTAMP, ContextTokens and GeneratedTokens."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from baton_bench.work.prompts import seed_of
from baton_bench.work.request import Request, Segment, WorkError
from baton_bench.work.traces.counts import Counts
from baton_bench.work.traces.lines import BadValue, Entry, Line, on_line
from baton_bench.work.traces.times import Times

_COMMENT = re.compile(r"\s*#(?!#{3}|[A-Z/0]+[!?,;\t])")  # ##### and #REF! are a spreadsheet's broken cells
_TIME_UNITS_S = {"timestamp": None, "timestamps": 1.0, "timestampms": 1e-3}
_COLUMNS = {"TIMESTAMP": _TIME_UNITS_S, "ContextTokens": {"contexttokens"}, "GeneratedTokens": {"generatedtokens"}}


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]
    places: list[int]  # of the three columns


def header_in(line: Line) -> Header | None:
    """Raises if the line is meant as the header, but lacks a column or has one twice."""
    for delimiter in ",;\t|":
        names = []
        with suppress(csv.Error):
            names = _names(next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True), []))
        found = {column: [i for i, name in enumerate(names) if name in known] for column, known in _COLUMNS.items()}
        if sum(map(bool, found.values())) >= 2:
            for column, places in found.items():
                if len(places) != 1:
                    raise WorkError(
                        f"line {line.number}: the header has {len(places)} columns named {column}, not one."
                    )
            return Header(line.number, delimiter, names, [places[0] for places in found.values()])
    return None


def read_azure(header: Header, lines: Iterator[Line], seed: int) -> Iterator[Entry]:
    """`lines` are those below the header."""
    times, counts = Times(_TIME_UNITS_S[header.names[header.places[0]]]), Counts(header.delimiter)
    for index, (number, cells) in enumerate(_rows(header, lines)):
        with on_line(number):
            if any(cells[len(header.names) :]):
                raise BadValue(
                    f"has {len(cells)} cells, but the header has {len(header.names)}; "
                    f"put a value that holds {header.delimiter!r} in quotes."
                )
            time, prompt, output = (cells[place] if place < len(cells) else "" for place in header.places)
            request = Request(
                times.read(time),
                (Segment(seed_of(seed, "row", index), max(1, counts.read("ContextTokens", prompt))),),
                max(1, counts.read("GeneratedTokens", output)),
            )
        yield Entry(number, request)


def _rows(header: Header, lines: Iterator[Line]) -> Iterator[tuple[int, list[str]]]:
    """Leaves out empty rows, comments, units, totals and repeats of the header."""
    texts = ("\n" if _COMMENT.match(line.text) else line.text for line in lines)
    reader = csv.reader(texts, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1  # where the row starts, as a quoted cell may span lines
    try:
        for row in reader:
            cells = [cell.strip().removeprefix("=").strip("'\"") for cell in row]  # ="1" and '1 keep a cell as text
            first = next(filter(None, cells), "")
            is_label = first[:1].isalpha() and (_is_total(first) or _names(cells) == header.names)
            is_units = reader.line_num == 1 and not re.search(r"\d", "".join(cells))
            if first and not is_label and not is_units:
                yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise WorkError(f"line {number}: a quote is misplaced or never closed ({error}).") from None


def _is_total(cell: str) -> bool:
    return cell.lower().rstrip(":") in ("total", "totals", "grand total", "sum")


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
