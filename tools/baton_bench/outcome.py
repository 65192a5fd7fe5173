"""What became of one request, whether it was measured or simulated, and the targets that it is held to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

# `cancelled`: the work said to leave early. `rejected`: refused for overload. `unfinished`: the run was interrupted.
Ending = Literal["completed", "cancelled", "rejected", "failed", "unfinished"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """Moments are seconds since the run began. What the server did not say is None."""

    ending: Ending
    due_s: float  # latencies count from here, however late the request was sent
    ended_s: float
    prompt_tokens: int
    output_tokens: int = 0
    first_token_s: float | None = None
    gaps_s: Sequence[float] = ()  # tokens that came in one message share the wait for it equally
    longest_pause_s: float | None = None  # between two messages; None: the longest gap
    late_s: float = 0.0  # how long after `due_s` the client sent it
    retries: int = 0
    error: str = ""
    rate_limited: bool = False  # rejected for its key's limit, and not for the server's load
    caveat: str = ""  # why its figures may mislead, worded to follow "3 requests"
    cached_tokens: int | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    handoff_s: float | None = None  # also None where no KV moved
    preemptions: int | None = None
    tenant: str | None = None
    priority: int = 0

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_s is None else self.first_token_s - self.due_s


@dataclass(frozen=True)
class Targets:
    """Latency targets. None does not bind."""

    ttft_ms: float | None = None
    itl_ms: float | None = None  # for a request's own p95 gap between tokens

    def met_by(self, outcome: Outcome) -> bool:
        return outcome.ending == "completed" and not self.slow_start(outcome) and not self.slow_stream(outcome)

    def slow_start(self, outcome: Outcome) -> bool:
        return self.ttft_ms is not None and (outcome.ttft_s is None or outcome.ttft_s * 1000 > self.ttft_ms)

    def slow_stream(self, outcome: Outcome) -> bool:
        if self.itl_ms is None or len(outcome.gaps_s) == 0:
            return False
        return float(np.percentile(outcome.gaps_s, 95)) * 1000 > self.itl_ms
