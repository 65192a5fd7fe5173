"""The record of a request: all that a worker needs to start it, or to go on where another stopped."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

MAX_TOP_LOGPROBS = 20
MAX_CHOICES = 128

BEHIND_ALL = 2**62  # added to the arrival of a request whose tenant floods


@dataclass(frozen=True, slots=True)
class Sampling:
    """Validated sampling options, with every default filled in."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64)
    presence_penalty: float = 0.0  # this and the next count output tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias), each id once
    logprobs: int | None = None  # None: no logprobs; k: the token's own and the k likeliest


class Attempt(NamedTuple):
    """One placement of a record. A request never uses a number twice."""

    request_id: str
    number: int


class Rank(NamedTuple):
    """A request's place in the one order that all workers share. The lower goes first."""

    priority: int
    arrival: int

    @property
    def gives_way(self) -> bool:
        return self.arrival >= BEHIND_ALL


@dataclass(frozen=True, slots=True)
class Record:
    """A new request has all its choices in one record. Choices that have emitted tokens are placed one by one."""

    attempt: Attempt
    rank: Rank
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    max_tokens: int  # of each choice, `emitted_ids` included
    stop_token_ids: frozenset[int] = frozenset()  # the model's end tokens too, unless the caller ignores them
    choices: tuple[int, ...] = (0,)
    emitted_ids: tuple[int, ...] = ()
    cache_salt: bytes = b""
    block_hashes: tuple[bytes, ...] = ()  # of the leading full blocks; a worker computes any that are missing
    grammar: str = ""  # that each choice's output follows, in llguidance's Lark syntax; empty: none


class Finish(Enum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"  # what the scheduler makes of STOP when the text had calls


class Token(NamedTuple):
    """A sampled token. Logprobs are the model's own, before penalties, masks and temperature."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first
