"""How well the simulator, fitted once on this machine, predicts a real server on work that it was not fitted on.

Run from the repository's root on a quiet machine: python -m benchmarks.plan_accuracy
Exits with 1 if a prediction is off by more than 20%.
"""

import argparse
import asyncio
import statistics
import sys
import time

from baton.models.config import read_spec
from baton.models.source import fetch
from baton.settings import ModelSettings
from baton.worker.vitals import PERIOD_S
from baton_bench.clients.connect import connect
from baton_bench.driver import Driver
from baton_bench.outcome import Outcome, Targets
from baton_bench.plan.basis import Basis, fitted_basis
from baton_bench.plan.search import Candidate, simulate
from baton_bench.plan.settings import HardwareSettings, SetupSettings
from baton_bench.prompting import find_prompter
from baton_bench.scorecard import score
from baton_bench.work.load import load_workload
from baton_bench.work.settings import WorkSettings
from tests.support.cluster import Cluster

TOLERANCE = 0.2
# Long prompts, long contexts and large batches: each term of the cost model has steps that it dominates.
FITTED_ON = (
    WorkSettings("long-context", num_prompts=2, max_concurrency=1, seed=1),
    WorkSettings("shared-prefix", num_prompts=24, max_concurrency=12, output_scale=1.5, seed=1),
    WorkSettings("short-chat", num_prompts=40, max_concurrency=32, prompt_scale=0.4, output_scale=1.5, seed=1),
)
HELD_OUT = {
    "single": WorkSettings("single"),
    "chat": WorkSettings("chat"),
    "long": WorkSettings("long"),
    "agent": WorkSettings("agent"),
    "stall": WorkSettings("stall"),
    "chat, 3 a second": WorkSettings("chat", num_prompts=30, request_rate=3.0),
}
FLEETS = {"split": Candidate(1, 1, 512), "replicas": Candidate(0, 2, 512)}
FIGURES = ("output tokens/s", "first token, ms", "gap, ms", "end to end, ms")


def start(model: str, fleet: Candidate) -> Cluster:
    roles = ("--placement", fleet.placement, "--prefill", fleet.prefill, "--decode", fleet.decode)
    return Cluster(model, "--device", "cpu", "--max-num-batched-tokens", fleet.token_budget, *roles)


async def drive(address: str, work: WorkSettings) -> list[Outcome]:
    async with connect(f"grpc://{address}") as client:
        driver, workload = Driver(client, await find_prompter(client)), load_workload(work)
        return await driver.run(workload)


def figures(outcomes: list[Outcome]) -> tuple[float, ...]:
    card = score(outcomes, Targets())
    assert card.completed == card.requests, card.errors
    return card.output_tokens_per_s, card.ttft_ms.p50, card.itl_ms.p50, card.e2e_ms.p50


def fit(baton: Cluster, model: str) -> Basis:
    for work in FITTED_ON:
        asyncio.run(drive(baton.address, work))
    time.sleep(1.5 * PERIOD_S)  # for the workers' next report
    spec = read_spec(fetch(ModelSettings(model), weights=False).folder)
    return fitted_basis(spec, None, HardwareSettings(), SetupSettings(), baton.status())


def compare(baton: Cluster, name: str, basis: Basis, repeats: int) -> list[float]:
    """Prints each measured figure, the simulated one and its error. Returns the errors."""
    fleet, errors = FLEETS[name], []
    for label, work in HELD_OUT.items():
        runs = [figures(asyncio.run(drive(baton.address, work))) for _ in range(repeats)]
        measured = [statistics.median(column) for column in zip(*runs, strict=True)]
        simulated = figures(simulate(fleet, basis.hardware, basis.setups[fleet.token_budget], load_workload(work)))
        row = f"{name:10}{label:18}"
        for real, predicted in zip(measured, simulated, strict=True):
            errors.append(error := predicted / real - 1)
            row += f"{real:9.1f}{predicted:9.1f} {error:+4.0%}{' ' if abs(error) <= TOLERANCE else '!'}"
        print(row, flush=True)
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--repeats", type=int, default=3, help="of each real run; their median counts")
    arguments = parser.parse_args()

    with start(arguments.model, FLEETS["split"]) as baton:
        basis = fit(baton, arguments.model)
        print(f"{basis.device}: {basis.hardware.steps}")
        print("Each figure: measured, simulated, error. Latencies are medians.")
        print(f"{'':28}" + "".join(f"{figure:>23} " for figure in FIGURES))
        errors = compare(baton, "split", basis, arguments.repeats)
    with start(arguments.model, FLEETS["replicas"]) as baton:
        asyncio.run(drive(baton.address, WorkSettings(num_prompts=4, max_concurrency=4)))  # to warm it up
        errors += compare(baton, "replicas", basis, arguments.repeats)

    misses = sum(abs(error) > TOLERANCE for error in errors)
    print(f"{len(errors) - misses} of {len(errors)} within {TOLERANCE:.0%}{'; those with ! MISSED' if misses else ''}")
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
