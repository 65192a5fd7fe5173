"""The client for code that blocks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc

from baton_client._base import BaseClient
from baton_client._errors import read_error
from baton_client._options import CallOptions, Message, Options, Prompt, TokenizeOptions
from baton_client._replies import Choice, Model, Reply, read_models, read_reply
from baton_client._requests import generate_request, list_models_request, tokenize_request
from baton_client._streams import BaseStream
from baton_client.v1.inference_pb2_grpc import InferenceServiceStub


class Stream(BaseStream):
    """The parts of a reply's choices, as they come. `Client.stream` makes one."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Choice:
        while self._waiting():
            self._advance()
        if part := self._next_part():
            return part
        raise StopIteration

    def reply(self) -> Reply:
        """Reads to the end, and returns the whole reply: what `generate` would have."""
        for _ in self:
            pass
        return self._whole()

    def _advance(self) -> None:
        try:
            if self._call is None:
                self._on_header(self._begin().initial_metadata())
            else:
                self._on_message(next(self._call, None))
        except grpc.RpcError as failure:
            time.sleep(self._on_failure(read_error(failure)))


class Client(BaseClient[InferenceServiceStub]):
    """Calls one Baton over one connection. Threads may share it."""

    def generate(self, prompt: Prompt, /, **options: Unpack[Options]) -> Reply:
        """Continues a text, token ids or a conversation, and returns the whole reply."""
        response = self._unary(lambda stub: stub.Generate, generate_request(prompt, options), options)
        return read_reply(response, response.choices)

    @contextmanager
    def stream(self, prompt: Prompt, /, **options: Unpack[Options]) -> Iterator[Stream]:
        """As `generate`, part by part. The block begins once the request is admitted, and leaving it stops the work."""
        request = generate_request(prompt, options)
        stream = Stream(self._service, request, self._attempts(options))
        try:
            while stream._opening():
                stream._advance()
            yield stream
        finally:
            stream._cancel()

    def tokenize(self, prompt: str | Sequence[Message], /, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The ids that `generate` would give the model."""
        return list(self._unary(lambda stub: stub.Tokenize, tokenize_request(prompt, options), options).token_ids)

    def list_models(self, **options: Unpack[CallOptions]) -> list[Model]:
        return read_models(self._unary(lambda stub: stub.ListModels, list_models_request(options), options))

    def close(self) -> None:
        """Cancels the calls that are open."""
        if channel := self._retire_channel():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> InferenceServiceStub:
        channel: grpc.Channel = self._open_channel(grpc)
        return InferenceServiceStub(channel)

    def _unary(self, method: Callable[[InferenceServiceStub], Any], request: object, options: CallOptions) -> Any:
        attempts = self._attempts(options)
        while True:
            try:
                return method(self._service(attempts))(request, **attempts.keywords())
            except grpc.RpcError as failure:
                time.sleep(attempts.wait_after_unary(failure, request))
