"""A trace's file as numbered lines of text, and what every format makes of them."""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from baton_bench.work.request import Request, WorkError

MAX_LINE_CHARS = 2**24
MAX_TOKENS = 10**8


class Line(NamedTuple):
    number: int
    text: str


class Entry(NamedTuple):
    line: int
    request: Request  # due by the trace's own clock
    complete_until_s: float = math.inf  # a recording's promise that no later line is due before this


class BadValue(Exception):
    """What is wrong with a value, for `on_line` to say where."""


@contextmanager
def on_line(number: int) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise WorkError(f"line {number}: {error}") from None


def shown(value: object) -> str:
    """For a message: short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def read_lines(path: Path) -> Iterator[Line]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
            # Bytes of a legacy code page can only be in titles and columns that nobody reads.
            text = stack.enter_context(io.TextIOWrapper(file, _encoding(file.peek(4)), errors="replace"))
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), 1):
                if len(line) == MAX_LINE_CHARS:
                    raise WorkError(f"line {number}: is over 16 million characters; put each request on its own line.")
                line = line.replace("\ufeff", "").replace("\x1a", "")  # files joined end to end keep these marks
                yield Line(number, "\n" if line.startswith("```") else line)
    except (OSError, EOFError, zlib.error) as error:
        raise WorkError(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise WorkError("is a workbook or an archive; save the sheet as CSV, or unpack it.")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8"
