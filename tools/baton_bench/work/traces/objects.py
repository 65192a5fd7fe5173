"""The objects of a JSONL file, also where they are indented over several lines, in an array, or commented."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton_bench.work.request import WorkError
from baton_bench.work.traces.lines import MAX_LINE_CHARS, MAX_TOKENS, BadValue, Line, on_line, shown

_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(rf"{_STRING}|(?:#|//).*|/\*.*?\*/")
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")


@dataclass(frozen=True)
class Fields:
    """One object. A null counts as left out, and a number may be in quotes."""

    line: int
    values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def number(self, key: str, default: float | None = None, least: float = 0, most: float = 1e15) -> float:
        if key not in self:
            if default is None:
                raise BadValue(f"{key} is missing.")
            return default
        value = self.values[key]
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and least <= float(value) <= most:
                return float(value)
        raise BadValue(f"{key} is {shown(value)}, but must be a number from {least:.0f} to {most:.0f}.")

    def whole(self, key: str, default: int | None = None, least: int = 0, most: int = MAX_TOKENS) -> int:
        value = self.number(key, default, least, most)
        if value % 1:
            raise BadValue(f"{key} is {shown(self.values[key])}, but must be a whole number.")
        return int(value)

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is None or isinstance(value, str):
            return value
        raise BadValue(f"{key} is {shown(value)}, but must be text in quotes.")

    def ids(self, key: str) -> list[str]:
        """7, 7.0 and "7" are the same id."""
        values = self.values[key] if key in self else []
        if not isinstance(values, list) or not set(map(type, values)) <= {int, float, str}:
            raise BadValue(f"{key} is {shown(values)}, but must be a list of numbers or strings.")
        return [str(value).removesuffix(".0") for value in values]


def read_objects(lines: Iterator[Line]) -> Iterator[Fields]:
    decoder = json.JSONDecoder(object_pairs_hook=_by_key)
    text, first = "", 0  # what is not decoded yet, and the line where that starts
    for line in lines:
        if not text:
            first = line.number
        text += _plain(line.text)
        if len(text) > MAX_LINE_CHARS:
            raise WorkError(f"line {first}: the object that starts here never ends.")
        if first != line.number and "}" not in line.text:
            continue
        text, start = _without(_LAST_COMMA, text) if re.search(r",\s*[}\]]", text) else text, 0
        while (start := _skip_separators(text, start)) < len(text):
            with on_line(first):
                if not (decoded := _decode(decoder, text, start)):
                    break
            values, start = decoded
            yield Fields(first, values)
            first = line.number
        text = text[start:]
    if text:
        raise WorkError(f"line {first}: the file ends inside this object; complete it or delete it.")


def _decode(decoder: json.JSONDecoder, text: str, start: int) -> tuple[dict[str, Any], int] | None:
    """The object at `start` and where it ends, or None if it goes on in the next line."""
    if text[start] != "{":
        raise BadValue(f"{shown(text[start : start + 100].strip())} is not a JSON object.")
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if rest := text[error.pos :].strip():
            raise BadValue(f"is not valid JSON: {error.msg.removesuffix(' at')} at {shown(rest)}.") from None
        if error.msg.startswith("Invalid control"):
            raise BadValue("is not valid JSON: a quote is never closed.") from None
        return None
    except (ValueError, RecursionError):
        raise BadValue("has a number too long, or lists nested too deeply, to be read.") from None


def _by_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        earlier = values.setdefault(key.strip().lower(), value)
        if earlier is not value and earlier != value:
            raise BadValue(f"{shown(key)} is there twice, with different values.")
    return values


def _plain(text: str) -> str:
    if text.startswith('"{'):  # a spreadsheet took the line for a row, and quoted its cells
        text = re.sub(r'"("?)', r"\1", text)
    if not text.isascii():
        text = text.replace("\xa0", " ")
        if '"' not in text:
            text = re.sub("[\u201c\u201d]", '"', text)
    return _without(_COMMENT, text) if "#" in text or "/" in text else text


def _without(pattern: re.Pattern[str], text: str) -> str:
    """Drops the pattern's matches, but for its first group, which steps over strings."""
    return pattern.sub(r"\1", text)


def _skip_separators(text: str, start: int) -> int:
    match = _BETWEEN_OBJECTS.match(text, start)
    return match.end() if match else start
