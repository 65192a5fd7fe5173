"""FleetService: admits workers, and carries their reports and orders."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
import structlog

from baton.rpc.protocol import PROTOCOL
from baton.rpc.stubs import fleet_pb2, fleet_pb2_grpc, status_pb2
from baton_scheduler.coordinator import Coordinator
from baton_scheduler.policy.workers import Link, Worker, mismatch

log = structlog.get_logger()

MAX_UNSENT_ORDERS = 16_384  # a worker that is this far behind has stopped reading

AttachContext = grpc.aio.ServicerContext[fleet_pb2.AttachRequest, fleet_pb2.AttachResponse]


class _Stay:
    """A worker's open stream."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.dismissal: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._unsent: list[fleet_pb2.Order] = []
        self._changed = asyncio.Event()

    def dismiss(self, reason: str) -> None:
        if not self.dismissal.done():
            self.dismissal.set_result(reason)

    def send(self, order: fleet_pb2.Order) -> None:
        if len(self._unsent) >= MAX_UNSENT_ORDERS:
            self.dismiss("it does not read its orders")
        else:
            self._unsent.append(order)
            self._changed.set()

    async def write_orders(self, context: AttachContext) -> None:
        while True:  # the first response admits the worker, so it goes out even if it is empty
            self._changed.clear()
            orders, self._unsent = self._unsent, []
            await context.write(fleet_pb2.AttachResponse(orders=orders))
            await self._changed.wait()


class FleetService(fleet_pb2_grpc.FleetServiceServicer):
    def __init__(self, coordinator: Coordinator, placement: str, fleet_changed: Callable[[], Awaitable[None]]) -> None:
        self._coordinator = coordinator
        self._observatory = coordinator.observatory
        self._placement = placement
        self._fleet_changed = fleet_changed
        self._stays: set[_Stay] = set()

    def close(self) -> None:
        for stay in self._stays:
            stay.dismiss("the scheduler is shutting down")

    async def Attach(self, requests: AsyncIterator[fleet_pb2.AttachRequest], context: AttachContext) -> None:  # type: ignore[override]
        first = await anext(requests, None)
        if first is None or not first.HasField("hello"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a worker's first message must be its hello")
        if refusal := self._refusal(first.hello):
            log.warning("worker refused", worker=first.hello.worker_id, reason=refusal)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)

        stay = _Stay(_worker_of(first.hello))
        for old in self._stays:
            if old.worker.boot_id == stay.worker.boot_id:
                old.dismiss("it has dialled again")
        tasks = [
            asyncio.create_task(self._read_reports(stay.worker, requests)),
            asyncio.create_task(stay.write_orders(context)),
        ]
        self._stays.add(stay)
        self._observatory.joined(stay.worker, first.hello)
        try:
            self._coordinator.join(stay.worker, stay.send)
            self._log_arrival(stay.worker)
            await self._fleet_changed()
            endings: list[asyncio.Future[Any]] = [*tasks, stay.dismissal]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            stay.dismiss("its stream ended")
            for task in tasks:
                task.cancel()
            self._stays.remove(stay)
            self._observatory.left(stay.worker)
            self._coordinator.leave(stay.worker)
            log.info("worker left", worker=stay.worker.id, reason=stay.dismissal.result())
            await self._fleet_changed()
            # A write to a broken stream raises, which says nothing new.
            await asyncio.gather(*tasks, return_exceptions=True)
        context.set_code(grpc.StatusCode.UNAVAILABLE)
        context.set_details(stay.dismissal.result())

    async def GetVocabulary(
        self, request: fleet_pb2.GetVocabularyRequest, context: object
    ) -> fleet_pb2.GetVocabularyResponse:
        model = self._coordinator.model
        return fleet_pb2.GetVocabularyResponse(tokens=model.vocabulary, end_token_ids=sorted(model.end_token_ids))

    async def GetStatus(self, request: status_pb2.GetStatusRequest, context: object) -> status_pb2.GetStatusResponse:
        return self._observatory.status()

    async def _read_reports(self, worker: Worker, requests: AsyncIterator[fleet_pb2.AttachRequest]) -> None:
        async for request in requests:
            report, was_draining = request.report, worker.draining
            try:
                self._coordinator.report(worker, report)
                self._observatory.reported(worker, report)
            except Exception:
                # Part of the report is lost. Ending the stream places the worker's requests again.
                log.exception("report not understood", worker=worker.id)
                return
            if report.links_checked or worker.draining != was_draining:
                await self._fleet_changed()

    def _refusal(self, hello: fleet_pb2.Hello) -> str | None:
        fingerprint, model = hello.fingerprint, self._coordinator.model
        if fingerprint.protocol != PROTOCOL:
            return (
                f"protocol is {fingerprint.protocol} on the worker but {PROTOCOL} on the scheduler;"
                " run the same version of Baton on both"
            )
        workers = self._coordinator.dispatcher.workers
        weights = model.identity or (workers[0].link.weights if workers else fingerprint.weights)
        if fingerprint.weights != weights:
            return (
                f"weights is {fingerprint.weights} on the worker but {weights} in the fleet, which serves {model.name};"
                " give both the same --model, --revision and --load-format"
            )
        sizes = (hello.role, fingerprint.block_size, hello.kv_blocks_total, hello.max_num_seqs, hello.max_model_len)
        if not all((*sizes, hello.max_num_batched_tokens)):
            return "the hello lacks the worker's role or one of its limits; run the same version of Baton on both"
        return None

    def _log_arrival(self, worker: Worker) -> None:
        log.info("worker joined", worker=worker.id, role=worker.role, device=worker.device, address=worker.address)
        if self._placement == "split":
            others = {w.link: w for w in self._coordinator.dispatcher.workers if w.role != worker.role}
            for link, other in others.items():
                if link != worker.link:
                    log.warning("workers kept apart, as KV cannot move between them", reason=mismatch(worker, other))


def _worker_of(hello: fleet_pb2.Hello) -> Worker:
    mark = hello.fingerprint
    return Worker(
        id=hello.worker_id,
        boot_id=hello.boot_id,
        role="prefill" if hello.role == fleet_pb2.ROLE_PREFILL else "decode",
        link=Link(mark.protocol, mark.weights, mark.dtype, mark.kv_format, mark.block_size, hello.transport),
        kv_blocks_total=hello.kv_blocks_total,
        max_num_seqs=hello.max_num_seqs,
        max_num_batched_tokens=hello.max_num_batched_tokens,
        max_model_len=hello.max_model_len,
        address=hello.address,
        pid=hello.pid,
        device=hello.device,
    )
