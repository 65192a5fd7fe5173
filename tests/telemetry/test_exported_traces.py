"""A scheduler in a process of its own, since logs and traces are set up once for a process."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from baton.errors import StartError
from baton.telemetry.traces import context_of, start_span, trace_id_of, tracing
from tests.support.pieces import write_model
from tests.support.standins import Fleet, wait_until

SCHEDULER = """
import asyncio, logging, signal, sys
from baton.settings import ModelSettings, SchedulerSettings
from baton.telemetry.logs import configure_logs
from baton.telemetry.traces import tracing
from baton_scheduler.model import forgo_torch
from baton_scheduler.server import serve

async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    settings = SchedulerSettings(grpc_port=0, placement="colocate")
    await serve(ModelSettings(sys.argv[1]), settings, stop, lambda address: print(address, flush=True))

forgo_torch()
configure_logs("scheduler")
logging.getLogger("a.library").warning("two\\nlines")
with tracing("scheduler"):
    asyncio.run(main())
"""
TRACE_ID, CALLER_SPAN = "ab" * 16, "cd" * 8


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.resources, self.spans = [], {}

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.resources.append(attributes(batch.resource))
            self.spans |= {span.name: span for scope in batch.scope_spans for span in scope.spans}
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes(owner):
    return {pair.key: pair.value.ListFields()[0][1] for pair in owner.attributes}


@contextmanager
def served_request(folder, collector_port, **variables):
    """Serves one request, and yields its record and reply. Then stops the process, and fills in its log."""
    variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_port}", "OTEL_BSP_SCHEDULE_DELAY": "10"}
    command, log = [sys.executable, "-c", SCHEDULER, write_model(folder)], []
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | variables, stdout=pipe, stderr=pipe, text=True) as process:
        fleet = Fleet(process.stdout.readline().strip())
        try:
            worker = fleet.join("decode")
            metadata = [("traceparent", f"00-{TRACE_ID}-{CALLER_SPAN}-01")]
            call = fleet.generate(prompt="a secret", sampling={"seed": 2**64 - 1}, metadata=metadata)
            yield worker.answer([7]), call.result(), log
            process.send_signal(signal.SIGTERM)
            log += process.communicate(timeout=60)[1].splitlines()
            assert process.returncode == 0, log
        finally:
            process.kill()
            fleet.close()


def test_a_request_continues_its_callers_trace_and_closes_with_one_line(tmp_path):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with served_request(tmp_path, port, OTEL_RESOURCE_ATTRIBUTES="site=test") as (record, reply, log):
            wait_until(lambda: len(collector.spans) == 3)
    finally:
        server.stop(None)

    root = collector.spans.pop("baton.v1.InferenceService/Generate")
    assert (root.trace_id.hex(), root.parent_span_id.hex(), reply.route.trace_id) == (TRACE_ID, CALLER_SPAN, TRACE_ID)
    assert {name: span.parent_span_id for name, span in collector.spans.items()} == dict.fromkeys(
        ("prepare", "queue"), root.span_id
    )
    assert record.trace_context["traceparent"] == f"00-{TRACE_ID}-{root.span_id.hex()}-01"
    assert (attributes(root)["baton.request_id"], attributes(root)["baton.seed"]) == (reply.request_id, str(2**64 - 1))
    assert collector.resources[0].items() >= {"service.name": "baton-scheduler", "site": "test"}.items()

    lines = [json.loads(line) for line in log]
    assert (lines[0]["event"], lines[0]["logger"], lines[0]["service"]) == ("two\nlines", "a.library", "scheduler")
    (closing,) = [line for line in lines if line.get("trace_id") == TRACE_ID]
    assert (closing["event"], closing["request_id"], closing["outcome"]) == ("request ended", reply.request_id, "ok")
    assert "secret" not in f"{log} {root} {collector.spans}"


def test_a_collector_that_never_answers_holds_up_neither_serving_nor_the_exit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        patience = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_EXPORT_TIMEOUT": "3600000"}
        with served_request(tmp_path, silent.getsockname()[1], **patience) as (_, reply, _):
            assert reply.usage.output_tokens == 1


@pytest.mark.parametrize("headers", [{}, {"traceparent": "nonsense"}])
def test_trace_ids_exist_without_a_collector(headers):
    first, second = start_span("a", headers), start_span("a", headers)
    assert len({trace_id_of(first), trace_id_of(second), "0" * 32}) == 3
    assert trace_id_of(start_span("b", context_of(first))) == trace_id_of(first)


def test_a_protocol_that_is_not_installed_ends_the_start(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    with pytest.raises(StartError, match="OTEL_EXPORTER_OTLP_PROTOCOL=grpc"), tracing("scheduler"):
        pass
