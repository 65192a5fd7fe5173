"""A whole benchmark: its server, its points one after another, and its result."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from baton.errors import StartError
from baton_bench.clients.connect import connect
from baton_bench.clients.interface import Client
from baton_bench.driver import Driver, Run, fresh_salt
from baton_bench.launch import serving
from baton_bench.measure import Measurement
from baton_bench.outcome import Targets
from baton_bench.prompting import find_prompter
from baton_bench.provenance import recorded_settings, this_machine
from baton_bench.result import Point, Result, WorkSource
from baton_bench.scorecard import Price
from baton_bench.settings import ClientSettings, ScoreSettings, SweepSettings
from baton_bench.status import Status, describe_server, read_status
from baton_bench.sweeps import Step, rate_steps, swept_values
from baton_bench.watch import Watch
from baton_bench.work.load import load_workload
from baton_bench.work.request import Workload
from baton_bench.work.settings import WorkSettings


@dataclass(frozen=True)
class Plan:
    client: ClientSettings
    work: WorkSettings
    sweep: SweepSettings
    score: ScoreSettings
    command: str
    folder: Path


class Onlooker(Protocol):
    def say(self, news: str) -> None: ...

    def following(self, label: str, run: Run) -> AbstractContextManager[object]: ...


class Benchmark:
    """`save` gets the result so far after each point, and after one that was cut short."""

    def __init__(self, plan: Plan, onlooker: Onlooker, save: Callable[[Result], None]) -> None:
        self._plan, self._onlooker, self._save = plan, onlooker, save
        self._values = swept_values(plan.sweep)
        self._workload = load_workload(plan.work)
        self._salt = fresh_salt() if plan.client.prompt_salt is None else plan.client.prompt_salt
        self._started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._points: list[Point] = []
        if plan.sweep.sweep == "rate" and self._workload.count < 2:
            raise StartError("One request has no rate to sweep; raise --num-prompts.")

    async def run(self) -> None:
        plan, sweep = self._plan, self._plan.sweep.sweep
        for warning in self._workload.warnings:
            self._onlooker.say(f"warning: {warning}")
        async with AsyncExitStack() as stack:
            ca_file = plan.client.tls_ca_file
            client = await stack.enter_async_context(connect(plan.client.target, plan.client.api_key, ca_file))
            self._metrics = None
            if plan.client.metrics_url:
                self._metrics = await stack.enter_async_context(connect(plan.client.metrics_url, None, ca_file))
            if sweep in (None, "rate"):
                async with self._server(client) as driver:
                    for step in self._steps():
                        await self._measure(driver, step)
            else:
                for value in self._values:
                    async with self._server(client, value) as driver:
                        await self._measure(driver, Step(f"--{sweep} {value}", value))

    def _steps(self) -> Iterable[Step]:
        rate, concurrency = self._workload.offered_rate, self._workload.concurrency
        rate = self._plan.work.request_rate or rate
        if self._plan.sweep.sweep == "rate":
            return rate_steps(self._values, float(f"{rate or 1:.2g}"), self._points)
        pace = [f"{rate:.3g} requests/s"] if rate else []
        return [Step(", ".join(pace + ([f"{concurrency} at a time"] if concurrency else [])) or "all at once")]

    @asynccontextmanager
    async def _server(self, client: Client, value: float | None = None) -> AsyncIterator[Driver]:
        """Gives a driver for a server that has been checked and warmed up."""
        settings, sweep = self._plan.client, self._plan.sweep
        async with AsyncExitStack() as stack:
            if sweep.serve_command:
                self._onlooker.say("starting the server" + (f" with --{sweep.sweep} {value}" if value else ""))
                command, log = sweep.serve_command.replace("{}", str(value)), self._plan.folder / "server.log"
                await stack.enter_async_context(serving(command, client, log, sweep.serve_timeout))
            prompter = await find_prompter(client, settings.served_model_name, settings.prompts_as)
            status = await read_status(client)
            self._check_fit(prompter.max_model_len)
            self._check_flag(status, value)
            await self._check_metrics(client)
            if not self._points:
                self._result = self._begin_result(client, prompter.model, status)
            driver = Driver(client, prompter, settings.max_retries, settings.request_timeout)
            self._onlooker.say(f"warming up {prompter.model} at {client.url}")
            await driver.warm_up(self._workload, settings.num_warmups)
            yield driver

    async def _measure(self, driver: Driver, step: Step) -> None:
        workload, salt = self._workload_at(step), self._salt + len(self._points)
        await driver.fill_cache(workload, salt)
        measurement = Measurement(Run(driver, workload, salt), Watch(driver.client, self._metrics))
        try:
            with self._onlooker.following(step.label, measurement.run):
                await measurement.take()
        finally:
            if measurement.run.outcomes:
                point = measurement.point(step.label, self._result.targets, self._result.price)
                if self._plan.sweep.sweep == "rate" and point.verdict.bottleneck == "none":
                    point = replace(point, verdict=replace(point.verdict, advice=""))  # which is to sweep the rate
                self._points.append(replace(point, value=step.value, returning=step.returning))
                self._save(replace(self._result, points=list(self._points)))
        card = self._points[-1].scorecard
        if card.failed and not card.completed:
            raise StartError(f"No request was completed: {next(iter(card.errors))}")

    def _workload_at(self, step: Step) -> Workload:
        if self._plan.sweep.sweep != "rate":
            return self._workload
        return load_workload(replace(self._plan.work, request_rate=step.value, time_scale=None))

    def _begin_result(self, client: Client, model: str, status: Status | None) -> Result:
        plan, workload = self._plan, self._workload
        return Result(
            name=plan.folder.resolve().name.encode(errors="replace").decode(),
            started_at=self._started_at,
            command=plan.command,
            settings=recorded_settings(plan.client, plan.work, plan.sweep, plan.score),
            server=describe_server(client, model, status),
            client=this_machine(),
            work=WorkSource(
                name=workload.name.encode(errors="replace").decode(),
                seed=plan.work.seed,
                prompt_salt=self._salt,
                trace_sha256=workload.trace_sha256,
            ),
            targets=Targets(plan.score.ttft_slo_ms, plan.score.itl_slo_ms),
            price=_price(plan.score, status),
            sweep=plan.sweep.sweep,
            points=[],
        )

    def _check_fit(self, max_model_len: int | None) -> None:
        if max_model_len and self._workload.longest_tokens > max_model_len:
            raise StartError(
                f"The work has a request of {self._workload.longest_tokens:,} tokens, but the model takes "
                f"{max_model_len:,}; shorten it with --max-prompt-tokens, --prompt-scale or --output-scale."
            )

    def _check_flag(self, status: Status | None, value: float | None) -> None:
        flag = self._plan.sweep.sweep
        if status and flag and value:
            in_force = {getattr(worker, flag.replace("-", "_")) for worker in status.workers}
            if not in_force & {value, 0}:
                raise StartError(
                    f"The server runs with --{flag} {max(in_force)} and not {value}; "
                    f"--serve-command must have `--{flag} {{}}`."
                )

    async def _check_metrics(self, client: Client) -> None:
        if self._metrics:
            watch = Watch(client, self._metrics)
            await watch.read()
            if not watch.readings:
                raise StartError(f"--metrics-url {self._metrics.url} gives no metrics with vLLM's or Baton's names.")


def _price(settings: ScoreSettings, status: Status | None) -> Price | None:
    if settings.gpu_hour_price is None:
        return None
    gpus = settings.gpus or (status.gpus if status else None)
    if not gpus:
        raise StartError("--gpu-hour-price needs --gpus here, as the server does not show how many it has.")
    return Price(gpus, settings.gpu_hour_price)
