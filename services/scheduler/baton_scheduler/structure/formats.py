"""Checks a response format, and writes it in llguidance's Lark syntax."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from baton_scheduler.asked import AskedFormat
from baton_scheduler.checks import Allowance, check_count
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.limits import MAX_ALTERNATIVES, MAX_REGEX_CHARS, MAX_SCHEMA_CHARS
from baton_scheduler.structure.schemas import enforceable


class Format(NamedTuple):
    field: str
    rules: str  # define `answer`


def check_format(asked: AskedFormat) -> Format | None:
    if asked.json_object + sum(kind is not None for kind in (asked.json_schema, asked.regex, asked.choice)) > 1:
        raise InvalidRequest("response_format", "must be only one of json_object, json_schema, regex and choice")
    if asked.json_object:
        name = "response_format.json_object"
        return Format(name, f"answer: {json_rule(name, {'type': 'object'})}")
    if asked.json_schema is not None:
        name = "response_format.json_schema"
        schema = Allowance(name, MAX_SCHEMA_CHARS).json_object(name, asked.json_schema)
        return Format(name, f"answer: {json_rule(name, schema)}")
    if asked.regex is not None:
        return _regex("response_format.regex", asked.regex)
    if asked.choice is not None:
        return _choice("response_format.choice", asked.choice)
    return None


def json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(enforceable(name, schema), separators=(',', ':'))}"


def literal(text: str) -> str:
    """Lark's strings are JSON's, except that DEL must be escaped too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(name: str, regex: str) -> Format:
    if not Allowance(name, MAX_REGEX_CHARS).text(name, regex):
        raise InvalidRequest(name, "is empty")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # `regex_to_lark` would drop it
        raise InvalidRequest(name, "ends in a backslash that escapes nothing")
    return Format(name, f"answer: /{regex_to_lark(regex, 'dw')}/")  # \d and \w are ASCII, as in a schema's `pattern`


def _choice(name: str, texts: Sequence[str]) -> Format:
    check_count(name, len(texts), MAX_ALTERNATIVES)
    if not texts or not all(texts):
        raise InvalidRequest(name, "must have at least one text, and no empty one")
    allowance = Allowance(name, MAX_SCHEMA_CHARS)
    literals = (literal(allowance.text(f"{name}[{index}]", text)) for index, text in enumerate(texts))
    return Format(name, f"answer: CHOICE\nCHOICE: {' | '.join(literals)}")
