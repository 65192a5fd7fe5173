"""Sends a workload to a server, and gives what became of each request.

async with connect("grpc://127.0.0.1:50051") as client:
    driver = Driver(client, await find_prompter(client))
    await driver.warm_up(workload)
    scorecard = score(await driver.run(workload), Targets(ttft_ms=500, itl_ms=50))
"""

import asyncio
import random
from dataclasses import dataclass
from itertools import islice
from time import monotonic

from baton_bench.clients.interface import Call, CallError, Client
from baton_bench.clients.reception import Reception, Route
from baton_bench.outcome import Ending, Outcome
from baton_bench.prompting import Prompter
from baton_bench.work.request import Request, WorkError, Workload

_WARM_UP_OUTPUT_TOKENS = 8
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 8.0


def fresh_salt() -> int:
    return random.getrandbits(31)


@dataclass(frozen=True)
class Driver:
    client: Client
    prompter: Prompter
    max_retries: int = 0
    timeout_s: float = 600.0  # for a request, retries included

    async def warm_up(self, workload: Workload, count: int = 2) -> None:
        """Sends the work's first requests, cut short and with prompts that will not come again."""
        firsts = islice(workload.requests(), count)
        requests = [Request(0, first.prompt, min(first.output_tokens, _WARM_UP_OUTPUT_TOKENS)) for first in firsts]
        await self._send_unmeasured(requests, fresh_salt())

    async def fill_cache(self, workload: Workload, salt: int) -> None:
        """Sends the prefixes that the work wants cached before a run with this salt."""
        await self._send_unmeasured(list(workload.warm_up), salt)

    async def run(self, workload: Workload) -> list[Outcome]:
        """One pass with fresh prompts. The outcomes are in the order of the requests' ends."""
        salt = fresh_salt()
        await self.fill_cache(workload, salt)
        run = Run(self, workload, salt)
        await run.finish()
        return run.outcomes

    async def _send_unmeasured(self, requests: list[Request], salt: int) -> None:
        await Run(self, Workload("warm-up", lambda: iter(requests), len(requests), 0, 0), salt).finish()


class Run:
    """One pass over a workload. It may be watched while it goes on, and keeps its outcomes if it is cancelled."""

    def __init__(self, driver: Driver, workload: Workload, salt: int) -> None:
        self._driver, self.workload, self._salt = driver, workload, salt
        self._freed_at: asyncio.Queue[float] = asyncio.Queue()  # when each free place of a fixed concurrency came free
        self._began = 0.0
        self.sent = 0
        self.outcomes: list[Outcome] = []

    @property
    def is_closed_loop(self) -> bool:
        return self.workload.concurrency is not None and not self.workload.span_s

    async def finish(self) -> None:
        try:
            await self._send_all()
        except* WorkError as errors:  # a trace was changed while it was read
            raise errors.exceptions[0] from None

    async def _send_all(self) -> None:
        places = self.workload.concurrency
        async with asyncio.TaskGroup() as group:
            for index, request in enumerate(self.workload.requests()):
                call = self._driver.prompter.call(request, self._salt)  # before it is due
                if not index:
                    self._began = monotonic()
                due = self._began + request.due_s
                while (wait_s := due - monotonic()) > 0:  # noqa: ASYNC110  # a timer may ring early
                    await asyncio.sleep(max(wait_s, 0.001))
                if places is not None and index >= places:
                    freed_at = await self._freed_at.get()
                    due = freed_at if self.is_closed_loop else due
                group.create_task(self._send(request, call, due))
                await asyncio.sleep(0)  # even when behind, the client goes on reading

    async def _send(self, request: Request, call: Call, due: float) -> None:
        self.sent += 1
        driver = self._driver
        exchange = _Exchange(request, due, self._began)
        leave_in_s = float("inf") if request.cancel_after_s is None else request.cancel_after_s - exchange.late_s
        ending: Ending = "unfinished"
        error = ""
        try:
            async with asyncio.timeout(min(leave_in_s, driver.timeout_s)):
                await self._stream(call, exchange)
            ending = "cancelled" if exchange.reception.has_enough else "completed"
        except TimeoutError:
            ending = "cancelled" if leave_in_s <= driver.timeout_s else "failed"
            error = f"not finished within {driver.timeout_s:g} s" if ending == "failed" else ""
        except CallError as failure:
            ending = "rejected" if failure.is_refusal and not exchange.reception.times else "failed"
            exchange.rate_limited = failure.fault == "limited"
            error = failure.told(call.api_key or driver.client.api_key)
        finally:
            ended = monotonic()
            self.outcomes.append(exchange.outcome(ending, error, ended))
            if self.workload.concurrency is not None:
                self._freed_at.put_nowait(ended)

    async def _stream(self, call: Call, exchange: "_Exchange") -> None:
        """Only a request that has had no token is sent again."""
        backoff_s = _FIRST_BACKOFF_S
        while True:
            try:
                return await self._driver.client.stream(call, exchange.reception)
            except CallError as error:
                may_pass = (error.is_refusal or error.fault == "unavailable") and not exchange.reception.times
                if not may_pass or exchange.retries == self._driver.max_retries:
                    raise
                wait_s = backoff_s * random.uniform(0.5, 1) if error.retry_after_s is None else error.retry_after_s
            await asyncio.sleep(wait_s)
            exchange.retries += 1
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)


class _Exchange:
    """A request that has been sent. `due` and `began` are on the monotonic clock."""

    def __init__(self, request: Request, due: float, began: float) -> None:
        self._request, self._due, self._began = request, due, began
        self.late_s = monotonic() - due
        self.reception = Reception(request.cancel_after_tokens)
        self.retries = 0
        self.rate_limited = False

    def outcome(self, ending: Ending, error: str, ended: float) -> Outcome:
        request, reception = self._request, self.reception
        route = reception.route or Route()
        return Outcome(
            ending=ending,
            due_s=self._due - self._began,
            ended_s=ended - self._began,
            prompt_tokens=reception.usage.prompt_tokens or request.prompt_tokens,
            output_tokens=reception.output_tokens,
            first_token_s=reception.times[0] - self._began if reception.times else None,
            gaps_s=reception.gaps_s(),
            longest_pause_s=reception.longest_pause_s(),
            late_s=self.late_s,
            retries=self.retries,
            error=error,
            rate_limited=self.rate_limited,
            caveat=self._caveat() if ending == "completed" else "",
            cached_tokens=reception.usage.cached_tokens,
            queue_s=_seconds(route.queue_ms),
            prefill_s=_seconds(route.prefill_ms),
            handoff_s=None if route.transport == "none" else _seconds(route.handoff_ms),
            preemptions=route.attempts - 1 if route.attempts else None,
            tenant=request.tenant,
            priority=request.priority,
        )

    def _caveat(self) -> str:
        if self.reception.counts_messages:
            return "came without a count of tokens, so each chunk was taken for one"
        if self.reception.output_tokens < self._request.output_tokens:
            return "ended before max_tokens, so the server did less work than was asked"
        if self._request.priority and "priority" in self.reception.left_out:
            return "were sent without their priority, which the server refuses"
        return ""


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
