"""Puts a worker together: one engine, with both services mounted."""

import asyncio
import gc
import os
import socket
import uuid
from collections.abc import Callable
from contextlib import closing
from typing import Literal

import grpc

from baton.background import on_thread, unless_stopped
from baton.core.events import News
from baton.engine.loop import EngineLoop
from baton.engine.runner import Runner
from baton.engine.startup import load_runner
from baton.grammar.constraints import Grammars
from baton.models.source import fetch
from baton.rpc.endpoints import join_address, open_server
from baton.rpc.protocol import PROTOCOL
from baton.rpc.records import attempt_from_proto
from baton.rpc.stubs import fleet_pb2
from baton.rpc.stubs.prefill_pb2_grpc import add_PrefillServiceServicer_to_server
from baton.rpc.stubs.record_pb2 import Fingerprint
from baton.settings import EngineSettings, ModelSettings, WorkerSettings
from baton.transfer import open_transport
from baton.worker.link import Outbox, stay_attached
from baton.worker.parts import Worker
from baton_decode.service import DecodeService
from baton_prefill.service import PrefillService

Role = Literal["prefill", "decode"]


async def serve(
    role: Role,
    model: ModelSettings,
    engine: EngineSettings,
    settings: WorkerSettings,
    stop: asyncio.Event,
    progress: Callable[[str], None],
) -> None:
    """Loads the model and works for the scheduler until `stop` is set. `progress` is called from any thread."""

    def load() -> tuple[Runner, str]:
        checkpoint = fetch(model, weights=model.load_format != "dummy")
        return load_runner(checkpoint, model, engine, progress), checkpoint.identity

    async def load_and_work() -> None:
        # Before the load, so that a taken port ends the start at once.
        server, port = open_server(settings.host, settings.worker_port, port_flag="--worker-port")
        runner, weights = await on_thread("load", load)
        # A full collection would otherwise walk all of torch and transformers, between two steps.
        gc.collect()
        gc.freeze()
        progress(f"joining the scheduler at {settings.scheduler_address}")
        await work(runner, introduce(role, settings.worker_id, runner, weights, settings, port), settings, server)

    await unless_stopped(load_and_work(), stop)


def introduce(
    role: Role, worker_id: str | None, runner: Runner, weights: str, settings: WorkerSettings, port: int
) -> fleet_pb2.Hello:
    boot_id, limits = uuid.uuid4().hex, runner.limits
    return fleet_pb2.Hello(
        worker_id=worker_id or f"{role}-{boot_id[:6]}",
        boot_id=boot_id,
        role=fleet_pb2.ROLE_PREFILL if role == "prefill" else fleet_pb2.ROLE_DECODE,
        address=advertised_address(settings, port),
        pid=os.getpid(),
        fingerprint=Fingerprint(
            protocol=PROTOCOL,
            weights=weights,
            dtype=str(runner.pool.dtype).removeprefix("torch."),
            kv_format=runner.kv_format,
            block_size=limits.block_size,
        ),
        transport=settings.kv_transport,
        device=str(runner.pool.device),
        kv_blocks_total=runner.block_count,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        max_model_len=limits.max_model_len,
    )


def advertised_address(settings: WorkerSettings, port: int) -> str:
    if given := settings.advertise_address:
        has_port = "]:" in given or given.count(":") == 1
        return given if has_port else join_address(given, port)
    listens_everywhere = settings.host.strip("[]") in ("0.0.0.0", "::")
    return join_address(socket.gethostname() if listens_everywhere else settings.host, port)


async def work(runner: Runner, hello: fleet_pb2.Hello, settings: WorkerSettings, server: grpc.aio.Server) -> None:
    """Runs until it is cancelled, or raises the first failure of any of its threads and tasks."""
    loop = asyncio.get_running_loop()
    news: asyncio.Queue[News] = asyncio.Queue()  # emptied without waiting for anything

    def publish(item: News) -> None:
        loop.call_soon_threadsafe(news.put_nowait, item)

    grammars = Grammars(wake=lambda: engine.wake())
    engine: EngineLoop = EngineLoop(runner, publish, grammars)
    transport = open_transport(settings.kv_transport, runner.pool, hello.boot_id, server)
    with closing(transport), closing(grammars):
        stepping = on_thread("engine", engine.run)
        try:
            async with asyncio.TaskGroup() as tasks:
                worker = Worker(
                    worker_id=hello.worker_id,
                    boot_id=hello.boot_id,
                    fingerprint=hello.fingerprint,
                    block_count=runner.block_count,
                    block_bytes=runner.pool[0].nbytes,
                    lease_term_s=settings.kv_lease_ms / 1000,
                    post=engine.post,
                    outbox=Outbox(),
                    transport=transport,
                    tasks=tasks,
                )
                services = _Services(worker, grammars)
                add_PrefillServiceServicer_to_server(services.prefill, server)
                await server.start()
                tasks.create_task(services.relay(news))
                tasks.create_task(stay_attached(settings.scheduler_address, hello, worker.outbox, services))
                await asyncio.shield(stepping)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            engine.stop()
            await server.stop(None)
            await asyncio.wait((stepping,))


class _Services:
    """Gives each order and each of the engine's events to the service whose attempt it is."""

    def __init__(self, worker: Worker, grammars: Grammars) -> None:
        self.prefill, self.decode = PrefillService(worker), DecodeService(worker)
        self._worker, self._grammars = worker, grammars

    async def relay(self, queue: asyncio.Queue[News]) -> None:
        while True:
            news = await queue.get()
            self._worker.outbox.add_news(news)
            for event in news.events:
                (self.prefill if event.attempt in self.prefill else self.decode).hear(event)

    def learn(self, vocabulary: fleet_pb2.GetVocabularyResponse) -> None:
        if vocabulary.tokens:
            self._grammars.learn(vocabulary.tokens, vocabulary.end_token_ids)

    def attached(self) -> None:
        self._worker.post(lambda batcher: batcher.pool.restate_cache())

    def obey(self, order: fleet_pb2.Order) -> None:
        if order.HasField("prefill"):
            self.prefill.start(order.prefill)
        elif order.HasField("decode"):
            self.decode.start(order.decode)
        elif order.HasField("cancel"):
            attempt = attempt_from_proto(order.cancel.attempt)
            (self.prefill if attempt in self.prefill else self.decode).cancel(attempt, tuple(order.cancel.choices))

    def detached(self) -> None:
        self.prefill.drop_all()
        self.decode.drop_all()
