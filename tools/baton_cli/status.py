"""`baton status`."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from baton.rpc.endpoints import open_channel
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.rpc.stubs.status_pb2 import GetStatusRequest, GetStatusResponse
from baton_cli.calls import checked_key, no_answer
from baton_cli.terminal import CommandError, print_error
from baton_scheduler.status_json import plain

TIMEOUT_S = 10
WATCH_TIMEOUT_S = 2
WATCH_EVERY_S = 1
RATE_WINDOW = 5  # intervals


async def get_status(address: str, timeout_s: float = TIMEOUT_S, *, api_key: str | None = None) -> GetStatusResponse:
    metadata = (("authorization", f"Bearer {key}"),) if (key := checked_key(api_key)) else ()
    async with open_channel(address) as channel:
        try:
            return await FleetServiceStub(channel).GetStatus(GetStatusRequest(), timeout=timeout_s, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            raise no_answer(address, error.code()) from error


def show_status(address: str, api_key: str | None = None, *, as_json: bool, watch: bool) -> None:
    if watch:
        with suppress(KeyboardInterrupt, BrokenPipeError):  # the ways in which watching ends
            asyncio.run(_watch_json(address, api_key) if as_json else _watch(address, api_key))
    elif as_json:
        print(json.dumps(plain(asyncio.run(get_status(address, api_key=api_key))), indent=2))
    else:
        from baton_cli.status_view import console, view

        console().print(view(asyncio.run(get_status(address, api_key=api_key))))


async def _poll(address: str, api_key: str | None) -> AsyncIterator[GetStatusResponse | CommandError]:
    """Each call dials anew, so a scheduler that has restarted is found at once."""
    while True:
        try:
            yield await get_status(address, WATCH_TIMEOUT_S, api_key=api_key)
        except CommandError as error:
            cause = error.__cause__
            if not isinstance(cause, grpc.aio.AioRpcError) or cause.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise  # waiting would not mend the key
            yield error
        await asyncio.sleep(WATCH_EVERY_S)


async def _watch_json(address: str, api_key: str | None) -> None:
    async for status in _poll(address, api_key):
        if isinstance(status, CommandError):
            print_error(str(status))
        else:
            print(json.dumps(plain(status)), flush=True)


async def _watch(address: str, api_key: str | None) -> None:
    from baton_cli.status_view import absence, screen, view

    recent: deque[GetStatusResponse] = deque(maxlen=RATE_WINDOW)
    with screen() as show:
        async for status in _poll(address, api_key):
            if isinstance(status, CommandError):
                recent.clear()
                show(absence(address))
                continue
            if recent and status.uptime_s <= recent[-1].uptime_s:
                recent.clear()  # it has restarted, and counts from zero
            show(view(status, since=recent[0] if recent else None))
            recent.append(status)
