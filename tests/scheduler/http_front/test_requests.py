"""What a body becomes, and how a wrong one is refused."""

import json
import math

import pytest
from openai.types import ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParameters

from baton.core.request import Sampling
from baton.rpc.records import record_from_proto
from baton_client.v1.inference_pb2 import TokenizeRequest
from baton_scheduler.asked import AskedCall, AskedChat, AskedFormat, AskedMessage, AskedTool, NamedTool
from baton_scheduler.http_front.chat_request import translate_chat
from tests.support.pieces import EOS
from tests.support.web import CHAT, TEXT, response_on

USER = {"role": "user", "content": "hello"}
PLAIN = {CHAT: {"messages": [USER]}, TEXT: {"prompt": "hello"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def record_of(web, worker, path, fields):
    with web.connect(path, PLAIN[path] | fields):
        record = record_from_proto(worker.order("decode").record)
    worker.order("cancel")
    return record


def gist(record):
    return record.prompt_ids, record.sampling, record.max_tokens, record.stop_token_ids, record.choices


@pytest.mark.parametrize(
    ("path", "own"),
    [
        (TEXT, {"max_tokens": 5, "logprobs": 3}),
        (CHAT, {"max_tokens": 9, "max_completion_tokens": 5.0, "logprobs": True, "top_logprobs": 3}),
    ],
)
def test_every_option_reaches_the_worker(web, worker, path, own):
    sampling = {"temperature": 2, "top_p": 0.8, "top_k": 7, "min_p": 0.1, "seed": 2**64 - 1, "presence_penalty": 0.2}
    sampling |= {"frequency_penalty": 0.3, "repetition_penalty": 1.4}
    rest = {"model": "maker/pieces", "logit_bias": {"9": -1}, "stop_token_ids": [11], "n": 2, "priority": -3}
    record = record_of(web, worker, path, sampling | rest | own)
    assert record.sampling == Sampling(**sampling, logit_bias=((9, -1.0),), logprobs=3)
    assert (record.max_tokens, record.choices, record.stop_token_ids, record.rank.priority) == (
        5,
        (0, 1),
        {11, EOS},
        -3,
    )
    assert not record_of(web, worker, path, {"ignore_eos": True}).stop_token_ids


@pytest.mark.parametrize(("path", "parameters"), [(CHAT, ChatParameters), (TEXT, TextParameters)])
def test_null_and_harmless_options_change_nothing(web, worker, path, parameters):
    plain = gist(record_of(web, worker, path, {"seed": 1}))
    nulls = dict.fromkeys([*parameters.__annotations__, "top_k", "structured_outputs", "never_heard_of"])
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "best_of": 1, "echo": False, "stop": ""}
    harmless |= {"prediction": {"type": "content", "content": "a guess"}}
    harmless |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": True}, "logprobs": False}
    for fields in (nulls | PLAIN[path], harmless):
        assert gist(record_of(web, worker, path, fields | {"seed": 1})) == plain


def test_a_negative_seed_is_its_unsigned_twin_and_minus_one_is_unset(web, worker):
    assert record_of(web, worker, TEXT, {"seed": -2}).sampling.seed == 2**64 - 2
    assert len({record_of(web, worker, TEXT, {"seed": -1}).sampling.seed for _ in range(2)}) == 2


def test_parts_and_the_developer_role_give_the_prompt_that_grpc_gives(fleet, web, worker):
    parts = [{"type": "text", "text": "one </s>"}, {"type": "text", "text": "two", "cache_control": {}}]
    messages = [{"role": "developer", "content": "stop here"}, {"role": "user", "content": parts}]
    same = [{"role": "system", "content": "stop here"}, {"role": "user", "content": "one </s>\ntwo"}]
    expected = fleet.api.Tokenize(TokenizeRequest(chat={"messages": same})).token_ids
    assert record_of(web, worker, CHAT, {"messages": messages}).prompt_ids == tuple(expected)


def test_a_conversation_with_tools_is_translated_whole():
    call = {"id": "c", "type": "function", "index": 0, "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "hm", "annotations": []}
    body = {
        "messages": [turn, {"role": "tool", "content": "3", "tool_call_id": "c", "name": "f"}],
        "tools": [
            {"type": "function", "function": {"name": "f", "description": "d", "parameters": {}, "strict": True}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": None},
    }
    messages = [
        AskedMessage("assistant", "", [AskedCall("c", "f", "{}")], reasoning="hm"),
        AskedMessage("tool", "3", [], "c", name="f"),
    ]
    expected = AskedChat(messages, [AskedTool("f", "d", {}, True)], NamedTool("f"), False, {"enable_thinking": None})
    assert translate_chat(body).prompts[0].asked.input.chat == expected


def test_a_frameworks_notes_in_a_conversation_change_nothing():
    def chat_with(notes):
        call = {"id": "c", "function": {"name": "f"}} | notes
        return translate_chat({"messages": [USER | notes, {"role": "assistant", "tool_calls": [call]} | notes]})

    assert chat_with({"provider_specific_fields": {"refusal": None}, "images": [], "sent_at": 5}) == chat_with({})


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, AskedFormat(json_object=True)),
        (with_schema({}), AskedFormat(json_schema={})),
        (with_schema({"const": None}), AskedFormat(json_schema={"const": None})),
        ({"structured_outputs": {"json": "{}"}}, AskedFormat(json_schema="{}")),
        ({"structured_outputs": {"json_object": True}}, AskedFormat(json_object=True)),
        ({"structured_outputs": {"regex": "a+", "choice": None}}, AskedFormat(regex="a+")),
        ({"structured_outputs": {"choice": ["a"]}}, AskedFormat(choice=["a"])),
    ],
)
def test_each_way_of_asking_for_a_format(fields, expected):
    assert translate_chat(PLAIN[CHAT] | fields).prompts[0].asked.response_format == expected


def with_call(**function):
    return {"messages": [USER, {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}]}


REFUSALS = [
    # Names and types.
    (TEXT, {"prompt": None}, "prompt", "is required"),
    (TEXT, {"prompt": 5}, "prompt", "is 5"),
    (TEXT, {"prompt": [1, True]}, "prompt[1]", "is true"),
    (TEXT, {"prompt": ["a", [1, "b"]]}, "prompt[1][1]", "must be a token id"),
    (TEXT, {"prompt": ["a"] * 1025, "n": 2}, "prompt", "at most 2048 choices"),
    (TEXT, {"prompt": ["a"] * 2000, "structured_outputs": {"regex": "a" * 9000}}, "prompt", "fewer at a time"),
    (TEXT, {"max_tokens": "5"}, "max_tokens", 'is "5", but must be a whole number'),
    (TEXT, {"n": 1.5}, "n", "whole number"),
    (TEXT, {"stream": 1}, "stream", "true or false"),
    (TEXT, {"temperature": 10**399}, "temperature", "must be a number"),
    (TEXT, {"stop": ["a", 1]}, "stop[1]", "must be a string"),
    (TEXT, {"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
    (TEXT, {"logit_bias": {"7": "1"}}, "logit_bias[7]", "must be a number"),
    (TEXT, {"temprature": 1}, "temprature", "not an option"),
    (TEXT, {"\ud800\n": 1}, '["\\ud800\\n"]', "not an option"),
    (CHAT, {"messages": "hello"}, "messages", "must be an array"),
    (CHAT, {"messages": [USER] * 8193}, "messages", "has 8193 entries, but at most 8192"),
    (CHAT, {"messages": [{"tool_calls": [0] * 4097}] * 2}, "messages", "has 8194 tool calls"),
    (CHAT, {"messages": [USER, {"role": "user"}]}, "messages[1].content", "is required"),
    (CHAT, {"tools": [TOOL] * 513}, "tools", "at most 512"),
    (CHAT, {"tool_choice": "any"}, "tool_choice", '"required"'),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type", "json_schema"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is required"),
    (CHAT, with_schema({}) | {"structured_outputs": {"regex": "a"}}, "structured_outputs", "cannot be combined"),
    # What would change the answer, and Baton lacks.
    (TEXT, {"echo": True}, "echo", "supports only false"),
    (TEXT, {"suffix": "end"}, "suffix", "supports only"),
    (TEXT, {"best_of": 3, "n": 2}, "best_of", "every choice"),
    (TEXT, {"guided_regex": "a"}, "guided_regex", "use structured_outputs.regex"),
    (CHAT, {"min_tokens": 3}, "min_tokens", "supports only 0"),
    (CHAT, {"modalities": ["audio"]}, "modalities", '["text"]'),
    (CHAT, {"functions": [{}]}, "functions", "use tools"),
    (CHAT, {"messages": [USER | {"function_call": {}}]}, "messages[0].function_call", "use tool_calls"),
    (CHAT, {"messages": [USER | {"prefix": True}]}, "messages[0].prefix", "only false"),
    (CHAT, {"messages": [USER | {"images": ["a"]}]}, "messages[0].images", "only []"),
    (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not an option"),
    (CHAT, {"tools": [{"custom": {}, "type": "custom"}]}, "tools[0].type", 'only "function"'),
    (CHAT, {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content[0]", "only text"),
    # The shared validator's, under the names that the caller used.
    (TEXT, {"prompt": []}, "prompt", "is empty"),
    (TEXT, {"prompt": [[1], [2**70]]}, "prompt[1]", "token id"),
    (TEXT, {"prompt": ["a", "\ud800"]}, "prompt[1]", "surrogate"),
    (TEXT, {"top_p": math.nan}, "top_p", "is nan"),
    (TEXT, {"logit_bias": {"7": math.inf}}, "logit_bias[7]", "is inf"),
    (TEXT, {"logprobs": 21}, "logprobs", "to 20"),
    (TEXT, {"n": 129}, "n", "to 128"),
    (TEXT, {"stop": ["a"] * 65}, "stop", "at most 64"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "to 20"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
    (CHAT, {"max_tokens": 4096}, "max_tokens", "leaves room"),
    (CHAT, {"messages": [USER | {"content": "\x01" * 4096}]}, "messages", "tokens"),
    (CHAT, {"messages": [USER | {"role": "robot"}]}, "messages[0].role", "robot"),
    (CHAT, with_call(name="f", arguments="{"), "messages[1].tool_calls[0].function.arguments", "JSON"),
    (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "a b"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "g"),
    (CHAT, with_schema({"type": "nothing"}), "response_format.json_schema.schema", "nothing"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex", ""),
    (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice", ""),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", ""),
]


@pytest.mark.parametrize(("path", "fields", "name", "words"), REFUSALS, ids=[name for _, _, name, _ in REFUSALS])
def test_a_refusal_names_the_parameter_and_comes_before_any_stream(web, worker, path, fields, name, words):
    with web.connect(path, PLAIN[path] | {"stream": True} | fields) as connection, response_on(connection) as response:
        assert response.status == 400
        error = ErrorObject.model_validate(json.load(response)["error"])
    assert (error.type, error.param) == ("invalid_request_error", name)
    assert error.message.startswith(f"{name} ")
    assert words in error.message
    assert response.headers["x-baton-request-id"]
    assert response.headers["x-baton-trace-id"]


@pytest.mark.parametrize("fields", [{"prompt": [1] * 4096}, {"prompt": ["a", "a" * 2**18]}, {"max_tokens": 4096}])
def test_a_prompt_that_does_not_fit_is_refused_as_callers_expect(web, fields):
    response = web.ask(TEXT, PLAIN[TEXT] | fields)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "prompt is too long" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "param"),
    [
        ("POST", CHAT, 404, "model_not_found", "model"),
        ("GET", "/v1/models/other", 404, "model_not_found", "model"),
        ("POST", "/v1/embeddings", 404, "unknown_route", None),
        ("GET", "/%ff%00", 404, "unknown_route", None),
        ("GET", CHAT, 405, "wrong_method", None),
    ],
)
def test_unknown_models_routes_and_methods(web, method, path, status, code, param):
    response = web.request(method, path, content=json.dumps(PLAIN[CHAT] | {"model": "other"}))
    error = ErrorObject.model_validate(response.json()["error"])
    assert (response.status_code, error.code, error.param) == (status, code, param)
    assert response.headers.get("allow") == ("POST" if status == 405 else None)
