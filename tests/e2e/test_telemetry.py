import grpc
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from baton_client.v1.inference_pb2 import GenerateRequest
from tests.support.cluster import DEADLINE_S, wait_for
from tests.support.collector import attributes
from tests.support.metrics import Scrape
from tests.support.web import CHAT, Web

ROOT = "baton.v1.InferenceService/Generate"
SPANS = {
    "baton-scheduler": {ROOT, "prepare", "queue", "placement", "replay"},
    "baton-prefill": {"prefill", "prefill chunk"},
    "baton-decode": {"hand-off", "kv read", "decode", "preemption"},
}


def test_a_preempted_request_is_one_connected_trace_of_three_services_under_its_callers_span(tcp, collector):
    trace_id, caller = "5b" * 16, "7c" * 8
    # Together its choices outgrow a pool, so some must give way.
    request = GenerateRequest(prompt="A confidential prompt. " * 4, n=3, max_tokens=200, ignore_eos=True)
    metadata = [("traceparent", f"00-{trace_id}-{caller}-01")]
    reply = tcp.stub.Generate(request, timeout=DEADLINE_S, metadata=metadata)

    def whole_trace():
        """Each service exports in its own time."""
        trace = collector.trace(trace_id)
        ids = {span.span_id for _, span in trace}
        tops = [(span.name, span.parent_span_id.hex()) for _, span in trace if span.parent_span_id not in ids]
        names = {service: {span.name for owner, span in trace if owner == service} for service in SPANS}
        return names == SPANS and tops == [(ROOT, caller)] and [span for _, span in trace]

    spans = wait_for(whole_trace, lambda: f"incomplete: {[(s, span.name) for s, span in collector.trace(trace_id)]}")

    def named(name):
        return [attributes(span) for span in spans if span.name == name]

    assert not any(b"confidential" in span.SerializeToString() for span in spans)
    assert len(spans) < reply.usage.output_tokens / 5
    assert len(named("placement")) == len(named("queue")) == reply.route.attempts > 1
    assert named("placement")[0]["baton.reason"] == reply.route.reason
    assert {replay["baton.cause"] for replay in named("replay")} == {"preempted"}
    assert any(moved.get("baton.gb_per_s") and moved["baton.transport"] == "nixl" for moved in named("hand-off"))
    assert any(decode.get("baton.longest_gap_cause") for decode in named("decode"))

    [root] = named(ROOT)
    expected = {
        "baton.request_id": reply.request_id,
        "baton.tenant": "default",
        "baton.pool": "default",
        "baton.placement": "hand_off",
        "baton.prompt_length": "short",
        "baton.output_length": "medium",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.choice.count": 3,
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 600,
    }
    assert {name: root[name] for name in expected} == expected
    assert root["gen_ai.response.time_to_first_chunk"] * 1000 == pytest.approx(root["baton.ttft_ms"], abs=0.01)
    conventions = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    assert {name for name in root if name.startswith("gen_ai.")} <= conventions
    assert root["baton.decode_ms"] / 600 < root["baton.longest_gap_ms"] < root["baton.total_ms"]
    assert "error.type" not in root
    tcp.wait_until_idle()


def test_a_chat_is_found_by_the_id_in_its_reply(split, collector):
    with Web(split.url) as web:
        reply = web.ask(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).json()
    [root] = wait_for(
        lambda: [attributes(s) for _, s in collector.trace(reply["route"]["trace_id"]) if s.name == f"POST {CHAT}"],
        "no root span",
    )
    assert (root["gen_ai.response.id"], root["gen_ai.operation.name"]) == (reply["id"], "chat")


def test_a_refusals_span_names_the_error_and_not_the_request(split, collector):
    with pytest.raises(grpc.RpcError) as refusal:
        split.generate(model="confidential", prompt="A confidential prompt")
    trace_id = dict(refusal.value.trailing_metadata())["x-baton-trace-id"]
    [(_, span)] = wait_for(lambda: collector.trace(trace_id), "no span")
    assert (attributes(span)["error.type"], span.status.code) == ("unknown_model", Status.STATUS_CODE_ERROR)
    assert b"confidential" not in span.SerializeToString()


def test_the_metrics_show_the_steps_and_the_link_of_real_workers(split):
    split.wait_until_idle()
    before = Scrape(split.url)
    reply = split.generate(token_ids={"ids": range(77, 7, -1)}, max_tokens=5, ignore_eos=True)
    split.wait_until_idle()
    after = Scrape(split.url)

    def growth(name, **labels):
        return after.sum(name, **labels) - before.sum(name, **labels)

    assert growth("vllm:iteration_tokens_total_sum", role="prefill") == 70 - reply.usage.cached_tokens
    assert growth("vllm:iteration_tokens_total_sum", role="decode") == 4
    assert growth("baton:step_admitted_sequences_sum") == 2
    assert growth("baton:handoff_bytes_total", transport="nixl") == reply.route.kv_bytes > 0
    assert after.sum("baton:link_bytes_per_second") > 0


def test_a_request_has_one_closing_log_line_with_its_trace_id(split):
    reply = split.generate(prompt="A confidential prompt", max_tokens=5, ignore_eos=True)
    [line] = wait_for(
        lambda: [line for line in split.up.logs() if line.get("request_id") == reply.request_id], "no closing line"
    )
    assert (line["event"], line["outcome"], line["output_tokens"]) == ("request ended", "ok", 5)
    assert line["trace_id"] == reply.route.trace_id
    assert "confidential" not in split.up.output()
