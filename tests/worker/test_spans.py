"""What real workers put in a request's trace."""

from dataclasses import replace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from baton.core.roster import MADE_ROOM
from baton.core.steps import Delay
from baton.telemetry import traces
from tests.support.worker_rig import Rig, on_loop, record_of, until

NAMES = ("prefill", "hand-off", "decode", "prefill chunk", "kv read")
ROOT = "cd" * 8
SAMPLED, UNSAMPLED = ({"traceparent": f"00-{'ab' * 16}-{ROOT}-{flags}"} for flags in ("01", "00"))


@pytest.fixture
def spans(monkeypatch):
    """Gives the spans of a name that have ended, or all."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(traces, "_tracer", provider.get_tracer("baton"))
    return lambda name=None: [span for span in exporter.get_finished_spans() if name in (None, span.name)]


@on_loop
async def test_a_split_request_has_a_span_for_each_chunk_and_phase_and_an_unsampled_one_has_none(folder, spans):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(max_num_batched_tokens=32), await rig.worker()
        for number, context in enumerate((UNSAMPLED, SAMPLED)):
            record = record_of(number, 70, max_tokens=20)
            source.prefill(record, context)
            reader.decode(record, source, context)
            await reader.output(record)

    (prefill,), (hand_off,), (decode,), chunks, reads = map(spans, NAMES)
    assert {span.name for span in spans()} == set(NAMES)
    assert len(reads) <= len(chunks)
    assert {read.parent.span_id for read in reads} == {hand_off.context.span_id}
    assert {f"{span.parent.span_id:x}" for span in (prefill, hand_off, decode)} == {ROOT}
    assert {chunk.parent.span_id for chunk in chunks} == {prefill.context.span_id}
    pieces = [(chunk.attributes["baton.first_position"], chunk.attributes["baton.tokens"]) for chunk in chunks]
    assert pieces == [(0, 32), (32, 32), (64, 6)]
    assert all(prefill.start_time - 10**8 < chunk.start_time < chunk.end_time < prefill.end_time for chunk in chunks)
    copy = hand_off.attributes
    assert (copy["baton.transport"], copy["baton.kv_bytes"]) == ("grpc", 5 * reader.hello.block_bytes)
    assert sum(read.attributes["baton.kv_bytes"] for read in reads) == copy["baton.kv_bytes"]
    assert 1.01 * copy["baton.gb_per_s"] >= copy["baton.kv_bytes"] / (hand_off.end_time - hand_off.start_time)
    assert decode.attributes["baton.decoded_tokens"] == 19
    assert decode.attributes["baton.longest_gap_ms"] > copy["baton.handoff_ms"]
    assert decode.attributes["baton.longest_gap_cause"] in [delay.value for delay in Delay]


@on_loop
async def test_a_preemption_has_a_span_and_the_prefill_after_it_counts_what_it_replays(folder, spans):
    async with Rig(folder, "grpc") as rig:
        worker = await rig.worker(kv_cache_tokens=64)
        older, newer = record_of(0, 10, max_tokens=50), record_of(1, 10, max_tokens=50)
        worker.pause_after(0)
        worker.decode(newer, trace_context=SAMPLED)
        worker.decode(older, trace_context=UNSAMPLED)
        await until(worker.orders.empty)
        worker.resume()
        assert (await worker.returned(newer)).preempted
        emitted_ids = tuple(emitted.token.id for emitted in worker.tokens(newer))
        again = replace(newer, attempt=newer.attempt._replace(number=9), emitted_ids=emitted_ids)
        worker.decode(again, trace_context=SAMPLED)
        await worker.output(again)

    (preemption,) = spans("preemption")
    assert preemption.attributes["baton.reason"] == MADE_ROOM
    assert [span.attributes["baton.replayed_tokens"] for span in spans("prefill")] == [0, len(emitted_ids)]
    assert sum(span.attributes["baton.decoded_tokens"] for span in spans("decode")) == 50 - 2
