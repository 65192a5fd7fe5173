"""What Client and AsyncClient share: their settings and their channel."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import grpc

from baton_client._attempts import Attempts
from baton_client._errors import BatonError
from baton_client._options import CallOptions
from baton_client._tls import File, read_credentials

RESUME_TIMEOUT_S = 120.0  # for a scheduler to start again, and its workers to join

_CHANNEL_OPTIONS: dict[str, int | str] = {
    # A whole reply with many choices and logprobs passes the default of 4 MiB.
    "grpc.max_receive_message_length": -1,
    # Pings keep a silent call open through load balancers, and find a server that has vanished.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # Between two tries to connect every call fails at once, and by default that wait grows to two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A container that is made anew has another address, and by default a name is looked up only every 30 s.
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # A new client must not inherit the backoff of an old one.
    "grpc.use_local_subchannel_pool": 1,
}

Stub = TypeVar("Stub")


class BaseClient(ABC, Generic[Stub]):
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | grpc.ChannelCredentials | None = None,
        ca_file: File | None = None,
        cert_file: File | None = None,
        key_file: File | None = None,
        timeout: float = 600.0,
        max_retries: int = 2,
        resume_timeout: float | None = None,
        channel_options: Mapping[str, int | str] | None = None,
    ) -> None:
        """Connects at the first call.

        Args:
            address: `host:port` of the scheduler's gRPC port, or any other gRPC target.
            api_key: Sent as `authorization: Bearer`.
            tls: True for TLS, or what `grpc.ssl_channel_credentials` returns. Unset: whether a file is given.
            ca_file: The PEM certificates to trust, in place of the system's.
            cert_file: The client's own PEM certificate, for a server that asks for one.
            key_file: Its private key.
            timeout: Seconds for each call that sets none; `math.inf` for no deadline.
            max_retries: How often a call is made again while the server is overloaded or unavailable.
            resume_timeout: Seconds for which a call that broke after its admission tries to go on; 0 for not at all.
                Unset: 120, or 0 if `max_retries` is.
            channel_options: gRPC's channel arguments, which override the client's.
        """
        if not address or address.startswith(("http://", "https://")):
            raise ValueError(f"address is {address!r}, but must be the host:port of Baton's gRPC port")
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise ValueError("api_key must be printable ASCII, not empty and without spaces or line ends")
        if max_retries < 0:
            raise ValueError(f"max_retries is {max_retries}, but must be 0 or more")
        if resume_timeout is None:
            resume_timeout = RESUME_TIMEOUT_S if max_retries else 0
        if not resume_timeout >= 0:
            raise ValueError(f"resume_timeout is {resume_timeout}, but must be 0 or more seconds")
        self._address, self._credentials = address, read_credentials(tls, ca_file, cert_file, key_file)
        self._channel_options = list((_CHANNEL_OPTIONS | dict(channel_options or {})).items())
        self._metadata = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout_s, self._max_retries, self._resume_timeout_s = timeout, max_retries, resume_timeout
        self._lock = threading.Lock()
        self._channel: Any = None
        self._stub: Stub | None = None
        self._closed = False

    @abstractmethod
    def _connect(self) -> Stub:
        """Calls `_open_channel`, and makes a stub on it."""

    def _service(self, attempts: Attempts) -> Stub:
        """The channel is made late, so that a client may be made before a fork and before its event loop."""
        with self._lock:
            if self._closed and attempts.retrying:
                raise BatonError("the client was closed", grpc.StatusCode.CANCELLED)
            if self._closed:
                raise RuntimeError("this client is closed")
            self._stub = self._stub or self._connect()
            return self._stub

    def _open_channel(self, api: Any) -> Any:
        """`api` is the module `grpc` or `grpc.aio`."""
        if self._credentials is None:
            self._channel = api.insecure_channel(self._address, self._channel_options)
        else:
            self._channel = api.secure_channel(self._address, self._credentials, self._channel_options)
        return self._channel

    def _retire_channel(self) -> Any:
        """Refuses further calls. Returns the channel to close, if there is one."""
        with self._lock:
            self._closed = True
            return self._channel

    def _attempts(self, options: CallOptions) -> Attempts:
        timeout_s = options.get("timeout")
        metadata = self._metadata | dict(options.get("metadata") or {})
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        return Attempts(timeout_s, self._max_retries, self._resume_timeout_s, metadata)
