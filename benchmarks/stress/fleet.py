"""A scheduler and its workers, each a `baton` process that can be signalled and started again."""

import asyncio
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stress.network import BRIDGE, Network
from tests.support.cluster import BATON, START_DEADLINE_S, environment, free_port

SCHEDULER = "scheduler"
POLL_S = 0.02

Flags = Sequence[object]
WorkerStatus = dict[str, Any]


class Fleet:
    """A worker's name begins with its role, as in `decode-0`. `flags` has each service's, the scheduler's too."""

    def __init__(
        self, model: Path, flags: Mapping[str, Flags], network: Network | None = None, env: dict[str, str] | None = None
    ) -> None:
        self.flags, self.network = dict(flags), network
        self.worker_names = [name for name in flags if name != SCHEDULER]
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.logs = Path(tempfile.mkdtemp(prefix="baton-logs-"))
        self.host, self.grpc_port, self.http_port = BRIDGE if network else "127.0.0.1", free_port(), free_port()
        self.address, self.url = f"{self.host}:{self.grpc_port}", f"http://{self.host}:{self.http_port}"
        # Over shared memory, KV would pass through any partition.
        over_network = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"} if network else {}
        self._model, self._env = model, environment(over_network | (env or {}))

    async def __aenter__(self) -> Self:
        print(f"Starting {', '.join(self.flags)}. Their logs are in {self.logs}.", flush=True)
        self._web = aiohttp.ClientSession(self.url, raise_for_status=True)
        try:
            for name in self.flags:
                self.start(name)
            await until(self._has_started, "the fleet to start", START_DEADLINE_S)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        await self._web.close()

    def start(self, name: str) -> None:
        # It dies with this process, even while it is frozen.
        command: list[object] = ["setpriv", "--pdeathsig", "KILL"]
        if name == SCHEDULER:
            command += [*BATON, name, "--host", self.host, "--grpc-port", self.grpc_port, "--http-port", self.http_port]
        else:
            command += self.network.inside(name) if self.network else []
            command += [*BATON, name.partition("-")[0], "--worker-id", name, "--scheduler-address", self.address]
            command += ["--device", "cpu", "--threads", 1]
            command += ["--host", self.network.addresses[name]] if self.network else []
        words = [str(word) for word in (*command, "--model", self._model, *self.flags[name])]
        with (self.logs / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env
            )

    def ended(self) -> list[str]:
        return [name for name, process in self.processes.items() if process.poll() is not None]

    async def status(self) -> dict[str, Any]:
        """While no scheduler answers, that of an empty fleet."""
        try:
            async with self._web.get("/status") as response:
                return await response.json()
        except aiohttp.ClientConnectionError:
            return {"queued": 0, "workers": [], "link_counts": {}}

    async def workers(self) -> dict[str, WorkerStatus]:
        """Those that the scheduler knows, unless it knows only an earlier process of that name."""
        known = (await self.status())["workers"]
        return {worker["id"]: worker for worker in known if worker["pid"] == self.processes[worker["id"]].pid}

    async def ready(self) -> dict[str, WorkerStatus]:
        return {name: worker for name, worker in (await self.workers()).items() if worker["state"] == "ready"}

    async def is_whole(self) -> bool:
        """Whether every worker is ready, and every link has passed its check."""
        if len(await self.ready()) < len(self.worker_names):
            return False
        links = (await self.status())["link_counts"]
        return not links.get("unchecked") and not links.get("failed")

    async def left_over(self, patience_s: float = 60) -> int:
        """The blocks held, sequences running and requests queued, once there are none or after so long."""
        give_up_s = time.monotonic() + patience_s
        while True:
            status = await self.status()
            assert status["workers"], "the scheduler has no workers"
            left = status["queued"] + sum(w["kv_blocks_held"] + w["running"] + w["waiting"] for w in status["workers"])
            if not left or time.monotonic() > give_up_s:
                return left
            await asyncio.sleep(POLL_S)

    async def counter(self, metric: str, label: str) -> Counter[str]:
        """One of the scheduler's, summed by the label's values."""
        async with self._web.get("/metrics") as response:
            lines = [line for line in (await response.text()).splitlines() if line.startswith(metric + "{")]
        counts: Counter[str] = Counter()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                counts[sample.labels[label]] += int(sample.value)
        return counts

    async def _has_started(self) -> bool:
        if ended := self.ended():
            raise RuntimeError(f"{ended[0]} did not start:\n{(self.logs / f'{ended[0]}.log').read_text()}")
        await asyncio.sleep(0.2)
        return await self.is_whole()


async def until(condition: Callable[[], Awaitable[object]], what: str, patience_s: float = 120) -> None:
    give_up_s = time.monotonic() + patience_s
    while not await condition():
        if time.monotonic() > give_up_s:
            raise TimeoutError(f"waited {patience_s:g} s for {what}")
        await asyncio.sleep(5 * POLL_S)
