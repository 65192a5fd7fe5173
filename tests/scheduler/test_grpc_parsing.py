"""Large requests are counted before protobuf sees them."""

import asyncio
from types import SimpleNamespace

import pytest

from baton_client.v1 import inference_pb2 as pb
from baton_scheduler import limits
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.grpc_parsing import parse

LARGE = pb.GenerateRequest(model="m" * 2**16).SerializeToString()


def wire(**fields):
    """Repeating these bytes repeats the fields."""
    return pb.GenerateRequest(**fields).SerializeToString()


FLOODS = [
    (wire(stop=[""]) * 300_000, "stop has more than the 64"),
    (wire(chat={"messages": [{}] * 1000}) * 100, "chat.messages has more than the 8192"),
    (wire(chat={"messages": [{"tool_calls": [{}] * 1000}]}) * 100, "chat.messages.tool_calls has more"),
    (wire(chat={"tools": [{}] * 1000}) * 100, "chat.tools has more than the 512"),
    (wire(sampling={"logit_bias": {1: 1.0}}) * 10_000, "sampling.logit_bias has more than the 1024"),
    (wire(response_format={"choice": {"texts": [""] * 1000}}) * 100, "response_format.choice.texts has more"),
    (wire(token_ids={"ids": [1] * 1000}) * 2000, "token_ids has far more than the 4096"),
    (wire(n=1) * 300_000, "request has more than the 131072 fields"),
    (LARGE + b"\x0b", "request must be valid protobuf"),
    (LARGE + b"\xff" * 11, "request must be valid protobuf"),
]


@pytest.mark.parametrize(("data", "beginning"), FLOODS, ids=[beginning for _, beginning in FLOODS])
def test_a_flood_is_refused_unparsed(data, beginning):
    unparsable = SimpleNamespace(DESCRIPTOR=pb.GenerateRequest.DESCRIPTOR)
    with pytest.raises(InvalidRequest) as refusal:
        asyncio.run(parse(unparsable, data, 4096))
    assert str(refusal.value).startswith(beginning)


def test_a_request_at_every_limit_is_parsed_and_so_is_a_field_from_the_future():
    message = dict.fromkeys(("role", "content", "tool_call_id", "reasoning", "name"), "a")
    message["tool_calls"] = [{"id": "a", "name": "a", "arguments": "a"}]
    data = wire(
        chat={"messages": [message] * limits.MAX_MESSAGES, "tools": [{"name": "a"}] * limits.MAX_TOOLS},
        stop=["a"] * limits.MAX_STOPS,
        priority=-1,
        sampling={"temperature": 0.5, "logit_bias": dict.fromkeys(range(limits.MAX_LISTED_TOKENS), 1.0)},
        response_format={"choice": {"texts": ["a"] * limits.MAX_ALTERNATIVES}},
    )
    data += b"\xfa\x07\x02hi"
    assert asyncio.run(parse(pb.GenerateRequest, data, 4096)) == pb.GenerateRequest.FromString(data)
