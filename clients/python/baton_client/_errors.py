"""Typed errors, and how they are read from a gRPC status."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2

M = TypeVar("M", bound=Message)


class BatonError(Exception):
    """A call that failed. What the failure does not tell is None."""

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode,
        *,
        reason: str | None = None,
        field: str | None = None,
        request_id: str | None = None,
        trace_id: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code
        self.reason = reason
        """Baton's name for the cause, such as `NO_WORKER`."""
        self.field = field
        """The path of the field at fault in `baton.v1`, such as `sampling.top_p`."""
        self.request_id = request_id
        self.trace_id = trace_id
        self.retry_after = retry_after
        """The seconds that the server asks for before another try."""

    def __str__(self) -> str:
        request = f", request {self.request_id}" if self.request_id else ""
        return f"{self.message} ({self.code.name}{request})"


class InvalidRequestError(BatonError):
    """The request is wrong or too large, and would fail again."""


class UnknownModelError(BatonError):
    """The server does not have the model."""


class AuthenticationError(BatonError):
    """The API key is missing or was not accepted."""


class OverloadedError(BatonError):
    """The server has no room for the request now."""


class UnavailableError(BatonError):
    """The server cannot be reached, has no worker, or is stopping."""


class DeadlineExceededError(BatonError):
    """The timeout has passed, and the server has stopped the work."""


_KINDS: dict[grpc.StatusCode, type[BatonError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: UnknownModelError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def read_metadata(metadata: Iterable[Any] | None) -> dict[str, Any]:
    # grpc.aio's Metadata has keys() but iterates over pairs, so dict() of it would depend on its version.
    return {key: value for key, value in metadata or ()}  # noqa: C416


def read_error(failure: Any) -> BatonError:
    """`failure` is a grpc.RpcError. Those of both of grpcio's APIs have these methods, but no type that says so."""
    # A passed deadline and a lost connection bring no trailers, but the header had the ids too.
    metadata = read_metadata(failure.initial_metadata()) | read_metadata(failure.trailing_metadata())
    code, message = failure.code(), failure.details() or "the call failed"
    violations = _detail(metadata, error_details_pb2.BadRequest).field_violations
    retry = _detail(metadata, error_details_pb2.RetryInfo)
    retry_after = retry.retry_delay.ToMilliseconds() / 1000 if retry.HasField("retry_delay") else None
    reason = _detail(metadata, error_details_pb2.ErrorInfo).reason or None

    kind = _KINDS.get(code, BatonError)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        if retry_after is not None:
            kind = OverloadedError
        elif reason is None and "larger than max" in message:  # gRPC's own refusal has only its words to tell it by
            kind = InvalidRequestError
    return kind(
        message,
        code,
        reason=reason,
        field=violations[0].field if violations else None,
        request_id=metadata.get("x-baton-request-id"),
        trace_id=metadata.get("x-baton-trace-id"),
        retry_after=retry_after,
    )


def _detail(metadata: Mapping[str, Any], kind: type[M]) -> M:
    """Empty if the status has none of this kind. Details that cannot be read must not hide the error itself."""
    detail = kind()
    with suppress(DecodeError):
        for packed in status_pb2.Status.FromString(metadata.get("grpc-status-details-bin", b"")).details:
            packed.Unpack(detail)
    return detail
