"""What a worker says through gRPC's standard health service."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

LIVENESS = "liveness"  # serving unless it is stuck or has failed, through download, load and drain
READINESS = "readiness"  # serving while it takes work; the empty name says the same


class Health:
    def __init__(self, server: grpc.aio.Server) -> None:
        self._checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)

    async def give_up(self) -> None:
        """Every name is NOT_SERVING for good."""
        await self._checks.enter_graceful_shutdown()

    async def publish(self, *, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        await self._checks.set(LIVENESS, status.SERVING)
        for name in (READINESS, health.OVERALL_HEALTH):
            await self._checks.set(name, status.SERVING if ready else status.NOT_SERVING)
