"""Every route and every RPC that the scheduler has, found by asking it, so that a new one is tried too."""

import re
from unittest import mock

import grpc

from baton_scheduler import ports
from tests.support.membership import SECRET
from tests.support.standins import bearer
from tests.support.web import Web

Code = grpc.StatusCode


def test_without_a_key_only_health_and_metrics_answer_over_http(scheduler):
    with Web(scheduler(api_key=["a-key"]).url) as web:
        listing = web.get("/none", headers={"authorization": "Bearer a-key"}).json()["error"]["message"]
        paths = re.findall(r"/[^,\s]+", listing.partition("Baton has")[2])
        assert {"/status", "/v1/chat/completions"} < set(paths)
        answered = {
            path
            for path in paths
            for method in ("GET", "HEAD", "POST", "OPTIONS")
            for headers in ({}, {"authorization": f"Bearer {SECRET}"})
            if web.request(method, path, headers=headers).status_code != 401
        }
    assert answered == {"/health", "/health/live", "/metrics"}


def test_without_a_key_only_health_answers_over_grpc(scheduler):
    methods = []

    def open_and_watch(*arguments, **options):
        opened, port = open_server(*arguments, **options)
        mount = opened.add_generic_rpc_handlers

        def note_and_mount(handlers):
            methods.extend(name for handler in handlers for name in handler._method_handlers)
            mount(handlers)

        opened.add_generic_rpc_handlers = note_and_mount
        return opened, port

    open_server = ports.open_server
    with mock.patch.object(ports, "open_server", open_and_watch):
        fleet = scheduler(api_key=["a-key"])

    def is_refused(method, metadata):
        call = fleet.channel.unary_stream(method)(b"", metadata=metadata, timeout=60)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code() is Code.UNAUTHENTICATED
        call.cancel()
        return False

    assert {"/baton.v1.InferenceService/Generate", "/baton.internal.v1.FleetService/Attach"} < set(methods)
    for metadata in None, bearer("a-ke"), bearer(SECRET):
        answered = {method.split("/")[1] for method in methods if not is_refused(method, metadata)}
        assert answered == {"grpc.health.v1.Health"}
    closed_to_a_key = {method for method in methods if is_refused(method, bearer("a-key"))}
    assert closed_to_a_key == {method for method in methods if method.startswith("/baton.internal.")}
