"""Damaged requests to both APIs, beside a steady stream.

For a longer run: FUZZ_REQUESTS=20000 pytest --timeout 0 tests/e2e/test_fuzz.py
"""

import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx2
from openai.types import Completion, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.cluster import DEADLINE_S
from tests.support.fuzz import Fuzzer
from tests.support.web import CHAT, TEXT, Web, events_of

REQUESTS = int(os.environ.get("FUZZ_REQUESTS", 400))  # to each API
STEADY = {"prompt": "A steady stream", "seed": 1, "max_tokens": 300, "ignore_eos": True, "stream": True}
CALLERS_FAULTS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND}


def ask_over_http(web, seed):
    """The outcome, which is `served`, `refused` or what went wrong."""
    path, body = Fuzzer(seed).http_request()
    text = ""
    with web.stream("POST", path, content=body) as response, suppress(httpx2.RemoteProtocolError):
        for piece in response.iter_text():
            text += piece
    streamed = response.headers["content-type"].startswith("text/event-stream")
    last = text.removesuffix("\n\n").rpartition("\n\n")[2].removeprefix("data: ")
    if response.status_code != 200 or (streamed and last != "[DONE]"):
        error = ErrorObject.model_validate(json.loads(last)["error"])
        blames_caller = response.status_code < 500 and error.type == "invalid_request_error" and error.param
        return "refused" if blames_caller else f"seed {seed}: {response.status_code} {error}"
    for reply in events_of(text) if streamed else [json.loads(text)]:
        if path == CHAT:
            (ChatCompletionChunk if streamed else ChatCompletion).model_validate(reply)
        elif not streamed:  # the package's type requires the finish_reason that only a last chunk has
            Completion.model_validate(reply)
    return "served"


def ask_over_grpc(channel, seed):
    data = Fuzzer(seed).grpc_request()
    try:
        if seed % 2:
            channel.unary_unary("/baton.v1.InferenceService/Generate")(data, timeout=DEADLINE_S)
        else:
            list(channel.unary_stream("/baton.v1.InferenceService/GenerateStream")(data, timeout=DEADLINE_S))
    except grpc.RpcError as error:
        return "refused" if error.code() in CALLERS_FAULTS else f"seed {seed}: {error.code()} {error.details()}"
    return "served"


def steady_text(web):
    events = events_of(web.ask(TEXT, STEADY).text)
    assert events[-1]["route"]["attempts"] == 1
    return "".join(event["choices"][0]["text"] for event in events)


def test_no_request_is_the_servers_fault_or_changes_the_stream_beside_it(split):
    over = threading.Event()

    def keep_streaming():
        texts = {steady_text(web)}
        while not over.is_set():
            texts.add(steady_text(web))
        return texts

    earlier_lines = len(split.up.logs())
    with Web(split.url) as web, ThreadPoolExecutor(7) as threads:
        alone = steady_text(web)
        beside = threads.submit(keep_streaming)
        try:
            calls = [
                (threads.submit(ask_over_http, web, seed), threads.submit(ask_over_grpc, split.channel, seed))
                for seed in range(REQUESTS)
            ]
            outcomes = [Counter(call.result() for call in of_one_api) for of_one_api in zip(*calls, strict=True)]
        finally:
            over.set()
        assert beside.result() == {alone}
    print(outcomes)
    for counts in outcomes:
        assert [outcome for outcome in counts if outcome not in ("served", "refused")] == []
        assert min(counts["served"], counts["refused"]) > REQUESTS / 5
    split.wait_until_idle()
    assert [line for line in split.up.logs()[earlier_lines:] if line["level"] == "error"] == []
