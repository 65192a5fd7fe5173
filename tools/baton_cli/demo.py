"""`make demo`: starts Baton, streams several answers at once, shows how each was served, and stops."""

import asyncio
import os
import sys
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from baton.settings import ClusterSettings, EngineSettings, FleetSettings, LogSettings, ModelSettings, SchedulerSettings
from baton_cli.calls import Server, connect, explaining_failure
from baton_cli.conversation import describe_route
from baton_cli.supervisor import Deployment, Supervisor, supervise
from baton_cli.terminal import as_command, printable
from baton_client import AsyncClient, Message

QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue? Answer in two sentences.",
    "What is a relay race?",
    "Give me one tip for writing readable code.",
)
DEPLOYMENT = Deployment(
    ModelSettings(),
    FleetSettings(),
    SchedulerSettings(grpc_port=0, http_port=0, placement="split"),  # `auto` would not hand all of them off
    EngineSettings(kv_cache_tokens=8192),
    "nixl",
    LogSettings("warning"),
    ClusterSettings(),
)


async def ask(baton: AsyncClient, question: str, answer: Text) -> None:
    async with baton.stream([Message(role="user", content=question)], max_tokens=64, temperature=0) as stream:
        async for part in stream:
            answer.append(printable(part.text))
        answer.rstrip()
        answer.append("\n" + describe_route(await stream.reply()), style="cyan")


async def ask_all(address: str) -> None:
    answers = {question: Text() for question in QUESTIONS}
    panels = Group(*(Panel(answer, title=question, title_align="left") for question, answer in answers.items()))
    console = Console()
    with explaining_failure(address), Live(panels, console=console, refresh_per_second=10):
        async with connect(AsyncClient, Server(address)) as baton:
            await asyncio.gather(*(ask(baton, question, answer) for question, answer in answers.items()))
    console.line()


async def perform(supervisor: Supervisor) -> None:
    await supervisor.unless_a_child_ends(ask_all(supervisor.address))


def main() -> None:
    with as_command():
        supervise(DEPLOYMENT, perform)
    baton = os.path.relpath(Path(sys.executable).with_name("baton"))  # `make demo` puts nothing on the PATH
    print(f"Baton has stopped. To keep one running, use `{baton} up`, and talk to it with `{baton} chat`.")


if __name__ == "__main__":
    main()
