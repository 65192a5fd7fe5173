"""Which pairs of workers may hand KV over. None may until a pattern has been copied between their pools."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from baton_scheduler.policy.workers import Worker

FIRST_RETRY_S = 2.0  # doubles with each failure
LONGEST_RETRY_S = 60.0
MAX_SHOWN = 256  # the number of pairs grows with the square of the fleet's size

PairState = Literal["failed", "slow", "unchecked", "ok"]  # the worst first


class Verdict(NamedTuple):
    """What a check found."""

    gb_per_s: float = 0.0
    plain_copy_gb_per_s: float = 0.0  # 0: there is none to compare with
    failure: str = ""
    slow_cause: str = ""


@dataclass(eq=False, slots=True)
class Pair:
    prefill: Worker
    decode: Worker
    verdict: Verdict | None = None
    retry_in_s: float = 0.0  # after its last failure

    @property
    def state(self) -> PairState:
        if self.verdict is None:
            return "unchecked"
        return "failed" if self.verdict.failure else "slow" if self.verdict.slow_cause else "ok"


class Overview(NamedTuple):
    counts: Counter[PairState]
    worst: list[Pair]


class Links:
    """Orders the checks, and keeps each worker's `linked`, `unchecked` and `unreachable` up to date.

    A worker is in one check at a time, as two would share its bandwidth and both seem slow. Other pairs are checked
    meanwhile, so a fleet needs about as many rounds as its larger side has workers.
    """

    def __init__(self) -> None:
        self._pairs: dict[Worker, dict[Worker, Pair]] = {}  # under both of its workers
        self._due: dict[Worker, list[Pair]] = {}  # under the decode worker
        self._running: dict[Worker, Pair] = {}  # under both
        self._retry_at_s: dict[Pair, float] = {}
        self._overview: Overview | None = None  # until something changes

    @property
    def overview(self) -> Overview:
        if self._overview is None:
            pairs = [pair for one, its in self._pairs.items() if one.role == "decode" for pair in its.values()]
            self._overview = Overview(Counter(p.state for p in pairs), heapq.nsmallest(MAX_SHOWN, pairs, key=_merit))
        return self._overview

    @property
    def next_retry_s(self) -> float | None:
        """When `start_checks` is to be called even if nothing happens."""
        return min(self._retry_at_s.values(), default=None)

    def add(self, worker: Worker) -> None:
        partners = [other for other in self._pairs if other.role != worker.role and other.link == worker.link]
        self._pairs[worker], self._overview = {}, None
        for other in partners:
            pair = Pair(worker, other) if worker.role == "prefill" else Pair(other, worker)
            self._pairs[worker][other] = self._pairs[other][worker] = pair
            self._due.setdefault(pair.decode, []).append(pair)
            worker.unchecked.add(other)
            other.unchecked.add(worker)

    def retire(self, worker: Worker) -> None:
        """Forgets its pairs. A check that is under way keeps both workers busy until it is answered."""
        for other, pair in self._pairs.pop(worker, {}).items():
            del self._pairs[other][worker]
            self._retry_at_s.pop(pair, None)
            if pair in (due := self._due.get(pair.decode, [])):
                due.remove(pair)
            _part(worker, other)
        self._due.pop(worker, None)
        self._overview = None

    def remove(self, worker: Worker) -> None:
        self.retire(worker)
        if worker.role == "decode":
            self._finish(worker)  # no answer will come

    def start_checks(self, now_s: float) -> list[Pair]:
        """The pairs whose decode worker is to be ordered to check them now."""
        for pair in [pair for pair, at_s in self._retry_at_s.items() if at_s <= now_s]:
            del self._retry_at_s[pair]
            self._due.setdefault(pair.decode, []).append(pair)
        started = []
        # Workers with the fewest links go first, so that all can work soon.
        idle = [decode for decode, due in self._due.items() if due and decode not in self._running]
        for decode in sorted(idle, key=lambda decode: len(decode.linked)):
            if free := [pair for pair in self._due[decode] if pair.prefill not in self._running]:
                pair = min(free, key=lambda pair: (pair.retry_in_s, len(pair.prefill.linked)))
                self._due[decode].remove(pair)
                self._running[pair.prefill] = self._running[decode] = pair
                started.append(pair)
        return started

    def under_way(self, worker: Worker) -> Pair | None:
        return self._running.get(worker)

    def checked(self, decode: Worker, verdict: Verdict, now_s: float) -> Pair | None:
        """The pair that the verdict is about, unless one of its workers has gone."""
        pair = self._finish(decode)
        if pair is None or pair.prefill not in self._pairs.get(decode, {}):
            return None
        pair.verdict, self._overview = verdict, None
        _part(pair.prefill, decode)
        for one, other in (pair.prefill, decode), (decode, pair.prefill):
            (one.unreachable if verdict.failure else one.linked).add(other)
        if verdict.failure:
            pair.retry_in_s = min(max(2 * pair.retry_in_s, FIRST_RETRY_S), LONGEST_RETRY_S)
            self._retry_at_s[pair] = now_s + pair.retry_in_s
        return pair

    def _finish(self, decode: Worker) -> Pair | None:
        if pair := self._running.pop(decode, None):
            del self._running[pair.prefill]
        return pair


def _merit(pair: Pair) -> tuple[int, float]:
    return get_args(PairState).index(pair.state), pair.verdict.gb_per_s if pair.verdict else 0


def _part(worker: Worker, partner: Worker) -> None:
    for one, other in (worker, partner), (partner, worker):
        for partners in one.linked, one.unchecked, one.unreachable:
            partners.discard(other)
