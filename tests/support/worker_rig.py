"""Real workers on one event loop, with real sockets and transports, under a scheduler that the test plays."""

import asyncio
import contextlib
import functools
import threading
import time
from concurrent.futures import Future
from unittest import mock

import grpc

from baton.core.request import Sampling
from baton.engine.loop import EngineLoop
from baton.rpc.endpoints import open_server
from baton.rpc.records import attempt_to_proto, record_to_proto, token_from_proto
from baton.rpc.stubs import fleet_pb2, fleet_pb2_grpc
from baton.settings import WorkerSettings
from baton.transfer import open_transport
from baton_cli import worker as worker_module
from tests.support.checkpoints import runner_for
from tests.support.membership import MEMBER, SECRET
from tests.support.toy_records import make_record

DEADLINE_S = 15


def on_loop(test):
    """Lets pytest call an async test."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


async def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        await asyncio.sleep(0.005)
    return value


def record_of(number, length, max_tokens=6, start=None, **more):
    first = number if start is None else start
    sampling = Sampling(seed=number, logprobs=1, presence_penalty=0.5)
    return make_record(number, range(first, first + length), max_tokens, sampling=sampling, **more)


def alone(runner, record):
    """The record's tokens from one engine with nothing else to do, in order of choice and position."""
    news = []
    loop = EngineLoop(runner, news.append)
    loop.post(lambda batcher: batcher.submit(record))
    while loop.iterate():
        pass
    return sorted(emitted for item in news for emitted in item.tokens)


class SlowLink:
    """A real transport whose reads can be held up. As over TCP, they still land later."""

    def __init__(self, transport):
        self._transport = transport
        self.holding, self.held, self.reads, self.forgotten = False, [], [], []

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def read(self, source, remote, local):
        self.reads.append(local)
        if not self.holding:
            return self._transport.read(source, remote, local)
        future = Future()
        future.set_running_or_notify_cancel()
        self.held.append((future, (source, remote, local)))
        return future

    async def let_through(self):
        self.holding, held, self.held = False, self.held, []
        for future, read in held:
            try:
                future.set_result(await asyncio.wrap_future(self._transport.read(*read)))
            except Exception as error:
                future.set_exception(error)

    def forget(self, boot_id):
        self.forgotten.append(boot_id)
        self._transport.forget(boot_id)


class Member:
    """A worker, and all that it has reported."""

    def __init__(self, runner, hello):
        self.runner, self.hello = runner, hello
        self.peer = fleet_pb2.Peer(worker_id=hello.worker_id, boot_id=hello.boot_id, address=hello.address)
        self.reports, self.attachments, self.orders = [], 0, asyncio.Queue()
        self.task = self.link = None
        self.drain = asyncio.Event()
        self.paused = False
        self._permits, forward = None, runner.forward

        def gated_forward(plan, threads):
            if (permits := self._permits) and not permits.acquire(blocking=False):
                self.paused = True
                permits.acquire()
            forward(plan, threads)

        runner.forward = gated_forward

    def pause_after(self, steps):
        self._permits = threading.Semaphore(steps)

    def resume(self):
        permits, self._permits = self._permits, None
        if permits:
            permits.release(2)

    def prefill(self, record, trace_context=None):
        self.orders.put_nowait(fleet_pb2.Order(prefill=record_to_proto(record, trace_context)))

    def decode(self, record, source=None, trace_context=None):
        decode = fleet_pb2.Decode(record=record_to_proto(record, trace_context), source=source and source.peer)
        self.orders.put_nowait(fleet_pb2.Order(decode=decode))

    def cancel(self, record, choices=()):
        cancel = fleet_pb2.Cancel(attempt=attempt_to_proto(record.attempt), choices=choices)
        self.orders.put_nowait(fleet_pb2.Order(cancel=cancel))

    async def check_link(self, source):
        def results():
            return [result for report in self.reports for result in report.links_checked]

        earlier = len(results())
        self.orders.put_nowait(fleet_pb2.Order(check_link=source.peer))
        return (await until(lambda: results()[earlier:]))[0]

    def hang_up(self):
        self.orders.put_nowait(None)

    async def stop(self):
        self.resume()
        self.task.cancel()
        await asyncio.wait([self.task])

    def told(self, field, record):
        attempt = attempt_to_proto(record.attempt)
        return [item for report in self.reports for item in getattr(report, field) if item.attempt == attempt]

    def tokens(self, record):
        return sorted(map(token_from_proto, self.told("tokens", record)))

    async def output(self, record, choices=None):
        count = choices or len(record.choices)
        await until(lambda: sum(bool(token.finish) for token in self.told("tokens", record)) == count)
        return self.tokens(record)

    async def returned(self, record):
        (returned,) = await until(lambda: self.told("returned", record))
        return returned

    @property
    def held(self):
        return self.reports[-1].load.kv_blocks_held if self.reports else 0


