"""Holds the HTTP port, and runs uvicorn on it inside the scheduler's own event loop."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from baton.rpc.endpoints import explaining_bind
from baton_scheduler.http_front.connection import Connection

BACKLOG = 4096
KEEP_ALIVE_S = 120  # longer than clients and proxies keep an idle connection, so that none reuses one as it closes

# What uvicorn says of things that are in order here: a failed stream is cut on purpose, and Java offers HTTP/2.
_NOISE = ("ASGI callable returned without completing", "Unsupported upgrade", "No supported WebSocket")


@contextmanager
def listening_sockets(host: str, port: int) -> Iterator[list[socket.socket]]:
    """One for each address of the host, all on one port. Raises StartError."""
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        with explaining_bind(host, port, "--http-port"):
            addresses = dict.fromkeys(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
            for tried, (family, _, _, _, address) in enumerate(addresses, 1):
                try:
                    sockets.append(stack.enter_context(_listen(family, (address[0], port, *address[2:]))))
                    port = sockets[0].getsockname()[1]
                except OSError as error:
                    # `localhost` may name an IPv6 address on a machine that has none.
                    if error.errno == errno.EADDRINUSE or (tried == len(addresses) and not sockets):
                        raise
        yield sockets


def _listen(family: socket.AddressFamily, address: tuple[object, ...]) -> socket.socket:
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)  # `::` takes IPv4 too, as it does for gRPC
        listener.bind(address)
        listener.listen(BACKLOG)
        on_failure.pop_all()
    return listener


class HttpServer(uvicorn.Server):
    """Serves until `stop` is set. It leaves signals to the process, and does not wake while it is idle."""

    def __init__(self, app: ASGIApp, stop: asyncio.Event, grace_s: int, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=grace_s,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._stop = stop
        logging.getLogger("uvicorn.error").addFilter(_is_news)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        await self._stop.wait()


def _is_news(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_NOISE)
