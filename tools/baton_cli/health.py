"""`baton health`, which a container runs every few seconds: it imports gRPC and little else."""

import asyncio

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from baton.rpc.endpoints import open_channel
from baton_cli.terminal import CommandError

TIMEOUT_S = 5


def check_health(address: str) -> None:
    try:
        status = asyncio.run(_ask(address))
    except grpc.aio.AioRpcError as error:
        raise CommandError(
            f"No scheduler or worker answers at {address} ({error.code().name}); give the host:port of its gRPC port."
        ) from None
    if status != HealthCheckResponse.SERVING:
        raise CommandError(f"{address} is not ready: it is starting, draining, or waiting for the other services.")
    print("ready")


async def _ask(address: str) -> int:
    async with open_channel(address) as channel:
        reply = await HealthStub(channel).Check(HealthCheckRequest(), timeout=TIMEOUT_S)
        return int(reply.status)
