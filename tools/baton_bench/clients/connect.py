"""From a URL to a client."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from baton.errors import StartError
from baton_bench.clients.interface import Client
from baton_bench.clients.over_grpc import GrpcClient
from baton_bench.clients.over_http import HttpClient

_EXAMPLES = "such as grpc://127.0.0.1:50051 or http://127.0.0.1:8000"


@asynccontextmanager
async def connect(url: str, api_key: str | None = None, ca_file: str | None = None) -> AsyncIterator[Client]:
    """`grpc://` and `grpcs://` are Baton's API, as is a bare host:port. `http://` and `https://` are OpenAI's.

    `ca_file` holds the certificates to trust, in place of the system's.
    """
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise StartError("The API key must be printable ASCII, not empty and without spaces or line ends.")
    url = checked_url(url if "://" in url else f"grpc://{url}")
    client = (GrpcClient if url.startswith("grpc") else HttpClient)(url, api_key, ca_file)
    try:
        yield client
    finally:
        await client.close()


def checked_url(url: str) -> str:
    if re.search(r"[@?#]", url):  # and so it is not shown
        raise StartError("A URL is saved with the result, so it cannot have a user or a query; give keys by --api-key.")
    try:
        parts = urlsplit(url.rstrip("/"))
        is_grpc = parts.scheme in ("grpc", "grpcs") and bool(parts.port) and not parts.path
        is_http = parts.scheme in ("http", "https") and parts.port != 0
        if (is_grpc or is_http) and parts.hostname and parts.hostname.encode("idna") and not re.search(r"\s", url):
            return re.sub(r"(?<=/v1)/(chat/)?completions$", "", parts.geturl())
    except ValueError:
        pass
    raise StartError(f"{url!r} is not a server's URL, {_EXAMPLES}.")