class Rig(fleet_pb2_grpc.FleetServiceServicer, contextlib.AbstractAsyncContextManager):
    def __init__(self, folder, transport="nixl", scheduler=None):
        """With the address of a real `scheduler`, the workers join that, and their members hear no reports."""
        self.scheduler = scheduler
        self.folder, self.transport, self.members, self.refusal = folder, transport, {}, None

    async def __aenter__(self):
        self._server, port = open_server("127.0.0.1", 0, SECRET, port_flag="port")
        self.address = f"127.0.0.1:{port}"
        fleet_pb2_grpc.add_FleetServiceServicer_to_server(self, self._server)
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        failed = [member.task for member in self.members.values() if member.task and member.task.done()]
        for member in self.members.values():
            if member.task:
                await member.stop()
        await self._server.stop(None)
        for task in failed:
            if not task.cancelled():
                task.result()

    async def worker(
        self, *, port=0, lease_ms=600_000, weights="test", drain_timeout=600, stall_timeout=600, steps=None, **engine
    ):
        """By default no lease expires within a test, so that no timeout hides a block that is not let go."""
        runner = runner_for(self.folder, **engine)
        settings = WorkerSettings(
            scheduler_address=self.scheduler or self.address,
            worker_port=port,
            kv_transport=self.transport,
            kv_lease_ms=lease_ms,
            drain_timeout=drain_timeout,
            stall_timeout=stall_timeout,
        )
        listener = await worker_module.listen(settings, MEMBER)
        hello = worker_module.introduce("decode", None, runner, weights, settings, listener.port)
        self.members[hello.boot_id] = member = Member(runner, hello)
        if steps:
            member.pause_after(steps)

        listener.health.publish = publish = mock.AsyncMock(wraps=listener.health.publish)

        def open_slow_link(*arguments):
            member.link = SlowLink(open_transport(*arguments))
            return member.link

        with mock.patch.object(worker_module, "open_transport", open_slow_link):
            member.task = asyncio.create_task(worker_module.work(runner, hello, settings, listener, member.drain))
            await until(lambda: ((member.reports or self.scheduler) and publish.await_count) or member.task.done())
        return member

    async def failure_of(self, member):
        await until(member.task.done)
        task, member.task = member.task, None
        return task.exception()

    async def close_port(self):
        await self._server.stop(None)

    async def emptied(self):
        await until(lambda: not any(member.held for member in self.members.values() if not member.task.done()))

    async def GetVocabulary(self, request, context):
        return fleet_pb2.GetVocabularyResponse()

    async def CheckAttached(self, request, context):
        return fleet_pb2.CheckAttachedResponse(attached=True)

    async def Attach(self, requests, context):
        requests = aiter(requests)
        member = self.members[(await anext(requests)).hello.boot_id]
        if self.refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self.refusal)
        member.attachments += 1

        async def listen():
            async for request in requests:
                if request.report.load.draining and not any(report.load.draining for report in member.reports):
                    member.orders.put_nowait(fleet_pb2.Order(no_more_work={}))
                member.reports.append(request.report)
            if member.drain.is_set():
                member.hang_up()

        listener = asyncio.create_task(listen())
        context.add_done_callback(lambda _: listener.cancel())
        yield fleet_pb2.AttachResponse()
        while order := await member.orders.get():
            yield fleet_pb2.AttachResponse(orders=[order])
