"""One trace for each request. Spans are given their parents outright, as one step serves many requests at once."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import structlog
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind
from opentelemetry.util.types import Attributes

from baton.errors import StartError

log = structlog.get_logger()

FLUSH_TIMEOUT_S = 1.0

_tracer = trace.get_tracer("baton")


@contextmanager
def tracing(service: str) -> Iterator[None]:
    """Exports this process's spans as `baton-<service>`, if the OTEL_* variables ask for that. Enter it once."""
    if not _exports():
        yield
        return
    resource = Resource.create({SERVICE_NAME: f"baton-{service}"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter()))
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
    """Unlike OpenTelemetry's default, nothing is sent unless an endpoint or the exporter is named."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    exporters = {name.strip() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    if unknown := exporters - {"otlp", "none"}:
        log.warning("OTEL_TRACES_EXPORTER takes otlp or none; the rest is ignored", ignored=sorted(unknown))
    return "none" not in exporters and ("otlp" in exporters or _otlp_variable("ENDPOINT") is not None)


def _exporter() -> SpanExporter:
    match (_otlp_variable("PROTOCOL") or "grpc").strip().lower():
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case other:
            raise StartError(
                f"Traces cannot be exported over {other}: set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or http/protobuf."
            )


def _otlp_variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None
