"""Reaches the scheduler as soon as it can be reached, and learns whether a silent stream to it is over."""

import asyncio
from contextlib import suppress

import grpc
import structlog

from baton.rpc.membership import Membership
from baton.rpc.silence import Silence
from baton.rpc.stubs.fleet_pb2 import CheckAttachedRequest
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub

log = structlog.get_logger()

FRESH_TRY_S = 1.0
ODD_SILENCE_S = 2.0
ANSWER_TIMEOUT_S = 5.0


async def connect(address: str, membership: Membership) -> grpc.aio.Channel:
    """A channel that has just connected, for the caller to close.

    In an outage, TCP and the look-up of a name try less and less often. So a fresh channel tries each second, beside
    one that is kept, since a slow network may need longer than that.
    """
    kept = membership.dial(address)
    tries = {asyncio.create_task(kept.channel_ready()): kept}
    said: set[str] = set()
    try:
        while not (done := (await asyncio.wait(tries, timeout=FRESH_TRY_S, return_when=asyncio.FIRST_COMPLETED))[0]):
            await _give_up(tries, keep=1)
            if (reason := await _failure_of(kept)) and reason not in said:
                said.add(reason)
                log.warning("cannot reach the scheduler; still trying", scheduler=address, reason=reason)
            fresh = membership.dial(address)
            tries[asyncio.create_task(fresh.channel_ready())] = fresh
        return tries.pop(done.pop())
    finally:
        await _give_up(tries, keep=0)


async def until_given_up(address: str, membership: Membership, boot_id: str, silence: Silence) -> None:
    """Returns once the scheduler says that this worker's stream has ended, which news an outage may have swallowed.

    Silence alone proves nothing: a scheduler that was only stalled goes on with the work that it gave out.
    """
    while True:
        await silence.lasts(ODD_SILENCE_S)
        async with await connect(address, membership) as channel:
            with suppress(grpc.aio.AioRpcError):
                question = CheckAttachedRequest(boot_id=boot_id)
                if not (await FleetServiceStub(channel).CheckAttached(question, timeout=ANSWER_TIMEOUT_S)).attached:
                    return
        silence.broken()


async def _failure_of(channel: grpc.aio.Channel) -> str | None:
    """Why it does not connect, such as a certificate that is not trusted. Only a failed call tells."""
    if channel.get_state() is not grpc.ChannelConnectivity.TRANSIENT_FAILURE:
        return None
    try:
        await FleetServiceStub(channel).CheckAttached(CheckAttachedRequest(), timeout=FRESH_TRY_S)
    except grpc.aio.AioRpcError as error:
        return error.details()
    return None


async def _give_up(tries: dict[asyncio.Task[None], grpc.aio.Channel], *, keep: int) -> None:
    while len(tries) > keep:
        ready, channel = tries.popitem()
        ready.cancel()
        await channel.close()
