"""Puts the scheduler together and runs it."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from baton.background import on_thread, unless_stopped
from baton.rpc.membership import Membership
from baton.rpc.stubs import fleet_pb2_grpc, status_service_pb2_grpc
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.config.reloading import Config, ConfigSource
from baton_scheduler.fleet_service import FleetService
from baton_scheduler.grpc_access import Reflection
from baton_scheduler.grpc_front import SERVICE, InferenceService
from baton_scheduler.http_front.listener import HttpServer
from baton_scheduler.http_front.routes import make_app
from baton_scheduler.journal import Journals
from baton_scheduler.observatory import Observatory
from baton_scheduler.office import Office
from baton_scheduler.ports import STOP_GRACE_S, Addresses, open_ports
from baton_scheduler.recording.file import TraceFile
from baton_scheduler.status_service import StatusService

log = structlog.get_logger()

TEXT_THREADS = 4  # more than one, so that a short prompt is not tokenised after a long one

Publish = Callable[[], Awaitable[None]]


async def serve(
    model: ModelSettings,
    settings: SchedulerSettings,
    membership: Membership,
    stop: asyncio.Event,
    listening: Callable[[Addresses], None],
    *,
    drain: asyncio.Event,
    reload: asyncio.Event | None = None,
) -> None:
    """Serves until `stop` is set, or until `drain` is set and the open requests have ended. Raises StartError.

    Setting `reload` has --config read at once.
    """
    async with AsyncExitStack() as stack:
        # The ports and the recording come first, so that what is wrong with one is reported before any download.
        # The recording is closed last, as the requests that the server's stop ends are recorded too.
        recording = await stack.enter_async_context(AsyncExitStack())
        ports = open_ports(settings, membership, stack)
        trace = recording.enter_context(closing(TraceFile(settings.record_trace))) if settings.record_trace else None
        source = ConfigSource(model, settings)
        config = await unless_stopped(unless_stopped(on_thread("load", source.read), drain), stop)
        if config is None:
            return

        text_threads, body_thread = ThreadPoolExecutor(TEXT_THREADS, "text"), ThreadPoolExecutor(1, "body")
        for threads in (text_threads, body_thread):
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        office = Office(settings, source, config, text_threads, trace)
        if recorder := office.journals.recorder:
            recording.push_async_callback(recorder.close)
        publish_health = await _mount_health(ports.servers, office.observatory)
        fleet = FleetService(office, publish_health)
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, ports.internal)
        InferenceService(office).mount(ports.public)
        status_service_pb2_grpc.add_StatusServiceServicer_to_server(StatusService(office), ports.public)
        reflected = Reflection(office.callers, [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME])
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflected, ports.public)
        for server in ports.servers:
            await server.start()

        async def apply(config: Config) -> None:
            office.apply(config)
            await publish_health()

        http = HttpServer(make_app(office, body_thread), stop, STOP_GRACE_S, ports.http_tls)
        address, url, _ = ports.addresses
        async with asyncio.TaskGroup() as group:
            group.create_task(http.serve(ports.sockets))
            following = group.create_task(source.follow(reload or asyncio.Event(), apply))
            log.info("listening", address=address, url=url, model=office.journals.model, placement=settings.placement)
            if not office.callers.need_keys and not all(map(_is_loopback, ports.sockets)):
                log.warning("anyone who reaches this address is served; give --api-key", host=settings.host)
            listening(ports.addresses)
            await unless_stopped(_drain(drain, office.journals, publish_health, settings.drain_timeout), stop)
            stop.set()
            following.cancel()
            office.close()
            fleet.close()


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


async def _mount_health(servers: set[grpc.aio.Server], observatory: Observatory) -> Publish:
    checks = health.aio.HealthServicer()

    async def publish() -> None:
        status = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE):
            await checks.set(name, status.SERVING if observatory.serving else status.NOT_SERVING)

    await publish()
    for server in servers:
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
