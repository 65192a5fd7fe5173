"""`make demo`: starts Baton, streams several answers at once, shows how each was served, and stops."""

import asyncio
import os
import sys
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from baton.settings import EngineSettings, FleetSettings, LogSettings, ModelSettings, RequestSettings, SchedulerSettings
from baton_cli.conversation import describe_route, request_for, stream
from baton_cli.supervisor import Deployment, Supervisor, supervise
from baton_cli.terminal import as_command, printable
from baton_client.v1.inference_pb2 import Chat, ChatMessage

QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue? Answer in two sentences.",
    "What is a relay race?",
    "Give me one tip for writing readable code.",
)
DEPLOYMENT = Deployment(
    ModelSettings(),
    FleetSettings(),
    SchedulerSettings(grpc_port=0, http_port=0),
    EngineSettings(kv_cache_tokens=8192),
    "nixl",
    LogSettings("warning"),
)


async def ask(address: str, question: str, answer: Text) -> None:
    chat = Chat(messages=[ChatMessage(role="user", content=question)])
    request = request_for(RequestSettings(max_tokens=64, temperature=0), chat)

    def show(text: str) -> None:
        answer.append(printable(text))

    last = await stream(address, request, show)
    answer.rstrip()
    answer.append("\n" + describe_route(last), style="cyan")


async def ask_all(address: str) -> None:
    answers = {question: Text() for question in QUESTIONS}
    panels = Group(*(Panel(answer, title=question, title_align="left") for question, answer in answers.items()))
    console = Console()
    with Live(panels, console=console, refresh_per_second=10):
        await asyncio.gather(*(ask(address, question, answer) for question, answer in answers.items()))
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
