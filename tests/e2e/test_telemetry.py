from tests.support.cluster import wait_for

SERVICES = {"baton-scheduler", "baton-prefill", "baton-decode"}


def test_a_request_is_one_connected_trace_across_the_three_services(split, collector):
    trace_id = split.generate(prompt="A confidential prompt", max_tokens=5, ignore_eos=True).route.trace_id

    def whole_trace():
        """Each service exports in its own time."""
        trace = collector.trace(trace_id)
        ids = {span.span_id for _, span in trace}
        roots = [(service, span.parent_span_id) for service, span in trace if span.parent_span_id not in ids]
        return {service for service, _ in trace} == SERVICES and roots == [("baton-scheduler", b"")] and trace

    trace = wait_for(whole_trace, lambda: f"incomplete: {collector.trace(trace_id)}")
    assert not any(b"confidential" in span.SerializeToString() for _, span in trace)


def test_a_request_has_one_closing_log_line_with_its_trace_id(split):
    reply = split.generate(prompt="A confidential prompt", max_tokens=5, ignore_eos=True)
    [line] = wait_for(
        lambda: [line for line in split.up.logs() if line.get("request_id") == reply.request_id], "no closing line"
    )
    assert (line["event"], line["outcome"], line["output_tokens"]) == ("request ended", "ok", 5)
    assert line["trace_id"] == reply.route.trace_id
    assert "confidential" not in split.up.output()
