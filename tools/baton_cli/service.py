"""Runs one service as the whole of a process: its logs, traces, signals and exit."""

import asyncio
import gc
import ipaddress
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Literal, NoReturn

import structlog
import uvloop

from baton.errors import StartError
from baton.rpc.membership import Membership
from baton.rpc.secret import make_missing_secret_file
from baton.settings import (
    ClusterSettings,
    EngineSettings,
    LogSettings,
    ModelSettings,
    SchedulerSettings,
    WorkerSettings,
)
from baton.telemetry.logs import configure_logs
from baton.telemetry.traces import tracing
from baton_cli.pass_file import Pass, leave_pass, local_address
from baton_cli.terminal import print_error

log = structlog.get_logger()

STOP_TIMEOUT_S = 8  # a worker that is still loading cannot be interrupted, and is not waited for beyond this
DRAIN_MARGIN_S = 3  # a service ends its own drain, and is stopped only if it is this late
COLLECT_EVERY_S = 60  # the libraries' objects are frozen, so this walks only those of open requests

Serve = Callable[[asyncio.Event, asyncio.Event], Awaitable[None]]  # takes `stop` and `drain`


class Observer:
    """Hears how a service's start goes. This one is for a service that runs alone."""

    def progress(self, stage: str) -> None:
        log.info(stage)

    def listening(self, address: str, url: str, cluster_address: str) -> None:
        apart = "" if cluster_address == address else f" Workers join at {cluster_address}."
        print(f"Baton's scheduler is listening on {address} (gRPC) and {url} (HTTP).{apart}", flush=True)

    def failed(self, reason: str) -> None:
        print_error(reason)


def run_scheduler(
    model: ModelSettings,
    settings: SchedulerSettings,
    cluster: ClusterSettings,
    logs: LogSettings,
    observer: Observer,
) -> NoReturn:
    from baton_scheduler.model import forgo_torch
    from baton_scheduler.ports import Addresses
    from baton_scheduler.server import serve

    async def schedule(stop: asyncio.Event, drain: asyncio.Event) -> None:
        membership, reload = _membership(cluster), asyncio.Event()

        def listening(addresses: Addresses) -> None:
            _shorten_collections()
            given = Pass(local_address(addresses.cluster), replace(cluster, cluster_secret=membership.secret))
            try:
                leave_pass(addresses.grpc, given, stack)
            except OSError as error:
                log.warning("`baton drain` will need to be given the cluster's secret", reason=str(error))
            observer.listening(*addresses)

        if settings.config:  # with nothing to reload, a hang-up ends it as it does any program
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
        with ExitStack() as stack:
            await serve(model, settings, membership, stop, listening, drain=drain, reload=reload)

    forgo_torch()
    _allow_many_connections()
    _run("scheduler", logs, observer, settings.drain_timeout, schedule)


def run_worker(
    role: Literal["prefill", "decode"],
    model: ModelSettings,
    engine: EngineSettings,
    settings: WorkerSettings,
    cluster: ClusterSettings,
    logs: LogSettings,
    observer: Observer,
) -> NoReturn:
    from baton_cli.claims import claimed_gpu
    from baton_cli.worker import serve

    async def work(stop: asyncio.Event, drain: asyncio.Event) -> None:
        membership = _membership(cluster)
        with claimed_gpu(role, engine, settings) as placed:
            await serve(role, model, placed, settings, membership, stop, observer.progress, drain=drain)

    if _is_loopback(settings.host):
        # UCX listens on every interface unless told otherwise, and whoever reaches it can read the KV pool.
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    _run(role, logs, observer, settings.drain_timeout, work)


def _membership(cluster: ClusterSettings) -> Membership:
    make_missing_secret_file(cluster)
    return Membership.of(cluster)


def _shorten_collections() -> None:
    """Every stream waits while garbage is collected, and a request with many objects would set that off many times."""
    gc.freeze()  # the libraries' objects, which took a quarter of a second to walk
    gc.set_threshold(20_000)


def _keep_collecting() -> None:
    """Calls leave cycles in grpcio and asyncio. By itself Python may not look at those of long calls for hours."""
    if gc.isenabled():  # it is not while a CUDA graph is captured
        gc.collect()
    asyncio.get_running_loop().call_later(COLLECT_EVERY_S, _keep_collecting)


def _allow_many_connections() -> None:
    """Each HTTP request holds a connection, and the usual limit of 1,024 open files is less than the queue holds."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS says that there is no limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _run(service: str, logs: LogSettings, observer: Observer, drain_timeout_s: float, serve: Serve) -> NoReturn:
    configure_logs(service, logs.log_level)
    status = 1
    try:
        with tracing(service):
            # Not `run`, whose clean-up would wait for a thread that is still loading.
            uvloop.new_event_loop().run_until_complete(_serve_until_signalled(serve, drain_timeout_s))
        status = 0
    except StartError as error:
        observer.failed(str(error))
    except Exception:
        log.exception("the service has failed")
    sys.stdout.flush()
    sys.stderr.flush()
    # Nothing is left to save, and the interpreter's own exit takes CUDA, UCX and gRPC apart in no safe order.
    os._exit(status)


async def _serve_until_signalled(serve: Serve, drain_timeout_s: float) -> None:
    """SIGTERM drains. SIGINT, or a second signal, stops at once."""
    stop, drain, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()

    def terminate() -> None:
        if drain.is_set():
            stop.set()
        drain.set()
        loop.call_later(drain_timeout_s + DRAIN_MARGIN_S, stop.set)

    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.call_later(COLLECT_EVERY_S, _keep_collecting)
    serving = asyncio.ensure_future(serve(stop, drain))
    await asyncio.wait([serving, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([serving], timeout=STOP_TIMEOUT_S)
    if serving.done():
        serving.result()
    else:
        log.warning("leaving without waiting any longer for work to stop")
