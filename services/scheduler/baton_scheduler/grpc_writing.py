"""Writes to a gRPC call whose client may have left, or may have stopped reading."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

import grpc

from baton_scheduler import limits
from baton_scheduler.errors import ClientStalled
from baton_scheduler.reply import Reply


class Writer:
    """Its writes are looked at now and then, as a timer for each would add a twentieth to the cost of a message."""

    def __init__(self) -> None:
        self._since_s = math.inf  # when the write that is under way began

    async def send(self, write: Awaitable[None]) -> None:
        self._since_s = time.monotonic()
        try:
            await write
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None  # the client has gone, and grpcio is about to cancel the task
        self._since_s = math.inf

    @asynccontextmanager
    async def watching(self, reply: Reply) -> AsyncIterator[None]:
        """Raises ClientStalled, and empties the reply: the call lasts until its client has read up to the error."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._look(timeout)
                try:
                    yield
                finally:
                    self._next_look.cancel()
        except TimeoutError:
            error = ClientStalled(f"nothing more could be sent for {limits.MAX_STALL_S} s; resume the stream")
            reply.end(error)
            raise error from None

    def _look(self, timeout: asyncio.Timeout) -> None:
        left_s = limits.MAX_STALL_S - max(time.monotonic() - self._since_s, 0)
        if left_s > 0:
            self._next_look = asyncio.get_running_loop().call_later(left_s, self._look, timeout)
        else:
            timeout.reschedule(0)
