"""When the clients resume, and when they give up."""

import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton_client import BatonError, Client, InvalidRequestError, UnavailableError
from baton_client.v1 import inference_pb2 as pb
from tests.client.test_faults import DOG, FOX, background, folder, streamed, whole
from tests.client.test_gateway import HEADER, Gateway, refusing
from tests.support.cluster import free_port
from tests.support.metrics import Scrape
from tests.support.pieces import write_model
from tests.support.standins import running_scheduler, wait_until

__all__ = ["background", "folder"]

Code = grpc.StatusCode
STOP = pb.FINISH_REASON_STOP
READ = queue.SimpleQueue()  # a scripted call breaks only once its parts have been read: grpcio may drop what is unread


class Scripted(Gateway):
    """Answers each call with the next of `calls`, and all further ones with the last."""

    def __init__(self, *calls):
        super().__init__()
        self.requests, self._calls = [], calls

    def Generate(self, request, context):
        self.requests.append(request)
        return self._calls[min(len(self.requests), len(self._calls)) - 1](context)

    GenerateStream = Generate


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("baton_client._attempts.FIRST_BACKOFF_S", 0.001)
    servers = []
    while not READ.empty():
        READ.get()

    def serve(*calls):
        servers.append(Scripted(*calls))
        return servers[-1].listen(), servers[-1].requests

    yield serve
    for server in servers:
        server.server.stop(None).wait()


def sending(*messages, then=None):
    def handle(context):
        context.send_initial_metadata(HEADER)
        yield from (pb.GenerateResponse(**message) for message in messages)
        if then:
            for _ in messages:
                READ.get(timeout=60)
            context.abort(then, "broken")

    return handle


def breaking(context):
    context.send_initial_metadata(HEADER)
    context.abort(Code.UNAVAILABLE, "broken")


def read(client, **options):
    with client.stream("a", **options) as stream:
        return [READ.put(None) or each.text for each in stream]


def part(index, id, **fields):
    return {"choices": [{"index": index, "token_ids": [id], "text": str(id), **fields}]}


def test_a_stream_sends_all_that_it_received_and_repeats_nothing(serve, connect):
    address, requests = serve(
        sending(part(1, 5, finish_reason=STOP) | {"system_fingerprint": "fp"}, part(0, 6), then=Code.UNAVAILABLE),
        *[refusing(Code.UNAVAILABLE)] * 3,
        refusing(Code.RESOURCE_EXHAUSTED, retry_ms=1),
        *[sending(part(0, 7), then=Code.UNAVAILABLE)] * 6,
        sending({"choices": [{"index": 1, "finish_reason": STOP}]}, part(0, 8, finish_reason=STOP) | {"usage": {}}),
    )
    assert read(connect(address), n=2) == list("567777778")
    choices = [{"index": 1, "token_ids": [5]}, {"index": 0, "token_ids": [6, *[7] * 6]}]
    assert (requests[-1].resume, requests[-1].sampling.seed) == (pb.Resume(choices=choices, system_fingerprint="fp"), 1)


def test_a_whole_reply_is_asked_for_again_with_its_seed_beyond_max_retries(serve, connect):
    address, requests = serve(breaking, *[refusing(Code.UNAVAILABLE)] * 4, lambda _: pb.GenerateResponse(**part(0, 5)))
    assert connect(address).generate("a").text == "5"
    assert [request.sampling.HasField("seed") and request.sampling.seed for request in requests] == [False, *[1] * 5]


@pytest.mark.parametrize(
    ("code", "settings"),
    [(Code.INTERNAL, {}), (Code.UNAVAILABLE, {"resume_timeout": 0}), (Code.UNAVAILABLE, {"max_retries": 0})],
)
def test_a_stream_is_not_resumed_if_it_failed_for_good_or_its_caller_said_so(serve, connect, code, settings):
    address, requests = serve(sending(part(0, 5), then=code))
    with pytest.raises(BatonError) as failure:
        read(connect(address, **settings))
    assert (failure.value.code, len(requests)) == (code, 1)


@pytest.mark.parametrize("call", [whole, streamed])
def test_a_request_that_breaks_every_server_is_given_up(serve, call):
    address, requests = serve(breaking)
    with pytest.raises(UnavailableError), Client(address) as client:
        call(client, "a")
    assert len(requests) == 5


@pytest.mark.parametrize("limit", ["resume_timeout", "timeout"])
def test_patience_ends(serve, connect, limit):
    address, requests = serve(sending(part(0, 5), then=Code.UNAVAILABLE), refusing(Code.UNAVAILABLE))
    with pytest.raises(BatonError) as failure:
        read(connect(address, **{"timeout": 120, limit: 0.5}))
    assert failure.value.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)
    assert len(requests) <= 10  # whose waits, doubling from a millisecond, fit in that time


def test_closing_the_client_ends_the_wait(serve):
    address, requests = serve(sending(part(0, 5), then=Code.UNAVAILABLE), refusing(Code.UNAVAILABLE))
    client = Client(address)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(read, client)
        wait_until(lambda: len(requests) > 5)
        client.close()
    assert result.exception().code is Code.CANCELLED


@pytest.mark.parametrize("same_model", [True, False])
def test_a_stream_outlives_a_drain_timeout_unless_the_model_has_changed(
    folder, tmp_path, connect, background, same_model
):
    settings = {"placement": "colocate", "grpc_port": free_port(), "served_model_name": "m"}
    client = connect(f"127.0.0.1:{settings['grpc_port']}")
    with running_scheduler(folder, drain_timeout=0, **settings) as fleet:
        worker, result = fleet.join("decode"), background(streamed, client, "a")
        first = worker.order("decode").record
        worker.prefilled(first)
        worker.emit(first, [FOX])
        wait_until(lambda: Scrape(fleet.url).sum("vllm:generation_tokens_total"))
        fleet.drain()
        fleet.ended.result(60)
    with running_scheduler(folder if same_model else write_model(tmp_path), **settings) as fleet:
        worker = fleet.join("decode")
        if same_model:
            again = worker.answer([DOG])
            assert (again.emitted_ids, again.sampling, result.result().text) == ([FOX], first.sampling, " fox dog")
        else:
            assert (type(result.exception()), result.exception().field) == (
                InvalidRequestError,
                "resume.system_fingerprint",
            )
