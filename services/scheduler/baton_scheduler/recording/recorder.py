"""Turns ended requests into lines of a trace, on a thread of its own. Serving never waits for it."""

import asyncio
import json
import queue
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import structlog

from baton.background import on_thread
from baton.core.hashing import block_hashes
from baton_scheduler.account import Account
from baton_scheduler.asked import Asked
from baton_scheduler.errors import RequestError
from baton_scheduler.metrics.series import Count, Page
from baton_scheduler.recording.file import TraceFile
from baton_scheduler.validation import ServedModel, ValidRequest, validate

log = structlog.get_logger()

BLOCK_TOKENS = 16
MAX_UNWRITTEN = 2048  # requests
MAX_UNREAD = 256  # of those, the calls that are still to be tokenised, whose size nothing has checked
FLUSH_TIMEOUT_S = 2

_OUTCOMES = {"ok": "ok", "cancelled": "cancelled"} | dict.fromkeys(
    ("overloaded", "rate_limited", "deadline_too_near", "no_worker", "shutting_down"), "rejected"
)


class _Ended(NamedTuple):
    account: Account
    unread: Sequence[Asked]  # of a call that ended before it was tokenised
    oldest_open_s: float


class Recorder:
    def __init__(self, file: TraceFile, model_named: Callable[[str], ServedModel], page: Page) -> None:
        self._file, self._model_named = file, model_named
        # Never stored. Without it, whoever has the file could test a guess at a prompt against its ids.
        self._secret = secrets.token_bytes(32)
        self._epoch_s = time.time() - time.monotonic()
        self._open: OrderedDict[Account, None] = OrderedDict()  # in the order of arrival
        self._unwritten: queue.SimpleQueue[_Ended | None] = queue.SimpleQueue()
        missed = page.counter("baton:unrecorded_requests_total", "Requests that --record-trace missed.", ("cause",))
        # The event loop counts the first, and the thread the second.
        self._backlog: Count = missed.of("backlog")
        self._write_errors: Count = missed.of("write_error")
        self._failing = False
        self._writing = on_thread("recorder", self._write_all)

    def arrived(self, account: Account) -> None:
        self._open[account] = None

    def ended(self, account: Account, unread: Sequence[Asked]) -> None:
        oldest_open_s = next(iter(self._open)).arrived_s
        del self._open[account]
        if account.request is None and not (unread and account.outcome in _OUTCOMES):
            return  # it was invalid, and so no load
        if self._unwritten.qsize() < (MAX_UNREAD if unread else MAX_UNWRITTEN):
            self._unwritten.put(_Ended(account, unread, oldest_open_s))
            return
        if not self._backlog.value:
            log.warning("the recording cannot keep up, and misses requests", file=str(self._file.path))
        self._backlog.value += len(unread) or 1

    async def close(self) -> None:
        self._unwritten.put(None)
        await asyncio.wait([self._writing], timeout=FLUSH_TIMEOUT_S)

    def _write_all(self) -> None:
        self._write([])
        while ended := self._unwritten.get():
            try:
                self._write([self._line(ended, request) for request in self._requests(ended)])
            except Exception:
                log.exception("a request could not be recorded")

    def _requests(self, ended: _Ended) -> Iterator[ValidRequest]:
        if ended.account.request:
            yield ended.account.request
        for asked in ended.unread:
            try:
                yield validate(asked, self._model_named(ended.account.model), None)
            except RequestError:
                continue

    def _line(self, ended: _Ended, request: ValidRequest) -> dict[str, Any]:
        account = ended.account
        assert account.ended_s is not None
        outcome = _OUTCOMES.get(account.outcome, "failed")
        names = block_hashes(
            request.prompt_ids, BLOCK_TOKENS, f"{account.route.tenant} {account.model}".encode(errors="replace")
        )
        return {
            "arrival_ms": self._unix_ms(account.arrived_s),
            "prompt_tokens": len(request.prompt_ids),
            "max_tokens": request.max_tokens,
            "output_tokens": account.usage.output_tokens,
            "n": request.n,
            "priority": request.priority,
            "outcome": "failed" if outcome == "rejected" and account.route.attempts else outcome,
            "model": account.model,
            "tenant": account.route.tenant,
            "pool": account.route.pool,
            "placement": account.placement,
            "duration_ms": round((account.ended_s - account.arrived_s) * 1000, 1),
            "block_tokens": BLOCK_TOKENS,
            "block_ids": [blake2b(name, key=self._secret, digest_size=8).hexdigest() for name in names],
            "oldest_open_ms": self._unix_ms(ended.oldest_open_s),
        }

    def _unix_ms(self, monotonic_s: float) -> float:
        return round((self._epoch_s + monotonic_s) * 1000, 1)

    def _write(self, lines: list[dict[str, Any]]) -> None:
        try:
            self._file.append("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode())
        except OSError as error:
            self._write_errors.value += len(lines)
            if not self._failing:
                log.warning("the recording misses requests", file=str(self._file.path), reason=error.strerror)
            self._failing = True
        else:
            if self._failing and lines:
                log.info("the recording goes on", file=str(self._file.path), missed=self._write_errors.value)
                self._failing = False
