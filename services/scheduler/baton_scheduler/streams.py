"""The way of a token, from a worker's report to its request's reply."""

import time
from typing import NamedTuple

from baton.rpc.records import token_from_proto
from baton.rpc.stubs import fleet_pb2
from baton_scheduler.errors import RequestError, TooMuchUnread
from baton_scheduler.journal import Journal
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.workers import Worker
from baton_scheduler.reply import Pacer, Reply
from baton_scheduler.text.output import ChoiceText
from baton_scheduler.validation import ServedModel, ValidRequest


class Live(NamedTuple):
    request: ValidRequest
    journal: Journal
    texts: list[ChoiceText]
    reply: Reply


class Streams:
    """The requests that one dispatcher has taken, and that have not ended."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.live: dict[str, Live] = {}
        self._dispatcher = dispatcher
        self._pacer = Pacer()

    def open(self, request: ValidRequest, model: ServedModel, journal: Journal) -> Reply:
        texts = [ChoiceText(model.token_bytes, request.stops, request.form) for _ in range(request.n)]
        reply = Reply(request.sampling.logprobs or 0, self._pacer)
        self.live[journal.request_id] = Live(request, journal, texts, reply)
        return reply

    def end(self, request_id: str, error: RequestError | None) -> None:
        """For a request that the dispatcher has ended."""
        if live := self.live.pop(request_id, None):
            live.reply.end(error)

    def drop(self, request_id: str, error: RequestError) -> None:
        self._dispatcher.abandon(request_id)
        self.end(request_id, error)

    def take_tokens(self, worker: Worker, report: fleet_pb2.Report) -> None:
        """Runs for every token of every stream: keep it light."""
        now_s = time.monotonic()
        for message in report.tokens:
            attempt, choice, position, token, finish = token_from_proto(message)
            if not self._dispatcher.token(worker, attempt, choice, position, token.id, finish is not None):
                continue
            _, journal, texts, reply = self.live[attempt.request_id]
            said, ending = texts[choice].add(token.id, finish)
            journal.emitted(worker.id, choice, ending, now_s)
            if ending and not finish:
                self._dispatcher.stop(attempt, choice)
            try:
                reply.add(choice, said, token, ending)
            except TooMuchUnread as error:
                self.drop(attempt.request_id, error)
