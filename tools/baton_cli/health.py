"""`baton health`, which a container runs every few seconds: it imports gRPC and little else."""

import asyncio

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from baton.rpc.certificates import client_credentials, cluster_certificate
from baton.rpc.endpoints import open_channel
from baton.rpc.membership import open_cluster_channel
from baton.settings import ClusterSettings, TlsSettings
from baton_cli.terminal import CommandError

TIMEOUT_S = 5


def check_health(address: str, service: str, tls: TlsSettings, cluster: ClusterSettings) -> None:
    try:
        status = asyncio.run(_ask(address, service, tls, cluster))
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.NOT_FOUND:
            raise CommandError(f"{address} has no health check named {service!r}; only a worker has one.") from None
        raise CommandError(
            f"No scheduler or worker answers at {address} ({error.code().name}: {error.details()}); give the host:port "
            "of its gRPC port, and the flags for its TLS if it has any."
        ) from None
    if status != HealthCheckResponse.SERVING:
        raise CommandError(f"{address} is not ready: it is starting, draining, or waiting for the other services.")
    print("ready")


async def _ask(address: str, service: str, tls: TlsSettings, cluster: ClusterSettings) -> int:
    if credentials := client_credentials(tls):
        channel = open_channel(address, credentials)
    else:
        channel = open_cluster_channel(address, cluster_certificate(cluster))
    async with channel:
        reply = await HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=TIMEOUT_S)
        return int(reply.status)
