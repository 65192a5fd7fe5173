"""The real scheduler and real workers, all on the test's event loop."""

import asyncio
import contextlib

from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.rpc.stubs.status_pb2 import GetStatusRequest
from baton.settings import EngineSettings, ModelSettings, SchedulerSettings, WorkerSettings
from baton_cli import worker
from baton_scheduler.server import serve
from tests.support.membership import MEMBER

DEADLINE_S = 240  # the first start compiles kernels


class InProcess(contextlib.AbstractAsyncContextManager):
    def __init__(self, folder, membership=MEMBER, **settings):
        self._model, self._membership = ModelSettings(str(folder)), membership
        self._settings = SchedulerSettings(**{"grpc_port": 0, "http_port": 0, "placement": "split"} | settings)
        self._workers, self._stop_workers, self._stop = [], asyncio.Event(), asyncio.Event()

    async def __aenter__(self):
        listening = asyncio.Future()
        self._scheduler = asyncio.create_task(
            serve(
                self._model, self._settings, self._membership, self._stop, listening.set_result, drain=asyncio.Event()
            )
        )
        await asyncio.wait([listening, self._scheduler], return_when=asyncio.FIRST_COMPLETED)
        self.addresses = listening.result() if listening.done() else self._scheduler.result()
        return self

    async def __aexit__(self, *_):
        self._stop_workers.set()
        try:
            await asyncio.gather(*self._workers)
        finally:
            self._stop.set()
            await self._scheduler

    def start_worker(self, role, membership=None, **settings):
        engine = EngineSettings(device="cpu", kv_cache_tokens=1024, threads=1)
        own = WorkerSettings(scheduler_address=self.addresses.cluster, **settings)
        work = worker.serve(role, self._model, engine, own, membership or self._membership, self._stop_workers, str)
        self._workers.append(asyncio.create_task(work))

    async def add_workers(self, *roles, **settings):
        """One at a time, as two threads must not compile kernels at once."""
        async with asyncio.timeout(DEADLINE_S):
            for role in roles:
                self.start_worker(role, **settings)
                while len((now := await self.status()).workers) < len(self._workers) or now.link_counts["unchecked"]:
                    assert not self._workers[-1].done(), self._workers[-1].exception()
                    await asyncio.sleep(0.01)

    async def status(self):
        async with self._membership.dial(self.addresses.cluster) as channel:
            return await FleetServiceStub(channel).GetStatus(GetStatusRequest(), timeout=DEADLINE_S)
