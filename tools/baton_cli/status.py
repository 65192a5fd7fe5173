"""`baton status`."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

import grpc

from baton.rpc.certificates import client_credentials
from baton.rpc.endpoints import open_channel
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.rpc.stubs.status_pb2 import GetStatusRequest, GetStatusResponse
from baton.rpc.stubs.status_service_pb2_grpc import StatusServiceStub
from baton.settings import ClusterSettings, TlsSettings
from baton_cli.calls import checked_key, no_answer
from baton_cli.internal_calls import Insider, can_be_insider
from baton_cli.pass_file import find_pass
from baton_cli.terminal import CommandError, print_error
from baton_scheduler.status_json import plain

TIMEOUT_S = 10
WATCH_TIMEOUT_S = 2
WATCH_EVERY_S = 1
RATE_WINDOW = 5  # intervals


@dataclass(frozen=True)
class Asker:
    """Asks as a client if it has a key or a client's TLS, and else as a member of the cluster if it can."""

    address: str
    api_key: str | None = field(default=None, repr=False)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    tls: TlsSettings = field(default_factory=TlsSettings)

    async def status(self, timeout_s: float = TIMEOUT_S) -> GetStatusResponse:
        key = checked_key(self.api_key)
        if not (key or self.tls.tls or self.tls.tls_ca_file) and can_be_insider(self.address, self.cluster):
            return await status_as_insider(Insider.at(self.address, self.cluster), timeout_s)
        metadata = (("authorization", f"Bearer {key}"),) if key else ()
        async with open_channel(self.address, client_credentials(self.tls)) as channel:
            try:
                return await StatusServiceStub(channel).GetStatus(
                    GetStatusRequest(), timeout=timeout_s, metadata=metadata
                )
            except grpc.aio.AioRpcError as error:
                # A scheduler's own container has its keys in a variable, and nothing that says whom TLS should trust.
                if error.code() is grpc.StatusCode.UNAVAILABLE and find_pass(self.address):
                    return await status_as_insider(Insider.at(self.address, self.cluster), timeout_s)
                raise no_answer(self.address, error.code(), error.details()) from error


async def status_as_insider(insider: Insider, timeout_s: float = TIMEOUT_S) -> GetStatusResponse:
    async with insider.dial() as channel:
        try:
            return await FleetServiceStub(channel).GetStatus(GetStatusRequest(), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            raise insider.explain(error) from error


def show_status(asker: Asker, *, as_json: bool, watch: bool) -> None:
    if watch:
        with suppress(KeyboardInterrupt, BrokenPipeError):  # the ways in which watching ends
            asyncio.run(_watch_json(asker) if as_json else _watch(asker))
    elif as_json:
        print(json.dumps(plain(asyncio.run(asker.status())), indent=2))
    else:
        from baton_cli.status_view import console, view

        console().print(view(asyncio.run(asker.status())))


async def _poll(asker: Asker) -> AsyncIterator[GetStatusResponse | CommandError]:
    """Each call dials anew, so a scheduler that has restarted is found at once."""
    while True:
        try:
            yield await asker.status(WATCH_TIMEOUT_S)
        except CommandError as error:
            cause = error.__cause__
            if not isinstance(cause, grpc.aio.AioRpcError) or cause.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise  # waiting would not mend the key
            yield error
        await asyncio.sleep(WATCH_EVERY_S)


async def _watch_json(asker: Asker) -> None:
    async for status in _poll(asker):
        if isinstance(status, CommandError):
            print_error(str(status))
        else:
            print(json.dumps(plain(status)), flush=True)


async def _watch(asker: Asker) -> None:
    from baton_cli.status_view import absence, screen, view

    recent: deque[GetStatusResponse] = deque(maxlen=RATE_WINDOW)
    with screen() as show:
        async for status in _poll(asker):
            if isinstance(status, CommandError):
                recent.clear()
                show(absence(asker.address))
                continue
            if recent and status.uptime_s <= recent[-1].uptime_s:
                recent.clear()  # it has restarted, and counts from zero
            show(view(status, since=recent[0] if recent else None))
            recent.append(status)
