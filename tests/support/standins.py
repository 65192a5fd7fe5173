"""The real scheduler on a socket, and workers without a model that a test moves by hand over the real internal gRPC."""

import asyncio
import queue
import secrets
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import grpc

from baton.rpc.protocol import PROTOCOL
from baton.rpc.stubs import fleet_pb2, fleet_pb2_grpc, record_pb2, status_pb2
from baton.settings import ModelSettings, SchedulerSettings
from baton_client.v1 import inference_pb2, inference_pb2_grpc
from baton_scheduler.server import serve

DEADLINE_S = 60
STOP, LENGTH = record_pb2.FINISH_STOP, record_pb2.FINISH_LENGTH


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class StandIn:
    def __init__(self, address, role, worker_id=None, *, fingerprint=None, **hello):
        marks = {"protocol": PROTOCOL, "weights": "w", "dtype": "bfloat16", "kv_format": "plain", "block_size": 16}
        self.hello = fleet_pb2.Hello(
            **{
                "worker_id": worker_id or role,
                "boot_id": secrets.token_hex(4),
                "role": f"ROLE_{role.upper()}",
                "address": f"{worker_id or role}.invalid:1",
                "fingerprint": record_pb2.Fingerprint(**marks | (fingerprint or {})),
                "transport": "nixl",
                "kv_blocks_total": 1024,
                "max_num_seqs": 256,
                "max_num_batched_tokens": 512,
                "max_model_len": 2**20,
            }
            | hello
        )
        self._channel = grpc.insecure_channel(address)
        self._outgoing = queue.SimpleQueue()
        self._outgoing.put(fleet_pb2.AttachRequest(hello=self.hello))
        self.call = fleet_pb2_grpc.FleetServiceStub(self._channel).Attach(iter(self._outgoing.get, None), timeout=240)
        try:
            self._orders = list(next(self.call).orders)
        except grpc.RpcError:
            self.die()
            raise

    def order(self, kind):
        """Waits for the next order, which must be of this kind."""
        while not self._orders:
            self._orders += next(self.call).orders
        order = self._orders.pop(0)
        assert order.WhichOneof("order") == kind, order
        return getattr(order, kind)

    def report(self, **fields):
        self._outgoing.put(fleet_pb2.AttachRequest(report=fleet_pb2.Report(**fields)))

    def prefilled(self, record, **fields):
        self.report(prefilled=[fleet_pb2.Prefilled(attempt=record.attempt, **fields)])

    def handed_off(self, record, **fields):
        self.report(handed_off=[fleet_pb2.HandedOff(attempt=record.attempt, **fields)])

    def returned(self, record, **fields):
        self.report(returned=[fleet_pb2.Returned(attempt=record.attempt, **fields)])

    def emit(self, record, ids, *, start=0, choice=0, finish=None, **fields):
        """One report with these tokens; `finish` goes with the last."""
        tokens = [
            record_pb2.Token(attempt=record.attempt, choice=choice, position=position, id=id, **fields)
            for position, id in enumerate(ids, start)
        ]
        if finish:
            tokens[-1].finish = finish
        self.report(tokens=tokens)

    def answer(self, ids, finish=LENGTH):
        """Serves the next order alone, and returns its record."""
        record = self.order("decode").record
        self.prefilled(record)
        self.emit(record, ids, start=len(record.emitted_ids), finish=finish)
        return record

    def die(self):
        self._outgoing.put(None)
        self._channel.close()


class Fleet:
    """A client of a scheduler, and the stand-ins that have joined it."""

    def __init__(self, address):
        self.address = address
        self.channel = grpc.insecure_channel(address)
        self.api = inference_pb2_grpc.InferenceServiceStub(self.channel)
        self._workers = []

    def join(self, role, worker_id=None, **hello):
        self._workers.append(StandIn(self.address, role, worker_id, **hello))
        return self._workers[-1]

    def status(self):
        return fleet_pb2_grpc.FleetServiceStub(self.channel).GetStatus(
            status_pb2.GetStatusRequest(), timeout=DEADLINE_S
        )

    def generate(self, *, metadata=None, timeout=DEADLINE_S, **fields):
        """A future of the whole reply."""
        return self.api.Generate.future(_request(fields), timeout=timeout, metadata=metadata)

    def stream(self, *, metadata=None, timeout=DEADLINE_S, **fields):
        return self.api.GenerateStream(_request(fields), timeout=timeout, metadata=metadata)

    def close(self):
        for worker in self._workers:
            worker.die()
        self.channel.close()


def _request(fields):
    has_input = fields.keys() & {"prompt", "token_ids", "chat"}
    return inference_pb2.GenerateRequest(**fields if has_input else fields | {"prompt": "hello"})


@contextmanager
def running_scheduler(folder, *, load_format="safetensors", **settings):
    """Yields a Fleet, whose `stop()` stops the scheduler and whose `url` is where it serves HTTP."""
    started, ended = Future(), Future()

    async def main():
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def listening(address, url):
            started.set_result((address, url, lambda: ended.done() or loop.call_soon_threadsafe(stop.set)))

        try:
            model = ModelSettings(str(folder), load_format=load_format)
            await serve(model, SchedulerSettings(**{"grpc_port": 0, "http_port": 0} | settings), stop, listening)
            ended.set_result(None)
        except Exception as error:
            (ended if started.done() else started).set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    address, url, stop = started.result(240)
    fleet = Fleet(address)
    fleet.url, fleet.stop = url, stop
    try:
        yield fleet
    finally:
        fleet.close()
        stop()
        ended.result(DEADLINE_S)
        thread.join(DEADLINE_S)
