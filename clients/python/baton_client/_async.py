"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from baton_client._attempts import Attempts
from baton_client._base import BaseClient
from baton_client._errors import BatonError, read_error
from baton_client._options import CallOptions, Message, Options, Prompt, TokenizeOptions
from baton_client._replies import Choice, Model, Reply, read_models, read_reply
from baton_client._requests import generate_request, list_models_request, tokenize_request
from baton_client._streams import BaseStream
from baton_client.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from baton_client.v1.inference_pb2_grpc import InferenceServiceAsyncStub


class AsyncStream(BaseStream):
    """The parts of a reply's choices, as they come. `AsyncClient.stream` makes one."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Choice:
        while self._waiting():
            await self._advance()
        if part := self._next_part():
            return part
        raise StopAsyncIteration

    async def reply(self) -> Reply:
        """Reads to the end, and returns the whole reply: what `generate` would have."""
        async for _ in self:
            pass
        return self._whole()

    async def _advance(self) -> None:
        try:
            if self._call is None:
                self._on_header(await self._begin().initial_metadata())
            else:
                message = await self._call.read()
                self._on_message(None if message is grpc.aio.EOF else message)
        except grpc.RpcError as failure:
            await asyncio.sleep(self._on_failure(read_error(failure)))
        except asyncio.CancelledError:
            self._cancel()
            if _task_is_cancelled():
                raise


class AsyncClient(BaseClient["InferenceServiceAsyncStub"]):
    """Calls one Baton over one connection, from the event loop of its first call. Cancelling a task stops its work."""

    _loop: asyncio.AbstractEventLoop | None = None

    async def generate(self, prompt: Prompt, /, **options: Unpack[Options]) -> Reply:
        """Continues a text, token ids or a conversation, and returns the whole reply."""
        response = await self._unary(lambda stub: stub.Generate, generate_request(prompt, options), options)
        return read_reply(response, response.choices)

    @asynccontextmanager
    async def stream(self, prompt: Prompt, /, **options: Unpack[Options]) -> AsyncIterator[AsyncStream]:
        """As `generate`, part by part. The block begins once the request is admitted, and leaving it stops the work."""
        request = generate_request(prompt, options)
        stream = AsyncStream(self._service, request, self._attempts(options))
        try:
            while stream._opening():
                await stream._advance()
            yield stream
        finally:
            stream._cancel()

    async def tokenize(self, prompt: str | Sequence[Message], /, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The ids that `generate` would give the model."""
        response = await self._unary(lambda stub: stub.Tokenize, tokenize_request(prompt, options), options)
        return list(response.token_ids)

    async def list_models(self, **options: Unpack[CallOptions]) -> list[Model]:
        return read_models(await self._unary(lambda stub: stub.ListModels, list_models_request(options), options))

    async def close(self) -> None:
        """Cancels the calls that are open."""
        if channel := self._retire_channel():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connect(self) -> "InferenceServiceAsyncStub":
        self._loop = asyncio.get_running_loop()
        channel: grpc.aio.Channel = self._open_channel(grpc.aio)
        return InferenceServiceStub(channel)

    def _service(self, attempts: Attempts) -> "InferenceServiceAsyncStub":
        stub = super()._service(attempts)
        if self._loop is not asyncio.get_running_loop():
            raise RuntimeError("this client belongs to the event loop of its first call; make one for each loop")
        return stub

    async def _unary(
        self, method: Callable[["InferenceServiceAsyncStub"], Any], request: object, options: CallOptions
    ) -> Any:
        attempts = self._attempts(options)
        while True:
            try:
                return await method(self._service(attempts))(request, **attempts.keywords())
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.wait_after_unary(failure, request))
            except asyncio.CancelledError:
                if _task_is_cancelled():
                    raise
                raise BatonError("the client was closed", grpc.StatusCode.CANCELLED) from None


def _task_is_cancelled() -> bool:
    """grpcio also raises CancelledError when only the call was cancelled, which would end a task without a word."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0
