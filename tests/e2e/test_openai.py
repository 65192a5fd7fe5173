"""The real `openai` package against a running Baton."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.cluster import DEADLINE_S, wait_for


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome", "Berlin"]
    in_europe: bool


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Rome"]


def connect(baton, kind=openai.OpenAI):
    return kind(base_url=f"{baton.url}/v1", api_key="none", max_retries=0, timeout=DEADLINE_S)


def chat(baton, question, **fields):
    return {"model": baton.status().model, "messages": [{"role": "user", "content": question}], **fields}


@pytest.fixture(params=["sync", "async"])
def real_chats(request, real):
    """Calls a method of `chat.completions` on either client, and gives its result. `stream` gives the joined reply."""

    async def call_async(method, fields):
        async with connect(real, openai.AsyncOpenAI) as client:
            if method != "stream":
                return await getattr(client.chat.completions, method)(**fields)
            async with client.chat.completions.stream(**fields) as stream:
                return await stream.get_final_completion()

    def call_sync(method, fields):
        with connect(real) as client:
            if method != "stream":
                return getattr(client.chat.completions, method)(**fields)
            with client.chat.completions.stream(**fields) as stream:
                return stream.get_final_completion()

    return call_sync if request.param == "sync" else lambda method, fields: asyncio.run(call_async(method, fields))


def test_64_chats_at_once_each_get_the_answer_that_grpc_gives(split):
    chats = [chat(split, f"Question {seed}", seed=seed, max_tokens=12) for seed in range(64)]
    calls = [
        split.submit(chat={"messages": each["messages"]}, sampling={"seed": each["seed"]}, max_tokens=12)
        for each in chats
    ]
    expected = [call.result().choices[0].text for call in calls]
    assert len(set(expected)) == 64

    with connect(split) as client, ThreadPoolExecutor(64) as threads:
        replies = list(threads.map(lambda fields: client.chat.completions.create(**fields), chats))
    assert [reply.choices[0].message.content for reply in replies] == expected
    assert {reply.route["transport"] for reply in replies} == {"nixl"}

    async def stream_all():
        async def text_of(fields):
            chunks = await client.chat.completions.create(**fields, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

        async with connect(split, openai.AsyncOpenAI) as client:
            return await asyncio.gather(*map(text_of, chats))

    assert asyncio.run(stream_all()) == expected
    split.wait_until_idle()


def test_the_clients_own_joining_of_a_stream_gives_the_whole_reply(split):
    fields = chat(split, "Say something. " * 20, n=3, seed=1, max_tokens=30, logprobs=True, top_logprobs=2)
    with connect(split) as client:
        whole = client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            joined = stream.until_done().current_completion_snapshot

    def gist(reply):
        return [(c.index, c.message.content, c.logprobs.content, c.finish_reason) for c in reply.choices]

    assert gist(joined) == gist(whole)
    assert joined.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 90
    assert whole.usage.prompt_tokens_details.cached_tokens < joined.usage.prompt_tokens_details.cached_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_of_a_list_are_those_of_each_prompt_alone(split):
    with connect(split) as client:
        [model] = client.models.list()
        assert client.models.retrieve(model.id) == model

        def texts(prompt):
            reply = client.completions.create(model=model.id, prompt=prompt, seed=3, n=2, max_tokens=6)
            return [choice.text for choice in reply.choices]

        assert texts(["one", "two"]) == texts("one") + texts("two")
        assert texts([[500, 501], [502]]) == texts([500, 501]) + texts([502])


def test_refusals_are_the_clients_own_exceptions(split):
    with connect(split) as client:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**chat(split, "Hello", temperature=-1), stream=True)
        assert (refusal.value.param, bool(refusal.value.request_id)) == ("temperature", True)
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(**chat(split, "Hello", model="other"))


def test_closing_a_stream_frees_its_blocks(split):
    fields = chat(split, "Hello", max_tokens=30_000, extra_body={"ignore_eos": True})
    with connect(split) as client, client.chat.completions.create(**fields, stream=True) as stream:
        request_id = next(stream).id.removeprefix("chatcmpl-")
    split.wait_until_idle()
    [line] = wait_for(lambda: [line for line in split.up.logs() if line.get("request_id") == request_id], "no line")
    assert line["outcome"] == "cancelled"


@pytest.mark.parametrize("method", ["parse", "stream"])
def test_a_reply_is_parsed_into_a_pydantic_model(real, real_chats, method):
    fields = chat(real, "What is the capital of France?", response_format=Capital, temperature=0)
    assert real_chats(method, fields).choices[0].message.parsed.city == "Paris"


def test_a_regex_and_a_choice(split):
    def text(**format):
        fields = chat(split, "Hello", seed=1, extra_body={"structured_outputs": format})
        return client.chat.completions.create(**fields).choices[0].message.content

    with connect(split) as client:
        assert re.fullmatch(r"[0-9]{3}-[a-f]{2}", text(regex=r"[0-9]{3}-[a-f]{2}"))
        assert text(choice=["très bien", "mal"]) in ("très bien", "mal")


@pytest.mark.parametrize("method", ["parse", "stream"])
def test_a_tool_round_trip(real, real_chats, method):
    fields = chat(
        real, "What is the temperature in Paris?", tools=[openai.pydantic_function_tool(Weather)], temperature=0
    )
    [choice] = real_chats(method, fields | {"tool_choice": "required", "max_tokens": 80}).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert call.function.parsed_arguments == Weather(city="Paris")

    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"temperature": "23 degrees"})}
    fields["messages"] += [choice.message, result]
    [choice] = real_chats("create", fields | {"tool_choice": "none", "max_tokens": 24}).choices
    assert "23" in choice.message.content  # the number can come only from the result
    assert "<tool_call>" not in choice.message.content
    assert not choice.message.tool_calls
