"""What a worker's load means in seconds, for a prompt or a stream that would join it."""

from math import exp, inf

from baton_scheduler.policy.room import streams_s
from baton_scheduler.policy.targets import Targets
from baton_scheduler.policy.workers import Worker

BUSY_MEMORY_S = 2.0
MOST_BUSY = 0.95
LEAST_SHARE = 0.05
SAMPLE_PROMPT_TOKENS = 512


class Outlook:
    """Worked out when the worker's load changes, so that comparing hundreds of workers is mere arithmetic."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.changes = -1  # the worker's count of them, when this was worked out
        self.at_s = -inf
        self.streams_s = 0.0  # a step of its streams alone
        self.step_target_s = 0.0
        self.sample_prompt_s = 0.0  # for comparing workers' speeds
        self.share = 1.0  # of its time that prompts can have
        self.window_s = 0.0  # so much prompt work keeps its next step full
        self.free_at_s = -inf  # when its prompts should be done
        self.brief_s = 0.0  # the work of the prompts that are within the window
        self.shortest_long_s = inf  # and of the shortest of the others
        self.busy = 0.0  # the share of the recent past that it was given prompts for
        self.stream_price_s = 0.0  # for each token of a new stream: its own gap, and what it adds to the others'
        self._total_s = self._progress_s = self._most_progress_s = self._given_s = self._done_s = 0.0

    def backlog_s(self, now_s: float) -> float:
        """Prompt work. Only a prompt's end is reported, so the progress before that is taken from the clock."""
        if not self._total_s:
            return 0.0
        return self._total_s - min(self._progress_s + (now_s - self.at_s) * self.share, self._most_progress_s)

    def refresh(self, targets: Targets, now_s: float) -> None:
        worker = self.worker
        prices, prompts_s = worker.prices, [prompt.seconds for prompt in worker.prompts.values()]
        self._follow_prompts(prompts_s, now_s)
        self.changes, self.at_s, worker.peak_growth_tokens = worker.changes, now_s, None
        self.streams_s, self.sample_prompt_s = streams_s(worker), prices.chunk_s(0, SAMPLE_PROMPT_TOKENS)
        self.step_target_s = targets.step_s(worker, self.streams_s)
        prompt_s = worker.max_num_batched_tokens * prices.prompt_token_s
        if worker.lasting:
            prompt_s = min(prompt_s, self.step_target_s - self.streams_s)
        prompt_s = max(prompt_s, LEAST_SHARE * self.streams_s)
        self.share = prompt_s / (prompt_s + self.streams_s)
        self.window_s = min(prompt_s * (2 if worker.lasting else 1), (targets.ttft_s or inf) / 4)
        self.free_at_s = now_s + self.backlog_s(now_s) / self.share
        self.brief_s = sum(seconds for seconds in prompts_s if seconds <= self.window_s)
        self.shortest_long_s = min((seconds for seconds in prompts_s if seconds > self.window_s), default=inf)
        self.stream_price_s = (2 * self.streams_s - prices.base_s) / (1 - min(self.busy, MOST_BUSY))

    def _follow_prompts(self, prompts_s: list[float], now_s: float) -> None:
        given_s, total_s = self.worker.prompts_given_s, sum(prompts_s)
        progress_s = self._total_s - self.backlog_s(now_s)
        self._progress_s = max(progress_s - (given_s - total_s - self._done_s), 0.0)
        self._most_progress_s = 0.9 * max(prompts_s, default=0.0)
        self.busy = self.busy * exp((self.at_s - now_s) / BUSY_MEMORY_S) + (given_s - self._given_s) / BUSY_MEMORY_S
        self._total_s, self._given_s, self._done_s = total_s, given_s, given_s - total_s
