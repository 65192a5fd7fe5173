"""All that the dispatcher knows of workers: who is there, where a request goes, and what it will cost."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from baton.core.cost import TYPICAL_CPU, Shape, StepCost
from baton_scheduler.policy.links import Links, Pair, Verdict
from baton_scheduler.policy.placement import Need, Site, Wait, choose
from baton_scheduler.policy.progress import Placement
from baton_scheduler.policy.workers import Role, Worker, WorkerState, why_unpaired

Mode = Literal["auto", "split", "colocate"]


class Targets(NamedTuple):
    """None: unset."""

    ttft_s: float | None = None
    itl_s: float | None = None


class Tuning(NamedTuple):
    worker: Worker
    role: Role
    step_target_s: float | None
    role_changed: bool


class Fleet:
    def __init__(self, placement: Mode, targets: Targets = Targets()) -> None:  # noqa: B008
        self.placement = placement
        self.workers: list[Worker] = []
        self.usable: list[Worker] = []  # for new requests, now or once a link is checked
        self.links = Links()
        self._split = placement == "split"
        self._staying: list[Worker] = []  # not draining
        self._used_share = 1.0

    @property
    def largest(self) -> Worker | None:
        """The worker that can take the longest new request to its end."""
        decoders = (worker for worker in self.usable if worker.role == "decode" or not self._split)
        return max(decoders, key=lambda worker: worker.capacity, default=None)

    @property
    def serving(self) -> bool:
        return any(self.state_of(worker) == "ready" for worker in self.usable)

    def state_of(self, worker: Worker) -> WorkerState:
        if worker.draining:
            return "draining"
        if worker.linked or not self._split:
            return "ready"
        if worker.unchecked:
            return "checking"
        return "ready" if worker.unreachable and worker.role == "decode" else "unpaired"

    def why_no_worker(self) -> str:
        return why_unpaired(self.workers)

    def join(self, worker: Worker) -> None:
        self.workers.append(worker)
        if self._split:
            self.links.add(worker)
        self._find_usable()

    def link_checked(self, reader: Worker, verdict: Verdict, now_s: float) -> Pair | None:
        return self.links.checked(reader, verdict, now_s)

    def drain(self, worker: Worker) -> None:
        worker.draining = True
        self.links.retire(worker)
        self._find_usable()

    def leave(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self.links.remove(worker)
        self._find_usable()

    def arrived(self, need: Need, now_s: float) -> None:
        pass

    def finished(self, emitted: int, max_tokens: int) -> None:
        self._used_share += (emitted / max_tokens - self._used_share) / 64

    def choose(self, need: Need, now_s: float) -> Site | Wait:
        return choose(need, self._staying, split=self._split)

    def can_hold(self, need: Need) -> bool:
        return choose(need, self._staying, split=self._split) is not Wait.FOREVER

    def cost_s(self, need: Need) -> float:
        cost, tokens = self._cost, need.tokens_left * need.choices * self._used_share
        return self.first_token_s(need) + tokens * (cost.step_s(Shape(32, 0, 32 * need.known_tokens)) / 32)

    def first_token_s(self, need: Need) -> float:
        return self._cost.prefill_s(need.known_tokens, budget=need.known_tokens)

    def start_in_s(self, ahead_s: float) -> float:
        return ahead_s / len(self._staying) if self._staying and self._staying[0].cost else 0.0

    def room_share(self) -> float:
        seats = sum(worker.max_num_seqs for worker in self._staying)
        return 1 - sum(worker.sequences for worker in self._staying) / seats if seats else 0.0

    def victims(self, need: Need, running: Iterable[Placement]) -> list[Placement]:
        return []

    def tune(self, now_s: float, *, queued: int) -> list[Tuning]:
        return []

    @property
    def _cost(self) -> StepCost:
        return (self._staying[0].cost if self._staying else None) or TYPICAL_CPU

    def _find_usable(self) -> None:
        self._staying = [worker for worker in self.workers if not worker.draining]
        self.usable = [w for w in self._staying if not self._split or w.linked or w.unchecked or w.unreachable]
