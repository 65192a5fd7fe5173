"""How long a stream of nearly 500 tokens pauses when its worker is killed, frozen or told to stop.

Run from the repository's root on a quiet machine: python -m benchmarks.pause
A spare decode worker is ready, and no worker has the stream's tokens cached. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple

from baton.settings import ModelSettings
from benchmarks.stress import model
from benchmarks.stress.asks import words
from benchmarks.stress.callers import Callers
from benchmarks.stress.faults import FREEZE, KILL, TERMINATE, Faults, Kind
from benchmarks.stress.fleet import SCHEDULER, Fleet, until
from benchmarks.stress.scores import Scores

PROMPT_TOKENS, OUTPUT_TOKENS, STRIKE_AT_TOKENS = 8, 490, 460
LONGEST_AFTER_KILL_S = 2

# Given time to drain, a worker would finish the stream with no pause at all.
_WORKER = ("--kv-cache-tokens", 4096, "--drain-timeout", 0)
FLAGS = {SCHEDULER: ("--placement", "split"), "prefill-0": _WORKER, "decode-0": _WORKER, "decode-1": _WORKER}


class Trial(NamedTuple):
    pause_s: float  # the stream's longest gap
    usual_gap_s: float
    moved: bool  # and came to its end


async def trial(fleet: Fleet, faults: Faults, callers: Callers, kind: Kind, draw: Random) -> Trial:
    await until(fleet.is_whole, "the spare worker to be ready")
    prompt, times_s, victim, striking = " ".join(words(draw, PROMPT_TOKENS)), [], None, None
    options = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "seed": draw.getrandbits(32)}
    async with asyncio.TaskGroup() as group, callers.grpc.stream(prompt, **options) as stream:
        async for part in stream:
            times_s += [time.monotonic()] * len(part.token_ids)
            if not victim and len(times_s) >= OUTPUT_TOKENS // 2:
                [victim] = [name for name, worker in (await fleet.ready()).items() if worker["running"]]
            if victim and not striking and len(times_s) >= STRIKE_AT_TOKENS:
                striking = group.create_task(kind.strike(faults, victim, draw))
        route = (await stream.reply()).route
    gaps_s = [later - earlier for earlier, later in pairwise(times_s)]
    return Trial(
        max(gaps_s), statistics.median(gaps_s), route.decode_worker != victim and len(times_s) == OUTPUT_TOKENS
    )


async def measure(folder: Path, counts: dict[Kind, int], scores: Scores) -> None:
    draw = Random(0)
    async with Fleet(folder, FLAGS) as fleet, Callers(fleet) as callers, asyncio.TaskGroup() as group:
        faults = Faults(fleet)
        restarting = group.create_task(faults.keep_restarting())  # which takes a core just when the replay needs one
        for kind, count in counts.items():
            trials = [await trial(fleet, faults, callers, kind, draw) for _ in range(count)]
            moved = sum(each.moved for each in trials)
            scores.judge(f"{kind.name}: streams that moved", f"{moved} of {count}", "all", moved == count)
            scores.note("  usual gap, ms", f"{1000 * statistics.median(each.usual_gap_s for each in trials):.1f}")
            pauses = " ".join(f"{each.pause_s:.2f}" for each in trials)
            if kind is KILL:
                holds = max(each.pause_s for each in trials) < LONGEST_AFTER_KILL_S
                scores.judge("  pauses, s", pauses, f"each under {LONGEST_AFTER_KILL_S}", holds)
            else:
                scores.note("  pauses, s", pauses)
        restarting.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--others", type=int, default=2, help="of freezes, and of SIGTERMs")
    arguments, scores = parser.parse_args(), Scores()
    if min(arguments.kills, arguments.others) < 1:
        parser.error("--kills and --others must be 1 or more")
    counts = {KILL: arguments.kills, TERMINATE: arguments.others, FREEZE: arguments.others}
    with model.checkpoint(arguments.model) as folder:
        asyncio.run(measure(folder, counts, scores))
    sys.exit(scores.missed)


if __name__ == "__main__":
    main()
