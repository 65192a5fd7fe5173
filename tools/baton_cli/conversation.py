"""`baton generate` and `baton chat`."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress

from baton.settings import RequestSettings
from baton_cli.calls import connect
from baton_cli.terminal import CommandError, print_error, printable
from baton_client.v1.inference_pb2 import Chat, ChatMessage, GenerateRequest, GenerateResponse, Sampling
from baton_client.v1.inference_pb2_grpc import InferenceServiceStub


def generate(address: str, prompt: str, settings: RequestSettings) -> None:
    request = request_for(settings)
    request.prompt = _checked(sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt)
    asyncio.run(_print_answer(address, request))


def chat(address: str, system: str | None, settings: RequestSettings) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and a history

    messages = [] if system is None else [ChatMessage(role="system", content=_checked(system))]
    with asyncio.Runner() as runner:
        while (line := _next_line("> " if interactive else "")) is not None:
            try:
                question = ChatMessage(role="user", content=_checked(line))
                request = request_for(settings, Chat(messages=[*messages, question]))
                answer = runner.run(_print_answer(address, request))
                messages += [question, ChatMessage(role="assistant", content=answer)]
            except (KeyboardInterrupt, CommandError) as error:
                if not interactive:
                    raise
                if isinstance(error, CommandError):
                    print_error(str(error))  # the turn is dropped, and the conversation kept


def request_for(settings: RequestSettings, chat: Chat | None = None) -> GenerateRequest:
    sampling = Sampling(temperature=settings.temperature, top_p=settings.top_p, seed=settings.seed)
    return GenerateRequest(chat=chat, max_tokens=settings.max_tokens, sampling=sampling)


async def stream(address: str, request: GenerateRequest, on_text: Callable[[str], None]) -> GenerateResponse:
    """Returns the last message, which has the usage and the route."""
    last = GenerateResponse()
    async with connect(address) as channel:
        async for last in InferenceServiceStub(channel).GenerateStream(request):
            for choice in last.choices:
                on_text(choice.text)
    return last


def describe_route(last: GenerateResponse) -> str:
    route, usage = last.route, last.usage
    where = route.prefill_worker
    if route.transport != "none":
        where += f" -> {route.decode_worker}, {route.kv_bytes / 1e6:.2f} MB of KV over {route.transport}"
    return printable(
        f"{usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.output_tokens} out, "
        f"seed {route.seed}\n{where}\n"
        f"queue {route.queue_ms:.0f} ms, prefill {route.prefill_ms:.0f} ms, hand-off {route.handoff_ms:.0f} ms, "
        f"decode {route.decode_ms:.0f} ms"
    )


async def _print_answer(address: str, request: GenerateRequest) -> str:
    pieces = []

    def show(text: str) -> None:
        pieces.append(text)
        print(printable(text), end="", flush=True)

    try:
        last = await stream(address, request, show)
    finally:
        if pieces:
            print(flush=True)
    print(describe_route(last), file=sys.stderr)
    return "".join(pieces)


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
