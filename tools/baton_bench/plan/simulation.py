"""Runs a workload on a simulated fleet. It knows the dispatcher by the calls that the real coordinator makes."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from baton.core.events import Ended, News, Prefilled, Returned
from baton.core.request import Attempt, Rank, Record, Sampling
from baton_bench.outcome import Ending, Outcome
from baton_bench.plan.clients import Call, Callers
from baton_bench.plan.clock import Clock
from baton_bench.plan.coasting import TOKEN_ID, Streamed
from baton_bench.plan.engine import Host
from baton_bench.plan.hardware import Hardware, WorkerSetup, learned_cost
from baton_bench.plan.services import Services, Transfer
from baton_bench.work.prompts import block_names
from baton_bench.work.request import Request, Workload
from baton_scheduler.errors import Overloaded, RequestError
from baton_scheduler.policy.decision import Start
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.links import Verdict
from baton_scheduler.policy.workers import Link, Role, Worker

LINK_CHECK_S = 0.1

Watch = Callable[[Outcome], bool]  # sees each outcome, and says whether the run is to stop


class RoleChange(NamedTuple):
    at_s: float
    worker_id: str
    role: Role


class Simulation:
    """The twin of `Coordinator`. Reports reach it at once; `Hardware.front_s` stands for their way to the client."""

    def __init__(
        self, dispatcher: Dispatcher, hardware: Hardware, setups: Sequence[WorkerSetup], *, coasts: bool = True
    ) -> None:
        """With `coasts`, the dispatcher hears of the tokens of steady decode up to a block late, in runs."""
        self.clock = Clock()
        self.fleet: dict[Worker, Services] = {}
        self._dispatcher, self._hardware = dispatcher, hardware
        self._block_size = setups[0].block_size
        self._last_tokens: dict[str, int] = {}
        self._host = Host(self.clock, hardware, self._last_tokens, coasts=coasts)
        self._arrivals = count()
        self._calls: dict[str, Call] = {}
        self._callers = Callers(self.clock, (), None, self._send)
        self._watch: Watch | None = None
        self._stopped = False
        self.role_changes: list[RoleChange] = []
        for setup in setups:
            self._join(setup)
        self._check_links()
        self.clock.run()

    def run(self, workload: Workload, watch: Watch | None = None) -> list[Outcome]:
        """The outcomes in the order of their ends: one for each request, unless `watch` stops the run."""
        collecting = gc.isenabled()
        gc.disable()  # it would spend a third of the time on pools that hold no garbage
        try:
            self._serve(workload.warm_up, None, None)
            return self._serve(workload.requests(), workload.concurrency, watch)
        finally:
            if collecting:
                gc.enable()

    # From workers.

    def report(self, worker: Worker, news: News, returned: Sequence[Returned]) -> None:
        dispatcher, calls, now_s = self._dispatcher, self._calls, self.clock.now_s
        # Only an end makes room, and deciding is the dearest part of a run with a queue.
        decisive = any(isinstance(event, Prefilled | Ended) for event in news.events) if news.events else False
        for event in news.events:
            if isinstance(event, Prefilled) and dispatcher.prefilled(worker, event.attempt):
                call = calls[event.attempt.request_id]
                call.cached_tokens = event.cached_tokens if call.cached_tokens is None else call.cached_tokens
        for attempt, choice, position, _, finish in news.tokens:
            if dispatcher.token(worker, attempt, choice, position, TOKEN_ID, finish is not None):
                call = calls[attempt.request_id]
                call.token_times_s.append(now_s)
                if finish:
                    decisive = True
                elif position + 1 == call.request.cancel_after_tokens:
                    self.clock.after(0, partial(self._leave, attempt.request_id))
        for back in returned:
            dispatcher.returned(worker, back.attempt, back.choices, preempted=back.preempted, reason=back.reason)
        worker.cached.difference_update(news.evicted_hashes)
        worker.cached.update(news.cached_hashes)
        worker.running, worker.kv_blocks_held = news.running, news.blocks_held
        if decisive:
            self._carry_out()

    def stream(self, worker: Worker, streamed: Streamed, times_s: Sequence[float]) -> None:
        token, (attempt, choice, first, _) = self._dispatcher.token, streamed
        for position in range(first, first + len(times_s)):
            if not token(worker, attempt, choice, position, TOKEN_ID, False):
                return
        if call := self._calls.get(attempt.request_id):
            call.token_times_s += times_s

    def handed_off(self, worker: Worker, attempt: Attempt, handoff_s: float) -> None:
        if self._dispatcher.handed_off(worker, attempt):
            self._calls[attempt.request_id].handoff_s = handoff_s
        self._carry_out()

    def returned(self, worker: Worker, returned: Returned) -> None:
        attempt, choices, preempted, reason = returned
        self._dispatcher.returned(worker, attempt, choices, preempted=preempted, reason=reason)
        self._carry_out()

    def _join(self, setup: WorkerSetup) -> None:
        name = f"{setup.role}-{len(self.fleet)}"
        worker = Worker(
            id=name,
            boot_id=name,
            role=setup.role,
            link=Link(0, "simulated", "simulated", "simulated", setup.block_size, "simulated"),
            kv_blocks_total=setup.block_count,
            max_num_seqs=setup.max_num_seqs,
            max_num_batched_tokens=setup.max_num_batched_tokens,
            max_model_len=setup.max_model_len,
            block_bytes=setup.block_size * self._hardware.kv_token_bytes,
            device="cuda" if self._hardware.overlaps else "cpu",
            cost=learned_cost(self._hardware.steps),
        )
        self.fleet[worker] = Services(self._host, setup, worker, self)
        self._dispatcher.join(worker)

    def _check_links(self) -> None:
        for pair in self._dispatcher.links.start_checks(self.clock.now_s):
            self.clock.after(LINK_CHECK_S, partial(self._link_checked, pair.decode))

    def _link_checked(self, reader: Worker) -> None:
        verdict = Verdict(gb_per_s=self._hardware.link_bytes_per_s / 1e9)
        self._dispatcher.link_checked(reader, verdict, self.clock.now_s)
        self._check_links()
        self._carry_out()

    # From clients.

    def _serve(self, requests: Iterable[Request], concurrency: int | None, watch: Watch | None) -> list[Outcome]:
        self._callers, self._watch = Callers(self.clock, requests, concurrency, self._send), watch
        self.clock.run(until=lambda: self._stopped)
        if not (self._stopped or self._callers.finished):
            raise RuntimeError(f"{len(self._calls)} simulated requests wait for something that will never happen")
        return self._callers.outcomes

    def _send(self, call: Call) -> None:
        arrival = next(self._arrivals)
        self._calls[str(arrival)] = call
        if call.request.cancel_after_tokens is not None:
            self._last_tokens[str(arrival)] = call.request.cancel_after_tokens
        if call.request.cancel_after_s is not None:
            self.clock.after(call.request.cancel_after_s, partial(self._leave, str(arrival)))
        self.clock.after(self._hardware.front_s, partial(self._submit, arrival, call.request))

    def _submit(self, arrival: int, request: Request) -> None:
        if (request_id := str(arrival)) not in self._calls:
            return
        record = Record(
            attempt=Attempt(request_id, 0),
            rank=Rank(request.priority, arrival),
            prompt_ids=(arrival,) * request.prompt_tokens,  # only the blocks that follow the prompt are named by ids
            sampling=Sampling(),
            max_tokens=request.output_tokens,
            block_hashes=block_names(request.prompt, self._block_size),
        )
        try:
            self._dispatcher.submit(record, self._block_size, self.clock.now_s)
        except RequestError as error:
            self._fail(request_id, error)
        self._carry_out()

    def _leave(self, request_id: str) -> None:
        if request_id in self._calls:
            for services in self.fleet.values():
                services.engine.report_tokens()
            self._dispatcher.abandon(request_id)
            self._end(request_id, "cancelled")
            self._carry_out()

    def _fail(self, request_id: str, error: RequestError) -> None:
        self._end(request_id, "rejected" if isinstance(error, Overloaded) else "failed", str(error))

    def _end(self, request_id: str, ending: Ending, error: str = "") -> None:
        self._last_tokens.pop(request_id, None)
        outcome = self._callers.end(self._calls.pop(request_id), ending, error)
        if self._watch and self._watch(outcome):
            self._stopped = True

    # To workers.

    def _carry_out(self) -> None:
        self._dispatcher.look_again()
        decision, message_s = self._dispatcher.decide(self.clock.now_s), self._hardware.message_s
        for tuning in decision.tunings:
            self.clock.after(message_s, partial(self.fleet[tuning.worker].tune, tuning))
            if tuning.role_changed:
                self.role_changes.append(RoleChange(self.clock.now_s, tuning.worker.id, tuning.role))
                self._check_links()
        for cancel in decision.cancels:
            self.clock.after(message_s, partial(self.fleet[cancel.worker].cancel, cancel.attempt, cancel.choices))
        for retry in decision.retries:
            if call := self._calls.get(retry.attempt.request_id):
                call.preemptions += retry.cause == "preempted"
        for start in decision.starts:
            self.clock.after(message_s, self._order(start))
        for end in decision.ends:
            if end.error:
                self._fail(end.request_id, end.error)
            else:
                self._end(end.request_id, "completed")

    def _order(self, start: Start) -> Callable[[], None]:
        call = self._calls[start.record.attempt.request_id]
        if call.queue_s is None:
            call.queue_s = max(self.clock.now_s - call.due_s - self._hardware.front_s, 0.0)
        prefill, decode = self.fleet[start.site.prefill], self.fleet[start.site.decode]
        if prefill is decode:
            return partial(decode.generate, start.record)
        return Transfer(self._host, start.record, prefill, decode).begin
