"""Has the links checked that the policy names, and says what was found."""

import asyncio
import time
from collections.abc import Callable, Mapping

import structlog

from baton.rpc.stubs import fleet_pb2
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.links import Pair, Verdict
from baton_scheduler.policy.workers import Worker

log = structlog.get_logger()

Send = Callable[[fleet_pb2.Order], None]


class LinkChecks:
    def __init__(self, dispatcher: Dispatcher, senders: Mapping[Worker, Send]) -> None:
        self._dispatcher, self._senders = dispatcher, senders
        self._retry: asyncio.TimerHandle | None = None

    def order(self) -> None:
        """To be called whenever a worker has joined or left."""
        links, now_s = self._dispatcher.links, time.monotonic()
        for pair in links.start_checks(now_s):
            self._senders[pair.decode](fleet_pb2.Order(check_link=peer_of(pair.prefill)))
        if self._retry:
            self._retry.cancel()
        if (retry_s := links.next_retry_s) is not None:
            self._retry = asyncio.get_running_loop().call_later(retry_s - now_s, self.order)

    def answered(self, reader: Worker, found: fleet_pb2.LinkChecked) -> None:
        asked = self._dispatcher.links.under_way(reader)
        if asked is None or asked.decode is not reader or asked.prefill.boot_id != found.source_boot_id:
            return  # the order was one of the worker's earlier stay
        verdict = Verdict(found.gb_per_s, found.reference_gb_per_s, found.failure, found.slow_cause)
        if pair := self._dispatcher.link_checked(reader, verdict, time.monotonic()):
            _log(pair, verdict)
        self.order()

    def given_up(self, pair: Pair) -> None:
        """For a link whose hand-offs keep failing."""
        assert pair.verdict
        _log(pair, pair.verdict)
        self.order()


def peer_of(worker: Worker) -> fleet_pb2.Peer:
    return fleet_pb2.Peer(worker_id=worker.id, boot_id=worker.boot_id, address=worker.address)


def _log(pair: Pair, verdict: Verdict) -> None:
    link = log.bind(prefill_worker=pair.prefill.id, decode_worker=pair.decode.id, transport=pair.decode.link.transport)
    speeds = {"gb_per_s": round(verdict.gb_per_s, 3), "plain_copy_gb_per_s": round(verdict.plain_copy_gb_per_s, 3)}
    if verdict.failure:
        link.warning("link failed, and carries no hand-offs", reason=verdict.failure, retry_in_s=pair.retry_in_s)
    elif verdict.slow_cause:
        link.warning("link is slow", **speeds, likely_cause=verdict.slow_cause)
    else:
        link.info("link checked", **speeds)
