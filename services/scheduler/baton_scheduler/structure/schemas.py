"""Vets a JSON Schema, and rewrites it into one that llguidance enforces in full.

llguidance passes over keywords that it does not know, or that the draft in `$schema` lacks, and rounds numbers to
doubles. What it knows and cannot do, it refuses by itself.
"""

import math
from collections.abc import Iterator
from typing import Any

from baton_scheduler.errors import InvalidRequest
from baton_scheduler.structure.unions import find_tag_key

_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_VALUES = {"const", "enum", "multipleOf"}
_PLAIN = {
    *("$ref", "$id", "$anchor", "type", "required", "pattern", "format"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_ANNOTATIONS = {
    *("$schema", "$comment", "id", "title", "description", "default", "example", "examples", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator"),
}
_IDLE_SETTINGS = (("uniqueItems", False), ("nullable", False), ("propertyNames", {"type": "string"}))

_FORMATS_OF_ANY_TEXT = {"password", "binary", "path", "file-path", "directory-path"}
# llguidance allows the year 0, 29 February in any year and a 60th second in any minute, which validators refuse.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"({_YEAR}-((0[^2]|1.)-..|02-([01].|2[0-8]))|(..{_LEAP}|{_LEAP}00)-02-29)"
_TIME = "..:..:[0-5]"
_NARROWED_FORMATS = {
    "date": ("date", f"^{_DAY}"),
    "time": ("time", f"^{_TIME}"),
    "date-time": ("date-time", f"^{_DAY}.{_TIME}"),
    **{f"uuid{version}": ("uuid", f"^.{{14}}{version}...-[89abAB]") for version in range(1, 9)},
}

# One optional space after a comma or a colon. Given free white space, a model can write it until `max_tokens`.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Unenforceable(Exception):
    pass


def enforceable(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """`name` is the field's. The schema's size and depth have been checked."""
    try:
        return dict(_vet(schema, "#", schema), **{"x-guidance": _STYLE})
    except _Unenforceable as error:
        raise InvalidRequest(name, f"cannot be enforced: {error}") from None


def _vet(schema: Any, path: str, root: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_vet(item, f"{path}/{index}", root) for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    root = schema if "$id" in schema else root
    vetted: dict[str, Any] = {}
    for keyword, value in schema.items():
        here = f"{path}/{keyword[:40]}"
        if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            vetted[keyword] = {key: _vet(member, f"{here}/{key[:40]}", root) for key, member in value.items()}
        elif keyword in _SCHEMAS:
            vetted[keyword] = _vet(value, here, root)
        elif keyword in _INWARD and isinstance(value, int) and not _is_exact(value):
            vetted[keyword] = math.nextafter(max(-1e308, min(value, 1e308)), _INWARD[keyword])
        elif keyword in _VALUES and not all(map(_is_exact, _integers(value))):
            raise _Unenforceable(f"{here} has an integer beyond 2^53")
        elif any(keyword in known for known in (_MAPS_OF_SCHEMAS, _INWARD, _VALUES, _PLAIN)):
            vetted[keyword] = value
        elif not _has_no_effect(keyword, value):
            raise _Unenforceable(f"the keyword {keyword[:40]!r} at {path} is not supported")
    if _could_repeat_a_key(schema):
        raise _Unenforceable(f"minProperties at {path} could be met by repeating a key; list the keys in required")
    if "anyOf" not in schema and (tag_key := find_tag_key(schema, root)):
        vetted["anyOf"] = vetted.pop("oneOf")
        if not tag_key.required:  # without its tag, an object could match several options
            _append(vetted, "required", tag_key.name)
    if isinstance(name := schema.get("format"), str):
        _settle_format(vetted, name)
    return vetted


def _settle_format(schema: dict[str, Any], name: str) -> None:
    if name in _FORMATS_OF_ANY_TEXT:
        del schema["format"]
    elif name in _NARROWED_FORMATS:
        schema["format"], pattern = _NARROWED_FORMATS[name]
        _append(schema, "allOf", {"pattern": pattern})


def _append(schema: dict[str, Any], keyword: str, entry: Any) -> None:
    entries = schema.get(keyword, [])
    if isinstance(entries, list) and entry not in entries:  # llguidance refuses what is no list
        schema[keyword] = [*entries, entry]


def _has_no_effect(keyword: str, value: Any) -> bool:
    is_extension = keyword.startswith("x-") and keyword != "x-guidance"
    return keyword in _ANNOTATIONS or is_extension or (keyword, value) in _IDLE_SETTINGS


def _is_exact(number: int) -> bool:
    return abs(number) <= 2**53


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _integers(member)


def _could_repeat_a_key(schema: dict[str, Any]) -> bool:
    least, required = schema.get("minProperties"), schema.get("required")
    has_free_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    named = len(required) if isinstance(required, list) else 0
    return has_free_keys and isinstance(least, int | float) and least > named + 1
