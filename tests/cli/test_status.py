"""`baton status`, once and live."""

import asyncio
import io

from rich.console import Console

from baton.rpc.stubs.status_pb2 import GetStatusResponse
from baton_cli import status
from baton_cli.status_view import view
from tests.support.cluster import DEADLINE_S, free_port
from tests.support.pieces import write_model
from tests.support.standins import running_scheduler


def shown(renderable):
    console = Console(file=io.StringIO(), width=200)
    console.print(renderable)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_the_view_has_rates_gpu_use_links_and_warnings_and_names_stay_text():
    name = "[red]d\x1b[2J"
    now = GetStatusResponse(
        uptime_s=12,
        requests_ended=9,
        output_tokens=5000,
        workers=[{"id": name, "kv_blocks_total": 9, "compute_use": 0.5, "power_watts": 300}, {"id": "p"}],
        links=[{"prefill_worker": "p", "decode_worker": name, "state": "slow", "gb_per_s": 0.45, "problem": "TCP"}],
    )
    lines = shown(view(now, since=GetStatusResponse(uptime_s=10, requests_ended=4, output_tokens=1000)))
    assert "each second: 2.5 requests, 0 tokens in, 2,000 out, 0.0 errors, 0.0 preemptions" in lines
    assert r"WARNING: the link p -> [red]d\x1b[2J is slow: TCP" in lines
    assert {r"[red]d\x1b[2J 0 0 0 of 9", "worker compute power", r"[red]d\x1b[2J 50% 300 W", "p - -"} <= set(lines)
    assert r"p -> [red]d\x1b[2J slow 0.45 GB/s -" in lines


def test_watching_outlasts_a_restart_of_the_scheduler(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(status, "WATCH_EVERY_S", 0.01)
    model, port = write_model(tmp_path), free_port()

    async def until_shown(text):
        while text not in capsys.readouterr().out:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def watch():
        async with asyncio.timeout(DEADLINE_S), asyncio.TaskGroup() as group:
            watching = group.create_task(status._watch(status.Asker(f"127.0.0.1:{port}")))
            for name in ("first", "second"):
                await until_shown("No Baton answers")
                with running_scheduler(model, grpc_port=port, served_model_name=name):
                    await until_shown(f"{name}: waiting for workers")
                    await until_shown("each second: 0.0 requests")
            watching.cancel()

    asyncio.run(watch())
