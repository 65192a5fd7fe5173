"""The workers that this one reads from, each greeted once and watched until it is gone."""

import asyncio
from dataclasses import dataclass, field

import grpc
import structlog

from baton.rpc.stubs.fleet_pb2 import Peer
from baton.rpc.stubs.prefill_pb2 import WatchRequest
from baton.rpc.stubs.prefill_pb2_grpc import PrefillServiceStub
from baton.transfer.interface import Source
from baton.worker.messages import differences
from baton.worker.parts import Worker

log = structlog.get_logger()


class SourceLost(Exception):
    """The message says why, as a reason for the scheduler."""


@dataclass
class _Watched:
    channel: grpc.aio.Channel
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    source: Source | None = None  # while it can be read
    loss: str = "it has stopped"


class Sources:
    def __init__(self, worker: Worker) -> None:
        self.bytes_under_way = 0  # in the open reads of hand-offs, which share the links
        self._worker = worker
        self._watched: dict[str, _Watched] = {}  # by boot id

    async def reach(self, peer: Peer) -> tuple[grpc.aio.Channel, Source]:
        if peer.boot_id not in self._watched:
            self._watched[peer.boot_id] = _Watched(self._worker.membership.dial(peer.address))
            self._worker.tasks.create_task(self._watch(peer, self._watched[peer.boot_id]))
        watched = self._watched[peer.boot_id]
        await watched.answered.wait()
        if watched.source is None:
            raise SourceLost(f"cannot read from {peer.worker_id} at {peer.address}: {watched.loss}")
        return watched.channel, watched.source

    async def _watch(self, peer: Peer, watched: _Watched) -> None:
        try:
            async for greeting in PrefillServiceStub(watched.channel).Watch(WatchRequest(boot_id=peer.boot_id)):
                if unlike := differences(self._worker.fingerprint, greeting.fingerprint):
                    watched.loss = "; ".join(unlike)
                    break
                watched.source = Source(peer.boot_id, peer.address, greeting.transport_metadata)
                watched.answered.set()
        except grpc.aio.AioRpcError as error:
            watched.loss = error.details() or error.code().name
        finally:
            del self._watched[peer.boot_id]
            watched.source = None
            watched.answered.set()
            # While its pool is mapped here, a dead worker's GPU memory stays taken.
            self._worker.transport.forget(peer.boot_id)
            await watched.channel.close()
        log.info("let go of a source", source=peer.worker_id, reason=watched.loss)
