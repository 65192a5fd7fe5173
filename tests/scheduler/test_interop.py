"""The protos and the server, as programs outside Python see them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.programs import run

pytestmark = pytest.mark.interop


def test_the_protos_pass_buf_lint():
    assert not run("buf", "lint").stdout


def test_grpcurl_calls_the_server_through_reflection(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode")
    assert "baton.v1.InferenceService" in run("grpcurl", "-plaintext", fleet.address, "list").stdout.split()

    def call(method, request):
        return run("grpcurl", "-plaintext", "-d", json.dumps(request), fleet.address, method, status=None)

    assert json.loads(call("grpc.health.v1.Health/Check", {}).stdout) == {"status": "SERVING"}
    refused = call("baton.v1.InferenceService/Generate", {"prompt": "hello", "n": -1})
    assert "InvalidArgument" in refused.stderr
    assert '"field": "n"' in refused.stderr

    with ThreadPoolExecutor() as pool:
        result = pool.submit(call, "baton.v1.InferenceService/GenerateStream", {"prompt": "hello", "max_tokens": 1})
        worker.answer([5 + ord("a")])  # the small tokenizer's bytes start at id 5
    (choice,) = json.loads(result.result().stdout)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a", "FINISH_REASON_LENGTH")
