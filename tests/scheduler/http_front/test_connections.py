"""Clients that leave, stall or come too many, and streams that fail."""

import json
import socket
from http.client import IncompleteRead

import openai
import pytest
from structlog.testing import capture_logs

from baton.errors import StartError
from tests.support.standins import LENGTH, wait_until
from tests.support.web import CHAT, TEXT, Web, response_on

HELLO = {"prompt": "hello"}


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(web, worker, stream):
    with capture_logs() as logs:
        with web.connect(TEXT, {"prompt": ["one", "two"], "stream": stream}):
            records = [worker.order("decode").record for _ in range(2)]
            worker.emit(records[0], [7])
        ids = {record.attempt.request_id for record in records}
        assert {worker.order("cancel").attempt.request_id for _ in records} == ids
        wait_until(lambda: [line["outcome"] for line in logs if line.get("request_id") in ids] == ["cancelled"] * 2)


def test_a_client_may_leave_in_the_middle_of_its_body(web):
    with capture_logs() as logs:
        web.connect(TEXT, b'{"prompt"', {"content-length": 100, "x-request-id": "half"}).close()
        wait_until(
            lambda: [line["outcome"] for line in logs if line.get("caller_request_id") == "half"] == ["cancelled"]
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_when_to_try_again_and_a_client_that_leaves_frees_its_place(scheduler, stream):
    fleet = scheduler(placement="colocate", max_queued_requests=1)
    worker = fleet.join("decode", max_num_seqs=1)
    with Web(fleet.url) as web, web.connect(TEXT, HELLO):
        worker.order("decode")
        with web.connect(TEXT, HELLO | {"stream": stream}):
            wait_until(lambda: web.get("/status").json()["queued"] == 1)
            refusal = web.ask(TEXT, HELLO | {"stream": stream})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert refusal.json()["error"]["type"] == "rate_limit_error"
        wait_until(lambda: web.get("/status").json()["queued"] == 0)


def test_no_prompt_of_a_list_is_started_unless_all_are_valid_and_may_wait(scheduler):
    fleet = scheduler(placement="colocate", max_queued_requests=2)
    worker = fleet.join("decode", max_num_seqs=1)
    with Web(fleet.url) as web, capture_logs() as logs:
        assert web.ask(TEXT, {"prompt": [[1], [10**6]]}).json()["error"]["param"] == "prompt[1]"
        assert "--max-queued-requests allows 2" in web.ask(TEXT, {"prompt": [[1]] * 3}).json()["error"]["message"]
        with web.connect(TEXT, {"prompt": [[2], [3]]}):
            assert worker.order("decode").record.prompt_ids == [2]
            wait_until(lambda: web.get("/status").json()["queued"] == 1)
            assert web.ask(TEXT, {"prompt": [[4], [5]]}).status_code == 429
    assert [line["prompt_tokens"] for line in logs if line.get("outcome") == "overloaded"] == [0]


def test_a_failed_stream_ends_with_an_error_and_a_cut(web, worker):
    with web.connect(TEXT, {"prompt": ["one", "two"], "stream": True}) as connection:
        worker.answer([7])
        worker.order("decode")
        response = response_on(connection)
        assert b'"finish_reason":"length"' in response.readline()
        worker.die()
        with pytest.raises(IncompleteRead) as cut:
            response.read()
    assert json.loads(cut.value.partial.strip().removeprefix(b"data: "))["error"]["code"] == "no_worker"


def test_a_stop_of_the_scheduler_reaches_the_openai_client_as_an_error(scheduler):
    fleet = scheduler(placement="colocate", served_model_name="m")
    worker = fleet.join("decode")
    with Web(fleet.url) as web:
        whole = web.submit(TEXT, HELLO)
        worker.order("decode")
        client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none", http_client=web)
        stream = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hello"}], stream=True)
        fleet.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert whole.result().status_code == 503


def test_a_request_that_keeps_failing_workers_is_not_to_be_retried(web, worker):
    call = web.submit(TEXT, HELLO)
    for _ in range(5):
        worker.returned(worker.order("decode").record, reason="a fault")
        worker.order("cancel")
    assert (call.result().status_code, call.result().headers["x-should-retry"]) == (500, "false")


def test_a_client_that_stops_reading_hurts_only_itself(web, worker, monkeypatch):
    monkeypatch.setattr("baton_scheduler.reply.MAX_UNREAD", 21 * 2000)
    top = {"logprob": -1 / 3, "top_ids": range(20), "top_logprobs": [-1 / 3] * 20}
    chat = {"messages": [{"role": "user", "content": "hello"}], "logprobs": True, "top_logprobs": 20}
    with web.connect(CHAT, chat | {"stream": True, "n": 24}) as stalled:
        record = worker.order("decode").record
        with web.connect(TEXT, HELLO | {"stream": True}) as connection:
            other, beside = worker.order("decode").record, response_on(connection)
            for turn in range(24):  # over a megabyte each: the sockets fill, and then the reply
                worker.emit(record, [7] * 1000, choice=turn, **top)
                worker.emit(other, [7], start=turn)
                assert beside.readline().startswith(b"data: ")
                assert beside.readline() == b"\n"
            assert worker.order("cancel").attempt == record.attempt
        with pytest.raises(IncompleteRead) as cut:
            response_on(stalled).read()
    assert b'"too_much_unread"' in cut.value.partial[-300:]


def test_a_connection_without_a_request_is_closed_and_one_that_waits_for_its_reply_is_not(scheduler, monkeypatch):
    monkeypatch.setattr("baton_scheduler.http_front.listener.KEEP_ALIVE_S", 0.5)
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode")
    with Web(fleet.url) as web, web.connect(TEXT, HELLO) as waiting, web.dial() as silent, web.dial() as halting:
        halting.sendall(b"POST /v1/comple")
        assert silent.recv(1) == halting.recv(1) == b""
        worker.answer([7])
        assert response_on(waiting).status == 200


def test_an_offer_to_upgrade_is_passed_over(web, worker):
    """Java's HTTP client makes it with every first request."""
    body = json.dumps(HELLO).encode()
    offer = {"content-length": len(body), "connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    with web.connect(TEXT, body, offer) as connection:
        worker.answer([7], LENGTH)
        assert response_on(connection).status == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_taken_port_ends_the_start(scheduler, host):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartError, match="another with --http-port"):
        scheduler(host=host, http_port=taken.getsockname()[1])
