"""A request to send, and a workload: a stream of them with its way of arriving."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class WorkError(Exception):
    """Settings or a trace that make no workload. The message names the cause, and the line if there is one."""


class Segment(NamedTuple):
    """The first `tokens` ids of the endless random run that `seed` names.

    Two prompts are equal for as long as their segments are, so shared prefixes are known without making any ids.
    """

    seed: int  # in [0, 2**64)
    tokens: int


@dataclass(frozen=True, slots=True)
class Request:
    due_s: float  # from the start of the run
    prompt: tuple[Segment, ...]
    output_tokens: int  # exactly: end tokens are to be ignored
    cancel_after_tokens: int | None = None  # the caller leaves once it has this many; under `output_tokens`
    cancel_after_s: float | None = None  # the caller leaves this long after its request was due
    priority: int = 0
    tenant: str | None = None
    model: str | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(segment.tokens for segment in self.prompt)


@dataclass(frozen=True)
class Workload:
    """A request goes once it is due and, given a `concurrency`, once fewer than that many are open."""

    name: str  # of the built-in work, or of the trace's file
    requests: Callable[[], Iterator[Request]]  # each call starts the same lazy stream, in order of `due_s`
    count: int
    span_s: float  # when the last request is due
    longest_tokens: int  # of one request's prompt and output together
    concurrency: int | None = None  # None: an open loop
    warm_up: tuple[Request, ...] = ()  # to be finished before the run, unmeasured, so that their prompts are cached
    trace_sha256: str | None = None
    warnings: tuple[str, ...] = ()  # about lines of a trace that are left out

    @property
    def offered_rate(self) -> float | None:
        """Requests a second, unless they are all due at once."""
        return (self.count - 1) / self.span_s if self.span_s else None
