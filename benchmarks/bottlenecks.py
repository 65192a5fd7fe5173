"""Provokes each bottleneck on a real Baton, and checks that `baton bench` names it and that its advice helps.

Run from the repository's root on a quiet CPU machine: python -m benchmarks.bottlenecks [CASE ...]
Placement is fixed, as `auto` avoids several of them.
The slow link needs `unshare`, `ip` and `tc`, and slows only the loopback of a network namespace of its own.
Exits with 1 if a verdict is wrong, or if following it does not make the case's figure at least a fifth better.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from baton.models.source import fetch
from baton.settings import ModelSettings
from baton_bench.result import Point, read_result
from baton_bench.scorecard import Scorecard
from tests.support.cluster import BATON, environment, free_port

FIGURES: dict[str, Callable[[Scorecard], float]] = {
    "p95 first token": lambda card: card.ttft_ms.p95,
    "p95 gap": lambda card: card.itl_ms.p95,
    "p95 end to end": lambda card: card.e2e_ms.p95,
    "longest pause": lambda card: card.longest_pause_ms,
}
LEAST_GAIN = 0.2
SLOW_LOOPBACK = 'ip link set lo up && tc qdisc add dev lo root tbf rate 80mbit burst 256kb latency 2s && exec "$@"'


@dataclass(frozen=True)
class Case:
    """The advised flag goes to the server or to the client, with the value that the verdict gives or else `value`."""

    bottleneck: str
    figure: str
    server: str
    client: str
    flag: str
    value: str | None = None
    one_layer: bool = False  # as quick as a small model on a GPU
    slow_loopback: bool = False


EIGHT = "--workload single --num-prompts 8 --max-concurrency 8 --output-scale 0.5 --prompt-scale 0.25"
CASES = {
    "cap": Case("sequence cap", "p95 first token", "--max-num-seqs 2", EIGHT, "--max-num-seqs"),
    "kv": Case("KV pressure", "p95 end to end", "--kv-cache-tokens 128", EIGHT, "--kv-cache-tokens", "4096"),
    "stall": Case(
        "long prefills",
        "longest pause",
        "--placement colocate --prefill 0 --max-num-batched-tokens 1024",
        "--workload stall --num-prompts 9 --output-scale 0.4",
        "--max-num-batched-tokens",
    ),
    "link": Case(
        "slow link",
        "p95 end to end",
        "",
        "--workload single --num-prompts 4 --prompt-scale 4 --output-scale 0.1",
        "--placement",
        "colocate",
        slow_loopback=True,
    ),
    "queue": Case(
        "over-admission",
        "p95 first token",
        "",
        "--workload single --num-prompts 60 --request-rate 20 --prompt-scale 3 --output-scale 0.05",
        "--max-queued-requests",
    ),
    "batch": Case(
        "over-admission",
        "p95 gap",
        "",
        "--workload single --num-prompts 64 --max-concurrency 64 --prompt-scale 0.1 --output-scale 0.4 "
        "--itl-slo-ms 45 --ttft-slo-ms 60000",
        "--max-num-seqs",
    ),
    "text": Case(
        "tokenising",
        "p95 first token",
        "--load-format dummy --placement colocate --prefill 0",
        "--workload agent --prompt-scale 7 --max-prompt-tokens 7000 --output-scale 0.02 --prompts-as text",
        "--prompts-as",
        "ids",
        one_layer=True,
    ),
    "client": Case(
        "client",
        "p95 first token",
        "",
        "--workload single --num-prompts 12 --request-rate 6 --max-concurrency 1 --output-scale 0.25",
        "--max-concurrency",
        "12",
    ),
}
CLIENT_FLAGS = ("--prompts-as", "--max-concurrency")


def measure(case: Case, model: str, out: Path, *change: str) -> Point:
    """The last of two equal flags holds, so `change` overrides the case's own."""
    port = str(free_port())
    server = [*BATON, "up", "--device", "cpu", "--model", model, "--grpc-port", port, "--placement", "split"]
    server += case.server.split()
    client = [*BATON, "bench", "--target", f"127.0.0.1:{port}", "--out", str(out), *case.client.split()]
    (client if change and change[0] in CLIENT_FLAGS else server).extend(change)
    command, variables = [*client, "--serve-command", shlex.join(server)], {}
    if case.slow_loopback:
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", SLOW_LOOPBACK, "sh", *command]
        variables = {"UCX_TLS": "tcp"}
    ran = subprocess.run(command, capture_output=True, text=True, env=environment(variables), timeout=600)
    if ran.returncode:
        log = out / "server.log"
        sys.exit(ran.stderr + (log.read_text() if log.exists() else ""))
    return read_result(out).points[0]


def with_one_layer(model: str, folder: Path) -> str:
    folder.mkdir()
    for file in fetch(ModelSettings(model), weights=False).folder.glob("*.json"):
        shutil.copy(file, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    return str(folder)


def holds(case: Case, model: str, scratch: Path) -> bool:
    model = with_one_layer(model, scratch / "model") if case.one_layer else model
    before = measure(case, model, scratch / "before")
    verdict = before.verdict
    print(f"  {verdict.bottleneck}: {verdict.evidence} {verdict.advice}", flush=True)
    if verdict.bottleneck != case.bottleneck or case.flag not in verdict.advice:
        print(f"  MISSED: it is {case.bottleneck}, which {case.flag} mends. The server said: {before.server}")
        return False
    value = case.value or verdict.advice.split()[-1].rstrip(".")
    after = measure(case, model, scratch / "after", case.flag, value)
    was, now = (FIGURES[case.figure](point.scorecard) for point in (before, after))
    helped = now <= (1 - LEAST_GAIN) * was
    print(
        f"  with {case.flag} {value}: {case.figure} {was:,.0f} -> {now:,.0f} ms, goodput "
        f"{before.scorecard.goodput_per_s:.2f} -> {after.scorecard.goodput_per_s:.2f} requests/s; "
        f"then: {after.verdict.bottleneck}{'' if helped else '  MISSED'}"
    )
    return helped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    results = []
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            results.append(holds(CASES[name], ModelSettings().model, Path(scratch)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
