"""Formats and tools through real processes. The model is random, so only the grammar makes its output valid."""

import json
import re

import grpc
import pytest

from baton_client.v1 import inference_pb2 as pb
from tests.support.cluster import wait_for
from tests.support.schemas import SCHEMAS, check
from tests.support.traffic import answer, crowd, expect_short_answers, seeded

QUESTION = {"role": "user", "content": "Who is it?"}


def held(name, prompt_tokens=100, max_tokens=400, n=1, **response_format):
    return seeded(name, prompt_tokens, max_tokens, n=n, ignore_eos=False, response_format=response_format)


def test_100_of_100_sampled_outputs_validate_against_their_schemas(split):
    calls = [split.submit(**held(f"schema {i}", n=10, json_schema=json.dumps(s))) for i, s in enumerate(SCHEMAS)]
    outputs = []
    for schema, call in zip(SCHEMAS, calls, strict=True):
        reply = call.result()
        assert (reply.route.prefill_worker, reply.route.decode_worker) == ("prefill-0", "decode-0")
        for choice in reply.choices:
            assert choice.finish_reason == pb.FINISH_REASON_STOP, choice.text
            check(choice.text, schema)
            outputs.append(choice.text)
    assert len(outputs) == 100
    assert len(set(outputs)) > 80


def test_a_choice_and_a_json_object(split):
    texts = ["yes", "no", "é😀 perhaps"]
    assert {c.text for c in split.generate(**held("choice", n=40, choice={"texts": texts})).choices} == set(texts)
    [first] = split.generate(**held("object", max_tokens=1, json_object={})).choices
    assert (first.text[0], first.finish_reason) == ("{", pb.FINISH_REASON_LENGTH)


def test_a_format_holds_through_preemption_and_changes_no_token(split, tcp):
    pattern = r"(\d[a-z] ){70}"  # this tokenizer spends a token on each digit
    requests = [held(f"held preemption {i}", 190, 300, regex=pattern) for i in range(5)]

    def replies_with_a_preemption():
        expect_short_answers(tcp)
        replies = [call.result() for call in [tcp.submit(**request) for request in requests]]
        return any(reply.route.attempts > 1 for reply in replies) and replies

    squeezed = wait_for(replies_with_a_preemption, "no request was preempted")
    assert all(re.fullmatch(pattern, reply.choices[0].text) for reply in squeezed)
    assert [answer(reply) for reply in squeezed] == [answer(split.generate(**request)) for request in requests]
    tcp.wait_until_idle()


# The tokenizer has no token for this byte, which only a worker finds out: the prefill worker, or the decode worker.
@pytest.mark.parametrize("text", ["", "1234"])
def test_a_dead_end_fails_only_its_own_request(split, text):
    with crowd(split, 1):
        stream, received = split.stream(**held("dead end", regex=text + r"\x04")), []
        with pytest.raises(grpc.RpcError) as failure:
            received.extend(choice for message in stream for choice in message.choices)
    assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert failure.value.details().startswith("response_format.regex could not be kept to: no token")
    assert ("".join(choice.text for choice in received), any(c.finish_reason for c in received)) == (text, False)


def test_a_schema_that_would_crash_a_worker_is_refused(split):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(12_000)}
    with crowd(split, 1), pytest.raises(grpc.RpcError) as failure:
        split.generate(**held("crash", json_schema=json.dumps({"$ref": "#/$defs/0", "$defs": links})))
    assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_tool_round_trip_streamed_and_whole(split):
    tools = [{"name": "find", "parameters": json.dumps(SCHEMAS[0])}, {"name": "rest"}]
    request = {
        "chat": {"messages": [QUESTION], "tools": tools, "tool_choice": {"name": "find"}},
        "sampling": {"seed": 1},
    }
    [whole] = split.generate(**request).choices
    [call] = whole.tool_calls
    assert (call.name, whole.text, whole.finish_reason) == ("find", "", pb.FINISH_REASON_TOOL_CALLS)
    check(call.arguments, SCHEMAS[0])
    streamed = [part for message in split.stream(**request) for choice in message.choices for part in choice.tool_calls]
    assert [(part.name, part.arguments) for part in streamed] == [(call.name, call.arguments)]

    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call.id}]
    chat = {"messages": messages, "tools": tools, "tool_choice": {"mode": pb.TOOL_MODE_NONE}}
    [last] = split.generate(chat=chat, max_tokens=4).choices
    assert last.text
    assert not last.tool_calls
    split.wait_until_idle()
