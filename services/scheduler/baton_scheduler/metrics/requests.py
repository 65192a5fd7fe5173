"""The metrics of requests. No label's value comes from a caller."""

from itertools import product
from typing import get_args

from baton.core.request import Finish
from baton_scheduler.account import Account
from baton_scheduler.classes import DEFAULT_TENANT, Endpoint, Length
from baton_scheduler.metrics import buckets
from baton_scheduler.metrics.series import Count, Histogram, Labels, Page
from baton_scheduler.policy.workers import DEFAULT_POOL

CALLER = ("endpoint", "tenant")
CLASS = (*CALLER, "pool", "prompt_length", "output_length")

QUEUE_FULL = "max_num_queued_reqs"  # vLLM's name for it

# Whose fault each outcome is.
FAULTS = {
    "invalid_request": "client",
    "context_length_exceeded": "client",
    "unknown_model": "client",
    "body_too_large": "client",
    "body_too_slow": "client",
    "too_much_unread": "client",
    "overloaded": "overload",
    "no_worker": "server",
    "shutting_down": "server",
    "attempts_exhausted": "server",
    "internal": "server",
}


class RequestMetrics:
    def __init__(self, page: Page, max_model_len: int) -> None:
        counter, histogram, lengths = page.counter, page.histogram, buckets.lengths(max_model_len)
        self.successes = counter(
            "vllm:request_success_total", "Requests that ended without an error.", (*CALLER, "finished_reason")
        )
        self.errors = counter(
            "baton:request_errors_total", "Requests that were refused or failed.", (*CALLER, "reason", "fault")
        )
        self._rejections = counter(
            "vllm:admission_rejections_total", "Requests refused for overload.", (*CALLER, "reason")
        )
        self._cancellations = counter(
            "baton:request_cancellations_total", "Requests whose client left or timed out.", (*CALLER, "phase")
        )
        self.prompt_tokens = counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.", CALLER)
        self.output_tokens = counter("vllm:generation_tokens_total", "Output tokens.", CALLER)
        self._queries = counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in a cache.", CALLER)
        self._hits = counter("vllm:prefix_cache_hits_total", "Prompt tokens that nobody had to compute.", CALLER)
        self._prompts = histogram("vllm:request_prompt_tokens", "A finished request's prompt.", CALLER, lengths)
        self._outputs = histogram("vllm:request_generation_tokens", "A finished request's output.", CALLER, lengths)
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
        self.start_at_zero(DEFAULT_TENANT, DEFAULT_POOL)

    def start_at_zero(self, tenant: str, pool: str) -> None:
        """Prometheus would not see the event that a series appears with."""
        for caller in product(get_args(Endpoint), [tenant]):
            for reason in "stop", "length", "abort":
                self.successes.of(*caller, reason)
            for outcome, fault in FAULTS.items():
                self.errors.of(*caller, outcome, fault)
            for phase in "queue", "prefill", "decode":
                self._cancellations.of(*caller, phase)
            self._rejections.of(*caller, QUEUE_FULL)
            for counter in self.prompt_tokens, self.output_tokens, self._queries, self._hits:
                counter.of(*caller)
            for histogram in self._prompts, self._outputs, self.prepare_times:
                histogram.of(*caller)
            for histogram in self._queue, self._first_token, self._gaps, self._mean_gaps, self._whole:
                for lengths in product(get_args(Length), repeat=2):
                    histogram.of(*caller, pool, *lengths)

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
        caller = _caller(account)
        if account.outcome == "ok":
            self._finished(account)
        elif account.outcome == "cancelled":
            phase = "decode" if account.usage.output_tokens else "prefill" if account.route.attempts else "queue"
            self._cancellations.of(*caller, phase).value += 1
            self.successes.of(*caller, "abort").value += 1
        else:
            self.errors.of(*caller, account.outcome, FAULTS.get(account.outcome, "server")).value += 1
            if account.outcome == "overloaded":
                self._rejections.of(*caller, QUEUE_FULL).value += 1

    def _finished(self, account: Account) -> None:
        assert account.request
        assert account.first_token_s is not None
        assert account.last_token_s is not None
        caller, usage = _caller(account), account.usage
        self.successes.of(*caller, "length" if Finish.LENGTH in account.finishes.values() else "stop").value += 1
        self._prompts.of(*caller).observe(usage.prompt_tokens)
        self._outputs.of(*caller).observe(usage.output_tokens)
        self._whole.of(*_class(account)).observe(account.last_token_s - account.arrived_s)
        if (gaps := usage.output_tokens / account.request.n - 1) >= 1:
            self._mean_gaps.of(*_class(account)).observe((account.last_token_s - account.first_token_s) / gaps)


def _caller(account: Account) -> Labels:
    return account.endpoint, account.tenant


def _class(account: Account) -> Labels:
    return *_caller(account), account.pool, *account.lengths
