"""A refusal or failure as a gRPC status with google.rpc details."""

from collections.abc import Mapping
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2

from baton_scheduler import errors

# Clients drop a call whose trailers pass 8 KiB, and the message is in them twice, once percent-encoded.
MAX_MESSAGE_BYTES = 1000

_CODES: dict[type[errors.RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextExceeded: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModel: grpc.StatusCode.NOT_FOUND,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.RateLimited: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DeadlineTooNear: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.TooMuchUnread: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.ClientStalled: grpc.StatusCode.UNAVAILABLE,  # which invites the client to resume
    errors.NoWorker: grpc.StatusCode.UNAVAILABLE,
    errors.ShuttingDown: grpc.StatusCode.UNAVAILABLE,
    # Not UNAVAILABLE, which invites a retry of a request that may be what kills the workers.
    errors.AttemptsExhausted: grpc.StatusCode.INTERNAL,
}


async def abort(
    context: grpc.aio.ServicerContext[Any, Any], error: errors.RequestError, ids: Mapping[str, str]
) -> NoReturn:
    """`ids` has the call's `request_id` and `trace_id`, if it has them."""
    code = _CODES.get(type(error), grpc.StatusCode.INTERNAL)
    status = status_pb2.Status(code=code.value[0], message=_shorten(str(error)))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="baton", metadata=ids))
    trailers: list[tuple[str, str | bytes]] = [(f"x-baton-{name.replace('_', '-')}", id) for name, id in ids.items()]
    if isinstance(error, errors.InvalidRequest):
        details = error_details_pb2.BadRequest()
        details.field_violations.add(field=error.field, description=_shorten(error.problem))
        status.details.add().Pack(details)
    elif isinstance(error, errors.Overloaded):
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(error.retry_after_ms)
        status.details.add().Pack(retry)
        trailers.append(("grpc-retry-pushback-ms", str(error.retry_after_ms)))
    trailers.append(("grpc-status-details-bin", status.SerializeToString()))
    await context.abort(code, status.message, tuple(trailers))


def _shorten(message: str) -> str:
    return message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
