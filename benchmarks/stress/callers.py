"""Sends a request through either front, and gathers what its client sees."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp

from baton_client import AsyncClient, BatonError, Choice
from benchmarks.stress.asks import Ask
from benchmarks.stress.fleet import Fleet

TIMEOUT_S = 180
NO_REMEDIES = {"max_retries": 0, "resume_timeout": 0}
NO_PROXY = {"grpc.enable_http_proxy": 0}


@dataclass
class Said:
    """One choice."""

    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # name and arguments
    token_ids: list[int] = field(default_factory=list)  # only gRPC has them
    logprobs: list[float] = field(default_factory=list)
    finishes: list[str] = field(default_factory=list)


@dataclass
class Answer:
    choices: dict[int, Said] = field(default_factory=dict)
    error: str = ""
    request_id: str = ""
    attempts: int = 0

    def add_part(self, part: Choice) -> None:
        said = self.choices.setdefault(part.index, Said())
        said.text += part.reasoning + part.text
        said.calls += [(call.name, call.arguments) for call in part.tool_calls]
        said.token_ids += part.token_ids
        said.logprobs += [entry.logprob for entry in part.logprobs]
        said.finishes += [part.finish_reason] if part.finish_reason else []

    def add_json(self, body: dict[str, Any]) -> None:
        """A whole reply or a chunk, of either route."""
        self.error = body["error"]["message"] if "error" in body else self.error
        self.attempts = (body.get("route") or {}).get("attempts", self.attempts)
        for choice in body.get("choices", ()):
            said = self.choices.setdefault(choice["index"], Said())
            message, logprobs = choice.get("message") or choice.get("delta") or {}, choice.get("logprobs") or {}
            said.text += (message.get("reasoning") or "") + (message.get("content") or choice.get("text") or "")
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            said.calls += [(function["name"], function["arguments"]) for function in functions]
            said.logprobs += logprobs.get("token_logprobs") or [one["logprob"] for one in logprobs.get("content") or ()]
            said.finishes += [choice["finish_reason"]] if choice.get("finish_reason") else []


class Callers:
    """Unless `persistent`, nothing is sent twice or resumed, so a client cannot hide a failure of the server."""

    def __init__(self, fleet: Fleet, *, persistent: bool = False) -> None:
        remedies = {"max_retries": 30} if persistent else NO_REMEDIES
        self.grpc = AsyncClient(fleet.address, timeout=TIMEOUT_S, channel_options=NO_PROXY, **remedies)
        connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(TIMEOUT_S)
        self._web = aiohttp.ClientSession(fleet.url, connector=connector, timeout=timeout, read_bufsize=2**22)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.grpc.close()
        await self._web.close()

    async def can_reach(self) -> bool:
        try:
            return bool(await self.grpc.list_models())
        except BatonError:
            return False

    async def ask_all(self, asks: Iterable[Ask], at_once: int) -> list[Answer]:
        turns = asyncio.Semaphore(at_once)

        async def in_turn(ask: Ask) -> Answer:
            async with turns:
                return await self.ask(ask)

        return await asyncio.gather(*map(in_turn, asks))

    async def ask(self, ask: Ask) -> Answer:
        answer = Answer()
        try:
            await (self._over_grpc if ask.front == "grpc" else self._over_http)(ask, answer)
        except (BatonError, aiohttp.ClientError, TimeoutError) as error:
            answer.error = answer.error or f"{type(error).__name__}: {error}"
        return answer

    async def _over_grpc(self, ask: Ask, answer: Answer) -> None:
        if ask.streamed:
            async with self.grpc.stream(ask.prompt, **ask.options) as stream:
                answer.request_id = stream.request_id
                async for part in stream:
                    answer.add_part(part)
                reply = await stream.reply()
        else:
            reply = await self.grpc.generate(ask.prompt, **ask.options)
            for choice in reply.choices:
                answer.add_part(choice)
        answer.request_id, answer.attempts = reply.request_id, reply.route.attempts

    async def _over_http(self, ask: Ask, answer: Answer) -> None:
        path, body = for_http(ask)
        async with self._web.post(path, json=body) as response:
            answer.request_id = response.headers.get("x-baton-request-id", "")
            if not (ask.streamed and response.ok):
                answer.add_json(await response.json())
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.add_json(json.loads(line.removeprefix(b"data: ")))
                elif line.startswith(b"data: [DONE]"):
                    return
            answer.error = answer.error or "the stream ended without [DONE]"


def for_http(ask: Ask) -> tuple[str, dict[str, Any]]:
    """The path and the body."""
    body = ask.options | {"stream": ask.streamed}
    if "json_schema" in body:
        body["structured_outputs"] = {"json": body.pop("json_schema")}
    if "regex" in body:
        body["structured_outputs"] = {"regex": body.pop("regex")}
    if not ask.is_chat:
        return "/v1/completions", body | {"prompt": ask.prompt}
    if "tools" in body:
        body["tools"] = [{"type": "function", "function": tool} for tool in body["tools"]]
        if isinstance(body["tool_choice"], dict):
            body["tool_choice"] = {"type": "function", "function": body["tool_choice"]}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return "/v1/chat/completions", body | {"messages": ask.prompt}
