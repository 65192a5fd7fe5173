"""OpenAI's completions and chat routes, as Baton, vLLM, SGLang, llama.cpp and others serve them."""

import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from baton.rpc.certificates import File, trust
from baton_bench.clients.events import EventReader, error_text
from baton_bench.clients.interface import ASIDE_TIMEOUT_S, Call, CallError, Client, Fault
from baton_bench.clients.reception import Reception

# OpenAI's own API lacks the first three, and older servers the last.
_OPTIONAL = ("continuous_usage_stats", "ignore_eos", "priority", "stream_options")
_FAULTS: dict[int, Fault] = {
    400: "invalid",
    422: "invalid",
    429: "overloaded",
    502: "unavailable",
    503: "unavailable",
    504: "unavailable",
}
_RATE_LIMIT_CODE = re.compile(rb'"code":\s*"rate_limit(ed|_exceeded)"')  # Baton's and OpenAI's
_MOST_ERROR_BYTES = 4096
_ASIDE_TIMEOUT = aiohttp.ClientTimeout(ASIDE_TIMEOUT_S)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class HttpClient(Client):
    protocol = "openai"

    def __init__(self, url: str, api_key: str | None, ca_file: str | None = None) -> None:
        super().__init__(url, api_key)
        self.root = url.removesuffix("/v1")
        self._refused: frozenset[str] = frozenset()
        tls = trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), File("--tls-ca-file", ca_file)) if ca_file else True
        self._session = aiohttp.ClientSession(
            # An idle connection is dropped before uvicorn's 5 s, or a request could meet it closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=tls),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "accept-encoding": "identity"},
        )

    async def stream(self, call: Call, reception: Reception) -> None:
        """An option that the server refuses by name is left out from then on."""
        while True:
            reception.left_out = left_out = self._refused
            try:
                return await self._post(call, reception)
            except CallError as error:
                named = [name for name in _OPTIONAL if name in str(error) and name not in left_out]
                if error.fault != "invalid" or not named:
                    raise
                self._refused |= {named[0]}

    async def models(self) -> dict[str, int | None]:
        try:
            models = msgspec.json.decode(await self.get(f"{self.root}/v1/models"), type=_Models)
        except msgspec.DecodeError as error:
            raise CallError("other", f"/v1/models is no list of models: {error}") from None
        return {model.id: model.max_model_len for model in models.data}

    async def status(self) -> Mapping[str, Any] | None:
        with suppress(CallError, msgspec.DecodeError):
            return msgspec.json.decode(await self.get(f"{self.root}/status"), type=dict[str, Any])
        return None

    async def get(self, url: str) -> bytes:
        with _explaining():
            async with self._session.get(
                url, headers=self._headers(), timeout=_ASIDE_TIMEOUT, allow_redirects=False
            ) as response:
                await _check(response)
                return await response.read()

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, call: Call, reception: Reception) -> None:
        url = f"{self.root}/v1/{'chat/' if call.as_chat else ''}completions"
        body = msgspec.json.encode(_body(call, self._refused))
        with _explaining():
            async with self._session.post(
                url, data=body, headers=self._headers(call.api_key), allow_redirects=False
            ) as response:
                await _check(response)
                events = EventReader(reception)
                while data := await response.content.readany():
                    events.feed(data)
                    if reception.has_enough:
                        response.close()  # closing the connection is what cancels the work
                        return
                events.end()

    def _headers(self, api_key: str | None = None) -> dict[str, str]:
        api_key = api_key or self.api_key
        return {"authorization": f"Bearer {api_key}"} if api_key else {}


def _body(call: Call, left_out: frozenset[str]) -> dict[str, Any]:
    usage = {name: True for name in ("include_usage", "continuous_usage_stats") if name not in left_out}
    body: dict[str, Any] = {"model": call.model, "max_tokens": call.max_tokens, "stream": True, "stream_options": usage}
    body |= {"messages": [{"role": "user", "content": call.prompt}]} if call.as_chat else {"prompt": call.prompt}
    body |= {"temperature": 0} if call.greedy else {"temperature": 1, "ignore_eos": True}
    if call.priority:
        body["priority"] = call.priority
    return {name: value for name, value in body.items() if name not in left_out}


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    body = await response.content.read(_MOST_ERROR_BYTES)
    fault = _FAULTS.get(response.status, "other")
    if fault == "overloaded" and _RATE_LIMIT_CODE.search(body):
        fault = "limited"
    raise CallError(fault, f"HTTP {response.status}: {error_text(body)}", _retry_after_s(response.headers))


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """The standard header is rounded up to whole seconds, so the finer one comes first."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", wait := headers.get(name, "")):
            return float(wait) * unit_s
    return None


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientPayloadError:
        raise CallError("other", "the connection broke in the middle of the reply") from None
    except (aiohttp.ClientConnectionError, OSError) as error:  # a timeout too
        raise CallError("unavailable", str(error) or type(error).__name__) from None
    except aiohttp.ClientResponseError:  # its own text would show the request's headers
        raise CallError("other", "the reply is not HTTP; for a gRPC port, write grpc://") from None
    except aiohttp.ClientError as error:
        raise CallError("other", str(error) or type(error).__name__) from None
