"""Sends requests through faults, in rounds of one fault each. Requests may outlive their round, and meet the next."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

from benchmarks.stress.asks import Ask, draw_ask
from benchmarks.stress.callers import Answer, Callers
from benchmarks.stress.faults import DECK, SCHEDULER_KILL, Faults, Kind
from benchmarks.stress.fleet import SCHEDULER, Fleet, WorkerStatus, until

EARLY_SHARE = 0.6  # of a round's requests are sent just before its fault, and the rest during it
MOST_IN_FLIGHT = 100  # a round waits for fewer, so that a slow model is not buried
AIMING_S = 0.3  # how long a fault waits for its victim to have work, before it takes any worker that has


@dataclass
class Round:
    kind: Kind
    asks: list[Ask]
    seed: int
    met_work: bool = False  # this and the next: what came of it
    displaced: int = 0  # attempts that were placed again, other than by preemption


def plan(seed: int, requests: int, faults: int, scheduler_kills: int) -> list[Round]:
    draw, kinds = Random(seed), list(islice(cycle(DECK), faults))
    draw.shuffle(kinds)
    for number in range(scheduler_kills, 0, -1):
        kinds.insert(number * faults // (scheduler_kills + 1), SCHEDULER_KILL)
    asks = [draw_ask(draw) for _ in range(requests)]
    rounds = [Round(kind, asks[number :: len(kinds)], draw.getrandbits(32)) for number, kind in enumerate(kinds)]
    for each in rounds:
        if each.kind is SCHEDULER_KILL:  # OpenAI's routes have no way to resume
            each.asks = [replace(ask, front="grpc") for ask in each.asks]
    return rounds


class Storm:
    def __init__(self, fleet: Fleet) -> None:
        self.faults = Faults(fleet)
        self.causes: Counter[str] = Counter()  # of replays, under all schedulers
        self.left_over = 0  # before each kill of the scheduler, which would wipe out the traces of a leak
        self._fleet = fleet
        self._calls: list[asyncio.Task[Answer]] = []
        self._placements = cycle(["auto", "split"])  # of each new scheduler

    async def run(self, rounds: list[Round]) -> list[Answer]:
        """In the order of the rounds' requests."""
        async with asyncio.TaskGroup() as group, Callers(self._fleet) as strict:
            restarting = group.create_task(self.faults.keep_restarting())
            for number, each in enumerate(rounds, 1):
                if each.kind is SCHEDULER_KILL:
                    await self._replace_scheduler(each, strict)
                else:
                    await self._strike_worker(each, strict)
                met = "met work" if each.met_work else "met no work"
                print(
                    f"{number:3} of {len(rounds)}: {each.kind.name}; {met}; {each.displaced} placed again", flush=True
                )
            answers = await asyncio.gather(*self._calls)
            await until(self._fleet.is_whole, "all workers and links to be back")
            self.causes += await self._replays()
            restarting.cancel()
        return answers

    async def _strike_worker(self, round: Round, callers: Callers) -> None:
        draw, fleet = Random(round.seed), self._fleet
        all_workers = len(fleet.worker_names)
        least_ready = draw.choice([2, all_workers - 1, all_workers, all_workers])  # one is the victim

        async def may_begin() -> bool:
            return self._in_flight() < MOST_IN_FLIGHT and len(await fleet.ready()) >= least_ready

        await until(may_begin, f"{least_ready} workers to be ready", patience_s=300)
        before = await self._displaced()
        self._send(round, callers, draw)
        await asyncio.sleep(draw.uniform(0, 0.2))
        victim = await self._aim(draw)
        round.met_work = _has_work(victim)
        await round.kind.strike(self.faults, victim["id"], draw)
        round.displaced = await self._displaced() - before

    async def _replace_scheduler(self, round: Round, strict: Callers) -> None:
        draw, fleet = Random(round.seed), self._fleet
        await asyncio.gather(*self._calls)
        await until(fleet.is_whole, "all workers and links to be back")
        self.left_over += await fleet.left_over()
        async with Callers(fleet, persistent=True) as resuming:
            self._send(round, resuming, draw)
            await asyncio.sleep(draw.uniform(0.2, 0.4))
            self.causes += await self._replays()
            round.met_work = _has_work(await self._aim(draw))
            fleet.flags[SCHEDULER] = ("--placement", next(self._placements))
            await round.kind.strike(self.faults, SCHEDULER, draw)
            await asyncio.gather(*self._calls)
        await until(strict.can_reach, "the clients to connect again")

    def _send(self, round: Round, callers: Callers, draw: Random) -> None:
        async def call(ask: Ask, delay_s: float) -> Answer:
            await asyncio.sleep(delay_s)
            return await callers.ask(ask)

        for ask in round.asks:
            delay_s = draw.uniform(0, 0.1 if draw.random() < EARLY_SHARE else round.kind.lasts_s)
            self._calls.append(asyncio.create_task(call(ask, delay_s)))

    async def _aim(self, draw: Random) -> WorkerStatus:
        """A victim that leaves another worker standing."""
        preferred = draw.sample(self._fleet.worker_names, len(self._fleet.worker_names))
        began_s = time.monotonic()
        while True:
            ready = await self._fleet.ready()
            workers, waited_s = [ready[name] for name in preferred if name in ready], time.monotonic() - began_s
            busy = [worker for worker in (workers if waited_s > AIMING_S else workers[:1]) if _has_work(worker)]
            if len(workers) > 1 and (busy or not self._in_flight()):
                return (busy or workers)[0]
            if waited_s > 120:
                raise TimeoutError("two workers were not ready for 120 s")
            await asyncio.sleep(0.005)

    def _in_flight(self) -> int:
        return sum(not call.done() for call in self._calls)

    async def _replays(self) -> Counter[str]:
        return await self._fleet.counter("baton:replays_total", "cause")

    async def _displaced(self) -> int:
        replays = await self._replays()
        return replays.total() - replays["preempted"]


def _has_work(worker: WorkerStatus) -> bool:
    return bool(worker["running"] or worker["kv_blocks_held"])
