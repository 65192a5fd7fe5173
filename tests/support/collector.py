"""An OTLP/gRPC receiver that keeps the spans it is sent."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def attributes(owner):
    return {pair.key: pair.value.ListFields()[0][1] for pair in owner.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer, AbstractContextManager):
    def __init__(self):
        self.received = []  # of (service name, span)
        self.resources = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "200"}
        self._server.start()

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.resources.append(attributes(batch.resource))
            service = attributes(batch.resource)["service.name"]
            self.received += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [(service, span) for service, span in list(self.received) if span.trace_id.hex() == trace_id]

    def __exit__(self, *_):
        self._server.stop(None).wait()
