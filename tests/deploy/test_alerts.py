"""Each alert fires for its own trouble, and none for what only looks like trouble. promtool runs the rules."""

import re

import pytest
import yaml

from tests.support.programs import ROOT, run

ALERTS = ROOT / "deploy" / "monitoring" / "alerts.yml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
MINUTES = 30

WAITING = "vllm:num_requests_waiting{}"
FINISHED = 'vllm:request_success_total{finished_reason="stop"}'
GPU = 'baton:gpu_compute_utilization{worker="decode-0"}'


def errors(fault):
    return f'baton:request_errors_total{{fault="{fault}"}}'


def latencies(metric, fast, slow, *, slow_percent, labels=""):
    """A hundred a minute, each under one of two bounds."""
    counts = {fast: 100 - slow_percent, slow: 100, "+Inf": 100}
    return {f'vllm:{metric}_seconds_bucket{{le="{le}"{labels}}}': f"0+{count}x30" for le, count in counts.items()}


# One value a minute, in promtool's notation: `1x3` is four ones, and `0+2x3` is 0 2 4 6.
TROUBLES = {
    "BatonDown": ({"up{}": "1x25 0x4"}, "The scheduler at scheduler:8000 does not answer."),
    "BatonMissing": ({"up{}": "1x15 stale"}, "Prometheus knows of no scheduler."),
    "BatonNotServing": ({"baton:serving{}": "1x20 0x9"}, "No request for qwen can be served."),
    "BatonRestarting": (
        {"process_start_time_seconds{}": "1x9 2x9 3x10"},
        "The scheduler at scheduler:8000 restarted 2 times in 30 minutes.",
    ),
    "BatonConfigRefused": (
        {"baton:config_valid{}": "1x25 0x4"},
        "The scheduler at scheduler:8000 has refused a change of its config.",
    ),
    "BatonWorkerLost": (
        {'baton:workers_lost_total{role="decode"}': "0x28 1x1"},
        "A decode worker left without draining.",
    ),
    "BatonWorkerUnpaired": (
        {'baton:workers{role="prefill",state="unpaired"}': "1x30"},
        "A prefill worker has no peer with which it can share KV.",
    ),
    "BatonSlowLink": ({'baton:links{state="slow"}': "2x30"}, "Links between workers whose check says slow: 2."),
    "BatonIdleGpu": ({WAITING: "7x30", GPU: "0.05x30"}, "Requests wait while the GPU of decode-0 is 5% busy."),
    "BatonLastingQueue": ({WAITING: "7x30"}, "The queue has not been empty for 5 minutes, and holds 7 requests."),
    "BatonSlowFirstToken": (
        latencies("time_to_first_token", 1, 5, slow_percent=10, labels=',prompt_length="short"'),
        "One request in twenty waits over 3s for its first token.",
    ),
    "BatonSlowStreams": (
        latencies("inter_token_latency", 0.05, 0.25, slow_percent=10),
        "One gap between tokens in twenty is over 150ms.",
    ),
    "BatonPreemptions": (
        {"vllm:num_preemptions_total{}": "0+10x30", FINISHED: "0+100x30"},
        "There are 0.10 preemptions for each request.",
    ),
    "BatonErrors": (
        {errors("server"): "0+10x30", errors("client"): "0+9000x30", FINISHED: "0+90x30"},
        "10% of requests fail through no fault of their callers.",
    ),
    "BatonOverloaded": (
        {"vllm:admission_rejections_total{}": "0+120x30"},
        "2.0 requests a second are refused for overload.",
    ),
}
HARMLESS = {
    "one quick restart": {
        "up{}": "1x9 0 1x19",
        "baton:serving{}": "1x9 _ 0x2 1x16",
        "process_start_time_seconds{}": "1x9 _ 2x19",
    },
    "no traffic": {WAITING: "0x30", GPU: "0x30", FINISHED: "0x30", errors("server"): "0x30"},
    "bursts": {WAITING: "9x3 0 " * 6, GPU: "0.1x30"},
    "a burst of refusals": {"vllm:admission_rejections_total{}": "0x9 500x20"},
    "a tenant at its rate limit": {'vllm:admission_rejections_total{reason="rate_limit"}': "0+120x30"},
    "a config that is mended at once": {"baton:config_valid{}": "1x9 0 1x19"},
    "a worker lost long ago": {'baton:workers_lost_total{role="decode"}': "3x30"},
    "a peer that is still loading": {'baton:workers{role="prefill",state="unpaired"}': "1x10 0x19"},
    "good links": {'baton:links{state="ok"}': "4x30", 'baton:links{state="slow"}': "0x30"},
    "a few slow first tokens": latencies("time_to_first_token", 1, 5, slow_percent=4, labels=',prompt_length="short"'),
    "long prompts": latencies("time_to_first_token", 1, 5, slow_percent=100, labels=',prompt_length="long"'),
    "a few long gaps": latencies("inter_token_latency", 0.05, 0.25, slow_percent=4),
    "rare preemptions": {"vllm:num_preemptions_total{}": "0+1x30", FINISHED: "0+100x30"},
    "rare errors": {errors("server"): "0+1x30", FINISHED: "0+1000x30"},
    "callers' mistakes": {errors("client"): "0+100x30", errors("server"): "0x30", FINISHED: "0+1x30"},
}


