"""One trace for each request. Spans are given their parents outright, as one step serves many requests at once."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind
from opentelemetry.util.types import Attributes

from baton.errors import StartError

FLUSH_TIMEOUT_S = 1.0

_tracer = trace.get_tracer("baton")


@contextmanager
def tracing(service: str) -> Iterator[None]:
    """Exports this process's spans as `baton-<service>`, if the OTEL_* variables name an endpoint. Enter it once."""
    if not _exports():
        yield
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    resource = Resource.create({SERVICE_NAME: f"baton-{service}"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # The exporter retries a dead collector for many seconds, and the exit must not wait for that.
        flush = threading.Thread(target=provider.shutdown, name="trace-flush", daemon=True)
        flush.start()
        flush.join(FLUSH_TIMEOUT_S)


def start_span(
    name: str,
    parent: Span | Mapping[str, str],
    attributes: Attributes = None,
    *,
    kind: SpanKind = SpanKind.INTERNAL,
    start_ns: int | None = None,
) -> Span:
    """A span that the caller must `end`, under a span or the headers from `context_of`. `start_ns` is Unix time.

    Without a usable parent it begins a trace. It has a trace id even where nothing is exported.
    """
    if isinstance(parent, Span):
        context = trace.set_span_in_context(parent, Context())
    else:
        context = propagate.extract(parent, Context())
    span = _tracer.start_span(name, context, kind, attributes, start_time=start_ns)
    if not span.get_span_context().is_valid:
        ids = RandomIdGenerator()
        return NonRecordingSpan(SpanContext(ids.generate_trace_id(), ids.generate_span_id(), is_remote=False))
    return span


def context_of(span: Span) -> dict[str, str]:
    """The headers with which another service puts its spans under `span`."""
    headers: dict[str, str] = {}
    propagate.inject(headers, trace.set_span_in_context(span, Context()))
    return headers


def trace_id_of(span: Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


def _exports() -> bool:
    if not _otlp_variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none":
        return False
    if (protocol := _otlp_variable("PROTOCOL")) not in (None, "grpc"):
        raise StartError(
            f"Traces are exported over OTLP/gRPC, not {protocol}: set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
            " and name the collector's gRPC port (usually 4317) as the endpoint."
        )
    return True


def _otlp_variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None
