"""The queue's bounds and order."""

from dataclasses import dataclass
from typing import Literal

from baton.settings import SchedulerSettings

Policy = Literal["fcfs", "priority", "shortest", "deadline"]

AGED_S = 5.0


@dataclass(frozen=True, slots=True)
class QueueRules:
    max_requests: int = SchedulerSettings.max_queued_requests
    max_tokens: int = SchedulerSettings.max_queued_tokens  # of prompts
    max_wait_s: float = SchedulerSettings.max_queue_wait_ms / 1000
    policy: Policy = SchedulerSettings.scheduling_policy
    short_share: float = SchedulerSettings.short_request_share
    short_tokens: int = SchedulerSettings.short_request_tokens
    worker_wait_s: float = SchedulerSettings.worker_wait

    @classmethod
    def of(cls, settings: SchedulerSettings) -> "QueueRules":
        return cls(
            settings.max_queued_requests,
            settings.max_queued_tokens,
            settings.max_queue_wait_ms / 1000,
            settings.scheduling_policy,
            settings.short_request_share,
            settings.short_request_tokens,
            settings.worker_wait,
        )

    @property
    def aged_s(self) -> float:
        """The wait after which a request gets turns that the policy would not give it."""
        return min(AGED_S, self.max_wait_s / 2)
