"""Recognises a tagged union: a `oneOf` of objects that the value of one property tells apart.

llguidance cannot see that options exclude each other behind `$ref`, which is where pydantic puts them.
"""

from itertools import islice
from typing import Any, NamedTuple

# These bound the work where many options refer to one large schema.
_MAX_KEYS = 16
_MAX_TAGS = 16
_MAX_REQUIRED = 256


class TagKey(NamedTuple):
    name: str
    required: bool  # by every option; pydantic does not require a tag that has a default


def find_tag_key(union: dict[str, Any], root: dict[str, Any]) -> TagKey | None:
    if not isinstance(union.get("oneOf"), list):
        return None
    options = [_resolve(option, root) for option in union["oneOf"]]
    match union, options:
        case {"discriminator": {"propertyName": str(name)}}, [_, *_]:
            names = [name]
        case _, [{"properties": dict(properties)}, *_]:
            names = list(islice(properties, _MAX_KEYS))
        case _:
            return None
    for name in names:
        if _tells_apart(name, options):
            return TagKey(name, all(_requires(option, name) for option in options))
    return None


def _resolve(option: Any, root: dict[str, Any]) -> Any:
    match option:
        case {"$ref": str(pointer)} if pointer.startswith("#/$defs/") and isinstance(root.get("$defs"), dict):
            name = pointer.removeprefix("#/$defs/")
            return None if "$id" in option or set(name) & set("/~%") else root["$defs"].get(name)
    return option


def _tells_apart(name: str, options: list[Any]) -> bool:
    seen: set[str | int] = set()
    for option in options:
        tags = _tags(option, name)
        if not tags or not seen.isdisjoint(tags):
            return False
        seen.update(tags)
    return True


def _tags(option: Any, name: str) -> list[str | int]:
    """All the values that the property can have, if they are a few strings or integers."""
    match option:
        case {"type": "object", "properties": dict(properties)}:
            match properties.get(name):
                case {"const": str() | int() as tag}:
                    return [tag]
                case {"enum": list(tags)} if len(tags) <= _MAX_TAGS and all(isinstance(t, str | int) for t in tags):
                    return tags
    return []


def _requires(option: dict[str, Any], name: str) -> bool:
    required = option.get("required")
    return isinstance(required, list) and name in required[:_MAX_REQUIRED]
