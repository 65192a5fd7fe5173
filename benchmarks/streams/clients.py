"""Clients with a connection each. They only note what came when, and read it after the run.

A client library takes as much CPU for a message as the scheduler does, so the default ones speak the protocols bare.
"""

import asyncio
import json
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from baton.rpc.endpoints import open_channel
from baton_client.v1 import inference_pb2 as pb

METHOD = "/baton.v1.InferenceService/GenerateStream"


@dataclass(slots=True)
class Call:
    seed: int
    prompt: str
    max_tokens: int
    began_s: float = field(default_factory=time.monotonic)
    pieces: list[tuple[float, bytes]] = field(default_factory=list)
    refused: bool = False


class Message(NamedTuple):
    at_s: float
    text: str
    token_ids: list[int] | None  # None: the protocol has none
    output_tokens: int  # 0 but in the last


class _Bare(asyncio.Protocol):
    _transport: asyncio.Transport
    _call: Call
    _ended: asyncio.Future[None] | None = None

    async def connect(self, address: str) -> None:
        host, port = address.rsplit(":", 1)
        await asyncio.get_running_loop().create_connection(lambda: self, host, int(port))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_exception(ConnectionError(f"the scheduler hung up after {self._call.pieces[-1:]}"))

    async def _exchange(self, call: Call, request: bytes) -> None:
        self._call, self._ended = call, asyncio.get_running_loop().create_future()
        self._transport.write(request)
        await self._ended

    def _end(self) -> None:
        assert self._ended
        self._ended.set_result(None)


class HttpClient(_Bare):
    _HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: baton\r\ncontent-type: application/json\r\ncontent-length: "

    async def ask(self, call: Call) -> None:
        messages = [{"role": "user", "content": call.prompt}]
        options = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"messages": messages, "max_tokens": call.max_tokens, "seed": call.seed, **options}).encode()
        await self._exchange(call, b"%b%d\r\n\r\n%b" % (self._HEAD, len(body), body))

    def data_received(self, data: bytes) -> None:
        pieces = self._call.pieces
        pieces.append((time.monotonic(), data))
        if len(pieces) == 1 and not data.startswith(b"HTTP/1.1 200"):
            self._call.refused = True
            self._end()
        elif data.endswith(b"0\r\n\r\n"):
            self._end()

    @staticmethod
    def read(call: Call) -> Iterator[Message]:
        rest = b""
        for at_s, data in call.pieces:
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                if not event.endswith(b"[DONE]"):
                    chunk = msgspec.json.decode(event.partition(b"data: ")[2])
                    text = "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
                    yield Message(at_s, text, None, chunk["usage"]["completion_tokens"] if chunk["usage"] else 0)


class GrpcClient(_Bare):
    """As much of HTTP/2 (RFC 9113) as one call at a time needs. A failed call shows as an answer without its end."""

    _DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
    _END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
    _INITIAL_WINDOW_SIZE, _WINDOW, _MAX_FRAME = 4, 2**30, 2**14
    _FIELDS = (
        *((":method", "POST"), (":scheme", "http"), (":path", METHOD), (":authority", "baton")),
        *(("content-type", "application/grpc"), ("te", "trailers")),
    )
    _LITERALS = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in _FIELDS).encode()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._stream, self._rest = -1, b""
        settings = _frame(self._SETTINGS, 0, 0, struct.pack(">HI", self._INITIAL_WINDOW_SIZE, self._WINDOW))
        window = _frame(self._WINDOW_UPDATE, 0, 0, self._WINDOW.to_bytes(4))
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + window)

    async def ask(self, call: Call) -> None:
        self._stream += 2
        body = _request(call)
        body = b"\0" + len(body).to_bytes(4) + body
        frames = [_frame(self._HEADERS, self._END_HEADERS, self._stream, self._LITERALS)]
        for start in range(0, len(body), self._MAX_FRAME):
            flags = self._END_STREAM if start + self._MAX_FRAME >= len(body) else 0
            frames.append(_frame(self._DATA, flags, self._stream, body[start : start + self._MAX_FRAME]))
        await self._exchange(call, b"".join(frames))

    def data_received(self, data: bytes) -> None:
        data = self._rest + data
        while len(data) >= 9 and len(data) >= (end := 9 + int.from_bytes(data[:3])):
            kind, flags, payload, data = data[3], data[4], data[9:end], data[end:]
            if kind == self._DATA:
                self._call.pieces.append((time.monotonic(), payload))
            elif kind == self._HEADERS and flags & self._END_STREAM:
                self._call.refused = not self._call.pieces
                self._end()
            elif kind in (self._PING, self._SETTINGS) and not flags & self._ACK:
                self._transport.write(_frame(kind, self._ACK, 0, payload if kind == self._PING else b""))
        self._rest = data

    @staticmethod
    def read(call: Call) -> Iterator[Message]:
        rest = b""
        for at_s, data in call.pieces:
            rest += data
            while len(rest) >= 5 and len(rest) >= (end := 5 + int.from_bytes(rest[1:5])):
                yield _message(at_s, rest[5:end])
                rest = rest[end:]


class GrpcioClient:
    """The library's own client, to hold the bare one against."""

    async def connect(self, address: str) -> None:
        self._channel = open_channel(address)
        self._method = self._channel.unary_stream(METHOD)

    async def ask(self, call: Call) -> None:
        async for data in self._method(_request(call)):
            call.pieces.append((time.monotonic(), data))

    @staticmethod
    def read(call: Call) -> Iterator[Message]:
        return (_message(at_s, data) for at_s, data in call.pieces)


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes((kind, flags)) + stream.to_bytes(4) + payload


def _request(call: Call) -> bytes:
    chat = pb.Chat(messages=[pb.ChatMessage(role="user", content=call.prompt)])
    return pb.GenerateRequest(chat=chat, max_tokens=call.max_tokens, sampling={"seed": call.seed}).SerializeToString()


def _message(at_s: float, data: bytes) -> Message:
    response = pb.GenerateResponse.FromString(data)
    text = "".join(choice.text for choice in response.choices)
    ids = [token_id for choice in response.choices for token_id in choice.token_ids]
    return Message(at_s, text, ids, response.usage.output_tokens)
