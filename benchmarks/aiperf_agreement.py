"""Runs aiperf and `baton bench` in turn against one Baton, with the same lengths and concurrency.

aiperf is no dependency of Baton. From the repository's root, on a quiet machine:

    python3 -m venv /tmp/aiperf && /tmp/aiperf/bin/pip install aiperf==0.13.0
    python -m benchmarks.aiperf_agreement --aiperf /tmp/aiperf/bin/aiperf

Exits with 1 unless their median output tokens/s agree within 10%.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from baton.models.source import fetch
from baton.settings import ModelSettings
from baton_bench.result import read_result
from tests.support.cluster import Cluster, run_baton

PROMPT_TOKENS, OUTPUT_TOKENS = 64, 128  # those of `--workload single`
REQUESTS, CONCURRENCY = 32, 8
TOLERANCE = 0.1


def with_aiperf(program: str, url: str, model: str, seed: int, out: Path) -> tuple[float, float]:
    """Output tokens/s, and the median first token in ms. Another `seed` gives other prompts."""
    flags = {
        "--url": url,
        "--model": model,
        "--tokenizer": fetch(ModelSettings(model), weights=False).folder,
        "--endpoint-type": "completions",
        "--isl": PROMPT_TOKENS,
        "--osl": OUTPUT_TOKENS,
        "--request-count": REQUESTS,
        "--concurrency": CONCURRENCY,
        "--extra-inputs": json.dumps({"ignore_eos": True, "temperature": 1}),
        "--random-seed": seed,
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


def with_bench(url: str, out: Path) -> tuple[float, float]:
    work = ("--workload", "single", "--num-prompts", REQUESTS, "--max-concurrency", CONCURRENCY)
    ran = run_baton("bench", "--target", url, *work, "--out", out)
    if ran.returncode:
        sys.exit(ran.stderr)
    card = read_result(out).points[0].scorecard
    assert card.completed == REQUESTS, card.errors
    assert card.ttft_ms
    return card.output_tokens_per_s, card.ttft_ms.p50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--aiperf", default="aiperf", help="the program")
    parser.add_argument("--model", default=ModelSettings().model)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not shutil.which(options.aiperf):
        parser.error(f"there is no program {options.aiperf}; --help says how to install it")

    rates: dict[str, list[float]] = {}
    with Cluster(options.model) as baton, tempfile.TemporaryDirectory() as scratch:
        for turn in range(options.rounds):
            out = Path(scratch, str(turn))
            figures = {
                "baton bench, gRPC": with_bench(baton.address, out / "grpc"),
                "aiperf": with_aiperf(options.aiperf, baton.url, options.model, turn, out / "aiperf"),
                "baton bench, HTTP": with_bench(baton.url, out / "http"),
            }
            for tool, (rate, ttft_ms) in figures.items():
                print(f"{tool:20}{rate:7.1f} output tokens/s, first token after {ttft_ms:5.0f} ms", flush=True)
                rates.setdefault(tool, []).append(rate)

    theirs = median(rates.pop("aiperf"))
    ratios = {tool: median(values) / theirs for tool, values in rates.items()}
    for tool, ratio in ratios.items():
        print(f"{tool:20}{ratio:7.3f} × aiperf{'' if abs(ratio - 1) <= TOLERANCE else '  MISSED'}")
    sys.exit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios.values()))


if __name__ == "__main__":
    main()
