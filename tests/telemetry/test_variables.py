"""OpenTelemetry's standard variables."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from baton.telemetry import traces
from tests.support.collector import Collector, attributes


@pytest.fixture
def trace_once(monkeypatch):
    """Runs a service that makes one span, and leaves this process's own tracer alone."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(traces, "FLUSH_TIMEOUT_S", 30)
    monkeypatch.setattr(
        trace, "set_tracer_provider", lambda provider: monkeypatch.setattr(traces, "_tracer", provider.get_tracer("t"))
    )

    def run(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        with traces.tracing("decode"):
            span = traces.start_span("work", {})
            span.end()
        assert int(traces.trace_id_of(span), 16)

    return run


@pytest.mark.parametrize(
    ("env", "services"),
    [
        ({}, ["baton-decode"]),
        ({"OTEL_SERVICE_NAME": "mine"}, ["mine"]),
        ({"OTEL_TRACES_EXPORTER": "zipkin, otlp"}, ["baton-decode"]),
        ({"OTEL_TRACES_EXPORTER": "none"}, []),
        ({"OTEL_SDK_DISABLED": "True"}, []),
        ({"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, []),
    ],
)
def test_what_is_exported(trace_once, env, services):
    with Collector() as collector:
        trace_once(collector.env | env)
    assert [service for service, _ in collector.received] == services


def test_http_protobuf(trace_once):
    posts = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            posts.append((self.path, self.headers["x-key"], ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        trace_once(
            {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
                "OTEL_EXPORTER_OTLP_HEADERS": "x-key=value",
                "no_proxy": "127.0.0.1",
            }
        )
    ((path, key, request),) = posts
    service = attributes(request.resource_spans[0].resource)["service.name"]
    assert (path, key, service) == ("/v1/traces", "value", "baton-decode")
