"""The queue, the requests and the workers. Events change them, and `decide` says what is to be done about it."""

from bisect import bisect_left, insort
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from baton.core.request import Attempt, Rank, Record
from baton_scheduler.errors import AttemptsExhausted, NoWorker, Overloaded, RequestError
from baton_scheduler.policy.links import Links, Pair, Verdict
from baton_scheduler.policy.placement import Site, Wait, choose
from baton_scheduler.policy.progress import MAX_FAILURES, Placement, Progress
from baton_scheduler.policy.workers import Worker, WorkerState, why_unpaired

LOOKAHEAD = 32  # how many prompts that wait for a prefill worker a shorter one may pass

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
    starts: list[Start]
    ends: list[End]


class Dispatcher:
    """Every submitted request gets exactly one End, unless it is abandoned first.

    Its driver must also have the checks run that `links.start_checks` asks for, or nothing is handed off.
    """

    def __init__(self, *, split: bool, max_queued: int) -> None:
        self.workers: list[Worker] = []
        self.usable: list[Worker] = []  # for new requests, now or once a link is checked
        self.links = Links()
        self.max_queued = max_queued
        self._split = split
        self._staying: list[Worker] = []  # not draining
        self._requests: dict[str, Progress] = {}
        self._queue: list[tuple[Rank, str]] = []  # sorted; the requests that have waiting choices
        self._next = Decision([], [], [], [])

    @property
    def queued(self) -> int:
        return len(self._queue)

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

    # From clients.

    def check_queue(self, count: int = 1) -> None:
        """Raises Overloaded unless so many more requests may wait."""
        if self.queued + count > self.max_queued:
            state = f"{self.queued} requests are waiting, and --max-queued-requests is {self.max_queued}"
            raise Overloaded(f"{state}; try again later")

    def submit(self, record: Record, block_size: int) -> None:
        """`block_size` is that of the record's hashes."""
        if not self.usable:
            raise NoWorker(why_unpaired(self.workers))
        self.check_queue()
        self._requests[record.attempt.request_id] = request = Progress(record, block_size)
        self._enqueue(request)

    def abandon(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            self._dequeue(request)
            for placement in list(request.placements.values()):
                placement.prefilled = True  # nobody is left to wait for the report
                self._withdraw(request, placement, tuple(placement.choices))

    def stop(self, attempt: Attempt, choice: int) -> None:
        """Ends a choice with the token that was just accepted, which its worker does not know to be the last."""
        request = self._requests[attempt.request_id]
        self._withdraw(request, request.placements[attempt.number], (choice,))
        self._end_if_over(request)

    # From workers.

    def join(self, worker: Worker) -> None:
        self.workers.append(worker)
        if self._split:
            self.links.add(worker)
        self._find_usable()

    def link_checked(self, decode: Worker, verdict: Verdict, now_s: float) -> Pair | None:
        """The answer to the check that the worker was last ordered to make."""
        return self.links.checked(decode, verdict, now_s)

    def drain(self, worker: Worker) -> None:
        """It keeps the work that it has, and gets no more."""
        worker.draining = True
        self.links.retire(worker)
        self._find_usable()
        self._fail_stranded(f"{worker.id} is draining")

    def leave(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self.links.remove(worker)
        self._find_usable()
        how = "has stopped" if worker.draining else "was lost"
        for request in list(self._requests.values()):
            for placement in list(request.placements.values()):
                self._take_back(worker, placement.attempt, (), "worker_lost", f"the worker {how}")
        self._fail_stranded(f"{worker.id} {how}")

    def prefilled(self, worker: Worker, attempt: Attempt) -> bool:
        """Whether the report is about a current attempt, here and in `handed_off`."""
        request, placement = self._find(attempt)
        if request is None or placement is None or worker is not placement.prefill:
            return False
        placement.note_prefilled()
        request.end(placement, ())
        self._end_if_over(request)
        return True

    def handed_off(self, worker: Worker, attempt: Attempt) -> bool:
        _, placement = self._find(attempt)
        if placement is None or worker is not placement.decode:
            return False
        placement.note_decoding()
        return True

    def token(self, worker: Worker, attempt: Attempt, choice: int, position: int, token_id: int, last: bool) -> bool:
        """Whether this is the choice's next token. Duplicates and those of old attempts are not."""
        request, placement = self._find(attempt)
        if request is None or placement is None or choice not in placement.choices:
            return False
        emitted = request.emitted[choice]
        if position != len(emitted):
            if position > len(emitted):
                self._retry(request, placement, (choice,), "failed", f"{worker.id}: a token was skipped")
            return False
        emitted.append(token_id)
        if last:
            if worker is placement.decode:
                request.end(placement, (choice,))
            else:
                self._withdraw(request, placement, (choice,))
            self._end_if_over(request)
        return True

    def returned(
        self, worker: Worker, attempt: Attempt, choices: Sequence[int], *, preempted: bool, reason: str
    ) -> None:
        """No `choices` means all."""
        self._take_back(worker, attempt, choices, "preempted" if preempted else "failed", reason)

    def is_current(self, attempt: Attempt) -> bool:
        return self._find(attempt)[1] is not None

    def decide(self) -> Decision:
        passed = 0
        while passed < min(self.queued, LOOKAHEAD):
            request = self._requests[request_id := self._queue[passed][1]]
            need = request.next_need()
            site = choose(need, self._staying, split=self._split)
            if isinstance(site, Site):
                self._next.starts.append(Start(request.place(need, site), site))
                if not request.waiting:
                    del self._queue[passed]
            elif site is Wait.FOREVER:
                self._fail(request_id, NoWorker("the workers that could hold this request have left"))
            elif site is Wait.FOR_PREFILL:
                passed += 1
            else:
                break
        decision, self._next = self._next, Decision([], [], [], [])
        return decision

    def _find(self, attempt: Attempt) -> tuple[Progress | None, Placement | None]:
        request = self._requests.get(attempt.request_id)
        return request, None if request is None else request.placements.get(attempt.number)

    def _find_usable(self) -> None:
        self._staying = [worker for worker in self.workers if not worker.draining]
        self.usable = [w for w in self._staying if not self._split or w.linked or w.unchecked or w.unreachable]

    def _fail_stranded(self, why: str) -> None:
        for _, request_id in list(self._queue):
            if choose(self._requests[request_id].next_need(), self._staying, split=self._split) is Wait.FOREVER:
                self._fail(request_id, NoWorker(f"{why}, and no other worker can take this request"))

    def _take_back(self, worker: Worker, attempt: Attempt, choices: Sequence[int], cause: Cause, reason: str) -> None:
        request, placement = self._find(attempt)
        if request is None or placement is None:
            return
        if worker is placement.prefill and placement.decoding and worker is not placement.decode:
            self.prefilled(worker, attempt)  # its part is done, and its report will not come later than this
        elif worker is placement.prefill or worker is placement.decode:
            # The decode worker may be the first to notice that its source has run out of time to drain.
            if cause != "preempted" and (worker.draining or (placement.prefill.draining and not placement.decoding)):
                cause = "drained"
            if running := placement.choices.intersection(choices or placement.choices):
                self._retry(request, placement, running, cause, f"{worker.id}: {reason}")

    def _withdraw(self, request: Progress, placement: Placement, choices: Collection[int]) -> None:
        """Takes choices from workers that may still be running them, or holding blocks for them."""
        named = () if len(choices) == len(placement.choices) else tuple(sorted(choices))
        for worker in dict.fromkeys((placement.decode, placement.prefill)):
            if worker in self.workers:
                self._next.cancels.append(Cancel(worker, placement.attempt, named))
        request.end(placement, choices)

    def _retry(self, request: Progress, placement: Placement, choices: Collection[int], cause: Cause, why: str) -> None:
        self._withdraw(request, placement, choices)
        if not request.waiting:
            self._enqueue(request)
        request.wait_again(choices, failed=cause in ("worker_lost", "failed"))
        self._next.retries.append(Retry(placement.attempt, why, cause))
        if request.exhausted:
            error = AttemptsExhausted(f"the request failed {MAX_FAILURES} times, last on {why}")
            self._fail(placement.attempt.request_id, error)

    def _fail(self, request_id: str, error: RequestError) -> None:
        self.abandon(request_id)
        self._next.ends.append(End(request_id, error))

    def _end_if_over(self, request: Progress) -> None:
        if request.over:
            del self._requests[request.record.attempt.request_id]
            self._next.ends.append(End(request.record.attempt.request_id, None))

    def _enqueue(self, request: Progress) -> None:
        insort(self._queue, (request.record.rank, request.record.attempt.request_id))

    def _dequeue(self, request: Progress) -> None:
        if request.waiting:
            del self._queue[bisect_left(self._queue, (request.record.rank, request.record.attempt.request_id))]
