"""What the link check finds between two CPU workers, for each way that KV can move: python -m benchmarks.link_checks

This program stands in for the scheduler, which would check a pair only once.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from baton.rpc.endpoints import open_server
from baton.rpc.stubs import fleet_pb2, fleet_pb2_grpc
from tests.support.membership import SECRET

START_S = 120
WAYS = {
    "the defaults": {},
    "`UCX_TLS=tcp`": {"UCX_TLS": "tcp"},
    "`--kv-transport grpc`": {"BATON_KV_TRANSPORT": "grpc"},
}


class Joined(NamedTuple):
    hello: fleet_pb2.Hello
    call: Any


class Fleet(fleet_pb2_grpc.FleetServiceServicer):
    def __init__(self) -> None:
        self.joined: asyncio.Queue[Joined] = asyncio.Queue()
        self.verdicts: asyncio.Queue[fleet_pb2.LinkChecked] = asyncio.Queue()

    async def GetVocabulary(self, request: Any, context: Any) -> fleet_pb2.GetVocabularyResponse:
        return fleet_pb2.GetVocabularyResponse()

    async def GetStatus(self, request: Any, context: Any) -> Any:
        raise NotImplementedError

    async def Attach(self, requests: AsyncIterator[fleet_pb2.AttachRequest], context: Any) -> None:  # type: ignore[override]
        await context.write(fleet_pb2.AttachResponse())
        async for request in requests:
            if request.HasField("hello"):
                self.joined.put_nowait(Joined(request.hello, context))
            for verdict in request.report.links_checked:
                self.verdicts.put_nowait(verdict)

    async def check(self, source: fleet_pb2.Hello, reader: Joined) -> tuple[fleet_pb2.LinkChecked, float]:
        peer = fleet_pb2.Peer(worker_id=source.worker_id, boot_id=source.boot_id, address=source.address)
        started_s = time.monotonic()
        await reader.call.write(fleet_pb2.AttachResponse(orders=[fleet_pb2.Order(check_link=peer)]))
        if (verdict := await self.verdicts.get()).failure:
            raise SystemExit(f"The check failed: {verdict.failure}.")
        return verdict, time.monotonic() - started_s


def start_worker(stack: ExitStack, role: str, port: int, variables: dict[str, str]) -> None:
    flags = ["--scheduler-address", f"127.0.0.1:{port}", "--device", "cpu", "--threads", "1", "--log-level", "error"]
    command = [sys.executable, "-c", "from baton_cli.main import main; main()", role, *flags]
    env = os.environ | variables | {"BATON_CLUSTER_SECRET": SECRET}
    stack.callback(stack.enter_context(subprocess.Popen(command, env=env)).kill)


async def measure(variables: dict[str, str], checks: int) -> list[tuple[fleet_pb2.LinkChecked, float]]:
    fleet, (server, port) = Fleet(), open_server("127.0.0.1", 0, SECRET, port_flag="")
    fleet_pb2_grpc.add_FleetServiceServicer_to_server(fleet, server)
    await server.start()
    try:
        with ExitStack() as stack:
            for role in ("prefill", "decode"):
                start_worker(stack, role, port, variables)
            source, reader = [await asyncio.wait_for(fleet.joined.get(), START_S) for _ in range(2)]
            return [await fleet.check(source.hello, reader) for _ in range(checks)]
    finally:
        await server.stop(None)


def span(values: list[float]) -> str:
    return f"{min(values):.3g}–{max(values):.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=8)
    checks = parser.parse_args().checks
    print("| Workers with | Link, GB/s | Plain copy, GB/s | Called slow | A check, s |\n|---|---|---|---|---|")
    for way, variables in WAYS.items():
        verdicts, seconds = zip(*asyncio.run(measure(variables, checks)), strict=True)
        links, plain = [each.gb_per_s for each in verdicts], [each.reference_gb_per_s for each in verdicts]
        slow = sum(bool(each.slow_cause) for each in verdicts)
        print(f"| {way} | {span(links)} | {span(plain)} | {slow} of {checks} | {span(list(seconds))} |", flush=True)


if __name__ == "__main__":
    main()
