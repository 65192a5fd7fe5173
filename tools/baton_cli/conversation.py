"""`baton generate` and `baton chat`."""

import sys
from contextlib import suppress
from dataclasses import asdict

from baton.settings import RequestSettings
from baton_cli.calls import Server, connect, explaining_failure
from baton_cli.terminal import CommandError, print_error, printable
from baton_client import Client, Message, Reply, Stream


def generate(server: Server, prompt: str, settings: RequestSettings) -> None:
    text = _checked(sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt)
    _answer(server, text, settings)


def chat(server: Server, system: str | None, settings: RequestSettings) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history

    messages = [] if system is None else [Message(role="system", content=_checked(system))]
    while (line := _next_line("> " if interactive else "")) is not None:
        try:
            question = Message(role="user", content=_checked(line))
            reply = _answer(server, [*messages, question], settings)
            messages += [question, reply.choices[0].message]
        except (KeyboardInterrupt, CommandError) as error:
            if not interactive:
                raise
            if isinstance(error, CommandError):
                print_error(str(error))  # the turn is dropped, and the conversation kept


def describe_route(reply: Reply) -> str:
    route, usage = reply.route, reply.usage
    where = route.prefill_worker
    if route.transport != "none":
        where += f" -> {route.decode_worker}, {route.kv_bytes / 1e6:.2f} MB of KV over {route.transport}"
    elif route.reason:
        where += f", with no hand-off: {route.reason}"
    if route.pool != "default":
        where += f", in the pool {route.pool}"
    return printable(
        f"{usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.output_tokens} out, "
        f"seed {route.seed}\n{where}\n"
        f"queue {route.queue_ms:.0f} ms, prefill {route.prefill_ms:.0f} ms, hand-off {route.handoff_ms:.0f} ms, "
        f"decode {route.decode_ms:.0f} ms"
    )


def _answer(server: Server, prompt: str | list[Message], settings: RequestSettings) -> Reply:
    with (
        explaining_failure(server.address),
        connect(Client, server) as baton,
        baton.stream(prompt, **asdict(settings)) as stream,
    ):
        _print_parts(stream)
        reply = stream.reply()
    print(describe_route(reply), file=sys.stderr)
    return reply


def _print_parts(stream: Stream) -> None:
    """The text goes to stdout, and the reasoning before it to stderr."""
    open_line = None  # the file that was written last
    try:
        for part in stream:
            for text, file in ((part.reasoning, sys.stderr), (part.text, sys.stdout)):
                if text:
                    if open_line not in (None, file):
                        print(file=open_line, flush=True)
                    open_line = file
                    print(printable(text), end="", file=file, flush=True)
    finally:
        if open_line:
            print(file=open_line, flush=True)


def _next_line(prompt: str) -> str | None:
    """The next line that is not blank; None at the end of the input."""
    try:
        while not (line := input(prompt)).strip():
            pass
    except EOFError:
        return None
    except UnicodeDecodeError as error:
        raise CommandError("The text is not valid UTF-8; convert it first.") from error
    return line


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CommandError("The text is not valid UTF-8; convert it first.") from error
    return text
