"""What /metrics and /status say of traffic that stand-in workers serve."""

import asyncio
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.rpc.stubs import cost_pb2, fleet_pb2
from baton_scheduler.errors import RequestError
from baton_scheduler.metrics.requests import FAULTS
from baton_scheduler.metrics.series import SAMPLES_PER_TURN, Page
from baton_scheduler.policy.fleet import Tuning
from tests.scheduler.test_fleet import hand_off, read
from tests.support.metrics import Scrape
from tests.support.programs import ROOT
from tests.support.standins import LENGTH, STOP, wait_until
from tests.support.web import CHAT, TEXT, Web


def series_of(page):
    return {line.rpartition(" ")[0] for line in page.text.splitlines() if not line.startswith("#")}


def wait_for_ends(fleet, count):
    wait_until(lambda: fleet.status().requests_ended == count)


def test_the_page_has_what_the_manual_lists_and_every_counter_from_the_start(scheduler, tmp_path):
    fleet = scheduler(served_model_name='a "b"\\\nc', record_trace=str(tmp_path / "trace"))
    fleet.join("prefill")
    families = list(text_string_to_metric_families(Scrape(fleet.url).text))
    ours = {f.name + "_total" * (f.type == "counter"): f for f in families if not f.name.startswith("process_")}
    manual = (ROOT / "docs/observability.md").read_text()
    listed = {
        name: kind
        for names, kind in re.findall(r"^\| (`(?:vllm|baton):.*?) \| (\w+) \|", manual, re.MULTILINE)
        for name in re.findall("`(.*?)`", names)
    }
    assert {name: family.type for name, family in ours.items()} == listed
    assert {sample.labels["model_name"] for f in ours.values() for sample in f.samples} == {'a "b"\\\nc'}
    assert all({sample.value for sample in f.samples} == {0} for f in ours.values() if f.type != "gauge")


def test_every_error_of_a_request_has_a_series():
    def reasons(kind):
        return {kind.reason.lower()}.union(*map(reasons, kind.__subclasses__()))

    assert reasons(RequestError) - {"unknown_route", "wrong_method", "unauthenticated"} == FAULTS.keys()


def test_a_replayed_request_counts_its_tokens_once(scheduler):
    fleet = scheduler()
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    stream = fleet.stream(token_ids={"ids": [5] * 600}, max_tokens=200)
    first = prefill.order("prefill")
    decode.order("decode")
    prefill.prefilled(first, cached_tokens=32, waited_ms=700)
    prefill.emit(first, [7])
    assert read(stream, 1) == [7]
    decode.handed_off(first, kv_bytes=4096, handoff_ms=3)
    decode.emit(first, [7, 8])
    decode.returned(first, preempted=True)
    prefill.order("cancel"), decode.order("cancel")
    decode.emit(hand_off(prefill, decode, 9), [10], start=3, finish=STOP)
    list(stream)
    wait_for_ends(fleet, 1)

    page = Scrape(fleet.url)
    expected = {
        "vllm:prompt_tokens_total": 600,
        "vllm:generation_tokens_total": 4,
        "vllm:prefix_cache_queries_total": 600,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:request_prompt_tokens_sum": 600,
        "vllm:request_generation_tokens_sum": 4,
        "vllm:num_preemptions_total": 1,
        "baton:request_prepare_seconds_count": 1,
        "baton:handoffs_total": 2,
        "baton:handoff_bytes_total": 4196,
        "baton:handoff_seconds_sum": 0.003,
        "baton:request_errors_total": 0,
    }
    assert {name: page.sum(name) for name in expected} == expected
    assert page.sum("vllm:request_success_total", endpoint="grpc", finished_reason="stop") == 1
    assert page.sum("baton:placements_total", reason="hand_off") == 2
    asked, made = ({"prompt_length": "medium", "output_length": length} for length in ("medium", "short"))
    assert page.sum("vllm:time_to_first_token_seconds_count", **asked) == 1
    assert page.sum("vllm:inter_token_latency_seconds_count", **asked) == 3
    assert page.sum("vllm:request_queue_time_seconds_bucket", le="0.5") == 0
    assert page.sum("vllm:request_queue_time_seconds_bucket", le="+Inf", **asked) == 1
    gaps_s = page.sum("vllm:inter_token_latency_seconds_sum")
    assert page.sum("vllm:request_time_per_output_token_seconds_sum", **made) == pytest.approx(gaps_s / 3)
    whole_s = page.sum("vllm:time_to_first_token_seconds_sum") + gaps_s
    assert page.sum("vllm:e2e_request_latency_seconds_sum", **made) == pytest.approx(whole_s)


