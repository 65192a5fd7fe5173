"""Client and AsyncClient against a whole Baton."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from baton_client import AsyncClient, Client, InvalidRequestError, Model, UnknownModelError
from tests.support.clients import connect
from tests.support.cluster import wait_for

__all__ = ["connect"]

CHAT = [{"role": "user", "content": "Hello"}]
SEEDED = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 7}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["°C", "°F"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
}


@pytest.fixture
def client(split, connect):
    yield connect(split.address)
    split.wait_until_idle()


def test_text_ids_and_chat_give_what_the_stubs_give(split, client):
    for prompt, fields in (("Hello", {"prompt": "Hello"}), (CHAT, {"chat": {"messages": CHAT}})):
        raw = split.generate(**fields, max_tokens=12, ignore_eos=True, sampling={"temperature": 1, "seed": 7})
        ids = client.tokenize(prompt)
        for reply in (client.generate(prompt, **SEEDED), client.generate(ids, **SEEDED)):
            [choice] = reply.choices
            assert (reply.text, choice.token_ids) == (raw.choices[0].text, raw.choices[0].token_ids)
            assert (choice.finish_reason, reply.route.transport, reply.route.seed) == ("length", "nixl", 7)
            assert (reply.usage.prompt_tokens, reply.usage.output_tokens) == (len(ids), 12)


def test_a_stream_adds_up_to_the_whole_reply_that_its_seed_gives(client):
    options = SEEDED | {"seed": None, "n": 3, "logprobs": 2}
    with client.stream(CHAT, **options) as stream:
        ids = (stream.request_id, stream.trace_id, stream.seed)
        parts, streamed = list(stream), stream.reply()
    assert (streamed.request_id, streamed.route.trace_id, streamed.route.seed) == ids
    whole = client.generate(CHAT, **options | {"seed": stream.seed})
    assert streamed.choices == whole.choices
    for choice in whole.choices:
        assert "".join(part.text for part in parts if part.index == choice.index) == choice.text
        assert [entry.token_id for entry in choice.logprobs] == choice.token_ids
        assert all(entry.logprob <= entry.top[0].logprob and len(entry.top) == 2 for entry in choice.logprobs)


def test_structured_output(client):
    options = {"temperature": 1, "seed": 3, "max_tokens": 200}
    assert list(json.loads(client.generate(CHAT, json_schema=SCHEMA, **options).text)) == ["unit", "days"]
    assert re.fullmatch(r"[0-9]{3}-[a-f]{2}", client.generate(CHAT, regex=r"[0-9]{3}-[a-f]{2}", **options).text)
    assert client.generate(CHAT, choice=["yes", "no"], **options).text in ("yes", "no")
    assert client.generate(CHAT, json_object=True, max_tokens=4).text.startswith("{")


def test_a_tool_round_trip(client):
    tools = [{"name": "forecast", "parameters": SCHEMA}]
    options = {"tools": tools, "tool_choice": {"name": "forecast"}, "seed": 3, "max_tokens": 200}
    [choice] = client.generate(CHAT, **options).choices
    [call] = choice.tool_calls
    assert (choice.finish_reason, call.name) == ("tool_calls", "forecast")
    assert list(json.loads(call.arguments)) == ["unit", "days"]
    with client.stream(CHAT, **options) as stream:
        assert [replace(streamed, id=call.id) for part in stream for streamed in part.tool_calls] == [call]

    turns = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = client.generate(turns, tools=tools, max_tokens=1)
    assert (
        reply.usage.prompt_tokens == len(client.tokenize(turns, tools=tools)) > len(client.tokenize(CHAT, tools=tools))
    )


def test_the_served_model_is_listed_and_no_other_is_found(client, model):
    assert client.list_models() == [Model(id=str(model), max_model_len=32_768)]
    assert client.generate("Hi", model=str(model), max_tokens=1).usage.output_tokens == 1
    with pytest.raises(UnknownModelError, match="other"):
        client.tokenize("Hi", model="other")


def test_a_refusal_names_its_field_and_request_before_any_block_begins(split, client):
    with pytest.raises(InvalidRequestError, match="top_p is 2") as refusal, client.stream("Hi", top_p=2):
        pytest.fail("the block began")
    error = refusal.value
    assert (error.field, error.reason, error.retry_after) == ("sampling.top_p", "INVALID_REQUEST", None)
    [line] = wait_for(
        lambda: [line for line in split.up.logs() if line.get("request_id") == error.request_id], "no line"
    )
    assert line["trace_id"] == error.trace_id

    with pytest.raises(InvalidRequestError) as refusal:
        client.generate("a" * 17 * 2**20)
    assert refusal.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_leaving_the_block_frees_the_workers(split, client):
    with client.stream("Hi", max_tokens=30_000, ignore_eos=True, metadata={"x-request-id": "left"}) as stream:
        next(stream)
    [line] = wait_for(lambda: [line for line in split.up.logs() if line.get("request_id") == stream.request_id], "none")
    assert (line["outcome"], line["caller_request_id"]) == ("cancelled", "left")


def test_batons_spans_join_the_callers_trace(client, collector):
    with TracerProvider().get_tracer("caller").start_as_current_span("checkout") as span:
        trace_id = client.generate("Hi", max_tokens=2).route.trace_id
        with client.stream("Hi", max_tokens=2) as stream:
            assert stream.trace_id == trace_id == trace.format_trace_id(span.context.trace_id)
    parent = span.context.span_id.to_bytes(8)
    wait_for(lambda: sum(span.parent_span_id == parent for _, span in collector.trace(trace_id)) == 2, "no children")


def test_threads_and_tasks_share_a_client(split):
    requests = [SEEDED | {"seed": seed} for seed in range(32)]
    with Client(split.address) as client, ThreadPoolExecutor(16) as threads:
        expected = list(threads.map(lambda options: client.generate("Hi", **options).text, requests))

    async def read(client, options):
        async with client.stream("Hi", **options) as stream:
            return "".join([part.text async for part in stream])

    async def main():
        async with AsyncClient(split.address) as client:
            return await asyncio.gather(*(read(client, options) for options in requests))

    assert asyncio.run(main()) == expected
    assert len(set(expected)) == len(requests)
