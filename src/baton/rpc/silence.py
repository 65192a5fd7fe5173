"""How each end of a worker's stream notices that the other has stopped, long before gRPC's keepalive would."""

import asyncio
from collections.abc import Callable

HEARTBEAT_S = 0.5
TICK_S = 0.25


class Silence:
    """Counts ticks, and not the clock's time, so that a stall on this side is not held against the other."""

    def __init__(self) -> None:
        self._ticks = 0

    def broken(self) -> None:
        self._ticks = 0

    async def lasts(self, seconds: float) -> None:
        while self._ticks * TICK_S < seconds:
            await asyncio.sleep(TICK_S)
            self._ticks += 1


async def keep_beating(beat: Callable[[], None]) -> None:
    while True:
        beat()
        await asyncio.sleep(HEARTBEAT_S)
