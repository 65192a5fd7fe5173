"""Clients that cancel, run out of time, drop their connection or stop reading, on either front."""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from random import Random

from baton_client import AsyncClient, BatonError
from benchmarks.stress.asks import Ask, words
from benchmarks.stress.callers import NO_PROXY, NO_REMEDIES, Callers, for_http
from benchmarks.stress.fleet import Fleet

SMALL_WINDOW = 4096  # bytes, so that the server soon notices a client that does not read
NARROW_CHANNEL = NO_PROXY | {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": SMALL_WINDOW}
LONGEST_STAY_S = 0.4
LONGEST_STALL_S = 20
ENDLESS_STALL_S = 70  # the server gives up first


class Unruly:
    """Each manner returns what came of it, or raises Failure."""

    def __init__(self, fleet: Fleet, callers: Callers, draw: Random) -> None:
        self._fleet, self._callers, self._draw = fleet, callers, draw

    async def finish(self, ask: Ask) -> str:
        if error := (await self._callers.ask(ask)).error:
            raise Failure(error)
        return "finished"

    async def cancel(self, ask: Ask) -> str:
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.finish(ask), self._stay_s())
        return "cancelled"

    async def run_out_of_time(self, ask: Ask) -> str:
        """Only gRPC has deadlines. One that cannot be met may also be refused at the door."""
        hurried = replace(ask, front="grpc", options=ask.options | {"timeout": self._stay_s()})
        error = (await self._callers.ask(hurried)).error
        if error and not (error.startswith("DeadlineExceededError") or "too long for the call's deadline" in error):
            raise Failure(error)
        return "out of time" if error else "finished"

    async def drop(self, ask: Ask) -> str:
        """Ends a connection of its own in the middle of a call."""
        if ask.front == "http":
            async with self._raw_call(ask):
                await asyncio.sleep(self._stay_s())
        else:
            async with Callers(self._fleet) as own:
                call = asyncio.create_task(own.ask(ask))
                await asyncio.wait([call], timeout=self._stay_s())
            call.cancel()
        return "dropped"

    async def stall(self, ask: Ask) -> str:
        """Asks for megabytes and reads none for a while. Then it leaves, or reads it all."""
        options = {"max_tokens": 400, "n": 2, "logprobs": 20, "ignore_eos": True}
        ask = Ask(words(self._draw, 50), options, ask.front, is_chat=True)
        stall_s, reads_on = self._draw.uniform(1, LONGEST_STALL_S), self._draw.random() < 0.5
        if not reads_on and self._draw.random() < 0.1:
            stall_s = ENDLESS_STALL_S
        await (self._stall_http if ask.front == "http" else self._stall_grpc)(ask, stall_s, reads_on)
        return "stalled, then read" if reads_on else "stalled, then left"

    async def _stall_grpc(self, ask: Ask, stall_s: float, reads_on: bool) -> None:
        client = AsyncClient(self._fleet.address, channel_options=NARROW_CHANNEL, **NO_REMEDIES)
        try:
            async with client, client.stream(ask.prompt, **ask.options) as stream:
                await asyncio.sleep(stall_s)
                if reads_on:
                    await stream.reply()
        except BatonError as error:
            raise Failure(f"after a stall: {error}") from None

    async def _stall_http(self, ask: Ask, stall_s: float, reads_on: bool) -> None:
        async with self._raw_call(ask) as connection:
            await asyncio.sleep(stall_s)
            tail = b""
            while reads_on and b"data: [DONE]" not in tail:
                if not (data := await asyncio.get_running_loop().sock_recv(connection, 2**16)):
                    raise Failure(f"after a stall, the stream ended with {tail[-300:]!r}")
                tail = tail[-300:] + data

    @asynccontextmanager
    async def _raw_call(self, ask: Ask) -> AsyncIterator[socket.socket]:
        """Sends the request, and ends with a reset."""
        path, fields = for_http(ask)
        body, loop = json.dumps(fields), asyncio.get_running_loop()
        with socket.socket() as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_WINDOW)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await loop.sock_connect(connection, (self._fleet.host, self._fleet.http_port))
            head = f"POST {path} HTTP/1.1\r\nhost: baton\r\ncontent-length: {len(body)}\r\n\r\n"
            await loop.sock_sendall(connection, (head + body).encode())
            yield connection

    def _stay_s(self) -> float:
        """Mostly short, so that leaving meets every state of a request."""
        return LONGEST_STAY_S * self._draw.random() ** 2


class Failure(Exception):
    """The server has failed a request."""
