"""A scheduler or a worker that is told to leave finishes what it has, and takes nothing new."""

import json

import grpc
import pytest

from tests.scheduler.test_fleet import hand_off, healthy, read
from tests.support.metrics import Scrape
from tests.support.standins import DEADLINE_S, LENGTH, wait_until
from tests.support.web import TEXT, Web, response_on


def test_the_scheduler_finishes_running_queued_and_half_sent_requests_and_refuses_new_ones(scheduler):
    fleet = scheduler(placement="colocate", drain_timeout=600)
    worker = fleet.join("decode", max_num_seqs=1)
    running = fleet.stream()
    record = worker.order("decode").record
    queued = fleet.generate()
    body = json.dumps({"prompt": "hello"}).encode()
    with Web(fleet.url) as web, web.connect(TEXT, body[:5], {"content-length": len(body)}) as half_sent:
        wait_until(lambda: web.get("/status").json()["queued"] == 1)
        web.get("/status")  # by now the route has run
        fleet.drain()
        wait_until(lambda: not healthy(fleet))
        assert (web.get("/health").status_code, web.get("/status").json()["draining"]) == (503, True)
        assert fleet.generate().code() == grpc.StatusCode.UNAVAILABLE
        assert web.ask(TEXT, {"prompt": "hello"}).json()["error"]["code"] == "shutting_down"

        worker.prefilled(record)
        worker.emit(record, [7, 8], finish=LENGTH)
        assert read(running, 2) == [7, 8]
        worker.answer([9])
        assert queued.result().choices[0].token_ids == [9]
        half_sent.sendall(body[5:])
        worker.answer([10])
        assert json.load(response_on(half_sent))["usage"]["completion_tokens"] == 1
    fleet.ended.result(DEADLINE_S)


@pytest.mark.parametrize("timeout_s", [0, 600])
def test_a_drain_ends_at_its_timeout_or_with_a_stop_and_open_streams_fail(scheduler, timeout_s):
    fleet = scheduler(placement="colocate", drain_timeout=timeout_s)
    worker = fleet.join("decode")
    stream = fleet.stream()
    worker.order("decode")
    fleet.drain()
    if timeout_s:
        wait_until(lambda: fleet.status().draining)
        fleet.stop()
    assert stream.code() == grpc.StatusCode.UNAVAILABLE
    fleet.ended.result(DEADLINE_S)


def test_a_draining_worker_keeps_its_streams_and_gets_no_more(scheduler):
    fleet = scheduler()
    prefill, leaving = fleet.join("prefill"), fleet.join("decode", "leaving")
    old = fleet.stream()
    record = hand_off(prefill, leaving, 7)
    leaving.drain()
    meanwhile = fleet.generate()
    prefill.answer([5, 6])
    assert "no decode worker can hold the request" in meanwhile.result().route.reason

    staying = fleet.join("decode", "staying")
    new = [fleet.stream() for _ in range(3)]
    for _ in new:
        hand_off(prefill, staying, 7)
    assert {w.id: w.state for w in fleet.status().workers if w.role == "decode"} == {
        "leaving": "draining",
        "staying": "ready",
    }
    leaving.emit(record, [8], start=1, finish=LENGTH)
    assert list(old)[-1].route.attempts == 1


def test_what_draining_workers_leave_unfinished_is_no_failure_and_they_are_not_lost(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode", "0")
    call = fleet.generate()
    for successor in "1234":
        worker.order("decode")
        worker.drain()
        leaving, worker = worker, fleet.join("decode", successor)
        leaving.die()
    worker.answer([7])
    assert call.result().route.attempts == 5
    page = Scrape(fleet.url)
    assert (page.sum("baton:replays_total", cause="drained"), page.sum("baton:workers_lost_total")) == (4, 0)
