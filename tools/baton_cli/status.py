"""`baton status`."""

import asyncio

import grpc
from google.protobuf.json_format import MessageToJson

from baton.rpc.endpoints import open_channel
from baton.rpc.stubs.fleet_pb2_grpc import FleetServiceStub
from baton.rpc.stubs.status_pb2 import GetStatusRequest, GetStatusResponse
from baton_cli.calls import no_answer
from baton_cli.terminal import printable

TIMEOUT_S = 10


async def get_status(address: str) -> GetStatusResponse:
    async with open_channel(address) as channel:
        try:
            return await FleetServiceStub(channel).GetStatus(GetStatusRequest(), timeout=TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise no_answer(address, error.code()) from error


def show_status(address: str, *, as_json: bool) -> None:
    status = asyncio.run(get_status(address))
    if as_json:
        print(MessageToJson(status, preserving_proto_field_name=True, always_print_fields_with_no_presence=True))
        return
    from rich.console import Console
    from rich.table import Table

    state = "serving" if status.serving else "waiting for workers"
    print(printable(f"{status.model}: {state}, placement {status.placement}, {status.queued} queued"))
    table = Table("worker", "role", "state", "device", "pid", "running", "KV blocks held", box=None, pad_edge=False)
    for worker in status.workers:
        held = f"{worker.kv_blocks_held} of {worker.kv_blocks_total}"
        cells = (worker.id, worker.role, worker.state, worker.device, worker.pid, worker.running, held)
        table.add_row(*(printable(str(cell)) for cell in cells))
    Console(markup=False, emoji=False, highlight=False).print(table)
