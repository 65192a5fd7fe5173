"""`baton bench`: runs a benchmark, and saves and shows what it measured, however it ends."""

import asyncio
import gc
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import uvloop

from baton.errors import StartError
from baton_bench.benchmark import Benchmark, Plan
from baton_bench.folder import claim
from baton_bench.provenance import recorded_command
from baton_bench.report import render
from baton_bench.result import FILE_NAME, Result, encode_result
from baton_bench.settings import ClientSettings, ScoreSettings, SweepSettings
from baton_bench.work.request import WorkError
from baton_bench.work.settings import WorkSettings
from baton_cli.bench.progress import Progress
from baton_cli.bench.tables import show_run
from baton_cli.calls import checked_key
from baton_cli.terminal import CommandError, printable

_INTERRUPTED = "It was interrupted."


def measure(client: ClientSettings, work: WorkSettings, sweep: SweepSettings, score: ScoreSettings) -> None:
    folder = Path(score.out or f"bench-{datetime.now():%Y%m%d-%H%M%S}")
    client = replace(client, api_key=checked_key(client.api_key))
    plan = Plan(client, work, sweep, score, recorded_command(sys.argv[1:]), folder)
    saved: list[Result] = []

    def save(result: Result) -> None:
        saved[:] = [result]
        result_file.write(encode_result(replace(result, stopped_early="It is still running, or was killed.")))

    try:
        benchmark = Benchmark(plan, Progress(), save)
    except WorkError as error:
        raise CommandError(str(error)) from error
    with claim(folder / FILE_NAME) as result_file, claim(folder / "report.html") as report_file:
        _make_room()
        stopped_early = uvloop.run(_run(benchmark))
        if saved:
            result = replace(saved[0], stopped_early=stopped_early)
            result_file.write(encode_result(result))
            report_file.write(render([result]).encode())
            show_run(result)
            print(printable(f"\nSaved {result_file.path} and {report_file.path}"))
    if stopped_early == _INTERRUPTED:
        raise KeyboardInterrupt
    if stopped_early:
        raise CommandError(stopped_early)


async def _run(benchmark: Benchmark) -> str | None:
    """Returns why it stopped early."""
    task = asyncio.create_task(benchmark.run())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        return _INTERRUPTED
    except (StartError, WorkError) as error:
        return str(error).encode(errors="replace").decode()
    return None


def _make_room() -> None:
    """Each open HTTP request has a socket. A full collection over all the imports would show up as a gap."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()
