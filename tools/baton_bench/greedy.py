"""Asks two servers for the likeliest continuation of the same prompts, to judge a rollout."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from baton.errors import StartError
from baton_bench.clients.interface import Call, CallError, Client
from baton_bench.clients.reception import Reception
from baton_bench.result import Server

PROMPTS = (
    "The capital of France is",
    "Water boils at a lower temperature on a mountain because",
    "Once upon a time, in a village by the sea,",
    "Question: What is 17 times 23?\nAnswer:",
    'def fibonacci(n):\n    """Returns the nth Fibonacci number."""\n',
    "SELECT name, COUNT(*) FROM orders",
    '{"name": "Lisbon", "country":',
    "Translate into German: The train leaves at nine.\n",
    "Dear customer,\n\nThank you for your letter of",
    "Three steps to bake bread:\n1.",
    "El río más largo de Europa es",
    "日本で一番高い山は",
)


@dataclass(frozen=True)
class Answer:
    text: str
    error: str = ""


@dataclass(frozen=True)
class Pair:
    prompt: str
    answers: tuple[Answer, Answer]

    @property
    def failed(self) -> bool:
        return any(answer.error for answer in self.answers)

    @property
    def same(self) -> bool:
        return not self.failed and self.answers[0].text == self.answers[1].text

    @property
    def shared_characters(self) -> int:
        """Where the texts part."""
        first, second = (answer.text for answer in self.answers)
        shorter = min(len(first), len(second))
        return next((index for index in range(shorter) if first[index] != second[index]), shorter)


@dataclass(frozen=True)
class GreedyComparison:
    servers: tuple[Server, Server]
    pairs: list[Pair]


def read_prompts(path: Path) -> list[str]:
    """One prompt a line."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise StartError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise StartError(f"{path} is not Unicode text; save it as UTF-8.") from error
    prompts = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not prompts:
        raise StartError(f"{path} has no prompt; write one on each line.")
    return prompts


async def ask(client: Client, call: Call, timeout_s: float) -> Answer:
    reception, error = Reception(), ""
    try:
        async with asyncio.timeout(timeout_s):
            await client.stream(call, reception)
    except TimeoutError:
        error = f"not finished within {timeout_s:g} s"
    except CallError as failure:
        error = failure.told(client.api_key)
    return Answer("".join(reception.texts), error)
