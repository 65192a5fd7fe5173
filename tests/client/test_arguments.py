"""From a caller's arguments to protos and back, without a server."""

import dataclasses
import json
import math
import pickle

import grpc
import numpy as np
import pytest

import baton_client
from baton_client import Client, InvalidRequestError, OverloadedError
from baton_client._replies import read_choice
from baton_client._requests import generate_request, tokenize_request
from baton_client.v1 import inference_pb2 as pb

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"z": {"const": "é"}, "a": {"maximum": 2**63}}}
SCHEMA_TEXT = '{"type": "object", "properties": {"z": {"const": "é"}, "a": {"maximum": 9223372036854775808}}}'


def test_every_field_of_the_request_can_be_set():
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 2**64 - 1, "presence_penalty": 0.2}
    sampling |= {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "logit_bias": {7: -2}}
    plain = {"model": "m", "max_tokens": 5, "stop": ["a", "bc"], "stop_token_ids": [4], "ignore_eos": False, "n": 2}
    plain |= {"logprobs": 0, "priority": -1}
    call = {"id": "c1", "name": "f", "arguments": "{}"}
    message = {"role": "assistant", "content": "a", "tool_calls": [call], "reasoning": "r"}
    chat = {"messages": [message | {"tool_call_id": "c0", "name": "n"}], "parallel_tool_calls": False}
    tool = {"name": "f", "description": "d", "strict": True}
    options = {"tools": [tool | {"parameters": SCHEMA}], "tool_choice": {"name": "f"}, "parallel_tool_calls": False}
    options |= {"chat_template_kwargs": {"enable_thinking": False}}

    request = generate_request(chat["messages"], plain | sampling | options | {"regex": "a+", "timeout": 1})

    chat |= {"tools": [tool | {"parameters": SCHEMA_TEXT}], "tool_choice": {"name": "f"}}
    chat |= {"chat_template_kwargs": '{"enable_thinking": false}'}
    assert request == pb.GenerateRequest(**plain, sampling=sampling, chat=chat, response_format={"regex": "a+"})
    assert tokenize_request(chat["messages"], options | {"model": "m"}) == pb.TokenizeRequest(model="m", chat=chat)
    # A field that is added to the protos fails here until the client has it.
    for part in (request, request.sampling, request.chat, request.chat.messages[0], request.chat.tools[0]):
        unset = set(part.DESCRIPTOR.fields) - {field for field, _ in part.ListFields()}
        assert {field.name for field in unset} <= {"prompt", "token_ids", "resume"}  # a stream sets the last itself


