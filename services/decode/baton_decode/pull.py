"""Carries out one hand-off. `baton.core.handoff` makes the decisions."""

import asyncio
from collections.abc import Callable, Collection

import grpc

from baton.core.batcher import Batcher
from baton.core.events import Emitted, Event, Recalled, Reserved, Returned
from baton.core.handoff import HandOff, HandOffDecision, Read
from baton.core.lease import Outcome, Verdict
from baton.core.roster import MADE_ROOM
from baton.core.sequence import Part
from baton.rpc.records import attempt_to_proto
from baton.rpc.stubs.fleet_pb2 import Peer
from baton.rpc.stubs.prefill_pb2 import AllRead, HandOffRequest, HandOffResponse, Renewal
from baton.rpc.stubs.prefill_pb2_grpc import PrefillServiceStub
from baton.transfer.interface import Source, TransferError
from baton.worker.job import Copy, Job
from baton.worker.messages import offer_from_proto, verdict_from_proto
from baton.worker.parts import Worker, now_s, wait_for_change
from baton_decode.sources import SourceLost, Sources

SLOWEST_BYTES_PER_S = 10e6  # of a link that still works

HandOffCall = grpc.aio.StreamStreamCall[HandOffRequest, HandOffResponse]


class Pull:
    def __init__(self, worker: Worker, sources: Sources, job: Job, peer: Peer) -> None:
        self.hand_off = HandOff(job.record, worker.lease_term_s, now_s())
        self._worker, self._sources, self._job, self._peer = worker, sources, job, peer
        self._changed = asyncio.Event()
        self._requests: asyncio.Queue[HandOffRequest] = asyncio.Queue()  # at most a term's renewals
        self._requests.put_nowait(HandOffRequest(open=attempt_to_proto(job.record.attempt)))
        self._source: Source | None = None
        self._call: HandOffCall | None = None
        self._last_offer_s = self._reserved_s = 0.0
        self._reading_s = 0.0  # of all reads together

    def cancel(self, choices: Collection[int] = ()) -> None:
        self.hand_off.cancel(choices)
        self._changed.set()

    def hear(self, event: Event) -> None:
        match event:
            case Reserved():
                self.hand_off.reserved(event)
                self._reserved_s = now_s()
            case Recalled():
                self.hand_off.end(Verdict(Outcome.PREEMPTED, MADE_ROOM))
            case Returned():
                self.hand_off.end(Verdict.of(event))
        self._changed.set()

    async def settle(self) -> bool:
        """Whether the engine has adopted the record. If not, a read may still be open: `drain` must follow."""
        talk = self._worker.tasks.create_task(self._talk())
        while True:
            decision = self._advance()
            if self.hand_off.settled:
                # grpcio leaks the memory of a read whose task is cancelled. Cancelling the call ends the task too.
                (self._call or talk).cancel()
                return bool(decision.adopt)
            await wait_for_change(self._changed, self.hand_off.wake_s)

    async def drain(self) -> None:
        """Keeps the blocks of an open read in quarantine until it ends."""
        while not self.hand_off.over:
            await wait_for_change(self._changed, self.hand_off.wake_s)
            self._advance()

    def _advance(self) -> HandOffDecision:
        decision, record = self.hand_off.decide(now_s()), self._job.record
        if decision.reserve:
            self._worker.post(lambda batcher: batcher.submit(record, Part.DESTINATION))
        if decision.read and self._source:
            self._worker.tasks.create_task(self._read(self._source, decision.read))
        if decision.renew:
            self._requests.put_nowait(HandOffRequest(renewal=Renewal()))
        if decision.all_read:
            self._requests.put_nowait(HandOffRequest(all_read=AllRead()))
        if decision.adopt:
            self._adopt(decision.adopt)
        if decision.release:
            self._worker.post(self._release(decision.pin))
        if decision.unpin:
            self._worker.post(lambda batcher: batcher.pool.release(decision.unpin))
        if decision.returned:
            self._job.give_back(decision.returned)
        return decision

    def _adopt(self, first_tokens: tuple[Emitted, ...]) -> None:
        kv_bytes = self.hand_off.blocks_read * self._worker.block_bytes
        copy = Copy(self._peer.worker_id, kv_bytes, self._reading_s, self._last_offer_s, self._reserved_s)
        self._job.handed_off(copy)
        self._worker.post(lambda batcher: batcher.adopt(self._job.record.attempt, first_tokens))

    def _release(self, pin: tuple[int, ...]) -> Callable[[Batcher], None]:
        def release(batcher: Batcher) -> None:
            batcher.pool.hold(pin)
            batcher.cancel(self._job.record.attempt)

        return release

    async def _read(self, source: Source, read: Read) -> None:
        started_s, size = now_s(), len(read.local_blocks) * self._worker.block_bytes
        self._sources.bytes_under_way += size
        # The source may go on renewing the lease while its data path is cut. Giving up frees none of the blocks.
        limit_s = self._worker.lease_term_s + self._sources.bytes_under_way / SLOWEST_BYTES_PER_S
        overdue = asyncio.get_running_loop().call_later(limit_s, self._fail, f"a read did not end in {limit_s:.3g} s")
        try:
            await asyncio.wrap_future(self._worker.transport.read(source, *read))
        except TransferError as error:
            self.hand_off.read_ended(str(error))
        else:
            self.hand_off.read_ended()
            self._reading_s += now_s() - started_s
            self._job.read(size, started_s)
        overdue.cancel()
        self._sources.bytes_under_way -= size
        self._changed.set()

    def _fail(self, reason: str) -> None:
        self.hand_off.fail(reason)
        self._changed.set()

    async def _talk(self) -> None:
        """The stream opens before there is room here, so that the lease is renewed during the wait."""
        reason = f"{self._peer.worker_id} ended the hand-off without a verdict"
        try:
            channel, self._source = await self._sources.reach(self._peer)
            self._call = call = PrefillServiceStub(channel).HandOff()
            sender = asyncio.create_task(self._send(call))
            try:
                async for response in call:
                    self._receive(response)
            finally:
                sender.cancel()
                call.cancel()
        except SourceLost as error:
            reason = str(error)
        except grpc.aio.AioRpcError as error:
            reason = f"the hand-off from {self._peer.worker_id} broke off: {error.details()}"
        finally:  # closing a lost source's channel cancels this task
            self._fail(reason)

    async def _send(self, call: HandOffCall) -> None:
        try:
            while True:
                await call.write(await self._requests.get())
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # the stream has ended, and its reader learns why

    def _receive(self, response: HandOffResponse) -> None:
        self.hand_off.hear(now_s())
        if response.HasField("offer"):
            self.hand_off.offer(offer_from_proto(self._job.record.attempt, response.offer))
            self._last_offer_s = now_s()
        elif response.HasField("verdict"):
            self.hand_off.end(verdict_from_proto(response.verdict))
        self._changed.set()
