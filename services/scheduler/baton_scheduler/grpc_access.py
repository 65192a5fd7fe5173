"""API keys on gRPC."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection

from baton_scheduler.callers import Caller, Callers
from baton_scheduler.errors import Unauthenticated
from baton_scheduler.grpc_errors import abort

Context = grpc.aio.ServicerContext[Any, Any]


def headers_of(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}


async def identify(callers: Callers, context: Context) -> Caller:
    """Ends the call if it has no valid key."""
    try:
        return callers.identify(headers_of(context).get("authorization"))
    except Unauthenticated as error:
        await abort(context, error, {})


class Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, callers: Callers, services: list[str]) -> None:
        super().__init__(services)
        self._callers = callers

    async def ServerReflectionInfo(self, requests: AsyncIterator[Any], context: Context) -> AsyncIterator[Any]:
        await identify(self._callers, context)
        async for response in super().ServerReflectionInfo(requests, context):
            yield response
