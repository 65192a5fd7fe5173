"""Parses a gRPC request, having counted its fields if it is large.

protobuf parses under the GIL, and 16 MiB of empty messages take it seconds and most of a gigabyte.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from baton.core.request import MAX_CHOICES
from baton_scheduler import limits
from baton_scheduler.errors import InvalidRequest

MAX_UNCOUNTED_BYTES = 2**16
MAX_FIELDS = 2**17  # a request at all of the other limits has about 100,000
MAX_BYTES_PER_ID = 3

_MOST_ENTRIES = {
    "stop": limits.MAX_STOPS,
    "sampling.logit_bias": limits.MAX_LISTED_TOKENS,
    "chat.messages": limits.MAX_MESSAGES,
    "chat.messages.tool_calls": limits.MAX_TOOL_CALLS,
    "chat.tools": limits.MAX_TOOLS,
    "response_format.choice.texts": limits.MAX_ALTERNATIVES,
    "resume.choices": MAX_CHOICES,
}
_VARINT, _SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}

M = TypeVar("M", bound=Message)


async def parse(kind: type[M], data: bytes, max_model_len: int) -> M:
    try:
        if len(data) > MAX_UNCOUNTED_BYTES:
            await asyncio.to_thread(_check_counts, kind.DESCRIPTOR, data, max_model_len)
        return kind.FromString(data)
    except DecodeError as error:
        raise InvalidRequest("request", f"must be valid protobuf with UTF-8 strings: {error}") from None


def _check_counts(descriptor: Any, data: bytes, max_model_len: int) -> None:
    most_ids = {
        "token_ids.ids": max_model_len,
        "stop_token_ids": limits.MAX_LISTED_TOKENS,
        "resume.choices.token_ids": limits.MAX_RESUMED_TOKENS,
    }
    entries: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for count, (path, size) in enumerate(_fields(descriptor, memoryview(data), ""), 1):
        entries[path] += 1
        sizes[path] += size
        if count > MAX_FIELDS:
            raise InvalidRequest("request", f"has more than the {MAX_FIELDS} fields that are allowed")
        if path in _MOST_ENTRIES and entries[path] > _MOST_ENTRIES[path]:
            raise InvalidRequest(path, f"has more than the {_MOST_ENTRIES[path]} entries that are allowed")
        # Shorter lists are left to the validator, which says by how much they are too long.
        if path in most_ids and sizes[path] > max(MAX_BYTES_PER_ID * most_ids[path], 2**20):
            raise InvalidRequest(path.removesuffix(".ids"), f"has far more than the {most_ids[path]} ids that fit")


def _fields(descriptor: Any, data: memoryview, prefix: str) -> Iterator[tuple[str, int]]:
    """The path and the size in bytes of every field, however deep. An unknown one has no path."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _SIZED:
            size, at = _varint(data, at)
        elif wire_type == _VARINT:
            size = _varint(data, at)[1] - at
        elif not (size := _FIXED_SIZES.get(wire_type, 0)):
            raise DecodeError(f"it has the wire type {wire_type}")
        field = descriptor.fields_by_number.get(number) if number < 2**29 else None
        yield prefix + field.name if field else "", size
        if field and field.message_type and wire_type == _SIZED:
            yield from _fields(field.message_type, data[at : at + size], f"{prefix}{field.name}.")
        at += size


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("a number does not end")
