"""In bf16, a seeded request gives the same tokens and logprobs, whatever happens to it."""

import pytest

from tests.support.cluster import wait_for
from tests.support.traffic import answer, crowd, expect_short_answers, seeded

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2  # KV heads, layers, K and V, tokens, head size, bf16


@pytest.mark.parametrize("prompt_tokens", [1, 16, 17, 300])
def test_split_and_whole_or_colocated_and_chunked(split, colocated, prompt_tokens):
    request = seeded(f"placement {prompt_tokens}", prompt_tokens)
    moved, unmoved = split.generate(**request), colocated.generate(**request)
    assert (moved.route.prefill_worker, moved.route.decode_worker) == ("prefill-0", "decode-0")
    assert (moved.route.transport, moved.route.kv_bytes) == ("nixl", -(-prompt_tokens // 16) * BLOCK_BYTES)
    assert (unmoved.route.transport, unmoved.route.kv_bytes) == ("none", 0)
    assert moved.usage.cached_tokens == unmoved.usage.cached_tokens == 0
    assert answer(moved) == answer(unmoved)


def test_the_seed_is_what_decides(split):
    request = seeded("seed")
    del request["sampling"]["seed"]
    first, second = split.generate(**request), split.generate(**request)
    assert answer(first) != answer(second)
    request["sampling"]["seed"] = first.route.seed
    assert answer(split.generate(**request)) == answer(first)


def test_alone_or_in_a_crowd(split, colocated):
    requests = [seeded(f"crowd {i}", 20 + 37 * i) for i in range(5)]
    with crowd(split, 6):
        crowded = [call.result() for call in [split.submit(**request) for request in requests]]
    assert not any(reply.usage.cached_tokens for reply in crowded)
    assert [answer(reply) for reply in crowded] == [answer(colocated.generate(**request)) for request in requests]


def test_cold_or_cached_on_both_sides(split):
    request = seeded("cache", 200)
    cold, cached = split.generate(**request), split.generate(**request)
    assert (cold.usage.cached_tokens, cached.usage.cached_tokens) == (0, 192)
    assert (cold.route.kv_bytes, cached.route.kv_bytes) == (13 * BLOCK_BYTES, BLOCK_BYTES)
    assert answer(cold) == answer(cached)


@pytest.mark.parametrize("cluster", ["colocated", "tcp"])
def test_preempted_or_not(split, cluster, request):
    small = request.getfixturevalue(cluster)
    # Two start in a pool of 512 tokens, but they cannot end there together.
    requests = [seeded(f"preemption {i}", 190, 200) for i in range(5)]

    def replies_with_a_preemption():
        """On a busy machine the requests may happen not to meet."""
        expect_short_answers(small)
        replies = [call.result() for call in [small.submit(**request) for request in requests]]
        return any(reply.route.attempts > 1 for reply in replies) and replies

    squeezed = wait_for(replies_with_a_preemption, "no request was preempted")
    roomy = [call.result() for call in [split.submit(**request) for request in requests]]
    assert max(reply.route.attempts for reply in roomy) == 1
    assert [answer(reply) for reply in squeezed] == [answer(reply) for reply in roomy]
    small.wait_until_idle()


@pytest.mark.parametrize(("cluster", "transport"), [("tcp", "nixl"), ("apart", "grpc")])
def test_over_any_transport_with_several_choices(colocated, cluster, transport, request):
    fields = seeded(f"choices {cluster}", 150, 20, n=3)
    reply = request.getfixturevalue(cluster).generate(**fields)
    assert (reply.route.transport, reply.route.kv_bytes) == (transport, 10 * BLOCK_BYTES)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert answer(reply) == answer(colocated.generate(**fields))


def test_streamed_or_whole(split):
    request = seeded("stream")
    *parts, last = split.stream(**request)
    pieces = [choice for part in [*parts, last] for choice in part.choices]
    [whole] = split.generate(**request).choices
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [entry for piece in pieces for entry in piece.logprobs] == list(whole.logprobs)
    assert last.HasField("route")
    assert not any(part.HasField("route") for part in parts)
