"""`baton up`: starts a scheduler and workers, reports on them, and ends them all together."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

from baton.errors import StartError
from baton.models.source import fetch
from baton.rpc.membership import Membership
from baton.rpc.secret import make_missing_secret_file, new_secret, read_secret
from baton.settings import (
    ClusterSettings,
    EngineSettings,
    FleetSettings,
    LogSettings,
    ModelSettings,
    SchedulerSettings,
    WorkerSettings,
)
from baton.telemetry.logs import configure_logs
from baton_cli.internal_calls import Insider
from baton_cli.pass_file import local_address
from baton_cli.shares import share_out, usable_cores
from baton_cli.status import status_as_insider
from baton_cli.terminal import CommandError, printable

T = TypeVar("T")

STOP_TIMEOUT_S = 10
POLL_S = 0.1


@dataclass(frozen=True)
class Deployment:
    model: ModelSettings
    fleet: FleetSettings
    scheduler: SchedulerSettings
    engine: EngineSettings
    kv_transport: Literal["nixl", "grpc"]
    logs: LogSettings
    cluster: ClusterSettings


class Child:
    """The supervisor's side of a baton_cli.child."""

    def __init__(self, role: str, name: str, *, offline: bool) -> None:
        self.name = name
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the working directory must not stand in for a library.
                [sys.executable, "-P", "-m", "baton_cli.child", role, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {}),
                start_new_session=True,  # Ctrl-C goes to the supervisor alone
            )
        self.gpus: asyncio.Future[int] = asyncio.Future()
        self.addresses: asyncio.Future[tuple[str, str]] = asyncio.Future()  # for gRPC and HTTP

    def send(self, **settings: Any) -> None:
        with suppress(ConnectionError):  # `follow` reports its death
            self._socket.sendall(json.dumps(settings, default=asdict).encode() + b"\n")

    async def follow(self, say: Callable[[str], None]) -> str:
        """Returns when the child has failed or ended, with a sentence on why."""
        reader, writer = await asyncio.open_connection(sock=self._socket.dup())
        try:
            with suppress(ConnectionError):
                async for line in reader:
                    match json.loads(line):
                        case ["gpus", count]:
                            self.gpus.set_result(count)
                        case ["listening", [address, url]]:
                            self.addresses.set_result((address, url))
                        case ["progress", stage]:
                            say(f"{self.name}: {stage}")
                        case ["failed", reason]:
                            return str(reason)
        finally:
            writer.close()
        status = await asyncio.to_thread(self.process.wait)
        if status == -signal.SIGKILL:
            return f"{self.name} was killed, most often for lack of memory; free some or lower --kv-cache-tokens."
        how = f"by a signal ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        return f"{self.name} ended {how}; see its log above."


