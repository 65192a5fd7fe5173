"""The `baton` command. Each subcommand imports what it needs, so that none waits for another's libraries."""

from typing import Annotated, Literal

import typer

from baton.settings import (
    ClusterSettings,
    EngineSettings,
    FleetSettings,
    LogSettings,
    ModelSettings,
    RequestSettings,
    SchedulerSettings,
    TlsSettings,
    WorkerSettings,
)
from baton_bench.plan.settings import GoalSettings, HardwareSettings, SetupSettings
from baton_bench.work.settings import WorkSettings
from baton_cli.bench.commands import app as bench
from baton_cli.flags import One, with_flags
from baton_cli.terminal import as_command

API_KEY = typer.Option(
    None,
    "--api-key",
    envvar="BATON_API_KEY",
    help="The key to send, if the scheduler needs one.",
    rich_help_panel="Key",
)

Address = Annotated[str, One(WorkerSettings)]
Transport = Annotated[Literal["nixl", "grpc"], One(WorkerSettings)]

app = typer.Typer(
    help="Serves a language model, with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would show local variables, and so prompts
)


@app.command()
@with_flags
def up(
    model: ModelSettings,
    fleet: FleetSettings,
    scheduler: SchedulerSettings,
    engine: EngineSettings,
    kv_transport: Transport,
    stall_timeout: Annotated[float, One(WorkerSettings)],
    cluster: ClusterSettings,
    logs: LogSettings,
) -> None:
    """Run a scheduler and its workers on this machine, until stopped."""
    from baton_cli.supervisor import Deployment, Supervisor, supervise

    supervise(Deployment(model, fleet, scheduler, engine, kv_transport, logs, cluster, stall_timeout), Supervisor.watch)


@app.command()
@with_flags
def scheduler(model: ModelSettings, settings: SchedulerSettings, cluster: ClusterSettings, logs: LogSettings) -> None:
    """Run the scheduler alone. Clients and workers dial it."""
    from baton_cli.service import Observer, run_scheduler

    run_scheduler(model, settings, cluster, logs, Observer())


@app.command()
@with_flags
def prefill(
    model: ModelSettings, settings: WorkerSettings, engine: EngineSettings, cluster: ClusterSettings, logs: LogSettings
) -> None:
    """Run one worker that computes prompts."""
    from baton_cli.service import Observer, run_worker

    run_worker("prefill", model, engine, settings, cluster, logs, Observer())


@app.command()
@with_flags
def decode(
    model: ModelSettings, settings: WorkerSettings, engine: EngineSettings, cluster: ClusterSettings, logs: LogSettings
) -> None:
    """Run one worker that generates tokens."""
    from baton_cli.service import Observer, run_worker

    run_worker("decode", model, engine, settings, cluster, logs, Observer())


@app.command()
@with_flags
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue; - reads it from stdin.")],
    request: RequestSettings,
    scheduler_address: Address,
    tls: TlsSettings,
    api_key: str | None = API_KEY,
) -> None:
    """Continue a text. Its route goes to stderr."""
    from baton_cli import conversation
    from baton_cli.calls import Server

    conversation.generate(Server(scheduler_address, api_key, tls), prompt, request)


@app.command()
@with_flags
def chat(
    request: RequestSettings,
    scheduler_address: Address,
    tls: TlsSettings,
    api_key: str | None = API_KEY,
    system: str | None = typer.Option(None, "--system", envvar="BATON_SYSTEM", help="A system message to begin with."),
) -> None:
    """Talk to the model, a line at a time. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from baton_cli import conversation
    from baton_cli.calls import Server

    conversation.chat(Server(scheduler_address, api_key, tls), system, request)


@app.command()
@with_flags
def status(
    scheduler_address: Address,
    cluster: ClusterSettings,
    tls: TlsSettings,
    api_key: str | None = API_KEY,
    as_json: bool = typer.Option(False, "--json", envvar="BATON_JSON", help="Print JSON, not a table."),
    watch: bool = typer.Option(False, "--watch", envvar="BATON_WATCH", help="Keep the view up to date, until Ctrl-C."),
) -> None:
    """Show the queue, the workers and the links between them."""
    from baton_cli.status import Asker, show_status

    show_status(Asker(scheduler_address, api_key, cluster, tls), as_json=as_json, watch=watch)


@app.command()
@with_flags
def drain(
    worker: Annotated[str, typer.Argument(help="The worker's name, as `baton status` shows it.")],
    scheduler_address: Address,
    cluster: ClusterSettings,
    wait: bool = typer.Option(True, "--wait/--no-wait", envvar="BATON_WAIT", help="Return only when it has left."),
) -> None:
    """Have a worker finish or pass on its requests, and exit."""
    from baton_cli.drain import drain_worker
    from baton_cli.internal_calls import Insider

    drain_worker(Insider.at(scheduler_address, cluster), worker, wait=wait)


@app.command()
@with_flags
def health(
    tls: TlsSettings,
    cluster_cert_file: Annotated[str | None, One(ClusterSettings)],
    cluster_key_file: Annotated[str | None, One(ClusterSettings)],
    cluster_ca_file: Annotated[str | None, One(ClusterSettings)],
    address: Annotated[
        str, typer.Argument(help="A scheduler's gRPC port or a worker's port, as host:port.")
    ] = "127.0.0.1:50051",
    service: Literal["liveness", "readiness"] | None = typer.Option(
        None, "--service", envvar="BATON_SERVICE", help="Which of a worker's checks to ask. Unset: whether it is ready."
    ),
) -> None:
    """Exit with 0 if a scheduler or a worker is ready for requests, else with 1."""
    from baton_cli.health import check_health

    check_health(
        address, service or "", tls, ClusterSettings(None, None, cluster_cert_file, cluster_key_file, cluster_ca_file)
    )


@app.command()
@with_flags
def doctor(
    model: ModelSettings,
    engine: EngineSettings,
    kv_transport: Transport,
    allowed_gpus: Annotated[str | None, One(WorkerSettings)],
) -> None:
    """Check that this machine can serve the model, and say what to mend."""
    from baton_cli.doctor import run_doctor

    run_doctor(model, engine, kv_transport, allowed_gpus)


@app.command()
@with_flags
def plan(
    model: Annotated[str, One(ModelSettings)],
    revision: Annotated[str | None, One(ModelSettings)],
    max_model_len: Annotated[int | None, One(ModelSettings)],
    served_model_name: Annotated[str | None, One(SchedulerSettings)],
    hardware: HardwareSettings,
    setup: SetupSettings,
    work: WorkSettings,
    goal: GoalSettings,
    tls: TlsSettings,
    api_key: str | None = API_KEY,
    as_json: bool = typer.Option(False, "--json", envvar="BATON_JSON", help="Print JSON, not text."),
) -> None:
    """Simulate a workload, and find the cheapest set-up that meets its latency targets. Exits with 3 if none does."""
    from baton_cli.plan import run_plan

    config_only = ModelSettings(model, revision, "dummy", max_model_len)
    run_plan(config_only, served_model_name, hardware, setup, work, goal, api_key, tls, as_json=as_json)


app.add_typer(bench, name="bench")


def main() -> None:
    with as_command():
        app(prog_name="baton")
