"""A tenant's rules, and what is left of its rate limits. All dispatchers share one Tenant, so these hold in sum."""

import math
from dataclasses import dataclass

from baton_scheduler.errors import InvalidRequest, RateLimited

MINUTE_S = 60.0
LEARNING_RATE = 1 / 16


@dataclass(frozen=True, slots=True)
class TenantRules:
    weight: float = 1.0
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None  # of prompts and outputs
    highest_priority: int | None = None  # the lowest value of `priority` that its requests are served at


class Tenant:
    def __init__(self, name: str, rules: TenantRules | None = None) -> None:
        self.name = name
        self.rules = rules or TenantRules()
        self._requests = _Allowance(self.rules.requests_per_minute)
        self._tokens = _Allowance(self.rules.tokens_per_minute)
        self._used_share = 1.0  # of the output that its requests ask for

    def set_rules(self, rules: TenantRules, now_s: float) -> None:
        self.rules = rules
        self._requests.set_limit(rules.requests_per_minute, now_s)
        self._tokens.set_limit(rules.tokens_per_minute, now_s)

    def priority_for(self, asked: int) -> int:
        ceiling = self.rules.highest_priority
        return asked if ceiling is None else max(asked, ceiling)

    def check(self, now_s: float, count: int = 1) -> None:
        """Raises RateLimited unless it may send so many requests now.

        One token left is enough for any request, which may run up a debt. So the refusal and its hint are exact
        before the prompt has been read.
        """
        if count > self._requests.most:
            allowed = f"tenant {self.name!r} may send {self._requests.most:g} requests a minute"
            raise InvalidRequest("prompt", f"has {count} prompts, but {allowed}")
        requests_s, tokens_s = self._requests.wait_s(count, now_s), self._tokens.wait_s(1, now_s)
        if wait_s := max(requests_s, tokens_s):
            limit, unit = (self._requests, "requests") if requests_s > tokens_s else (self._tokens, "tokens")
            message = f"tenant {self.name!r} has used its {limit.per_minute:g} {unit} a minute; try again later"
            raise RateLimited(message, math.ceil(wait_s * 1000), "rate")

    def expected_tokens(self, prompt_tokens: int, most_output: int) -> float:
        return prompt_tokens + self._used_share * most_output

    def spend(self, now_s: float, *, requests: int = 0, tokens: float = 0) -> None:
        """Fewer than no tokens are a refund."""
        self._requests.spend(requests, now_s)
        self._tokens.spend(tokens, now_s)

    def completed(self, output_tokens: int, most_output: int) -> None:
        self._used_share += LEARNING_RATE * (output_tokens / most_output - self._used_share)


class _Allowance:
    """A token bucket that holds a minute's worth, and starts full."""

    def __init__(self, per_minute: float | None) -> None:
        self.per_minute = per_minute
        self._spent = 0.0  # and not yet earned back
        self._as_of_s = -math.inf

    @property
    def most(self) -> float:
        return math.inf if self.per_minute is None else max(self.per_minute, 1)

    def set_limit(self, per_minute: float | None, now_s: float) -> None:
        self._earn(now_s)
        self.per_minute = per_minute

    def wait_s(self, amount: float, now_s: float) -> float:
        if self.per_minute is None:
            return 0.0
        self._earn(now_s)
        return max(self._spent + amount - self.most, 0.0) * MINUTE_S / self.per_minute

    def spend(self, amount: float, now_s: float) -> None:
        if self.per_minute is not None:
            self._earn(now_s)
            self._spent = max(self._spent + amount, 0.0)

    def _earn(self, now_s: float) -> None:
        if now_s > self._as_of_s:
            rate = math.inf if self.per_minute is None else self.per_minute / MINUTE_S
            self._spent, self._as_of_s = max(self._spent - rate * (now_s - self._as_of_s), 0.0), now_s
