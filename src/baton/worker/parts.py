"""What a worker's services are given to work with."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from baton.engine.loop import Command
from baton.rpc.stubs.record_pb2 import Fingerprint
from baton.transfer.interface import Transport
from baton.worker.link import Outbox


@dataclass(frozen=True)
class Worker:
    """Services run on the event loop, so a hand-off's messages never wait for a step."""

    worker_id: str
    boot_id: str
    fingerprint: Fingerprint
    block_count: int
    block_bytes: int
    lease_term_s: float
    post: Callable[[Command], None]  # to the engine's thread
    outbox: Outbox
    transport: Transport
    tasks: asyncio.TaskGroup  # a failure in any of them ends the worker


def now_s() -> float:
    return time.monotonic()  # uvloop's own clock counts whole milliseconds


async def wait_for_change(changed: asyncio.Event, until_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None if until_s == inf else until_s - now_s()):
            await changed.wait()
    changed.clear()
