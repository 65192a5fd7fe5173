"""Which pairs of workers may hand KV over. None may until a pattern has been copied between their pools."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from baton_scheduler.policy.workers import Worker

FIRST_RETRY_S = 2.0  # doubles with each failure
LONGEST_RETRY_S = 60.0
MAX_FAILED_HAND_OFFS = 2  # in a row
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
    failed_hand_offs: int = 0  # since the last good one. A check that passes proves less.

    @property
    def in_use(self) -> bool:
        return self.prefill.role == "prefill" and self.decode.role == "decode"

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

    A pair has a direction. It is checked when its workers first have the roles for it, and its verdict is kept while
    they have others. A worker is in one check at a time, as two would share its bandwidth and both seem slow. Other
    pairs are checked meanwhile, so a fleet needs about as many rounds as its larger side has workers.
    """

    def __init__(self) -> None:
        self._pairs: dict[Worker, dict[Worker, Pair]] = {}  # under the worker that reads, by source
        self._due: dict[Worker, list[Pair]] = {}  # under the worker that reads
        self._running: dict[Worker, Pair] = {}  # under both
        self._retry_at_s: dict[Pair, float] = {}
        self._overview: Overview | None = None  # until something changes

    @property
    def overview(self) -> Overview:
        """Of the pairs that the present roles use."""
        if self._overview is None:
            pairs = [pair for its in self._pairs.values() for pair in its.values() if pair.in_use]
            self._overview = Overview(Counter(p.state for p in pairs), heapq.nsmallest(MAX_SHOWN, pairs, key=_merit))
        return self._overview

    @property
    def next_retry_s(self) -> float | None:
        """When `start_checks` is to be called even if nothing happens."""
        return min(self._retry_at_s.values(), default=None)

    def copy_s(self, source: Worker, reader: Worker, size_bytes: float) -> float:
        """Over a link that has passed its check."""
        verdict = self._pairs[reader][source].verdict
        return size_bytes / (verdict.gb_per_s * 1e9) if verdict and verdict.gb_per_s else 0.0

    def add(self, worker: Worker) -> None:
        """Also for a worker whose role has just changed."""
        self._pairs.setdefault(worker, {})
        self._unpair(worker)
        for other in self._pairs:
            if other.role != worker.role and other.link == worker.link:
                source, reader = (worker, other) if worker.role == "prefill" else (other, worker)
                pair = self._pairs[reader].setdefault(source, Pair(source, reader))
                _file(pair)
                if pair.state in ("unchecked", "failed") and self._running.get(reader) is not pair:
                    self._due.setdefault(reader, []).append(pair)

    def retire(self, worker: Worker) -> None:
        """Forgets its pairs. A check that is under way keeps both workers busy until it is answered."""
        if worker in self._pairs:
            self._unpair(worker)
            del self._pairs[worker]
            self._due.pop(worker, None)
            for sources in self._pairs.values():
                sources.pop(worker, None)

    def remove(self, worker: Worker) -> None:
        self.retire(worker)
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
        self._judge(pair, verdict, now_s)
        return pair

    def handed_off(self, source: Worker, reader: Worker) -> None:
        if pair := self._working(source, reader):
            pair.failed_hand_offs, pair.retry_in_s = 0, 0.0

    def hand_off_failed(self, source: Worker, reader: Worker, reason: str, now_s: float) -> Pair | None:
        """The pair, if this takes it out of use until it passes another check."""
        if not (pair := self._working(source, reader)):
            return None
        pair.failed_hand_offs += 1
        if pair.failed_hand_offs < MAX_FAILED_HAND_OFFS:
            return None
        self._judge(pair, Verdict(failure=f"{pair.failed_hand_offs} hand-offs in a row failed, last: {reason}"), now_s)
        return pair

    def _working(self, source: Worker, reader: Worker) -> Pair | None:
        pair = self._pairs.get(reader, {}).get(source)
        return pair if pair and pair.state in ("ok", "slow") else None

    def _judge(self, pair: Pair, verdict: Verdict, now_s: float) -> None:
        pair.verdict, self._overview = verdict, None
        if pair.in_use:
            _file(pair)
            if verdict.failure:
                pair.retry_in_s = min(max(2 * pair.retry_in_s, FIRST_RETRY_S), LONGEST_RETRY_S)
                self._retry_at_s[pair] = now_s + pair.retry_in_s

    def _unpair(self, worker: Worker) -> None:
        self._overview = None
        for other in worker.linked | worker.unchecked | worker.unreachable:
            _part(worker, other)
            for pair in self._pairs[worker].get(other), self._pairs[other].get(worker):
                if pair:
                    self._retry_at_s.pop(pair, None)
                    if pair in (due := self._due.get(pair.decode, [])):
                        due.remove(pair)

    def _finish(self, reader: Worker) -> Pair | None:
        pair = self._running.get(reader)
        if pair is None or pair.decode is not reader:
            return None
        del self._running[pair.prefill], self._running[reader]
        return pair


def _merit(pair: Pair) -> tuple[int, float]:
    return get_args(PairState).index(pair.state), pair.verdict.gb_per_s if pair.verdict else 0


def _file(pair: Pair) -> None:
    _part(pair.prefill, pair.decode)
    for one, other in (pair.prefill, pair.decode), (pair.decode, pair.prefill):
        {"unchecked": one.unchecked, "failed": one.unreachable}.get(pair.state, one.linked).add(other)


def _part(worker: Worker, partner: Worker) -> None:
    for one, other in (worker, partner), (partner, worker):
        for partners in one.linked, one.unchecked, one.unreachable:
            partners.discard(other)
