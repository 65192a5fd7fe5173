"""The metrics of requests. No label's value comes from a caller."""

from collections.abc import Collection
from itertools import product
from typing import get_args

from baton.core.request import Finish
from baton_scheduler.account import Account
from baton_scheduler.classes import DEFAULT_TENANT, Endpoint, Length
from baton_scheduler.errors import RefusalCause
from baton_scheduler.metrics import buckets
from baton_scheduler.metrics.series import Count, Histogram, Labels, Page
from baton_scheduler.policy.workers import DEFAULT_POOL
from baton_scheduler.validation import ServedModel

CALLER = ("model_name", "endpoint", "tenant")
ROUTED = (*CALLER, "pool")
CLASS = (*ROUTED, "prompt_length", "output_length")

REJECTIONS: dict[RefusalCause, str] = {
    "requests": "max_num_queued_reqs",  # vLLM's name for it
    "tokens": "max_num_queued_tokens",
    "wait": "max_queue_wait",
    "deadline": "deadline",
    "displaced": "displaced",
    "rate": "rate_limit",
    "reading": "max_num_unread_reqs",
}

# Whose fault each outcome is.
FAULTS = {
    "invalid_request": "client",
    "context_length_exceeded": "client",
    "unknown_model": "client",
    "body_too_large": "client",
    "body_too_slow": "client",
    "too_much_unread": "client",
    "client_stalled": "client",
    "rate_limited": "client",
    "deadline_too_near": "client",
    "overloaded": "overload",
    "no_worker": "server",
    "shutting_down": "server",
    "attempts_exhausted": "server",
    "internal": "server",
}


class RequestMetrics:
    def __init__(self, page: Page) -> None:
        counter, histogram = page.counter, page.histogram
        self.successes = counter(
            "vllm:request_success_total", "Requests that ended without an error.", (*ROUTED, "finished_reason")
        )
        self.errors = counter(
            "baton:request_errors_total", "Requests that were refused or failed.", (*ROUTED, "reason", "fault")
        )
        self._rejections = counter(
            "vllm:admission_rejections_total", "Requests refused for overload.", (*ROUTED, "reason")
        )
        self._cancellations = counter(
            "baton:request_cancellations_total", "Requests whose client left or timed out.", (*ROUTED, "phase")
        )
        self.prompt_tokens = counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.", CALLER)
        self.output_tokens = counter("vllm:generation_tokens_total", "Output tokens.", CALLER)
        self._queries = counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in a cache.", CALLER)
        self._hits = counter("vllm:prefix_cache_hits_total", "Prompt tokens that nobody had to compute.", CALLER)
        # The bounds of these two depend on the model.
        self._prompts = histogram("vllm:request_prompt_tokens", "A finished request's prompt.", CALLER, ())
        self._outputs = histogram("vllm:request_generation_tokens", "A finished request's output.", CALLER, ())
        self.prepare_times = histogram(
            "baton:request_prepare_seconds", "From arrival to the queue, mostly tokenising.", CALLER, buckets.STEP_S
        )
        self._queue = histogram(
            "vllm:request_queue_time_seconds", "The wait until a worker began on the prompt.", CLASS, buckets.REQUEST_S
        )
        self._first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", CLASS, buckets.FIRST_TOKEN_S
        )
        self._gaps = histogram(
            "vllm:inter_token_latency_seconds", "Each gap between a choice's tokens.", CLASS, buckets.STEP_S
        )
        self._mean_gaps = histogram(
            "vllm:request_time_per_output_token_seconds", "A finished request's mean gap.", CLASS, buckets.STEP_S
        )
        self._whole = histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token.", CLASS, buckets.REQUEST_S
        )

    def start_at_zero(self, model: ServedModel, tenant: str, pools: Collection[str]) -> None:
        """Prometheus would not see the event that a series appears with."""
        lengths = buckets.lengths(model.max_model_len)
        for caller in product([model.name], get_args(Endpoint), [tenant]):
            for counter in self.prompt_tokens, self.output_tokens, self._queries, self._hits:
                counter.of(*caller)
            for histogram in self._prompts, self._outputs:
                histogram.series.setdefault(caller, Histogram(lengths))
            self.prepare_times.of(*caller)
            for pool in pools:
                self._start_endings(*caller, pool)
            if tenant == DEFAULT_TENANT:  # these are 4,000 lines, which is too much for each tenant and pool
                for histogram in self._queue, self._first_token, self._gaps, self._mean_gaps, self._whole:
                    for classes in product(get_args(Length), repeat=2):
                        histogram.of(*caller, DEFAULT_POOL, *classes)

    def _start_endings(self, *routed: str) -> None:
        for reason in "stop", "length", "abort":
            self.successes.of(*routed, reason)
        for outcome, fault in FAULTS.items():
            self.errors.of(*routed, outcome, fault)
        for phase in "queue", "prefill", "decode":
            self._cancellations.of(*routed, phase)
        for reason in REJECTIONS.values():
            self._rejections.of(*routed, reason)

    def queued(self, account: Account) -> None:
        assert account.queued_s is not None
        self.prepare_times.of(*_caller(account)).observe(account.queued_s - account.arrived_s)

    def prefilled(self, account: Account) -> None:
        assert account.queued_s is not None
        caller = _caller(account)
        self.prompt_tokens.of(*caller).value += account.usage.prompt_tokens
        self._queries.of(*caller).value += account.usage.prompt_tokens
        self._hits.of(*caller).value += account.usage.cached_tokens
        began_s = account.arrived_s + account.route.queue_ms / 1000
        self._queue.of(*_class(account)).observe(began_s - account.queued_s)

    def first_token(self, account: Account) -> tuple[Count, Histogram]:
        """The series for its tokens and their gaps, so that no token has to look them up."""
        assert account.ttft_s is not None
        self._first_token.of(*_class(account)).observe(account.ttft_s)
        return self.output_tokens.of(*_caller(account)), self._gaps.of(*_class(account))

    def ended(self, account: Account) -> None:
        routed = _routed(account)
        if account.outcome == "ok":
            self._finished(account)
        elif account.outcome == "cancelled":
            phase = "decode" if account.usage.output_tokens else "prefill" if account.route.attempts else "queue"
            self._cancellations.of(*routed, phase).value += 1
            self.successes.of(*routed, "abort").value += 1
        else:
            self.errors.of(*routed, account.outcome, FAULTS.get(account.outcome, "server")).value += 1
            if account.refusal:
                self._rejections.of(*routed, REJECTIONS[account.refusal]).value += 1

    def _finished(self, account: Account) -> None:
        assert account.request
        caller, usage = _caller(account), account.usage
        reason = "length" if Finish.LENGTH in account.finishes.values() else "stop"
        self.successes.of(*_routed(account), reason).value += 1
        if account.first_token_s is None or account.last_token_s is None:
            return  # it was resumed after its last token
        self._prompts.of(*caller).observe(usage.prompt_tokens)
        self._outputs.of(*caller).observe(usage.output_tokens)
        self._whole.of(*_class(account)).observe(account.last_token_s - account.arrived_s)
        if (gaps := usage.output_tokens / account.request.n - 1) >= 1:
            self._mean_gaps.of(*_class(account)).observe((account.last_token_s - account.first_token_s) / gaps)


def _caller(account: Account) -> Labels:
    return account.model, account.endpoint, account.route.tenant


def _routed(account: Account) -> Labels:
    return *_caller(account), account.route.pool


def _class(account: Account) -> Labels:
    return *_routed(account), *account.lengths
