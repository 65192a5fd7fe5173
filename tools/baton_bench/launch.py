"""Runs the user's command that starts a server, for as long as that server is measured."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from time import monotonic

import psutil

from baton.errors import StartError
from baton_bench.clients.interface import CallError, Client
from baton_bench.status import read_status

_POLL_S = 0.2
_SETTLE_S = 2.0
_STOP_TIMEOUT_S = 60


@asynccontextmanager
async def serving(command: str, client: Client, log: Path, timeout_s: float) -> AsyncIterator[None]:
    """`command` is for a shell, must stay in the foreground, and must serve where `client` calls."""
    if await _answers(client):
        raise StartError(
            f"A server answers at {client.url} already, and would be measured in place of that of --serve-command; "
            "stop it, or use another port."
        )
    with log.open("ab") as output:
        # In a session of its own, Ctrl-C does not reach it before the open requests have been noted.
        shell = subprocess.Popen(  # noqa: ASYNC220
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        await _wait_until_ready(shell, client, log, timeout_s)
        yield
    finally:
        await _stop(shell)


async def _wait_until_ready(shell: "subprocess.Popen[bytes]", client: Client, log: Path, timeout_s: float) -> None:
    deadline = monotonic() + timeout_s
    while not await _is_ready(client):
        if shell.poll() is not None:
            raise StartError(f"--serve-command ended with status {shell.returncode} before it served; see {log}.")
        if monotonic() > deadline:
            raise StartError(
                f"Nothing served at {client.url} within {timeout_s:g} s; check that --target is where "
                f"--serve-command listens, or raise --serve-timeout. See {log}."
            )
        await asyncio.sleep(_POLL_S)


async def _answers(client: Client) -> bool:
    try:
        await client.models()
    except CallError as error:
        return error.fault != "unavailable"
    return True


async def _is_ready(client: Client) -> bool:
    if not await _answers(client):
        return False
    if (before := await read_status(client)) is None:
        return True
    # Baton serves as soon as one pair of workers can, and does not know how many are still to join.
    await asyncio.sleep(_SETTLE_S if before.serving else 0)
    after = await read_status(client) or before
    all_ready = all(worker.state == "ready" for worker in after.workers)
    return before.serving and all_ready and len(after.workers) == len(before.workers)


async def _stop(shell: "subprocess.Popen[bytes]") -> None:
    """Waits for all that the command started, as the next server needs their ports and memory."""
    processes = []
    if shell.poll() is None:
        leader = psutil.Process(shell.pid)
        processes = [leader, *leader.children(recursive=True)]
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGTERM)
    try:
        deadline = monotonic() + _STOP_TIMEOUT_S
        while any(map(_is_alive, processes)) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S / 4)
    finally:  # also at a second Ctrl-C
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        shell.wait()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