def test_cancellations_and_refusals_are_counted_and_no_caller_adds_a_series(scheduler):
    fleet = scheduler(placement="colocate", max_queued_requests=1)
    worker = fleet.join("decode", max_num_seqs=1)
    before = series_of(Scrape(fleet.url))
    with Web(fleet.url) as web:
        web.ask(CHAT, {"model": "mine", "messages": [{"role": "user", "content": "Hi"}]}, {"x-request-id": "mine"})
        web.ask(TEXT, {"prompt": "Hi", "max_tokens": -1, "user": "mine"})
        running = fleet.stream()
        record = worker.order("decode").record
        worker.emit(record, [7])
        read(running, 1)
        queued = fleet.generate()
        wait_until(lambda: fleet.status().queued == 1)
        assert web.ask(TEXT, {"prompt": "Hi"}).status_code == 429
    assert Scrape(fleet.url).sum("vllm:num_requests_waiting") == 1
    for ended, call in enumerate((queued, running), 4):
        call.cancel()
        wait_for_ends(fleet, ended)

    page = Scrape(fleet.url)
    assert series_of(page) == before
    errors = [s.labels for s in page.samples("baton:request_errors_total") if s.value == 1]
    assert {(labels["endpoint"], labels["reason"], labels["fault"]) for labels in errors} == {
        ("chat_completions", "unknown_model", "client"),
        ("completions", "invalid_request", "client"),
        ("completions", "overloaded", "overload"),
    }
    assert page.sum("vllm:admission_rejections_total") == 1
    cancelled = {s.labels["phase"]: s.value for s in page.samples("baton:request_cancellations_total", endpoint="grpc")}
    assert cancelled == {"queue": 1, "prefill": 0, "decode": 1}


def test_gaps_are_between_the_tokens_of_one_choice(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode")
    call = fleet.generate(n=2)
    record = worker.order("decode").record
    worker.prefilled(record)
    worker.emit(record, [7, 8], choice=0, finish=STOP)
    worker.emit(record, [7, 8, 9], choice=1, finish=LENGTH)
    call.result()
    page = Scrape(fleet.url)
    assert page.sum("vllm:inter_token_latency_seconds_count") == 3
    assert page.sum("vllm:request_success_total", finished_reason="length") == 1


def test_a_workers_figures_are_shown_until_it_leaves(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode", "w", hardware="A made-up GPU", versions={"torch": "2"})
    worker.report(
        load=fleet_pb2.Load(running=3, kv_blocks_held=256),
        steps=fleet_pb2.Steps(tokens=[512, 3], admitted=[3, 0], duration_ms=[40, 4.5]),
        device_use=fleet_pb2.DeviceUse(gpu_uuid="GPU-1", memory_peak_bytes=2**36, compute_use=0.5, power_watts=300),
        cost=cost_pb2.StepCost(base_s=0.004, steps=2),
    )
    wait_until(lambda: fleet.status().workers[0].running)
    page = Scrape(fleet.url)
    expected = {
        "vllm:num_requests_running": 3,
        "vllm:kv_cache_usage_perc": 0.25,
        "vllm:iteration_tokens_total_sum": 515,
        "baton:step_admitted_sequences_sum": 3,
        "baton:worker_peak_memory_bytes": 2**36,
        "baton:gpu_compute_utilization": 0.5,
        "baton:gpu_power_watts": 300,
        "baton:gpu_memory_bandwidth_utilization": None,
    }
    assert {name: page.sum(name, worker="w") for name in expected} == expected
    assert [page.sum("baton:step_seconds_bucket", le=le) for le in ("0.004", "0.005", "0.05")] == [0, 1, 2]
    with Web(fleet.url) as web:
        [shown] = web.get("/status").json()["workers"]
    assert (shown["peak_memory_bytes"], shown["bandwidth_use"], shown["step_cost"]["base_s"]) == (2**36, None, 0.004)
    assert (shown["hardware"], shown["versions"], shown["max_num_seqs"]) == ("A made-up GPU", {"torch": "2"}, 256)

    worker.die()
    wait_until(lambda: not fleet.status().workers)
    page = Scrape(fleet.url)
    assert 'worker="w"' not in page.text
    assert (page.sum("baton:workers_lost_total"), page.sum("baton:workers"), page.sum("baton:serving")) == (1, 0, 0)


def test_a_scrape_lets_the_event_loop_turn_and_series_come_and_go_meanwhile():
    page = Page()
    family = page.counter("things_total", "Things.", ("name",))
    for name in range(20 * SAMPLES_PER_TURN):
        family.of(str(name))

    async def scrape():
        rendering, turns = asyncio.create_task(page.render()), 0
        while not rendering.done():
            await asyncio.sleep(0)
            family.series.pop((str(turns),))
            turns += 1
        return rendering.result(), turns

    text, turns = asyncio.run(scrape())
    assert turns >= 20
    assert (text.count(b"\nthings_total{"), text.count(b"# TYPE things_total")) == (20 * SAMPLES_PER_TURN, 1)


def test_a_workers_series_follow_its_role(scheduler, monkeypatch):
    def tune(fleet, now_s, **load):
        turning = [worker for worker in fleet.workers if worker.running and worker.role == "prefill"]
        for worker in turning:
            worker.role = "decode"
        return [Tuning(worker, "decode", 0.25, prompt_tokens=None, role_changed=True) for worker in turning]

    monkeypatch.setattr("baton_scheduler.policy.fleet.Fleet.tune", tune)
    fleet = scheduler(placement="colocate")
    worker = fleet.join("prefill")
    worker.report(load=fleet_pb2.Load(running=1))
    wait_until(lambda: worker.step_target_s == 0.25)
    page = Scrape(fleet.url)
    assert page.sum("baton:role_changes_total", role="decode") == 1
    assert [sample.labels["role"] for sample in page.samples("baton:step_seconds_count")] == ["decode"]
    worker.die()
    wait_until(lambda: not Scrape(fleet.url).samples("baton:step_seconds_count"))
