"""An OpenAI-compatible server with known delays, and an event loop on which they are exact.

python -m tests.support.paced PORT [FIRST_MS GAP_MS]
"""

import asyncio
import contextlib
import json
import selectors
import sys
import threading
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Paced:
    """The nth request's first token comes after `first_s(n)`, and each other after `gap_s(n)`."""

    first_s: object = lambda index: 0
    gap_s: object = lambda index: 0
    chunks: tuple = (1,)  # how many tokens each chunk has, in a cycle
    usage: str = "running"  # or `final`, `with finish`, `none`
    word: object = lambda position: " abc"
    refuse: object = lambda index, body: None  # a response in place of the stream
    ending: str = "stop"  # or `cut`, `silent`, `error`, `garbage`, `abort`, `hang`, all after two tokens
    key: str | None = None
    vocabulary: int = 50_000
    metrics: object = None  # a function that gives the page
    bodies: list = field(default_factory=list)
    keys: list = field(default_factory=list)
    open: int = 0
    most_open: int = 0

    def app(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        if self.metrics:
            app.router.add_get("/metrics", self._metrics)
        return app

    async def _models(self, request):
        return web.json_response({"data": [{"id": "paced", "max_model_len": 4096}]})

    async def _metrics(self, request):
        return web.Response(text=self.metrics())

    async def _complete(self, request):
        body, index = await request.json(), len(self.bodies)
        self.bodies.append(body)
        self.keys.append(key := request.headers.get("authorization", "").removeprefix("Bearer "))
        if self.key and key != self.key:
            return refusal(401, f"Incorrect API key provided: {key}")
        if isinstance(body.get("prompt"), list) and max(body["prompt"]) >= self.vocabulary:
            return refusal(400, "a token is out of vocabulary")
        if (response := self.refuse(index, body)) is not None:
            return response
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._stream(request, body, index)
        finally:
            self.open -= 1

    async def _stream(self, request, body, index):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(text, finish=None, **more):
            choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
            await response.write(_event({"choices": [choice | {"finish_reason": finish}], **more}))

        await response.write(b": a comment\r\n\r\n")
        await send("")  # as a chat's role, it comes before any token
        ending = self.ending if body["max_tokens"] > 2 else "stop"
        length, sent, chunks = body["max_tokens"] if ending == "stop" else 2, 0, 0
        while sent < length:
            count = min(self.chunks[chunks % len(self.chunks)], length - sent)
            await asyncio.sleep(count * self.gap_s(index) if sent else self.first_s(index))
            text = "".join(map(self.word, range(sent, sent + count)))
            sent, chunks = sent + count, chunks + 1
            await send(text, usage={"completion_tokens": sent} if self.usage == "running" else None)
        match ending:
            case "stop":
                await send("", "length", usage={"completion_tokens": sent} if self.usage == "with finish" else None)
                if self.usage in ("running", "final"):
                    await response.write(_event({"choices": [], "usage": {"completion_tokens": sent}}))
            case "cut":
                request.transport.close()
                return response
            case "error":
                await response.write(_event({"error": {"message": "the engine died"}}))
            case "garbage":
                await response.write(b"data: {nonsense\n\n")
            case "abort":
                await send("", "abort")
            case "hang":
                await asyncio.Event().wait()
        await response.write(b"data: [DONE]\n\n")
        return response


def refusal(status, message, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def _event(content):
    return f"data: {json.dumps(content)}\n\n".encode()


@contextlib.asynccontextmanager
async def listening(server, site):
    runner = web.AppRunner(server.app(), handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await site(runner).start()
        yield runner
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def in_thread(server):
    """Serves on a free port, and gives its URL."""
    loop = asyncio.new_event_loop()
    context = listening(server, lambda runner: web.TCPSite(runner, "127.0.0.1", 0))
    runner = loop.run_until_complete(context.__aenter__())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class JumpingLoop(asyncio.SelectorEventLoop):
    """Its clock stands still while there is work, and then jumps to the next timer, however busy the machine is.

    Both ends of a connection must be on it, and on a Unix socket, whose bytes arrive as they are written.
    """

    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not (events := super().select(0)):
                    assert timeout is not None, "everything waits for ever"
                    loop.now += timeout
                return events

        super().__init__(Selector())

    def time(self):
        return self.now


if __name__ == "__main__":
    port, first_ms, gap_ms = [*map(float, sys.argv[1:]), 0, 0][:3]
    paced = Paced(lambda index: first_ms / 1000, lambda index: gap_ms / 1000)
    web.run_app(paced.app(), host="127.0.0.1", port=int(port), access_log=None, backlog=4096, shutdown_timeout=0.1)
