"""Puts the scheduler together and runs it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.background import on_thread, unless_stopped
from baton.rpc.endpoints import join_address, open_server
from baton.rpc.stubs import fleet_pb2_grpc
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.coordinator import Coordinator
from baton_scheduler.fleet_service import FleetService
from baton_scheduler.grpc_front import SERVICE, InferenceService
from baton_scheduler.model import load_model
from baton_scheduler.policy.dispatcher import Dispatcher

log = structlog.get_logger()

MAX_REQUEST_BYTES = 16 * 2**20
TEXT_THREADS = 4  # more than one, so that a short prompt is not tokenised after a long one
STOP_GRACE_S = 1.0  # for the last errors to reach their clients


async def serve(
    model: ModelSettings, settings: SchedulerSettings, stop: asyncio.Event, listening: Callable[[str], None]
) -> None:
    """Serves until `stop` is set. `listening` is called with the gRPC address. Raises StartError."""
    # The port comes first, so that a taken one is reported before any download.
    server, port = open_server(
        settings.host, settings.grpc_port, port_flag="--grpc-port", max_receive_bytes=MAX_REQUEST_BYTES
    )
    text_threads = ThreadPoolExecutor(TEXT_THREADS, "text")
    try:
        if served := await unless_stopped(on_thread("load", lambda: load_model(model, settings)), stop):
            dispatcher = Dispatcher(split=settings.placement == "split", max_queued=settings.max_queued_requests)
            coordinator = Coordinator(served, dispatcher, text_threads)
            fleet = await _mount(server, coordinator, settings)
            await server.start()
            address = join_address(settings.host, port)
            log.info("listening", address=address, model=served.name, placement=settings.placement)
            listening(address)
            await stop.wait()
            coordinator.close()
            fleet.close()
    finally:
        await server.stop(STOP_GRACE_S)
        text_threads.shutdown(wait=False, cancel_futures=True)


async def _mount(server: grpc.aio.Server, coordinator: Coordinator, settings: SchedulerSettings) -> FleetService:
    checks = health.aio.HealthServicer()

    async def publish_health() -> None:
        status = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE):
            await checks.set(name, status.SERVING if coordinator.serving else status.NOT_SERVING)

    await publish_health()
    fleet = FleetService(coordinator, settings.placement, publish_health)
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)
    InferenceService(coordinator).mount(server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return fleet