class Supervisor:
    """The processes of one deployment. The end of any is the end of all."""

    def __init__(self, deployment: Deployment, began: float) -> None:
        self._deployment, self._began = deployment, began
        self._children: list[Child] = []
        self._endings: list[asyncio.Task[str]] = []
        self.address = ""  # at which this machine reaches the scheduler, once everything is ready

    @property
    def is_listening(self) -> bool:
        """From then on it may have requests, even while some workers still load."""
        return any(child.addresses.done() and not child.addresses.cancelled() for child in self._children[:1])

    async def start(self) -> None:
        fleet = self._deployment.fleet
        scheduler = self._spawn("scheduler", "scheduler")
        workers = [self._spawn("prefill", f"prefill-{i}") for i in range(fleet.prefill)]
        workers += [self._spawn("decode", f"decode-{i}") for i in range(fleet.decode)]
        self._say(f"starting the scheduler, {fleet.prefill} prefill and {fleet.decode} decode workers")
        await self.unless_a_child_ends(self._bring_up(scheduler, workers))

    async def watch(self) -> None:
        await self.unless_a_child_ends(asyncio.Event().wait())

    async def unless_a_child_ends(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task, *self._endings], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        for ending in self._endings:
            if ending.done():
                raise CommandError(ending.result())
        return task.result()

    async def drain(self) -> None:
        """Returns when the scheduler has finished its requests, for which the workers must stay."""
        self._say("draining: finishing the open requests; Ctrl-C or a second signal stops at once")
        self._children[0].process.terminate()
        await asyncio.wait(self._endings[:1], timeout=self._deployment.scheduler.drain_timeout + STOP_TIMEOUT_S)

    def reload_on_hangup(self) -> None:
        def pass_on() -> None:
            if self.address:  # before that, the scheduler may not be ready for the signal
                self._children[0].process.send_signal(signal.SIGHUP)

        if self._deployment.scheduler.config:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, pass_on)

    def stop(self) -> None:
        for ending in self._endings:
            ending.cancel()
        # Before they are ready they have nothing to finish, and loading cannot be interrupted.
        number = signal.SIGINT if self.address else signal.SIGKILL
        # Workers first, or they would report the scheduler as lost.
        for group in (self._children[1:], self._children[:1]):
            for child in group:
                child.process.send_signal(number)
            deadline = time.monotonic() + STOP_TIMEOUT_S
            for child in group:
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(max(deadline - time.monotonic(), 0))
                child.process.kill()
                child.process.wait()

    def _spawn(self, role: str, name: str) -> Child:
        # The supervisor has downloaded --model, but not those of --config.
        child = Child(role, name, offline=not (role == "scheduler" and self._deployment.scheduler.config))
        self._children.append(child)
        self._endings.append(asyncio.create_task(child.follow(self._say)))
        return child

    async def _bring_up(self, scheduler: Child, workers: list[Child]) -> None:
        plan = self._deployment
        scheduler.send(model=plan.model, scheduler=plan.scheduler, logs=plan.logs, cluster=plan.cluster)
        # Even a fixed port is waited for: if it is taken, the workers would join someone else's scheduler.
        listening, url = await scheduler.addresses
        address = local_address(listening)
        shares = share_out(plan.engine, workers=len(workers), gpus=await workers[0].gpus, cores=usable_cores())
        for worker, engine in zip(workers, shares, strict=True):
            settings = WorkerSettings(worker_id=worker.name, scheduler_address=address, kv_transport=plan.kv_transport)
            worker.send(model=plan.model, engine=engine, worker=settings, cluster=plan.cluster, logs=plan.logs)
            self._say(f"{worker.name}: on {engine.device}")
        insider = Insider(address, Membership.of(plan.cluster))
        while not await _all_ready(insider, workers):  # noqa: ASYNC110  # no event is sent
            await asyncio.sleep(POLL_S)
        self.address = address
        self._say(f"ready: Baton is listening on {listening} (gRPC) and {url} (HTTP)")

    def _say(self, news: str) -> None:
        _say(news, self._began)


def supervise(deployment: Deployment, work: Callable[[Supervisor], Coroutine[Any, Any, None]]) -> None:
    """Starts the deployment, and stops it when `work` returns, a child ends or a signal comes."""
    began = time.monotonic()
    _check_counts(deployment)
    deployment = replace(deployment, cluster=_with_secret(deployment.cluster))
    configure_logs("up", deployment.logs.log_level)
    _say(f"fetching {deployment.model.model}", began)
    # Every child gets the commit, so that they agree even if the branch moves meanwhile.
    model = replace(deployment.model, revision=fetch(deployment.model, weights=True).commit)
    asyncio.run(_run(Supervisor(replace(deployment, model=model), began), work))


async def _run(supervisor: Supervisor, work: Callable[[Supervisor], Coroutine[Any, Any, None]]) -> None:
    async def start_and_work() -> None:
        await supervisor.start()
        await work(supervisor)

    task = asyncio.create_task(start_and_work())
    signals: list[int] = []

    def interrupt(number: int) -> None:
        signals.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
    supervisor.reload_on_hangup()
    try:
        with suppress(asyncio.CancelledError):
            await task
        if signals == [signal.SIGTERM] and supervisor.is_listening:
            task = asyncio.create_task(supervisor.drain())
            with suppress(asyncio.CancelledError):
                await task
    finally:
        supervisor.stop()


async def _all_ready(insider: Insider, workers: list[Child]) -> bool:
    try:
        status = await status_as_insider(insider)
    except CommandError:
        return False
    # A link that fails its check is logged, and does not hold up the start: requests are served without it.
    joined = {worker.id for worker in status.workers} >= {worker.name for worker in workers}
    return status.serving and joined and not status.link_counts["unchecked"]


def _with_secret(cluster: ClusterSettings) -> ClusterSettings:
    """Children get it through their sockets, so it is in no argument."""
    make_missing_secret_file(cluster)
    is_given = cluster.cluster_secret is not None or cluster.cluster_secret_file
    return replace(cluster, cluster_secret=read_secret(cluster) if is_given else new_secret())


def _check_counts(deployment: Deployment) -> None:
    prefill, decode = deployment.fleet.prefill, deployment.fleet.decode
    if not prefill and not decode:
        raise StartError("There would be no worker; raise --prefill or --decode.")
    if deployment.scheduler.placement == "split" and not (prefill and decode):
        raise StartError(
            "Split placement needs both --prefill and --decode workers; add one or use --placement colocate."
        )


def _say(news: str, began: float) -> None:
    with suppress(BrokenPipeError):  # whoever waited for "ready" may have stopped reading
        print(f"[{time.monotonic() - began:5.1f} s] {printable(news)}", flush=True)
