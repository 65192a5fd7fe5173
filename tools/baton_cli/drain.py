"""`baton drain`."""

import asyncio

import grpc

from baton.rpc.stubs.fleet_pb2 import DrainRequest
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.rpc.stubs.status_pb2 import GetStatusRequest
from baton_cli.internal_calls import Insider
from baton_cli.terminal import CommandError

ANSWER_TIMEOUT_S = 10

_REFUSALS = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED)


def drain_worker(insider: Insider, worker_id: str, *, wait: bool) -> None:
    # A name from the command line may hold bytes that are no UTF-8, which no worker's can.
    request = DrainRequest(worker_id=worker_id.encode(errors="replace").decode(), wait=wait)
    try:
        asyncio.run(_ask(insider, request))
    except grpc.aio.AioRpcError as error:
        if error.code() in _REFUSALS:
            raise CommandError(error.details() or error.code().name) from None
        raise insider.explain(error) from error
    print(f"{worker_id} has left." if wait else f"{worker_id} is draining.")


async def _ask(insider: Insider, request: DrainRequest) -> None:
    async with insider.dial() as channel:
        fleet = FleetServiceStub(channel)
        await fleet.GetStatus(GetStatusRequest(), timeout=ANSWER_TIMEOUT_S)  # as the wait itself has no deadline
        await fleet.Drain(request, timeout=None if request.wait else ANSWER_TIMEOUT_S)
