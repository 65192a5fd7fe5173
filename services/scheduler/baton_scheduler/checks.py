"""The small checks that validation is made of. Each takes the name of the field, and raises InvalidRequest."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from baton_scheduler.asked import JsonObject
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES

Number = TypeVar("Number", int, float)


def check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidRequest(name, f"has {count} entries, but at most {most} are allowed")


def check_ids(name: str, ids: Sequence[int], vocab_size: int) -> tuple[int, ...]:
    ids = tuple(ids)
    for id in (min(ids), max(ids)) if ids else ():
        if not 0 <= id < vocab_size:
            raise InvalidRequest(name, f"has the token id {id}, but this model's are 0 to {vocab_size - 1}")
    return ids


def check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(name, f"has half a surrogate pair at index {error.start}, which is not text") from None


def within(name: str, value: Number | None, low: Number, high: Number, *, default: Number) -> Number:
    if value is None:
        return default
    if not low <= value <= high:  # true of NaN too
        raise InvalidRequest(name, f"is {value}, but must be from {low} to {high}")
    return value


@dataclass
class Allowance:
    """How much text and JSON the parts of a field may have together. Each part is measured before it is read."""

    field: str
    most_chars: int
    why: str = "are allowed"
    refusal: type[InvalidRequest] = InvalidRequest  # of too many characters
    chars: int = 0
    values: int = 0

    def spend(self, chars: int) -> None:
        self.chars += chars
        if self.chars > self.most_chars:
            problem = f"has {self.chars} characters or more, but at most {self.most_chars} {self.why}"
            raise self.refusal(self.field, problem)

    def text(self, name: str, text: str) -> str:
        self.spend(len(text))
        check_unicode(name, text)
        return text

    def json_object(self, name: str, asked: JsonObject) -> dict[str, Any]:
        value = _parse(name, self.text(name, asked)) if isinstance(asked, str) else dict(asked)
        self._check_shape(name, value)
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except ValueError:
            raise InvalidRequest(name, "has NaN, or a number too large for JSON") from None
        if not isinstance(asked, str):
            self.spend(len(text))
        check_unicode(name, text)
        return value

    def _check_shape(self, name: str, value: dict[str, Any]) -> None:
        level: list[dict[str, Any] | list[Any]] = [value]
        for _ in range(MAX_JSON_DEPTH):
            self.values += sum(map(len, level))
            if self.values > MAX_JSON_VALUES:
                raise InvalidRequest(self.field, f"has more than the {MAX_JSON_VALUES} JSON values that are allowed")
            members = (member for outer in level for member in (outer.values() if isinstance(outer, dict) else outer))
            if not (level := [member for member in members if isinstance(member, dict | list)]):
                return
        raise _too_deep(name)


def _parse(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InvalidRequest(name, f"must be JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest(name, f"must be a JSON object, but begins with {text.strip()[:20]!r}")
    return value


def _too_deep(name: str) -> InvalidRequest:
    return InvalidRequest(name, f"is nested more than the {MAX_JSON_DEPTH} levels that are allowed")
