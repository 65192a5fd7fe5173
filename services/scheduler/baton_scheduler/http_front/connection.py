"""One HTTP connection: uvicorn's own handling, with bounds on what a client can make it cost."""

import asyncio
from typing import Any

import h11
import structlog
from uvicorn.protocols.http.h11_impl import H11Protocol

from baton_scheduler import limits
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.http_front.errors import error_json

log = structlog.get_logger()

MAX_CHUNKS = 2**16  # of one body; the largest then needs chunks of 256 bytes
LINES_PER_TURN = 1024
BYTES_PER_TURN = 3 * LINES_PER_TURN  # the least chunk is two lines and six bytes

_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
)


class _Parser(h11.Connection):
    """Counts each body's chunks. `refusal` says what was wrong, once it has raised RemoteProtocolError."""

    refusal = InvalidRequest("request", "is not valid HTTP/1.1, or its headers are too long")
    _chunks = 0

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._chunks = 0
        elif isinstance(event, h11.Data) and event.chunk_end:
            self._chunks += 1
            if self._chunks > MAX_CHUNKS:
                self.refusal = InvalidRequest("body", f"comes in more than {MAX_CHUNKS} chunks; send larger ones")
                raise h11.RemoteProtocolError(str(self.refusal))
        return event


class Connection(H11Protocol):
    """h11, as httptools bounds no header and loses the body of a request that offers an upgrade.

    h11 is slow for each chunk, though. So data with many lines is given to it over several turns of the event loop, and
    no more is read meanwhile.
    """

    conn: _Parser
    _waiting = b""
    _stuck_bytes = 0  # that could not be sent at the last look, if none have gone since

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.conn = _Parser(h11.SERVER)
        # uvicorn starts this timer only after a reply.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        self._next_look = self.loop.call_later(limits.MAX_STALL_S, self._look_for_a_stall)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._stuck_bytes = 0
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if not self._waiting and data.count(b"\n") <= LINES_PER_TURN:
            self._parse(data)
            return
        if not self._waiting:
            self.loop.call_soon(self._take_a_turn)
        self._waiting += data
        self.transport.pause_reading()

    def send_400_response(self, msg: str) -> None:
        """For broken framing. The route may have answered already, and must not answer after this."""
        if self.cycle:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = error_json(self.conn.refusal)
            self.transport.write(_REFUSAL % (len(body), body))
        self.transport.close()

    def _look_for_a_stall(self) -> None:
        """A write waits for a client that does not read, and so does closing, both for ever."""
        stuck = self.transport.get_write_buffer_size() if self.flow.write_paused or self.transport.is_closing() else 0
        if 0 < self._stuck_bytes == stuck:
            log.info("connection cut, as its client has stopped reading")
            self.transport.abort()
        else:
            self._stuck_bytes = stuck
            self._next_look = self.loop.call_later(limits.MAX_STALL_S, self._look_for_a_stall)

    def _parse(self, data: bytes) -> None:
        """uvicorn's `data_received` stops the idle timer at any byte. This way only a request's whole head does."""
        self.conn.receive_data(data)
        self.handle_events()

    def _take_a_turn(self) -> None:
        data, self._waiting = self._waiting[:BYTES_PER_TURN], self._waiting[BYTES_PER_TURN:]
        if not self.transport.is_closing():
            self._parse(data)
        if self.transport.is_closing():
            return
        if self._waiting:
            self.loop.call_soon(self._take_a_turn)
        elif not self.flow.read_paused:
            self.transport.resume_reading()
