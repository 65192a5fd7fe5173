"""A real Prometheus, with the shipped configuration, scrapes a real Baton under traffic."""

import json
import math
import re
import shutil
import time
from contextlib import ExitStack

import pytest
import yaml

from baton.models.source import fetch
from baton.rpc.stubs.fleet_pb2 import DeviceUse
from baton.settings import ModelSettings
from tests.support.cluster import Cluster, Process, free_port, wait_for
from tests.support.programs import ROOT, require, snippets
from tests.support.standins import StandIn
from tests.support.web import TEXT, Web

pytestmark = pytest.mark.interop

MONITORING = ROOT / "deploy" / "monitoring"
DASHBOARD = json.loads((MONITORING / "grafana" / "dashboards" / "baton.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"] if panel["type"] != "row"}
GROUPS = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
MADE_UP_GPU = DeviceUse(
    gpu_uuid="GPU-0",
    memory_used_bytes=60 * 2**30,
    memory_total_bytes=80 * 2**30,
    compute_use=0.5,
    bandwidth_use=0.25,
    power_watts=300,
)


class Prometheus(Web):
    def api(self, path, **params):
        reply = self.get(f"/api/v1/{path}", params=params).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def query(self, expression, **params):
        """The labels and value of each series that has a number."""
        series = [
            (one["metric"], float(one["value"][1])) for one in self.api("query", query=expression, **params)["result"]
        ]
        return [(labels, value) for labels, value in series if math.isfinite(value)]

    def panel(self, expression, by="tenant"):
        """As Grafana would ask, just after the traffic."""
        for name, value in {"$__rate_interval": "5m", "$job": "baton", "$model": "tiny", "$by": by}.items():
            expression = expression.replace(name, value)
        return self.query(expression, time=self.after_traffic)

    def wait_for_a_scrape(self):
        now = time.time()
        wait_for(lambda: self.query(f"up == 1 and timestamp(up) > {now}"), "no scrape")


def start_prometheus(stack, folder, target):
    """Only the target and the pace differ from what is shipped. The labels are those of Kubernetes' discovery."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    ((static,),) = [job["static_configs"] for job in config["scrape_configs"]]
    assert static["targets"] == ["scheduler:8000"]
    static.update(targets=[target], labels={"namespace": "serving", "service": "baton"})
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    process = stack.enter_context(Process(*flags, program=["prometheus"], cwd=folder))
    process.wait_for_output("Server is ready")
    return stack.enter_context(Prometheus(f"http://{address}"))


def send_traffic(baton):
    for call in [baton.submit(prompt="Once upon a time " * 20, max_tokens=16, ignore_eos=True) for _ in range(8)]:
        call.result()
    with Web(baton.url) as web:
        assert web.ask(TEXT, {"model": "tiny", "prompt": "Hello", "max_tokens": 4}).status_code == 200
        assert web.ask(TEXT, {"model": "tiny", "prompt": "Hello", "max_tokens": -1}).status_code == 400
    baton.wait_until_idle()


@pytest.fixture(scope="module")
def prometheus(tiny_model, tmp_path_factory):
    require("prometheus")
    with ExitStack() as stack:
        flags = ("--device", "cpu", "--kv-cache-tokens", 4096, "--served-model-name", "tiny", "--placement", "split")
        baton = stack.enter_context(Cluster(tiny_model, *flags))
        prometheus = start_prometheus(stack, tmp_path_factory.mktemp("prometheus"), baton.url.removeprefix("http://"))
        prometheus.wait_for_a_scrape()
        send_traffic(baton)

        # There is no GPU here, so its readings come from a stand-in, which then dies.
        weights = fetch(ModelSettings(str(tiny_model)), weights=True).identity
        stand_in = StandIn(baton.address, "prefill", "stand-in", fingerprint={"weights": weights})
        stack.callback(stand_in.die)
        stand_in.report(device_use=MADE_UP_GPU)
        wait_for(lambda: prometheus.query("baton:gpu_power_watts"), "no readings of the GPU")
        prometheus.after_traffic = time.time()
        prometheus.wait_for_a_scrape()
        stand_in.die()
        yield prometheus


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_the_dashboard_has_data(prometheus, title):
    for target in PANELS[title]:
        series = prometheus.panel(target["expr"])
        assert series, target["expr"]
        for labels, _ in series:
            assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= labels.keys()


def test_a_query_of_something_that_is_not_there_has_none(prometheus):
    assert not prometheus.panel(PANELS["Power"][0]["expr"].replace("watts", "wats"))


def test_panels_show_what_was_reported(prometheus):
    expected = {"Compute": 0.5, "Memory bandwidth": 0.25, "Memory": 0.75, "Power": 300, "Ready workers": 2}
    assert {title: prometheus.panel(PANELS[title][0]["expr"])[0][1] for title in expected} == expected


def test_the_dashboards_variables_have_values(prometheus):
    for name, expected in {"job": "baton", "model": "tiny"}.items():
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", VARIABLES[name]["query"]).groups()
        assert [labels[label] for labels, _ in prometheus.panel(selector)] == [expected]
    for by in VARIABLES["by"]["query"].split(","):
        for target in (target for title, targets in PANELS.items() if "$by" in title for target in targets):
            assert {tuple(labels) for labels, _ in prometheus.panel(target["expr"], by)} == {(by,)}


def test_the_rules_load_and_only_the_lost_worker_fires(prometheus):
    def rules():
        return [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]

    wait_for(lambda: any(rule["state"] == "firing" for rule in rules()), "no alert for the lost worker")
    assert {rule["name"]: rule["health"] for rule in rules()} == dict.fromkeys(RULES, "ok")
    assert [rule["name"] for rule in rules() if rule["state"] == "firing"] == ["BatonWorkerLost"]


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_reads_series_that_baton_has(prometheus, alert):
    selectors = re.findall(r"[\w:]+\{[^}]*\}", RULES[alert])
    assert selectors
    for selector in selectors:
        assert prometheus.panel(selector), selector


def test_the_adapters_rule_gives_what_the_autoscalers_ask_for(prometheus):
    (text,) = [block for block in snippets("kubernetes.md", "yaml", "") if "seriesQuery" in block]
    (rule,) = yaml.safe_load(text)["rules"]["custom"]
    found = {labels["__name__"] for labels, _ in prometheus.query(rule["seriesQuery"])}
    renamed = {re.sub(rule["name"]["matches"], rule["name"]["as"].replace("${1}", r"\1"), name) for name in found}
    assert renamed == {"baton_requests_waiting", "baton_requests_running"}
    for name in found:
        parts = {"Series": name, "GroupBy": "service", "LabelMatchers": 'namespace="serving",service="baton"'}
        query = re.sub(r"<<\.(\w+)>>", lambda match, parts=parts: parts[match[1]], rule["metricsQuery"])
        assert prometheus.query(query) == [({"service": "baton"}, 0)]
