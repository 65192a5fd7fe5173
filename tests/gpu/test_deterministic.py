"""With --deterministic, a request has the same bits in bf16 whatever happens around it."""

import pytest

from tests.support.checkpoints import runner_for
from tests.support.generation import Generation, random_record

pytestmark = pytest.mark.gpu

WATCHED = random_record(999, 700, 120, vocab_size=128_000, temperature=0.8, top_p=0.9, logprobs=3)


@pytest.fixture(scope="module")
def outcome(slice_of_8b):
    def generate(others=(), *, deterministic=True, **settings):
        settings = {"kv_cache_tokens": 2**16, "max_model_len": 4096} | settings
        runner = runner_for(slice_of_8b, load_format="dummy", device="cuda", deterministic=deterministic, **settings)
        return Generation(runner, [*others, WATCHED]).finish()

    return generate


@pytest.fixture(scope="module")
def alone(outcome):
    return outcome().tokens["999", 0]


def crowd():
    return [random_record(i, 5 + i, 1 + i) for i in range(220)]


def test_in_a_crowd(outcome, alone):
    assert outcome(crowd()).tokens["999", 0] == alone


def test_chunked(outcome, alone):
    assert outcome(max_num_batched_tokens=37).tokens["999", 0] == alone


def test_cached(outcome, alone):
    generation = outcome()
    generation.tokens.clear()
    generation.submit(WATCHED)
    assert generation.finish().tokens["999", 0] == alone
    assert generation.cached_tokens


def test_preempted(outcome, alone):
    generation = outcome([random_record(0, 100, 400)], kv_cache_tokens=58 * 16)
    assert generation.preemptions
    assert generation.tokens["999", 0] == alone


def test_the_flag_is_what_makes_it_so(outcome):
    assert outcome(crowd(), deterministic=False).tokens["999", 0] != outcome(deterministic=False).tokens["999", 0]
