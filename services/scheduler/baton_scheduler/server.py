"""Puts the scheduler together and runs it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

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
from baton_scheduler.journal import Journals
from baton_scheduler.limits import MAX_REQUEST_BYTES
from baton_scheduler.model import load_model
from baton_scheduler.observatory import Observatory
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.rules import QueueRules
from baton_scheduler.recording.file import TraceFile

log = structlog.get_logger()

TEXT_THREADS = 4  # more than one, so that a short prompt is not tokenised after a long one
STOP_GRACE_S = 1  # for the last errors to reach their clients

Publish = Callable[[], Awaitable[None]]


async def serve(
    model: ModelSettings,
    settings: SchedulerSettings,
    stop: asyncio.Event,
    listening: Callable[[str, str], None],
    *,
    drain: asyncio.Event,
) -> None:
    """Serves until `stop` is set, or until `drain` is set and the open requests have ended. Raises StartError.

    `listening` is called with the gRPC address and the HTTP URL.
    """
    async with AsyncExitStack() as stack:
        # The ports and the recording come first, so that what is wrong with one is reported before any download.
        server, port = open_server(
            settings.host, settings.grpc_port, port_flag="--grpc-port", max_receive_bytes=MAX_REQUEST_BYTES
        )
        # Closed last, as the requests that the server's stop ends are recorded too.
        recording = await stack.enter_async_context(AsyncExitStack())
        stack.push_async_callback(server.stop, STOP_GRACE_S)
        sockets = stack.enter_context(listening_sockets(settings.host, settings.http_port))
        trace = recording.enter_context(closing(TraceFile(settings.record_trace))) if settings.record_trace else None
        loading = on_thread("load", lambda: load_model(model, settings))
        served = await unless_stopped(unless_stopped(loading, drain), stop)
        if served is None:
            return

        text_threads, body_thread = ThreadPoolExecutor(TEXT_THREADS, "text"), ThreadPoolExecutor(1, "body")
        for threads in (text_threads, body_thread):
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        dispatcher = Dispatcher(Fleet(settings.placement), QueueRules.of(settings))
        observatory = Observatory(served, settings, dispatcher, trace)
        if recorder := observatory.journals.recorder:
            recording.push_async_callback(recorder.close)
        coordinator = Coordinator(served, dispatcher, observatory, text_threads)
        publish_health = await _mount_health(server, observatory)
        fleet = FleetService(coordinator, settings.placement, publish_health)
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)
        InferenceService(coordinator).mount(server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await server.start()
        http = HttpServer(make_app(coordinator, body_thread), stop, STOP_GRACE_S)
        address = join_address(settings.host, port)
        url = f"http://{join_address(settings.host, sockets[0].getsockname()[1])}"
        async with asyncio.TaskGroup() as group:
            group.create_task(http.serve(sockets))
            log.info("listening", address=address, url=url, model=served.name, placement=settings.placement)
            listening(address, url)
            await unless_stopped(_drain(drain, observatory.journals, publish_health, settings.drain_timeout), stop)
            stop.set()
            coordinator.close()
            fleet.close()


async def _mount_health(server: grpc.aio.Server, observatory: Observatory) -> Publish:
    checks = health.aio.HealthServicer()

    async def publish() -> None:
        status = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE):
            await checks.set(name, status.SERVING if observatory.serving else status.NOT_SERVING)

    await publish()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    return publish


async def _drain(drain: asyncio.Event, journals: Journals, publish_health: Publish, timeout_s: float) -> None:
    await drain.wait()
    journals.draining = True
    log.info("draining", requests=journals.unfinished, timeout_s=timeout_s)
    await publish_health()
    try:
        await asyncio.wait_for(journals.drained(), timeout_s)
    except TimeoutError:
        if journals.unfinished:
            log.warning("--drain-timeout is over, and the open requests fail", requests=journals.unfinished)
