"""How exact and how light `baton bench` is, on the real clock, against a server in another process with known delays.

Run from the repository's root on a quiet machine: python -m benchmarks.load_client
Exits with 1 if a median is more than 5 ms off.
"""

import sys
import tempfile
from pathlib import Path

from baton_bench.result import Point, read_result
from tests.support.cluster import free_port, run_baton

FIRST_MS, GAP_MS = 200, 20
TOLERANCE_MS = 5  # the server's own timers ring up to a millisecond late


def measure(*work: object) -> Point:
    port = free_port()
    server = f"{sys.executable} -m tests.support.paced {port} {FIRST_MS} {GAP_MS}"
    with tempfile.TemporaryDirectory() as out:
        flags = ("--target", f"http://127.0.0.1:{port}", "--serve-command", server, "--out", out)
        ran = run_baton("bench", "--workload", "single", *work, *flags)
        if ran.returncode:
            sys.exit(ran.stderr)
        return read_result(Path(out)).points[0]


def main() -> None:
    point = measure("--num-prompts", 500, "--request-rate", 100)
    card = point.scorecard
    delays = (("first token", card.ttft_ms, FIRST_MS), ("gap", card.itl_ms, GAP_MS))
    for name, spread, true_ms in delays:
        print(f"{name:12} of {true_ms:3} ms: p50 {spread.p50:6.1f}, p95 {spread.p95:6.1f}, p99 {spread.p99:6.1f}")
    token_us = point.client_cpu * 1e6 / card.output_tokens_per_s
    print(f"{card.output_tokens_per_s:,.0f} tokens/s took {point.client_cpu:.0%} of a core: {token_us:.0f} µs a chunk")
    sys.exit(any(abs(spread.p50 - true_ms) > TOLERANCE_MS for _, spread, true_ms in delays))


if __name__ == "__main__":
    main()
