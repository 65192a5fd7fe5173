"""What the driver needs of a server, whatever its protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from baton_bench.clients.reception import Reception

ASIDE_TIMEOUT_S = 10  # for the list of models, the status and the metrics

# `limited`: refused for the key's rate limit, however idle the server is.
Fault = Literal["overloaded", "limited", "unavailable", "invalid", "other"]


class CallError(Exception):
    def __init__(self, fault: Fault, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.fault, self.retry_after_s = fault, retry_after_s

    @property
    def is_refusal(self) -> bool:
        return self.fault in ("overloaded", "limited")

    def told(self, api_key: str | None) -> str:
        """One short line. Some servers repeat the key that they refuse."""
        message = str(self).replace(api_key, "[key]") if api_key else str(self)
        return " ".join(message.encode(errors="replace").decode().split())[:300]


@dataclass(frozen=True, slots=True)
class Call:
    model: str
    prompt: list[int] | str
    max_tokens: int
    as_chat: bool = False  # the text is a user's message
    greedy: bool = False  # at temperature 0, up to an end token; otherwise at 1, and past end tokens
    priority: int = 0
    api_key: str | None = None  # None: the client's own


class Client(ABC):
    """Make it, use it and close it on one event loop."""

    protocol: Literal["grpc", "openai"]

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self.api_key = url, api_key

    @abstractmethod
    async def stream(self, call: Call, reception: Reception) -> None:
        """Returns once the reply is whole or `reception` has enough. Raises CallError for any other end."""

    @abstractmethod
    async def models(self) -> dict[str, int | None]:
        """Each model's name and, if the server says, its context length. Raises CallError."""

    @abstractmethod
    async def status(self) -> Mapping[str, Any] | None:
        """Baton's status, in the shape of its `/status` route. None from any other server."""

    @abstractmethod
    async def close(self) -> None: ...
