"""`--placement auto` on real workers."""

from itertools import count

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.traffic import answer, seeded


@pytest.fixture(scope="module")
def auto(model):
    flags = ("--placement", "auto", "--prefill", 1, "--decode", 2, "--kv-cache-tokens", 2**16, "--itl-slo-ms", 5)
    with Cluster(model, "--device", "cpu", *flags) as baton:
        yield baton


def test_a_next_turn_reuses_the_kv_of_the_last_with_its_generated_tokens(auto, split):
    request = seeded("first turn", 40, 200)
    first = auto.generate(**request)
    request["token_ids"]["ids"] = [*request["token_ids"]["ids"], *first.choices[0].token_ids, 7, 8, 9]
    second = auto.generate(**request)
    assert second.route.prefill_worker == second.route.decode_worker == first.route.decode_worker
    assert second.usage.cached_tokens == (40 + 199) // 16 * 16  # the last token was never fed back
    assert answer(second) == answer(split.generate(**request))


def test_prompts_draw_a_decode_worker_to_their_side_and_no_token_changes(auto, split):
    def sent_until_a_role_has_changed():
        requests = [seeded(f"shift {next(numbers)}", 6000, 24) for _ in range(6)]
        replies = [call.result() for call in [auto.submit(**request) for request in requests]]
        assert {reply.route.attempts for reply in replies} == {1}
        return [worker.role for worker in auto.status().workers].count("prefill") == 2 and (requests, replies)

    numbers = count()
    requests, replies = wait_for(sent_until_a_role_has_changed, "no role changed", 40)
    assert [answer(reply) for reply in replies] == [answer(split.generate(**request)) for request in requests]
    wait_for(
        lambda: [link.state in ("ok", "slow") for link in auto.status().links] == [True] * 2, "a link is unchecked"
    )
    auto.wait_until_idle()
