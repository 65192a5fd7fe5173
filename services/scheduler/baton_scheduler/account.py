"""The facts about one request, from which come its reply's last message, its log line, spans and metrics."""

from dataclasses import dataclass, field

from baton.core.request import Finish
from baton_scheduler.classes import DEFAULT_TENANT, Endpoint, Length, output_length, prompt_length
from baton_scheduler.errors import RefusalCause
from baton_scheduler.policy.workers import DEFAULT_POOL
from baton_scheduler.validation import ValidRequest


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass(slots=True)
class Route:
    """The fields of `baton.v1.Route`."""

    trace_id: str
    prefill_worker: str = ""
    decode_worker: str = ""
    transport: str = "none"
    kv_bytes: int = 0
    reason: str = ""
    seed: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    handoff_ms: float = 0.0
    decode_ms: float = 0.0
    attempts: int = 0
    pool: str = DEFAULT_POOL
    tenant: str = DEFAULT_TENANT


@dataclass(eq=False, slots=True)
class Account:
    """Times are on the monotonic clock, and None until they have come."""

    endpoint: Endpoint
    model: str  # that of --model, until the request has named its own
    arrived_s: float
    route: Route
    usage: Usage = field(default_factory=Usage)
    placement: str = ""  # the kind of `route.reason`
    request: ValidRequest | None = None
    queued_s: float | None = None
    first_token_s: float | None = None
    last_token_s: float | None = None
    ended_s: float | None = None
    longest_gap_s: float = 0.0  # between two tokens of a choice
    response_id: str = ""  # as the reply has it, where that is not the request id
    finishes: dict[int, Finish] = field(default_factory=dict)  # by choice
    outcome: str = ""  # `ok`, `cancelled`, or an error's reason in lower case
    refusal: RefusalCause | None = None  # which bound, if it was refused for overload

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_s is None else self.first_token_s - self.arrived_s

    @property
    def lengths(self) -> tuple[Length, Length]:
        """Of the prompt, and of one choice's output. Until that is known, `max_tokens` stands in for it."""
        assert self.request
        output = self.usage.output_tokens / self.request.n if self.outcome == "ok" else self.request.max_tokens
        return prompt_length(len(self.request.prompt_ids)), output_length(output)
