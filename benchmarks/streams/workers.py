"""Workers without a model, each on a stream of its own. They step by the clock, whatever the scheduler does."""

import asyncio
import itertools
import time
from dataclasses import dataclass

from baton.core.events import Emitted
from baton.core.request import Attempt, Finish, Token
from baton.rpc.protocol import PROTOCOL
from baton.rpc.records import attempt_from_proto, fill_token
from baton.rpc.stubs import fleet_pb2, fleet_pb2_grpc, record_pb2
from benchmarks.streams.script import Script
from tests.support.membership import MEMBER

BLOCK_SIZE = 16
ENDINGS_PER_STEP = 2  # of each worker, once the run is over


@dataclass(slots=True)
class Sequence:
    record: record_pb2.Record
    attempt: Attempt
    first: int  # in the script
    length: int
    made_s: list[float]  # when each token was made


class Stage:
    """What the stand-ins of one process share."""

    def __init__(self, script: Script, weights: str, step_s: float) -> None:
        self.script, self.weights, self.step_s = script, weights, step_s
        self.tokens = [Token(token_id) for token_id in script.ids]
        self.made_s: dict[int, list[float]] = {}  # by seed
        self.ending_s = float("inf")  # from then on, answers are cut short

    def sequence(self, record: record_pb2.Record) -> Sequence:
        seed, attempt = record.sampling.seed, attempt_from_proto(record.attempt)
        assert attempt.number == 1, "nothing fails here, so nothing should be placed again"
        return Sequence(record, attempt, self.script.first(seed), record.max_tokens, self.made_s.setdefault(seed, []))


class StandIn:
    def __init__(self, stage: Stage, role: str, number: int) -> None:
        self._stage = stage
        name = f"{role}-{number}"
        self._hello = fleet_pb2.Hello(
            worker_id=name,
            boot_id=name,
            role=f"ROLE_{role.upper()}",
            address=f"{name}.invalid:1",
            fingerprint=record_pb2.Fingerprint(protocol=PROTOCOL, weights=stage.weights, block_size=BLOCK_SIZE),
            transport="nixl",
            kv_blocks_total=2**17,
            max_num_seqs=512,
            max_num_batched_tokens=8192,
            max_model_len=2**17,
        )
        self._prompts: list[tuple[Sequence, bool]] = []  # and whether each stays here
        self._awaited: list[Sequence] = []  # from another worker
        self._running: list[Sequence] = []
        self._next = fleet_pb2.AttachRequest()
        self._unsent: asyncio.Queue[fleet_pb2.AttachRequest] = asyncio.Queue()

    async def run(self, address: str, offset_s: float) -> None:
        async with MEMBER.dial(address) as channel, asyncio.TaskGroup() as group:
            call = fleet_pb2_grpc.FleetServiceStub(channel).Attach()
            await call.write(fleet_pb2.AttachRequest(hello=self._hello))

            async def write() -> None:
                while True:
                    await call.write(await self._unsent.get())

            group.create_task(write())
            group.create_task(self._keep_stepping(time.monotonic() + offset_s))
            async for response in call:
                for order in response.orders:
                    self._obey(order)

    def _obey(self, order: fleet_pb2.Order) -> None:
        match order.WhichOneof("order"):
            case "prefill":
                self._prompts.append((self._stage.sequence(order.prefill), False))
            case "decode" if order.decode.HasField("source"):
                self._awaited.append(self._stage.sequence(order.decode.record))
            case "decode":
                self._prompts.append((self._stage.sequence(order.decode.record), True))
            case "check_link":
                self._next.report.links_checked.add(source_boot_id=order.check_link.boot_id, gb_per_s=100)

    async def _keep_stepping(self, began_s: float) -> None:
        for step in itertools.count():
            await asyncio.sleep(began_s + step * self._stage.step_s - time.monotonic())
            request, self._next = self._next, fleet_pb2.AttachRequest()
            self._step(request.report, time.monotonic())
            if step % 32 == 0:
                request.report.cost.base_s, request.report.cost.steps = self._stage.step_s, 1000 + step
            self._unsent.put_nowait(request)

    def _step(self, report: fleet_pb2.Report, now_s: float) -> None:
        stage, step_ms = self._stage, 1000 * self._stage.step_s
        prompts, self._prompts = self._prompts, []
        arrived = [sequence for sequence in self._awaited if sequence.made_s]
        self._awaited = [sequence for sequence in self._awaited if not sequence.made_s]
        for sequence, _ in prompts:
            report.prefilled.add(attempt=sequence.record.attempt, prefill_ms=step_ms)
        for sequence in arrived:
            report.handed_off.add(attempt=sequence.record.attempt, kv_bytes=2**20, handoff_ms=1)
            self._emit(report, sequence, 0)
        self._running += [sequence for sequence in arrived if sequence.length > 1]
        self._running += [sequence for sequence, stays in prompts if stays]
        if now_s >= stage.ending_s:
            for sequence in self._running[:ENDINGS_PER_STEP]:
                sequence.length = stage.script.length(sequence.record.sampling.seed, len(sequence.made_s) + 1)
        for sequence in self._running + [sequence for sequence, stays in prompts if not stays]:
            self._emit(report, sequence, len(sequence.made_s))
            sequence.made_s.append(now_s)

        ended = [sequence for sequence in self._running if len(sequence.made_s) == sequence.length]
        if ended:
            self._running = [sequence for sequence in self._running if len(sequence.made_s) < sequence.length]
        admitted = arrived + [sequence for sequence, stays in prompts if stays]
        report.cached_hashes = b"".join(sequence.record.block_hashes for sequence in admitted)
        report.evicted_hashes = b"".join(sequence.record.block_hashes for sequence in ended)
        report.load.running, report.load.kv_blocks_held = len(self._running), 32 * len(self._running)
        if report.tokens:
            report.steps.MergeFrom(
                fleet_pb2.Steps(tokens=[len(report.tokens)], admitted=[len(admitted)], duration_ms=[step_ms])
            )

    def _emit(self, report: fleet_pb2.Report, sequence: Sequence, position: int) -> None:
        finish = Finish.LENGTH if position + 1 == sequence.length else None
        token = self._stage.tokens[sequence.first + position]
        fill_token(report.tokens.add(), Emitted(sequence.attempt, 0, position, token, finish))
