"""A worker's one stream to the scheduler: orders come down it, and reports go up."""

import asyncio
from typing import Protocol

import grpc
import structlog

from baton.core.events import Failed, News, Returned
from baton.errors import StartError
from baton.rpc.membership import Membership
from baton.rpc.records import attempt_to_proto, fill_token
from baton.rpc.silence import Silence, keep_beating
from baton.rpc.stubs import fleet_pb2
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.worker.dialling import connect, until_given_up

log = structlog.get_logger()

REDIAL_PAUSE_S = 0.5

AttachCall = grpc.aio.StreamStreamCall[fleet_pb2.AttachRequest, fleet_pb2.AttachResponse]


class Outbox:
    """The next report. All that happens while one is being sent goes into it, so no queue builds up."""

    def __init__(self) -> None:
        self._message = fleet_pb2.AttachRequest()
        self._cache_changes: dict[bytes, bool] = {}  # whether each name is now cached
        self._load = fleet_pb2.Load()
        self._filled = asyncio.Event()
        self.closed = False

    @property
    def draining(self) -> bool:
        return self._load.draining

    def announce_draining(self) -> None:
        self._load.draining = True
        self._filled.set()

    def send_even_if_empty(self) -> None:
        self._filled.set()

    def close(self) -> None:
        """Makes the next report the last."""
        self.closed = True
        self._filled.set()

    @property
    def report(self) -> fleet_pb2.Report:
        """For adding to, before the next `await`."""
        self._filled.set()
        return self._message.report

    def add_news(self, news: News) -> None:
        add = self.report.tokens.add
        for emitted in news.tokens:
            fill_token(add(), emitted)
        for event in news.events:
            if isinstance(event, Failed):
                self.report.failed.add(attempt=attempt_to_proto(event.attempt), reason=event.reason)
        self._cache_changes.update(dict.fromkeys(news.evicted_hashes, False))
        self._cache_changes.update(dict.fromkeys(news.cached_hashes, True))
        self._load.running, self._load.kv_blocks_held = news.running, news.blocks_held
        self._load.waiting = news.waiting
        if step := news.step:
            steps = self.report.steps
            steps.tokens.append(step.work.tokens)
            steps.admitted.append(step.work.admitted)
            steps.duration_ms.append(step.duration_s * 1000)

    def add_returned(self, returned: Returned) -> None:
        attempt, choices, preempted, reason = returned
        self.report.returned.add(attempt=attempt_to_proto(attempt), choices=choices, preempted=preempted, reason=reason)

    def start_over(self) -> None:
        """Drops what was meant for an earlier stream."""
        self._message, self._cache_changes = fleet_pb2.AttachRequest(), {}
        self._filled.set()

    async def take(self) -> fleet_pb2.AttachRequest:
        await self._filled.wait()
        message, changes = self._message, self._cache_changes
        self.start_over()
        self._filled.clear()
        message.report.evicted_hashes = b"".join(name for name, cached in changes.items() if not cached)
        message.report.cached_hashes = b"".join(name for name, cached in changes.items() if cached)
        message.report.load.CopyFrom(self._load)
        return message


class Follower(Protocol):
    def learn(self, vocabulary: fleet_pb2.GetVocabularyResponse) -> None:
        """Comes before the worker joins, so it may take its time."""

    def attached(self) -> None: ...

    def obey(self, order: fleet_pb2.Order) -> None: ...

    def detached(self) -> None:
        """The scheduler places this worker's work elsewhere, so all of it must be dropped."""


async def stay_attached(
    address: str, membership: Membership, hello: fleet_pb2.Hello, outbox: Outbox, follower: Follower
) -> None:
    """Dials again and again, unless it is draining, and waits for a scheduler to come up. A refusal is a StartError."""
    while True:
        try:
            async with await connect(address, membership) as channel:
                reason = await _stay(channel, address, membership, hello, outbox, follower)
        except grpc.aio.AioRpcError as error:
            _raise_if_refused(address, error)
            reason = f"{error.code().name}: {error.details()}"
        follower.detached()
        if outbox.draining:
            return
        log.warning("lost the scheduler; dialling again", scheduler=address, reason=reason)
        await asyncio.sleep(REDIAL_PAUSE_S)


def _raise_if_refused(address: str, error: grpc.aio.AioRpcError) -> None:
    if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
        refusal = (error.details() or "").rstrip(".")
        raise StartError(f"The scheduler at {address} refused this worker: {refusal}.") from None
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        raise StartError(
            f"The scheduler at {address} has another secret; give both the same BATON_CLUSTER_SECRET or "
            "--cluster-secret-file."
        ) from None
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        raise StartError(
            f"{address} is not a Baton scheduler, or not its --cluster-port; correct --scheduler-address."
        ) from None


async def _stay(
    channel: grpc.aio.Channel,
    address: str,
    membership: Membership,
    hello: fleet_pb2.Hello,
    outbox: Outbox,
    follower: Follower,
) -> str:
    """One stay in the fleet. Returns why it has ended, unless that is an error of the call."""
    fleet, silence = FleetServiceStub(channel), Silence()
    follower.learn(await fleet.GetVocabulary(fleet_pb2.GetVocabularyRequest(hello=hello)))
    call = fleet.Attach()
    following = asyncio.create_task(_follow(call, address, hello, follower, silence))
    doubting = asyncio.create_task(until_given_up(address, membership, hello.boot_id, silence))
    sending = asyncio.create_task(_send(call, hello, outbox))
    beating = asyncio.create_task(keep_beating(outbox.send_even_if_empty))
    try:
        done, _ = await asyncio.wait((following, doubting), return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in following, doubting, sending, beating:
            task.cancel()
        call.cancel()
    (following if following in done else doubting).result()
    return "it closed the stream" if following in done else "it gave this worker up while the two were cut off"


async def _follow(call: AttachCall, address: str, hello: fleet_pb2.Hello, follower: Follower, silence: Silence) -> None:
    admitted = False
    async for response in call:
        silence.broken()
        if not admitted:
            admitted = True
            log.info("attached", scheduler=address, worker=hello.worker_id)
            follower.attached()
        for order in response.orders:
            follower.obey(order)


async def _send(call: AttachCall, hello: fleet_pb2.Hello, outbox: Outbox) -> None:
    try:
        await call.write(fleet_pb2.AttachRequest(hello=hello))
        outbox.start_over()
        last = False
        while not last:
            message = await outbox.take()
            last = outbox.closed
            await call.write(message)
        await call.done_writing()
    except (grpc.RpcError, asyncio.InvalidStateError):
        pass  # the stream has ended, and its reader learns why
