"""The client of Baton's gRPC API. The names in `__all__` are public, and so are the stubs in `baton_client.v1`."""

from baton_client._async import AsyncClient, AsyncStream
from baton_client._errors import (
    AuthenticationError,
    BatonError,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from baton_client._options import Message, Options, Tool
from baton_client._replies import Choice, Model, Reply, Route, TokenLogprobs, ToolCall, TopLogprob, Usage
from baton_client._sync import Client, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "BatonError",
    "Choice",
    "Client",
    "DeadlineExceededError",
    "InvalidRequestError",
    "Message",
    "Model",
    "Options",
    "OverloadedError",
    "Reply",
    "Route",
    "Stream",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
    "TopLogprob",
    "UnavailableError",
    "UnknownModelError",
    "Usage",
]
