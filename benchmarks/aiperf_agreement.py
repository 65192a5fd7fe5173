"""Runs aiperf and `baton bench` against one Baton, with the same lengths and concurrency.

They run at the same time and share the server's batches, so that a change in the machine's speed falls on both. So does
the CPU time that either tool takes from the server. A control with a quarter fewer callers shows that a real difference
is seen.

aiperf is no dependency of Baton. From the repository's root, on a quiet machine:

    python3 -m venv /tmp/aiperf && /tmp/aiperf/bin/pip install aiperf==0.13.0
    python -m benchmarks.aiperf_agreement --aiperf /tmp/aiperf/bin/aiperf

Exits with 1 unless their output tokens/s agree within 10%, and the control's do not.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.models.source import fetch
from baton.settings import ModelSettings
from baton_bench.result import read_result
from tests.support.cluster import Cluster, run_baton, wait_for

PROMPT_TOKENS, OUTPUT_TOKENS = 64, 128  # those of `--workload single`
CALLERS, REQUESTS_EACH = 4, 8
REQUESTS = CALLERS * REQUESTS_EACH
CONTROL = "control, 3 callers"
TOLERANCE = 0.1


def with_aiperf(program: str, url: str, model: str, out: Path) -> tuple[float, float]:
    """Output tokens/s, and the median first token in ms."""
    flags = {
        "--url": url,
        "--model": model,
        "--tokenizer": fetch(ModelSettings(model), weights=False).folder,
        "--endpoint-type": "completions",
        "--isl": PROMPT_TOKENS,
        "--osl": OUTPUT_TOKENS,
        "--request-count": REQUESTS,
        "--concurrency": CALLERS,
        "--extra-inputs": json.dumps({"ignore_eos": True, "temperature": 1}),
        "--random-seed": 0,
        "--artifact-dir": out,
        "--ui-type": "none",
        "--workers-max": 1,
        "--record-processors": 1,
    }
    # By default it tokenises the text again, which misses end tokens and takes CPU time from the server.
    switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
    command = [program, "profile", *switches, *(str(part) for flag in flags.items() for part in flag)]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DO_NOT_TRACK": "1"}, timeout=600)
    if ran.returncode:
        sys.exit(f"aiperf failed:\n{ran.stdout}{ran.stderr}")
    figures = json.loads((out / "profile_export_aiperf.json").read_text())
    if figures["request_count"]["avg"] != REQUESTS:
        sys.exit(f"Some of aiperf's requests failed:\n{ran.stdout}")
    return figures["output_token_throughput"]["avg"], figures["time_to_first_token"]["p50"]


def with_bench(url: str, callers: int, out: Path) -> tuple[float, float]:
    work = ("--workload", "single", "--num-prompts", callers * REQUESTS_EACH, "--max-concurrency", callers)
    ran = run_baton("bench", "--target", url, *work, "--num-warmups", 0, "--out", out)
    if ran.returncode:
        sys.exit(ran.stderr)
    card = read_result(out).points[0].scorecard
    assert card.completed == card.requests, card.errors
    assert card.ttft_ms
    return card.output_tokens_per_s, card.ttft_ms.p50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--aiperf", default="aiperf", help="the program")
    parser.add_argument("--model", default=ModelSettings().model)
    options = parser.parse_args()
    if not shutil.which(options.aiperf):
        parser.error(f"there is no program {options.aiperf}; --help says how to install it")

    with (
        Cluster(options.model, "--placement", "split") as baton,  # all streams are then in one batch
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(4) as pool,
    ):
        aiperf = pool.submit(with_aiperf, options.aiperf, baton.url, options.model, Path(scratch, "aiperf"))
        # aiperf takes many seconds to start.
        wait_for(lambda: aiperf.done() or any(w.running for w in baton.status().workers), "aiperf sent nothing")
        if aiperf.done():
            aiperf.result()  # raises its failure
        runs = {
            "aiperf": aiperf,
            "baton bench, gRPC": pool.submit(with_bench, baton.address, CALLERS, Path(scratch, "grpc")),
            "baton bench, HTTP": pool.submit(with_bench, baton.url, CALLERS, Path(scratch, "http")),
            CONTROL: pool.submit(with_bench, baton.url, CALLERS - 1, Path(scratch, "control")),
        }
        figures = {tool: run.result() for tool, run in runs.items()}

    misses = []
    for tool, (rate, ttft_ms) in figures.items():
        ratio = rate / figures["aiperf"][0]
        print(f"{tool:20}{rate:7.1f} output tokens/s, {ratio:.3f} × aiperf; first token after {ttft_ms:4.0f} ms")
        if (abs(ratio - 1) > TOLERANCE) != (tool == CONTROL):
            misses.append(tool)
    if misses:
        sys.exit(f"MISSED: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