@pytest.mark.parametrize("name", ["Choice", "Model", "Route", "TokenLogprobs", "ToolCall", "TopLogprob", "Usage"])
def test_every_field_of_a_reply_can_be_read(name):
    fields = dataclasses.fields(getattr(baton_client, name))
    assert {field.name for field in fields} == set(getattr(pb, name).DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ("", {}, {"prompt": ""}),
        ("a", dict.fromkeys(baton_client.Options.__annotations__), {"prompt": "a"}),
        (range(3), {}, {"token_ids": {"ids": [0, 1, 2]}}),
        (np.array([4, 5]), {}, {"token_ids": {"ids": [4, 5]}}),
        ([], {}, {"chat": {}}),
        ([{"role": "assistant", "content": None}], {}, {"chat": {"messages": [{"role": "assistant"}]}}),
        ("a", {"stop": "END"}, {"prompt": "a", "stop": ["END"]}),
        ("a", {"json_object": True}, {"prompt": "a", "response_format": {"json_object": {}}}),
        ("a", {"json_object": False, "regex": ""}, {"prompt": "a", "response_format": {"regex": ""}}),
        ("a", {"json_schema": SCHEMA}, {"prompt": "a", "response_format": {"json_schema": SCHEMA_TEXT}}),
        ("a", {"json_schema": {}}, {"prompt": "a", "response_format": {"json_schema": "{}"}}),
        ("a", {"choice": ("x", "y")}, {"prompt": "a", "response_format": {"choice": {"texts": ["x", "y"]}}}),
        ("a", {"choice": []}, {"prompt": "a", "response_format": {"choice": {}}}),
        (CHAT, {"tool_choice": "none"}, {"chat": {"messages": CHAT, "tool_choice": {"mode": pb.TOOL_MODE_NONE}}}),
    ],
)
def test_the_forms_of_inputs_and_options(prompt, options, expected):
    assert generate_request(prompt, options) == pb.GenerateRequest(**expected)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        (b"bytes are a sequence of ints", {}, "input"),
        (CHAT[0], {}, "input"),
        (None, {}, "input"),
        ("half \ud83d", {}, "prompt"),
        ([1, -1], {}, "token_ids.ids"),
        (["two", "prompts"], {}, "token_ids.ids"),
        ([*CHAT, "Hi"], {}, "chat.messages[1]"),
        ([{"role": "user", "contents": "Hi"}], {}, "chat.messages[0].contents"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "chat.messages[0].content"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, "chat.messages[0].tool_calls"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "chat.tools[0].type"),
        (CHAT, {"tools": [{"name": "f", "parameters": {"const": math.nan}}]}, "chat.tools[0].parameters"),
        (CHAT, {"tools": 3}, "chat.tools"),
        (CHAT, {"tool_choice": "f"}, "chat.tool_choice"),
        ("a", {"tools": [{"name": "f"}]}, "chat.tools"),
        ("a", {"max_tokens": 2**31}, "max_tokens"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"seed": -1}, "sampling.seed"),
        ("a", {"temperature": 10**400}, "sampling.temperature"),
        ("a", {"logit_bias": {"7": 1}}, "sampling.logit_bias"),
        ("a", {"logit_bias": [7]}, "sampling.logit_bias"),
        ("a", {"choice": "yes"}, "response_format.choice.texts"),
        ("a", {"json_schema": SCHEMA_TEXT}, "response_format.json_schema"),
        ("a", {"json_schema": SCHEMA, "regex": "a"}, "response_format"),
    ],
)
def test_what_a_proto_cannot_hold_is_refused_by_its_field(prompt, options, field):
    with pytest.raises(InvalidRequestError) as refusal:
        generate_request(prompt, options)
    assert refusal.value.field == field
    assert refusal.value.message.startswith(f"{field} ")


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="'max_new_tokens'"):
        generate_request("a", {"max_new_tokens": 5})
    with pytest.raises(TypeError, match="'temperature'"):
        tokenize_request("a", {"temperature": 1})


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({"address": "http://127.0.0.1:8000/v1"}, {}, "gRPC port"),
        ({"api_key": "secret\n"}, {}, "api_key"),
        ({"api_key": ""}, {}, "api_key"),
        ({"tls": "ca.pem"}, {}, "tls"),
        ({"max_retries": -1}, {}, "max_retries"),
        ({}, {"timeout": math.nan}, "timeout"),
        ({"api_key": "secret"}, {"metadata": {"x-request-id": "é"}}, "x-request-id"),
        ({"api_key": "secret"}, {"metadata": {"a b": "c"}}, "'a b'"),
    ],
)
def test_a_bad_setting_is_named_and_the_key_is_not(settings, options, named):
    with pytest.raises((ValueError, TypeError), match=named) as refusal:
        Client(**settings)._attempts(options)
    assert "secret" not in str(refusal.value)


def test_a_choice_becomes_a_turn_that_survives_json():
    turn = {"reasoning": "hm", "tool_calls": [{"id": "c", "name": "f", "arguments": "{}"}]}
    stored = json.dumps([read_choice(pb.Choice(text="so", **turn)).message])
    [message] = generate_request(json.loads(stored), {}).chat.messages
    assert message == pb.ChatMessage(role="assistant", content="so", **turn)


def test_a_newer_servers_finish_reason_still_ends_a_choice():
    assert read_choice(pb.Choice(finish_reason=99)).finish_reason == "unknown"
    known = [read_choice(pb.Choice(finish_reason=value)).finish_reason for value in pb.FinishReason.values()]
    assert known == [None, *(name.removeprefix("FINISH_REASON_").lower() for name in pb.FinishReason.keys()[1:])]


def test_an_error_crosses_processes():
    error = OverloadedError("full", grpc.StatusCode.RESOURCE_EXHAUSTED, request_id="r", retry_after=1.0)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), vars(copy), str(copy)) == (OverloadedError, vars(error), "full (RESOURCE_EXHAUSTED, request r)")
