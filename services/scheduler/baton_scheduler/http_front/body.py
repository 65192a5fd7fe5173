"""Reads a request's JSON without stalling the streams beside it.

The parser keeps the GIL, and 16 MiB of `[],` takes seconds. So the work is counted first, a slice at a time. Only
numbers may be many, and they are read by functions in Python, where the parser's thread gives way to the event loop.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from itertools import accumulate
from typing import Any, TypeVar

from starlette.requests import Request

from baton_scheduler.errors import InvalidRequest, Overloaded
from baton_scheduler.http_front.errors import BodyTooLarge, BodyTooSlow
from baton_scheduler.limits import MAX_REQUEST_BYTES

MAX_DEPTH = 128
MAX_VALUES = 1_250_000  # leaves room for a prompt of 2**20 token ids
MAX_COSTLY_VALUES = 250_000  # strings, keys, arrays and objects
MAX_NUMBER_CHARS = 400  # the largest double has 309 digits

MAX_HELD_BYTES = 32 * MAX_REQUEST_BYTES  # of all the bodies that are being read or parsed
SMALL_BYTES = 2**14  # parsed in less time than a thread takes to wake, and never refused for the others' sake
SILENCE_S = 60
WHOLE_BODY_S = 600
SLICE_BYTES = 2**16

T = TypeVar("T")


class BodyReader:
    def __init__(self, thread: Executor) -> None:
        self._thread = thread
        self._held_bytes = 0

    async def read(self, request: Request, translate: Callable[[dict[str, Any]], T]) -> T:
        """What `translate` makes of the body's object. Raises RequestError, and ClientDisconnect."""
        if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
            raise InvalidRequest("body", f"has the Content-Encoding {encoding[:40]!r}, but must not be compressed")
        _check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async for piece in _unless_slow(request.stream()):
                data += piece
                self._held_bytes += len(piece)
                _check_size(len(data))
                if len(data) > SMALL_BYTES and self._held_bytes > MAX_HELD_BYTES:
                    raise Overloaded("too many large requests are being read at once; try again later")
            await _check_shape(data)
            if len(data) <= SMALL_BYTES:
                return translate(_parse(data))
            return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: translate(_parse(data)))
        finally:
            self._held_bytes -= len(data)


async def _unless_slow(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    deadline_s = time.monotonic() + WHOLE_BODY_S
    while True:
        left_s = deadline_s - time.monotonic()
        try:
            async with asyncio.timeout(min(SILENCE_S, left_s)):
                piece = await anext(pieces)
        except StopAsyncIteration:
            return
        except TimeoutError:
            if left_s < SILENCE_S:
                raise BodyTooSlow(f"the body has not come whole within {WHOLE_BODY_S} s") from None
            raise BodyTooSlow(f"nothing more of the body has come for {SILENCE_S} s") from None
        yield piece


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise BodyTooLarge(f"the body has more than {MAX_REQUEST_BYTES} bytes, which is the most that is read")


async def _check_shape(data: bytearray) -> None:
    shape = Shape()
    for start in range(0, len(data), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        shape.add(bytes(data[start : start + SLICE_BYTES]))
        if shape.deepest > MAX_DEPTH:
            raise InvalidRequest("body", f"is nested more than {MAX_DEPTH} levels deep")
        if shape.commas >= MAX_VALUES:
            raise InvalidRequest("body", f"has more than {MAX_VALUES} values")
        if shape.costly > MAX_COSTLY_VALUES:
            raise InvalidRequest("body", f"has more than {MAX_COSTLY_VALUES} strings, keys, arrays and objects")
        if shape.depth < 0:
            return  # parsing fails by here


class Shape:
    """Counts what a JSON text holds, from its slices, with no step of Python for each byte or value."""

    _STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, into and out of a level
    _NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))

    def __init__(self) -> None:
        self.depth = self.deepest = self.commas = self.costly = 0
        self._in_string = False
        self._escape = b""  # a backslash that ended the slice before

    def add(self, piece: bytes) -> None:
        bare = self._without_strings(piece)
        steps = memoryview(bare.translate(self._STEPS, self._NOT_BRACKETS)).cast("b")
        depths = list(accumulate(steps, initial=self.depth))
        self.depth, self.deepest = depths[-1], max(self.deepest, max(depths))
        self.commas += bare.count(b",")
        self.costly += bare.count(b"[") + bare.count(b"{")

    def _without_strings(self, piece: bytes) -> bytes:
        piece = (self._escape + piece).replace(b"\\\\", b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        self.costly += len(outside) - (not self._in_string)  # each part but an open one ends where a string begins
        return b"".join(outside)


def _reader(kind: Callable[[str], T]) -> Callable[[str], T]:
    def read(number: str) -> T:
        if len(number) > MAX_NUMBER_CHARS:
            raise InvalidRequest("body", f"has a number of more than {MAX_NUMBER_CHARS} characters")
        return kind(number)

    return read


def _parse(data: bytearray) -> dict[str, Any]:
    """Lets NaN and half a surrogate pair through, so that the validator can name the field that has them."""
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_int=_reader(int), parse_float=_reader(float))
    except UnicodeDecodeError as error:
        raise InvalidRequest("body", f"must be UTF-8, but is not at byte {error.start}") from None
    except ValueError as error:
        raise InvalidRequest("body", f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("body", "must be a JSON object")
    return value
