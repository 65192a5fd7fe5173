"""Seeded requests of every sort."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any, Literal

from tests.support.schemas import SCHEMAS, closed, text

# Each is one token.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem hand"
    " part place case week company system program question work night point home water room mother area money story"
).split()
BLOCK_WORDS = 16
SHARED_PREFIXES = 6
LONG_SCHEMA = {"type": "array", "items": closed(name=text(40), done={"type": "boolean"}), "minItems": 4, "maxItems": 6}
TOOLS = [
    {"name": "plan", "parameters": closed(steps=LONG_SCHEMA)},
    {"name": "find", "parameters": SCHEMAS[0]},
]

Front = Literal["grpc", "http"]


@dataclass(frozen=True)
class Ask:
    words: tuple[str, ...]
    options: dict[str, Any]  # as `baton_client` takes them
    front: Front = "grpc"
    streamed: bool = True
    is_chat: bool = False

    @property
    def prompt(self) -> Any:
        content = " ".join(self.words)
        return [{"role": "user", "content": content}] if self.is_chat else content


def words(draw: Random, count: int) -> tuple[str, ...]:
    return tuple(draw.choices(WORDS, k=count))


def draw_ask(draw: Random) -> Ask:
    shared = words(Random(draw.randrange(SHARED_PREFIXES)), draw.choice([0, 0, 40, 200]))
    own = words(draw, draw.randint(1, draw.choice([30, 200, 900])))
    options: dict[str, Any] = {
        "seed": draw.getrandbits(48),
        "max_tokens": draw.randint(1, draw.choice([3, 60, 200, 200, 400])),
        "n": draw.choice([1, 1, 1, 1, 1, 2, 3]),
        **draw.choice([{"temperature": 0}, {"temperature": 0.7}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.05}]),
        **draw.choice([{}, {}, {"repetition_penalty": 1.3}, {"presence_penalty": 1, "frequency_penalty": 0.5}]),
        **draw.choice([{}, {}, {"logprobs": 1}]),
    }
    shape = draw.choice(
        [
            {},
            {"ignore_eos": True},
            {"ignore_eos": True},
            {"stop": ["ing s", "s c", "tion p"]},  # each spans two tokens
            {"json_schema": draw.choice([LONG_SCHEMA, draw.choice(SCHEMAS)])},
            {"regex": r"(\d[a-z]é ){40}"},
            {"tools": TOOLS, "tool_choice": draw.choice(["required", {"name": "plan"}])},
        ]
    )
    is_chat = "tools" in shape or draw.random() < 0.3
    return Ask(shared + own, options | shape, draw.choice(["grpc", "http"]), draw.random() < 0.7, is_chat)


def with_one_block_changed(ask: Ask, draw: Random) -> Ask:
    """The same request, but for as many words of its prompt as a KV block holds."""
    start = draw.randrange(max(len(ask.words) - BLOCK_WORDS, 1))
    changed = words(draw, len(ask.words[start : start + BLOCK_WORDS]))
    return replace(ask, words=ask.words[:start] + changed + ask.words[start + BLOCK_WORDS :])
