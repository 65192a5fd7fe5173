"""What Stream and AsyncStream share: all that they decide. The two only wait, each in its own way."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from baton_client._attempts import Attempts
from baton_client._errors import BatonError, read_metadata
from baton_client._replies import Choice, Reply, read_choice, read_reply
from baton_client.v1 import inference_pb2 as pb


class BaseStream:
    request_id: str
    """This and `trace_id` are the latest attempt's."""
    trace_id: str
    seed: int
    """The same in every attempt."""

    def __init__(self, service: Callable[[Attempts], Any], request: pb.GenerateRequest, attempts: Attempts) -> None:
        self._service, self._request, self._attempts = service, request, attempts
        self.request_id = self.trace_id = ""
        self._call: Any = None
        self._admitted = False  # the current attempt's header has come
        self._unread: deque[pb.Choice] = deque()
        self._parts: defaultdict[int, list[pb.Choice]] = defaultdict(list)  # all that have come, by choice
        self._fingerprint = ""
        self._last: pb.GenerateResponse | None = None
        self._ended = False
        self._error: BatonError | None = None

    def _begin(self) -> Any:
        self._call = self._service(self._attempts).GenerateStream(self._request, **self._attempts.keywords())
        return self._call

    def _on_header(self, metadata: Any) -> None:
        """A call that is refused has no header, and its error comes with the first read."""
        header = read_metadata(metadata)
        if "x-baton-seed" in header:
            self._admitted = True
            self.request_id, self.trace_id = header["x-baton-request-id"], header["x-baton-trace-id"]
            self.seed = self._request.sampling.seed = int(header["x-baton-seed"])

    def _on_message(self, message: pb.GenerateResponse | None) -> None:
        """None is the end of the call."""
        if not self._admitted:
            self._stop("the stream began without Baton's metadata", grpc.StatusCode.INTERNAL)
        elif message is None:
            self._stop("the stream ended before its last message", grpc.StatusCode.INTERNAL)
        else:
            self._fingerprint = message.system_fingerprint or self._fingerprint
            for part in message.choices:
                parts = self._parts[part.index]
                if not (parts and parts[-1].finish_reason):  # a resumed stream says again how a choice ended
                    parts.append(part)
                    self._unread.append(part)
                    self._attempts.note_progress()
            if message.HasField("usage"):
                self._last = message

    def _on_failure(self, error: BatonError) -> float:
        """The seconds to wait before going on."""
        admitted, self._call, self._admitted = self._admitted, None, False
        if not self._ended and self._last is None:
            with suppress(BatonError):
                wait_s = self._attempts.wait_after(error, admitted=admitted)
                if admitted and self._parts:
                    self._request.resume.CopyFrom(self._received())
                return wait_s
        self._end(error)
        return 0

    def _received(self) -> pb.Resume:
        resume = pb.Resume(system_fingerprint=self._fingerprint)
        for index, parts in self._parts.items():
            resume.choices.add(index=index, token_ids=[id for part in parts for id in part.token_ids])
        return resume

    def _cancel(self) -> None:
        self._stop("the stream was cancelled", grpc.StatusCode.CANCELLED)

    def _stop(self, message: str, code: grpc.StatusCode) -> None:
        self._end(BatonError(message, code, request_id=self.request_id or None, trace_id=self.trace_id or None))

    def _end(self, error: BatonError) -> None:
        """`error` counts only if the reply is not whole. Every later read raises it, so that it cannot look whole."""
        if not self._ended and self._last is None:
            self._error = error
        self._ended = True
        if self._call is not None:
            self._call.cancel()

    def _opening(self) -> bool:
        if self._error:
            raise self._error
        return not self._admitted

    def _waiting(self) -> bool:
        return not (self._unread or self._ended)

    def _next_part(self) -> Choice | None:
        if self._unread:
            return read_choice(self._unread.popleft())
        if self._error:
            raise self._error
        return None

    def _whole(self) -> Reply:
        assert self._last is not None
        return read_reply(self._last, [_join(self._parts[index]) for index in sorted(self._parts)])


def _join(parts: list[pb.Choice]) -> pb.Choice:
    whole = pb.Choice()
    for part in parts:
        whole.MergeFrom(part)  # appends to lists, but replaces strings
    whole.text = "".join(part.text for part in parts)
    whole.reasoning = "".join(part.reasoning for part in parts)
    return whole
