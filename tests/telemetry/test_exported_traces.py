"""A scheduler in a process of its own, since logs and traces are set up once for a process."""

import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from baton.errors import StartError
from baton.telemetry.traces import context_of, start_span, trace_id_of, tracing
from tests.support.cluster import Process, wait_for
from tests.support.collector import Collector, attributes
from tests.support.pieces import write_model
from tests.support.standins import Fleet

TRACE_ID, CALLER_SPAN = "ab" * 16, "cd" * 8


@contextmanager
def served_request(folder, env):
    """Yields `baton scheduler`, and the record and reply of a request that it has served."""
    flags = ("--model", write_model(folder), "--grpc-port", 0, "--placement", "colocate")
    with Process("scheduler", *flags, env=env) as scheduler:
        with closing(Fleet(scheduler.wait_for_output(r"listening on (\S+) ")[1])) as fleet:
            worker = fleet.join("decode")
            metadata = [("traceparent", f"00-{TRACE_ID}-{CALLER_SPAN}-01")]
            call = fleet.generate(prompt="a secret", sampling={"seed": 2**64 - 1}, metadata=metadata)
            record, reply = worker.answer([7]), call.result()
        yield scheduler, record, reply


def test_a_request_continues_its_callers_trace_and_closes_with_one_line(tmp_path):
    with Collector() as collector:
        env = collector.env | {"OTEL_RESOURCE_ATTRIBUTES": "site=test"}
        with served_request(tmp_path, env) as (scheduler, record, reply):
            wait_for(lambda: len(collector.received) == 4, "spans are missing")
            assert scheduler.stop() == 0
            logs, output = scheduler.logs(), scheduler.output()

    spans = {span.name: span for _, span in collector.trace(TRACE_ID)}
    root = spans.pop("baton.v1.InferenceService/Generate")
    assert (root.parent_span_id.hex(), reply.route.trace_id) == (CALLER_SPAN, TRACE_ID)
    parents = {name: span.parent_span_id for name, span in spans.items()}
    assert parents == dict.fromkeys(("prepare", "queue", "placement"), root.span_id)
    assert record.trace_context["traceparent"] == f"00-{TRACE_ID}-{root.span_id.hex()}-01"
    assert (attributes(root)["baton.request_id"], attributes(root)["baton.seed"]) == (reply.request_id, str(2**64 - 1))
    assert collector.resources[0].items() >= {"service.name": "baton-scheduler", "site": "test"}.items()

    (line,) = [line for line in logs if line.get("trace_id") == TRACE_ID]
    assert (line["event"], line["request_id"], line["outcome"]) == ("request ended", reply.request_id, "ok")
    assert "secret" not in f"{output} {root} {spans}"


def test_a_collector_that_never_answers_holds_up_neither_serving_nor_the_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_BSP_SCHEDULE_DELAY": "10",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_EXPORT_TIMEOUT": "3600000",
        }
        with served_request(tmp_path, env) as (scheduler, _, reply):
            assert reply.usage.output_tokens == 1
            assert scheduler.stop() == 0


def test_a_librarys_log_record_is_one_line_of_json():
    code = (
        "import logging; from baton.telemetry.logs import configure_logs;"
        "configure_logs('decode'); logging.getLogger('a.library').warning('two\\nlines')"
    )
    (line,) = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr.splitlines()
    assert json.loads(line).items() >= {"event": "two\nlines", "logger": "a.library", "service": "decode"}.items()


@pytest.mark.parametrize("headers", [{}, {"traceparent": "nonsense"}])
def test_trace_ids_exist_without_a_collector(headers):
    first, second = start_span("a", headers), start_span("a", headers)
    assert len({trace_id_of(first), trace_id_of(second), "0" * 32}) == 3
    assert trace_id_of(start_span("b", context_of(first))) == trace_id_of(first)


def test_a_protocol_that_is_not_installed_ends_the_start(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(StartError, match="to grpc or http/protobuf"), tracing("scheduler"):
        pass
