"""The faults. Each begins at once, and returns when it is over: healed, or the process gone."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from random import Random
from typing import NamedTuple

from baton.settings import WorkerSettings
from benchmarks.stress.fleet import SCHEDULER, Fleet, until

LEASE_S = WorkerSettings.kv_lease_ms / 1000
BRIEF_S = (0.2, 1.2)


class Faults:
    def __init__(self, fleet: Fleet) -> None:
        self.surprises: list[tuple[str, int]] = []  # workers that ended though nobody told them to, and the status
        self._fleet = fleet
        self._doomed: set[int] = set()  # process ids

    async def keep_restarting(self) -> None:
        """Does for the workers what a supervisor would."""
        while True:
            for name in set(self._fleet.ended()) - {SCHEDULER}:
                if (process := self._fleet.processes[name]).pid not in self._doomed:
                    self.surprises.append((name, process.returncode))
                self._fleet.start(name)
            await asyncio.sleep(0.1)

    async def kill(self, name: str, _: Random) -> None:
        await self._end(name, signal.SIGKILL)

    async def terminate(self, name: str, _: Random) -> None:
        await self._end(name, signal.SIGTERM)

    async def freeze_briefly(self, name: str, draw: Random) -> None:
        with self._frozen(name):
            await asyncio.sleep(draw.uniform(*BRIEF_S))

    async def freeze(self, name: str, draw: Random) -> None:
        await self._until_given_up(name, self._frozen(name), draw)

    async def cut_briefly(self, name: str, draw: Random) -> None:
        with self._fleet.network.cut_from_all(name):
            await asyncio.sleep(draw.uniform(*BRIEF_S))

    async def cut(self, name: str, draw: Random) -> None:
        await self._until_given_up(name, self._fleet.network.cut_from_all(name), draw)

    async def cut_from_peers(self, name: str, draw: Random) -> None:
        with self._fleet.network.cut_from_peers(name):
            await asyncio.sleep(draw.uniform(1.2 * LEASE_S, 2.2 * LEASE_S))

    async def kill_scheduler(self, *_: object) -> None:
        self._fleet.processes[SCHEDULER].kill()
        self._fleet.processes[SCHEDULER].wait()
        self._fleet.start(SCHEDULER)
        await until(self._fleet.is_whole, "the workers to join the new scheduler")

    async def _end(self, name: str, number: signal.Signals) -> None:
        process = self._fleet.processes[name]

        async def is_gone() -> bool:
            known = (await self._fleet.status())["workers"]
            return process.poll() is not None and all(worker["pid"] != process.pid for worker in known)

        self._doomed.add(process.pid)
        process.send_signal(number)
        await until(is_gone, f"{name} to end after {number.name}")

    @contextmanager
    def _frozen(self, name: str) -> Iterator[None]:
        process = self._fleet.processes[name]
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    async def _until_given_up(self, name: str, fault: AbstractContextManager[None], draw: Random) -> None:
        """It comes back while others run what was its work."""

        async def is_given_up() -> bool:
            return name not in await self._fleet.ready()

        with fault:
            await until(is_given_up, f"the scheduler to give {name} up")
            await asyncio.sleep(draw.random() ** 2)


class Kind(NamedTuple):
    name: str
    strike: Callable[[Faults, str, Random], Awaitable[None]]
    lasts_s: float  # roughly: requests keep arriving for so long
    displaces: bool  # whether work that it meets must be placed again


KILL = Kind("SIGKILL", Faults.kill, 1, displaces=True)
FREEZE = Kind("SIGSTOP until given up", Faults.freeze, 3, displaces=True)
TERMINATE = Kind("SIGTERM", Faults.terminate, 1, displaces=False)
SCHEDULER_KILL = Kind("SIGKILL of the scheduler", Faults.kill_scheduler, 1, displaces=False)
# A run takes its worker faults from here, round and round.
DECK = (
    KILL,
    FREEZE,
    TERMINATE,
    Kind("cut from all until given up", Faults.cut, 3, displaces=True),
    Kind("cut from other workers", Faults.cut_from_peers, 3, displaces=True),
    Kind("SIGSTOP, brief", Faults.freeze_briefly, 1, displaces=False),
    Kind("cut from all, brief", Faults.cut_briefly, 1, displaces=False),
    KILL,
)
