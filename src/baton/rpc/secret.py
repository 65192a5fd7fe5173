"""The cluster's secret: where it comes from, how a call carries it, and how a server asks for it."""

import functools
import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc

from baton.errors import StartError
from baton.settings import ClusterSettings

HEADER = "x-baton-cluster-secret"
HEALTH_SERVICE = "grpc.health.v1.Health"
_FORM = re.compile(r"[!-~]{16,1024}")

C = TypeVar("C", grpc.Channel, grpc.aio.Channel)


def new_secret() -> str:
    return secrets.token_hex(32)


def read_secret(settings: ClusterSettings) -> str:
    """Raises StartError, whose message never holds the secret."""
    if settings.cluster_secret is not None:
        source, secret = "BATON_CLUSTER_SECRET", settings.cluster_secret.strip()
    elif path := settings.cluster_secret_file:
        source = f"--cluster-secret-file {path}"
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                secret = file.read(4096).strip()
        except OSError as error:
            raise StartError(f"Cannot read {source} ({error.strerror}).") from None
    else:
        raise StartError(
            "The cluster's secret is missing: give the scheduler and every worker the same BATON_CLUSTER_SECRET, such "
            "as one from `openssl rand -hex 32`, or the same --cluster-secret-file."
        )
    if not _FORM.fullmatch(secret):
        raise StartError(f"{source} must hold 16 to 1024 printable ASCII characters without spaces.")
    return secret


def make_missing_secret_file(settings: ClusterSettings) -> None:
    """Services may race to make it. A link appears whole, and only the first succeeds."""
    path = settings.cluster_secret_file
    if settings.cluster_secret is not None or not path or os.path.lexists(path):
        return
    try:
        with tempfile.NamedTemporaryFile("w", dir=Path(path).parent) as draft:  # which only its owner can read
            print(new_secret(), file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise StartError(f"--cluster-secret-file {path} is missing, and cannot be made ({error.strerror}).") from None


def presenting(secret: str, channel: C) -> C:
    """Has every call on the channel carry the secret. A client interceptor would also wrap each message."""

    def with_secret(make_method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return functools.partial(make_method(*arguments, **options), metadata=((HEADER, secret),))

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(channel, kind, functools.partial(with_secret, getattr(channel, kind)))
    return channel


class RequireSecret(grpc.aio.ServerInterceptor):
    """Stands before every service, so a new one is closed until it is named as public.

    It chooses a call's handler and wraps nothing, so a stream's messages cost no more for it.
    """

    def __init__(self, secret: str, public_services: Collection[str]) -> None:
        self._secret = secret.encode()
        self._public = {HEALTH_SERVICE, *public_services}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.rpartition("/")[0][1:] in self._public:
            return handler
        given = next((str(value) for key, value in details.invocation_metadata or () if key == HEADER), "")
        if hmac.compare_digest(given.encode(errors="replace"), self._secret):
            return handler
        problem = "the secret is not this cluster's" if given else "this call needs the cluster's secret"

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)

        return grpc.stream_stream_rpc_method_handler(refuse)  # this kind waits for no request
