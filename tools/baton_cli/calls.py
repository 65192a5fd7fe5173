"""How the commands reach a running scheduler, and what they say when a call fails."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import grpc

from baton_cli.terminal import CommandError
from baton_client import AsyncClient, BatonError, Client, InvalidRequestError

C = TypeVar("C", Client, AsyncClient)


def connect(kind: type[C], address: str) -> C:
    """The user decides how long to wait and whether to try again. A proxy is for downloads, and not for Baton."""
    return kind(address, timeout=math.inf, max_retries=0, channel_options={"grpc.enable_http_proxy": 0})


@contextmanager
def explaining_failure(address: str) -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        if error.reason:
            raise CommandError(f"{error.message} ({error.code.name})") from error
        # The rest are not Baton's own, but come from the connection.
        if isinstance(error, InvalidRequestError):
            raise CommandError("The request is too large; send less text.") from error
        raise no_answer(address, error.code) from error


def no_answer(address: str, code: grpc.StatusCode) -> CommandError:
    return CommandError(
        f"No Baton answers at {address} ({code.name}); start one with `baton up`, or give its address with "
        "--scheduler-address."
    )
