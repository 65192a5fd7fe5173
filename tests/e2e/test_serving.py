"""Requests beside each other: short and long, finished and cancelled, good and bad."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton_client.v1.inference_pb2 import FINISH_REASON_STOP
from tests.support.cluster import wait_for
from tests.support.traffic import answer, crowd, seeded


def test_a_short_request_sent_during_a_long_one_finishes_first(split):
    with crowd(split, 1):
        assert split.generate(prompt="Hello", max_tokens=4, ignore_eos=True).usage.output_tokens == 4


def test_a_short_prompt_does_not_wait_for_all_of_a_very_long_one(split):
    long = split.submit(**seeded("very long", 32_000, 1))
    try:
        wait_for(lambda: any(worker.kv_blocks_held for worker in split.status().workers), "it never started")
        assert split.generate(**seeded("short", 10, 2)).usage.output_tokens == 2
        assert not long.done()
    finally:
        long.cancel()
    split.wait_until_idle()


@pytest.mark.parametrize("cluster", ["split", "colocated", "tcp", "apart"])
def test_after_a_mix_of_finishing_and_cancelling_no_block_is_held(split, cluster, request):
    baton = request.getfixturevalue(cluster)

    def client(number):
        chance = random.Random(number)
        # Five names, so that requests share prefixes with others that are cancelled halfway.
        fields = seeded(f"mix {number % 5}", chance.randint(1, 300), chance.choice([1, 2, 30]), n=chance.randint(1, 3))
        match number % 3:
            case 0:
                return fields, baton.generate(**fields)
            case 1:  # anywhere from the queue to the hand-off
                call = baton.stream(**fields | {"max_tokens": 150})
                time.sleep(chance.expovariate(1 / 0.02))
            case 2:  # the first token comes while the blocks are still on their way
                call = baton.stream(**fields | {"max_tokens": 150})
                next(call)
        call.cancel()
        return None

    with ThreadPoolExecutor(8) as clients:
        finished = list(filter(None, clients.map(client, range(60))))
    baton.wait_until_idle()
    assert len(finished) == 20
    for fields, reply in finished:
        assert answer(reply) == answer(split.generate(**fields))


def test_every_worker_of_several_gets_work(tcp):
    calls = [tcp.submit(**seeded(f"spread {i}", 100, 100)) for i in range(12)]
    routes = [call.result().route for call in calls]
    assert {route.prefill_worker for route in routes} == {"prefill-0", "prefill-1"}
    assert {route.decode_worker for route in routes} == {"decode-0", "decode-1"}


def test_a_stop_string_ends_the_text_before_it(split):
    request = seeded("stop string")
    text = split.generate(**request).choices[0].text
    stop = text[len(text) // 2 :][:12]  # longer than most tokens
    [choice] = split.generate(**request, stop=[stop]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], FINISH_REASON_STOP)
    split.wait_until_idle()


def test_a_request_that_ends_at_its_first_token_is_finished_by_the_prefill_worker(split):
    request = seeded("first token", 40, 1)
    first = split.generate(**request)
    stopped = split.generate(**request | {"max_tokens": 40, "stop_token_ids": first.choices[0].token_ids})
    for reply in (first, stopped):
        assert (reply.usage.output_tokens, reply.route.decode_worker) == (1, "prefill-0")
    split.wait_until_idle()


def test_a_request_one_block_larger_than_the_pool_is_refused_and_one_that_fills_it_is_served(colocated):
    with pytest.raises(grpc.RpcError) as refusal:
        colocated.generate(**seeded("pool", 500, 28))
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "--kv-cache-tokens" in refusal.value.details()
    assert colocated.generate(**seeded("pool", 500, 12)).usage.output_tokens == 12


BAD = [
    ({}, "input"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": "a" * 10_000_000}, "prompt"),
    ({"token_ids": {"ids": [1, 49_152]}}, "token_ids"),
    ({"chat": {"messages": [{"role": "pirate", "content": "Hi"}]}}, "role"),
    ({"prompt": "Hi", "max_tokens": 40_000}, "max_tokens"),
    ({"prompt": "Hi", "n": 0}, "n"),
    ({"prompt": "Hi", "stop_token_ids": [2**32 - 1]}, "stop_token_ids"),
    ({"prompt": "Hi", "sampling": {"temperature": math.nan}}, "temperature"),
    ({"prompt": "Hi", "sampling": {"logit_bias": {5: math.inf}}}, "logit_bias"),
]
EXTREME = [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_k": 2**31}, {"min_p": 1}, {"repetition_penalty": 100}]


def test_bad_and_extreme_requests_disturb_nobody(split):
    request = seeded("bystander", 50, 300)
    with crowd(split, 1):
        bystander = split.submit(**request)
        extremes = [split.submit(prompt="Hi", max_tokens=8, ignore_eos=True, sampling=options) for options in EXTREME]
        for fields, name in BAD:
            error = split.submit(**fields).exception()
            assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert name in error.details().split()[0]
        assert split.submit(prompt="Hi", model="other").exception().code() is grpc.StatusCode.NOT_FOUND
        assert split.submit(prompt="a" * 20_000_000).exception().code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [call.result().usage.output_tokens for call in extremes] == [8] * len(EXTREME)
        disturbed = bystander.result()
    assert answer(disturbed) == answer(split.generate(**request))


def test_every_process_is_spawned_and_none_is_a_fork(split):
    """A fork keeps its parent's command line, and with it a gRPC and a CUDA that no longer work."""
    split.generate(prompt="a", max_tokens=2, response_format={"regex": "spawned+"})
    children = split.up.children()
    assert any("baton.grammar.trial" in child.cmdline() for child in children)
    assert [child for child in children if child.cmdline() == child.parent().cmdline()] == []
