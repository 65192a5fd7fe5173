"""Puts the scheduler together and runs it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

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
from baton_scheduler.http_front.listener import HttpServer, listening_sockets
from baton_scheduler.http_front.routes import make_app
from baton_scheduler.limits import MAX_REQUEST_BYTES
from baton_scheduler.model import load_model
from baton_scheduler.policy.dispatcher import Dispatcher

log = structlog.get_logger()

TEXT_THREADS = 4  # more than one, so that a short prompt is not tokenised after a long one
STOP_GRACE_S = 1  # for the last errors to reach their clients


async def serve(
    model: ModelSettings, settings: SchedulerSettings, stop: asyncio.Event, listening: Callable[[str, str], None]
) -> None:
    """Serves until `stop` is set. `listening` is called with the gRPC address and the HTTP URL. Raises StartError."""
    async with AsyncExitStack() as stack:
        # The ports come first, so that a taken one is reported before any download.
        server, port = open_server(
            settings.host, settings.grpc_port, port_flag="--grpc-port", max_receive_bytes=MAX_REQUEST_BYTES
        )
        stack.push_async_callback(server.stop, STOP_GRACE_S)
        sockets = stack.enter_context(listening_sockets(settings.host, settings.http_port))
        served = await unless_stopped(on_thread("load", lambda: load_model(model, settings)), stop)
        if served is None:
            return

        text_threads, body_thread = ThreadPoolExecutor(TEXT_THREADS, "text"), ThreadPoolExecutor(1, "body")
        for threads in (text_threads, body_thread):
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        dispatcher = Dispatcher(split=settings.placement == "split", max_queued=settings.max_queued_requests)
        coordinator = Coordinator(served, dispatcher, text_threads)
        fleet = await _mount(server, coordinator, settings)
        await server.start()
        http = HttpServer(make_app(coordinator, fleet, body_thread), stop, STOP_GRACE_S)
        address = join_address(settings.host, port)
        url = f"http://{join_address(settings.host, sockets[0].getsockname()[1])}"
        async with asyncio.TaskGroup() as group:
            group.create_task(http.serve(sockets))
            log.info("listening", address=address, url=url, model=served.name, placement=settings.placement)
            listening(address, url)
            await stop.wait()
            coordinator.close()
            fleet.close()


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
