"""Admission as clients meet it, through a real scheduler with stand-in workers."""

import grpc
import pytest

from tests.support.standins import bearer, wait_until
from tests.support.web import Web


def test_a_wait_that_runs_out_is_a_429_even_for_a_stream(scheduler):
    fleet = scheduler(placement="colocate", max_queue_wait_ms=50)
    worker = fleet.join("decode", max_num_seqs=1)
    running = fleet.generate()
    worker.order("decode")
    error = fleet.generate().exception()
    assert (error.code(), "--max-queue-wait-ms" in error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)
    assert int(dict(error.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    with Web(fleet.url) as web:
        response = web.ask("/v1/completions", {"prompt": "hello", "stream": True})
    assert response.status_code == 429
    assert 0 < int(response.headers["retry-after-ms"]) <= 1000 * int(response.headers["retry-after"])
    running.cancel()


def test_a_deadline_too_near_for_the_prompt_is_refused_before_a_worker_hears_of_it(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode")
    worker.report(cost={"base_s": 1, "decode_s": 1, "prompt_token_s": 10, "steps": 100})
    wait_until(lambda: fleet.status().workers[0].step_cost.steps)
    error = fleet.generate(token_ids={"ids": [5] * 100}).exception()
    assert (error.code(), "first token would take" in error.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, True)
    reply = fleet.generate(token_ids={"ids": [5]}, max_tokens=1)
    assert worker.answer([7]).prompt_ids == [5]
    assert reply.result().usage.output_tokens == 1


@pytest.mark.parametrize(("claim", "keys"), [({"priority": -1}, []), ({"metadata": bearer("b")}, ["a", "b"])])
def test_a_preempted_stream_goes_on_where_it_stopped(scheduler, claim, keys):
    fleet = scheduler(placement="colocate", api_key=keys)
    fleet.key = "a" if keys else None
    worker = fleet.join("decode", max_num_seqs=2)
    first = fleet.generate()
    worker.order("decode")
    second = fleet.stream(max_tokens=2)
    record = worker.order("decode").record
    worker.prefilled(record)
    worker.emit(record, [7])
    assert next(second).choices[0].token_ids == [7]

    claimant = fleet.generate(max_tokens=1, **claim)
    assert worker.order("cancel").attempt == record.attempt
    worker.answer([8])
    assert claimant.result().choices[0].token_ids == [8]
    assert worker.answer([9]).emitted_ids == [7]
    assert [id for message in second for choice in message.choices for id in choice.token_ids] == [9]
    first.cancel()
