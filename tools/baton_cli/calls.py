"""How the commands reach a running scheduler, and what they say when a call fails."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import grpc

from baton.rpc.certificates import client_credentials
from baton.settings import TlsSettings
from baton_cli.terminal import CommandError
from baton_client import AsyncClient, BatonError, Client, InvalidRequestError

C = TypeVar("C", Client, AsyncClient)

RESUME_TIMEOUT_S = 60


@dataclass(frozen=True)
class Server:
    """A scheduler, as a client reaches it."""

    address: str
    api_key: str | None = field(default=None, repr=False)
    tls: TlsSettings = field(default_factory=TlsSettings)


def connect(kind: type[C], server: Server) -> C:
    """The user decides how long to wait and whether to try again, but an answer that breaks is resumed."""
    return kind(
        server.address,
        api_key=checked_key(server.api_key),
        tls=client_credentials(server.tls),
        timeout=math.inf,
        max_retries=0,
        resume_timeout=RESUME_TIMEOUT_S,
        channel_options={"grpc.enable_http_proxy": 0},  # a proxy is for downloads, and not for Baton
    )


def checked_key(given: str | None) -> str | None:
    """The first, as BATON_API_KEY may hold all the keys of a scheduler that runs beside the command."""
    keys = (given or "").split()
    if keys and not re.fullmatch(r"[!-~]+", keys[0]):
        raise CommandError("--api-key must be printable ASCII.")
    return keys[0] if keys else None


@contextmanager
def explaining_failure(address: str) -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        if error.reason and error.code is not grpc.StatusCode.UNAUTHENTICATED:
            raise CommandError(f"{error.message} ({error.code.name})") from error
        # But for a missing key, the rest come from the connection.
        if isinstance(error, InvalidRequestError):
            raise CommandError("The request is too large; send less text.") from error
        raise no_answer(address, error.code, error.message) from error


def no_answer(address: str, code: grpc.StatusCode, details: str | None, tls_flag: str = "--tls") -> CommandError:
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return CommandError(f"The Baton at {address} needs one of its API keys; give it with --api-key.")
    if failure := re.search(r"(?:CERTIFICATE_VERIFY_FAILED|Hostname Verification)[^;]*", details or ""):
        return CommandError(
            f"The certificate of {address} is not trusted ({failure[0]}); check its name and authority."
        )
    if re.search("failed to connect.*(Socket closed|reset by peer|[Hh]andshake)", details or ""):
        return CommandError(f"{address} closed the connection; give {tls_flag} if it uses TLS, and only then.")
    return CommandError(
        f"No Baton answers at {address} ({code.name}); start one with `baton up`, or give its address with "
        "--scheduler-address."
    )