def promtool_test(folder, series, job="baton", others=None, **checks):
    """`series` are those of one scheduler, which is up unless they say otherwise. `others` have their own labels."""

    def of_target(name, job):
        return name.replace("{", f'{{job="{job}",instance="scheduler:8000",model_name="qwen",')

    series = {of_target(name, job): values for name, values in series.items()}
    series = {of_target("up{}", "baton"): "1x30"} | series | (others or {})
    inputs = [{"series": name, "values": values.strip()} for name, values in series.items()]
    test, file = {"interval": "1m", "input_series": inputs} | checks, folder / "test.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    run("promtool", "test", "rules", file)


def never_fires(alerts=".+"):
    """At no minute of the test."""
    firing = f'ALERTS{{alertstate="firing", alertname=~"{alerts}"}}'
    return [{"expr": f"count_over_time({firing}[1h])", "eval_time": f"{MINUTES}m", "exp_samples": []}]


def test_each_alert_has_a_test_and_a_runbook_entry():
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    assert list(RULES) == entries == list(TROUBLES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


@pytest.mark.interop
@pytest.mark.parametrize("alert", TROUBLES)
def test_trouble_fires_its_alert(alert, tmp_path):
    series, summary = TROUBLES[alert]
    own = {"BatonIdleGpu": {"worker": "decode-0"}, "BatonSlowLink": {"state": "slow"}}.get(alert, {})
    own |= dict(re.findall(r'(role)="(\w+)"', "".join(series)))
    job = {} if "sum by" in RULES[alert]["expr"] else {"job": "baton"}
    target = {} if alert == "BatonMissing" else {"instance": "scheduler:8000", "model_name": "qwen"}
    labels = target | job | own | RULES[alert]["labels"]
    expected = {"exp_labels": labels, "exp_annotations": RULES[alert]["annotations"] | {"summary": summary}}
    check = {"alertname": alert, "eval_time": f"{MINUTES}m", "exp_alerts": [expected]}
    promtool_test(tmp_path, series, alert_rule_test=[check])


@pytest.mark.interop
@pytest.mark.parametrize("case", HARMLESS)
def test_nothing_fires_for(case, tmp_path):
    promtool_test(tmp_path, HARMLESS[case], promql_expr_test=never_fires())


@pytest.mark.interop
def test_a_busy_gpu_is_not_idle_while_requests_wait(tmp_path):
    promtool_test(tmp_path, {WAITING: "7x30", GPU: "0.9x30"}, promql_expr_test=never_fires("BatonIdleGpu"))


@pytest.mark.interop
def test_a_gpu_is_not_idle_for_the_queue_of_another_pool(tmp_path):
    series = {
        'vllm:num_requests_waiting{pool="default"}': "7x30",
        'baton:gpu_compute_utilization{pool="spare"}': "0x30",
    }
    promtool_test(tmp_path, series, promql_expr_test=never_fires("BatonIdleGpu"))


@pytest.mark.interop
def test_a_pod_is_down_only_if_it_has_answered_or_none_does(tmp_path):
    def check(first, second):
        others = {'up{job="baton",instance="second:8000"}': second}
        promtool_test(tmp_path, {"up{}": first}, others=others, promql_expr_test=never_fires())

    check("1x30", "_x9 0x15 1x5")
    for first, second in ("1x30", "1x9 0x20"), ("0x30", "0x30"):
        with pytest.raises(AssertionError, match="BatonDown"):
            check(first, second)


@pytest.mark.interop
def test_the_same_names_from_vllm_fire_nothing(tmp_path):
    series = {name: values for trouble, _ in TROUBLES.values() for name, values in trouble.items()}
    promtool_test(tmp_path, series, job="vllm", promql_expr_test=never_fires())
    with pytest.raises(AssertionError, match="BatonLastingQueue"):
        promtool_test(tmp_path, series, promql_expr_test=never_fires())
