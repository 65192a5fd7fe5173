"""A worker's health, and how it leaves."""

import asyncio
import subprocess
import sys
import threading

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from structlog.testing import capture_logs

from baton.rpc.endpoints import open_channel
from baton.rpc.health import LIVENESS, READINESS
from baton.settings import EngineSettings, ModelSettings, WorkerSettings
from baton_cli import worker as worker_module
from tests.support.cluster import free_port
from tests.support.membership import MEMBER
from tests.support.worker_rig import DEADLINE_S, Rig, on_loop, record_of, until


async def serving(address):
    """The health services that say so."""
    async with open_channel(address) as channel:
        check = HealthStub(channel).Check
        answers = {
            name: await check(HealthCheckRequest(service=name), wait_for_ready=True, timeout=DEADLINE_S)
            for name in (LIVENESS, READINESS, "")
        }
    return {name for name, answer in answers.items() if answer.status == HealthCheckResponse.SERVING}


async def start_draining(worker):
    worker.drain.set()
    await until(lambda: worker.reports[-1].load.draining)


def test_torch_is_not_needed_to_answer_health_checks():
    code = "import sys, baton_cli.worker; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@on_loop
async def test_a_worker_that_downloads_is_alive_but_not_ready_and_has_nothing_to_drain(monkeypatch):
    downloaded, drain, port = threading.Event(), asyncio.Event(), free_port()
    monkeypatch.setattr(worker_module, "fetch", lambda *_, **__: downloaded.wait())
    settings = ModelSettings(), EngineSettings(), WorkerSettings(worker_port=port)
    task = asyncio.create_task(worker_module.serve("decode", *settings, MEMBER, asyncio.Event(), print, drain))
    assert await serving(f"127.0.0.1:{port}") == {LIVENESS}
    drain.set()
    await asyncio.wait_for(task, DEADLINE_S)
    downloaded.set()


@on_loop
async def test_a_worker_is_ready_only_while_it_is_attached(folder):
    async with Rig(folder, "grpc") as rig:
        worker = await rig.worker()
        assert await serving(worker.hello.address) == {LIVENESS, READINESS, ""}
        with capture_logs() as logs:
            await rig.close_port()
            await until(lambda: logs)
        assert await serving(worker.hello.address) == {LIVENESS}
        worker.drain.set()
        assert await rig.failure_of(worker) is None


@on_loop
async def test_an_idle_worker_leaves_at_once(folder):
    async with Rig(folder, "grpc") as rig:
        worker = await rig.worker()
        await start_draining(worker)
        assert await rig.failure_of(worker) is None
        assert worker.attachments == 1


@on_loop
async def test_leases_and_streams_finish_first(folder, plain):
    async with Rig(folder) as rig:
        source, reader, record = await rig.worker(), await rig.worker(), record_of(0, 40, max_tokens=30)
        reader.link.holding = True
        source.prefill(record)
        reader.decode(record, source)
        await until(lambda: reader.link.held)
        for worker in (source, reader):
            await start_draining(worker)
        await asyncio.sleep(0.1)
        assert await serving(source.hello.address) == await serving(reader.hello.address) == {LIVENESS}
        await reader.link.let_through()
        assert [await rig.failure_of(source), await rig.failure_of(reader)] == [None, None]
        assert reader.tokens(record) == plain(record)


@on_loop
async def test_an_order_that_was_under_way_is_carried_out(folder, plain):
    async with Rig(folder, "grpc") as rig:
        worker, record = await rig.worker(), record_of(0, 10, max_tokens=30)
        worker.drain.set()
        worker.decode(record)
        assert await rig.failure_of(worker) is None
        assert worker.tokens(record) == plain(record)


@on_loop
async def test_what_is_left_at_the_timeout_is_not_reported_as_failed(folder):
    async with Rig(folder, "grpc") as rig:
        source, record = await rig.worker(drain_timeout=0.1), record_of(0, 40)
        source.prefill(record)
        await until(lambda: source.tokens(record))
        source.drain.set()
        assert await rig.failure_of(source) is None
        assert not source.told("returned", record)
