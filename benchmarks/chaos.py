"""Sends seeded requests through killed, frozen, drained and cut-off workers, and compares with an undisturbed run.

Run from the repository's root, as root: make chaos, or python -m benchmarks.chaos [FLAGS]
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import signal
import sys
import time
from pathlib import Path
from random import Random

from benchmarks.stress import model
from benchmarks.stress.asks import Ask, with_one_block_changed
from benchmarks.stress.callers import Answer, Callers
from benchmarks.stress.fleet import SCHEDULER, Fleet
from benchmarks.stress.network import Network
from benchmarks.stress.scores import Scores
from benchmarks.stress.storm import Round, Storm, plan

_WORKER = ("--kv-cache-tokens", 8192, "--max-num-batched-tokens", 128)
_HASTY = (*_WORKER, "--drain-timeout", 0.05)  # after a SIGTERM its streams move, while the others' finish
WORKERS = {"prefill-0": _HASTY, "prefill-1": _WORKER, "decode-0": _HASTY, "decode-1": _WORKER}

CALM_AT_ONCE = 24
CONTROLS = 40
LEAST_SENSITIVE_SHARE = 0.5
LEAST_MET_SHARE = 0.75


async def measure(folder: Path, rounds: list[Round], scores: Scores) -> None:
    asks = [ask for each in rounds for ask in each.asks]
    async with Fleet(folder, {SCHEDULER: ("--placement", "split"), **WORKERS}, Network(list(WORKERS))) as fleet:
        print(f"Sending {len(asks)} requests undisturbed.", flush=True)
        async with Callers(fleet) as callers:
            expected = await callers.ask_all(asks, CALM_AT_ONCE)
            changed = [with_one_block_changed(ask, Random(number)) for number, ask in enumerate(asks[:CONTROLS])]
            controls = await callers.ask_all(changed, CALM_AT_ONCE)
        if errors := [answer.error for answer in expected + controls if answer.error]:
            sys.exit(f"{len(errors)} requests failed with no fault at all, the first with {errors[0]}")
        storm, began_s = Storm(fleet), time.monotonic()
        answers = await storm.run(rounds)
        left_over = storm.left_over + await fleet.left_over()

    judge_answers(asks, expected, answers, scores)
    scores.judge("Blocks, sequences and requests left over", left_over, "0", not left_over)
    # Unless answers depend on their context, wrong KV would pass unseen.
    sensitive = sum(control.choices != answer.choices for control, answer in zip(controls, expected, strict=False))
    holds = sensitive >= LEAST_SENSITIVE_SHARE * len(controls)
    scores.judge("Answers that one changed block of prompt changes", f"{sensitive} of {len(controls)}", "half", holds)
    judge_faults(rounds, scores)
    scores.note("Attempts placed again, by cause", dict(storm.causes))
    # Replay would hide a crash, or a healthy worker taken for stuck. Only UCX's abort of a source is a known fault.
    own_faults = [surprise for surprise in storm.faults.surprises if surprise[1] != -signal.SIGABRT]
    scores.judge("Workers that ended by themselves", own_faults or 0, "0", not own_faults)
    scores.note("Workers that aborted", len(storm.faults.surprises) - len(own_faults))
    scores.note("Seconds under faults", round(time.monotonic() - began_s))


def judge_answers(asks: list[Ask], expected: list[Answer], answers: list[Answer], scores: Scores) -> None:
    trios = list(zip(asks, expected, answers, strict=True))
    failed = [answer for answer in answers if answer.error]
    differing = [
        (ask, calm, answer) for ask, calm, answer in trios if not answer.error and answer.choices != calm.choices
    ]
    for answer in failed[:10]:
        print(f"Request {answer.request_id or 'without an id'} failed with {answer.error}")
    for ask, calm, answer in differing[:3]:
        print(f"Request {answer.request_id} differs.\n  {ask}\n  undisturbed: {calm.choices}\n  now: {answer.choices}")
    scores.judge("Requests that failed", f"{len(failed)} of {len(answers)}", "0", not failed)
    scores.judge("Answers unlike the undisturbed run's", len(differing), "0", not differing)
    again = sum(answer.attempts > calm.attempts for _, calm, answer in trios)
    scores.judge("Requests placed more often than undisturbed", again, "some", again > 0)


def judge_faults(rounds: list[Round], scores: Scores) -> None:
    met = sum(each.met_work for each in rounds)
    holds = met >= LEAST_MET_SHARE * len(rounds)
    scores.judge("Faults that met requests in flight", f"{met} of {len(rounds)}", "three quarters", holds)
    for kind in sorted({each.kind for each in rounds}, key=lambda kind: kind.name):
        its = [each for each in rounds if each.kind is kind]
        met, displaced = sum(each.met_work for each in its), sum(each.displaced for each in its)
        # A single fault may come just as its victim's work ends.
        must_displace = kind.displaces and len(its) > 1
        figure = f"{met} of {len(its)}; {displaced} placed again"
        scores.judge(f"  {kind.name}", figure, "some", met > 0 and (displaced > 0 or not must_displace))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=56, help="of workers")
    parser.add_argument("--scheduler-kills", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help=model.HELP)
    arguments, scores = parser.parse_args(), Scores()
    if arguments.faults < 1 or not 0 <= arguments.scheduler_kills <= arguments.requests - arguments.faults:
        parser.error("there must be a fault of a worker, and a request for each fault and each kill of the scheduler")
    rounds = plan(arguments.seed, arguments.requests, arguments.faults, arguments.scheduler_kills)
    with model.checkpoint(arguments.model) as folder:
        asyncio.run(measure(folder, rounds, scores))
    sys.exit(scores.missed)


if __name__ == "__main__":
    main()
