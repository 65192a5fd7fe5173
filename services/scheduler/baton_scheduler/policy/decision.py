"""What a dispatcher tells its driver to do."""

from typing import Literal, NamedTuple

from baton.core.request import Attempt, Record
from baton_scheduler.errors import RequestError
from baton_scheduler.policy.fleet import Tuning
from baton_scheduler.policy.placement import Site
from baton_scheduler.policy.workers import Worker

Cause = Literal["preempted", "worker_lost", "drained", "failed"]


class Cancel(NamedTuple):
    worker: Worker
    attempt: Attempt
    choices: tuple[int, ...]  # empty: all


class Start(NamedTuple):
    record: Record
    site: Site


class Retry(NamedTuple):
    attempt: Attempt  # whose choices wait again
    reason: str
    cause: Cause


class End(NamedTuple):
    request_id: str
    error: RequestError | None


class Decision(NamedTuple):
    """To be carried out in this order, so that a worker frees blocks before it is given more work."""

    cancels: list[Cancel]
    retries: list[Retry]
    tunings: list[Tuning]
    starts: list[Start]
    ends: list[End]
