"""The driver against a server with known delays. The sockets are real, and the clock is one that load cannot upset."""

import asyncio
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from pytest import approx  # noqa: PT013

from baton.errors import StartError
from baton_bench.clients.connect import connect
from baton_bench.driver import Driver, Run
from baton_bench.measure import Measurement
from baton_bench.outcome import Targets
from baton_bench.prompting import Prompter, find_prompter
from baton_bench.scorecard import score
from baton_bench.watch import Watch
from baton_bench.work.request import Request, Segment, WorkError, Workload
from tests.support.paced import JumpingLoop, Paced, listening, refusal


@pytest.fixture
def against(monkeypatch, tmp_path_factory):
    """`against(server, act)` is what `await act(driver)` gives."""
    socket = str(tmp_path_factory.mktemp("s") / "s")
    monkeypatch.setattr(aiohttp, "TCPConnector", lambda ssl, **options: aiohttp.UnixConnector(socket, **options))
    for module in ("driver", "clients.reception"):
        monkeypatch.setattr(f"baton_bench.{module}.monotonic", lambda: asyncio.get_running_loop().time())

    def run(server, act, key=None, **options):
        async def serve_and_act():
            async with (
                listening(server, lambda runner: web.UnixSite(runner, socket)),
                connect("http://x", key) as client,
            ):
                return await act(Driver(client, Prompter("paced", vocabulary=range(1000)), **options))

        with asyncio.Runner(loop_factory=JumpingLoop) as runner:
            return runner.run(serve_and_act())

    return run


def work(count=1, every_s=0.0, concurrency=None, output_tokens=9, **fields):
    requests = [Request(index * every_s, (Segment(index, 8),), output_tokens, **fields) for index in range(count)]
    return Workload("test", lambda: iter(requests), count, requests[-1].due_s, 8 + output_tokens, concurrency)


def sending(workload):
    return lambda driver: driver.run(workload)


def measuring(workload, targets):
    async def act(driver):
        measurement = Measurement(Run(driver, workload, 0), Watch(driver.client))
        await measurement.take()
        return measurement.point("", targets)

    return act


def percentiles(spread):
    return approx([spread.p50, spread.p95, spread.p99], abs=0.01)


def test_percentiles_are_those_of_the_known_delays(against):
    server = Paced(first_s=lambda n: 0.1 + n / 100, gap_s=lambda n: 0.01 + n / 1000)
    card = score(against(server, sending(work(101, every_s=0.05, output_tokens=2))), Targets(605, 50.5))
    assert percentiles(card.ttft_ms) == [600, 1050, 1090]
    assert percentiles(card.itl_ms) == [60, 105, 109]
    assert percentiles(card.e2e_ms) == [660, 1155, 1199]
    assert (card.offered_per_s, card.duration_s) == approx((20, 6.21))
    assert (card.output_tokens_per_s, card.goodput_per_s) == approx((202 / 6.21, 41 / 6.21))
    assert (card.queue_ms, card.preemptions, card.cached_tokens) == (None, None, None)


def test_a_client_that_falls_behind_counts_from_when_requests_were_due_and_is_named(against):
    async def freeze_for_ten_seconds(driver):
        loop = asyncio.get_running_loop()
        loop.call_later(0.09, lambda: setattr(loop, "now", 10.0))
        return await measuring(work(101, every_s=0.1), Targets())(driver)

    point = against(Paced(first_s=lambda n: 0.05), freeze_for_ten_seconds)
    # Those due from 0.1 s to 10 s all go at 10 s: two waits of 50 ms, and then 150, 250, ... 9,950.
    assert percentiles(point.scorecard.ttft_ms) == [4950, 9450, 9850]
    assert point.scorecard.late_ms.max == approx(9900)
    assert point.verdict.bottleneck == "client"


def test_a_fixed_concurrency_sends_each_request_as_another_ends(against):
    server = Paced(first_s=lambda n: 0.2, gap_s=lambda n: 0.1)
    card = against(server, measuring(work(12, concurrency=3), Targets())).scorecard
    assert (server.most_open, card.offered_per_s) == (3, None)
    assert (card.duration_s, card.ttft_ms.max) == approx((4, 200))


@pytest.mark.parametrize(("count", "notes"), [(11, ["50% of the run came after its last request"]), (41, [])])
def test_a_run_too_short_for_its_rate_says_so(against, count, notes):
    point = against(Paced(first_s=lambda n: 1), measuring(work(count, every_s=0.1, output_tokens=1), Targets()))
    assert [note.partition(" was due")[0] for note in point.notes] == notes


def test_the_wait_for_a_place_counts_when_requests_have_times(against):
    point = against(Paced(first_s=lambda n: 1), measuring(work(5, every_s=0.1, concurrency=1), Targets()))
    assert point.scorecard.ttft_ms.max == approx(4600)
    assert "Raise --max-concurrency" in point.verdict.advice


@pytest.mark.parametrize("usage", ["running", "final", "with finish"])
def test_tokens_that_share_a_chunk_share_its_wait(against, usage):
    server = Paced(first_s=lambda n: 0.3, gap_s=lambda n: 0.02, chunks=(1, 4, 1, 3), usage=usage)
    [outcome] = against(server, sending(work(output_tokens=18)))
    assert (outcome.output_tokens, outcome.caveat) == (18, "")
    assert (outcome.ttft_s, outcome.longest_pause_s) == approx((0.3, 0.08))
    assert list(outcome.gaps_s) == approx([0.02] * 17)


def test_without_any_count_chunks_are_counted_and_that_is_said(against):
    point = against(Paced(chunks=(3,), usage="none"), measuring(work(), Targets()))
    assert point.scorecard.output_tokens == 3
    assert "each chunk was taken for one" in point.notes[0]


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("cut", "connection broke"),
        ("silent", "without a finish_reason"),
        ("error", "the engine died"),
        ("garbage", "cannot be read"),
        ("abort", "abort"),
        ("hang", "not finished within 30 s"),
    ],
)
def test_a_broken_stream_fails_and_is_not_sent_again(against, ending, error):
    server = Paced(ending=ending, gap_s=lambda n: 0.01)
    [outcome] = against(server, sending(work()), max_retries=3, timeout_s=30)
    assert (outcome.ending, len(server.bodies)) == ("failed", 1)
    assert error in outcome.error
    assert score([outcome], Targets()).output_tokens == 0


@pytest.mark.parametrize(("max_retries", "ending", "ttft_s"), [(1, "rejected", None), (2, "completed", 6.5)])
def test_retries_wait_as_told_and_count_in_the_latency(against, max_retries, ending, ttft_s):
    server = Paced(first_s=lambda n: 0.5, refuse=lambda n, _: refusal(429, "full", retry_after="3") if n < 2 else None)
    [outcome] = against(server, sending(work()), max_retries=max_retries)
    assert (outcome.ending, outcome.retries, outcome.ttft_s) == (ending, max_retries, approx(ttft_s))


@pytest.mark.parametrize(("code", "rate_limited"), [("rate_limited", True), ("overloaded", False)])
def test_a_rate_limit_is_told_from_overload_and_the_finer_wait_is_kept(against, code, rate_limited):
    headers = {"retry-after": "1", "retry-after-ms": "250"}
    server = Paced(refuse=lambda *_: web.json_response({"error": {"code": code}}, status=429, headers=headers))
    [outcome] = against(server, sending(work()), max_retries=1)
    assert (outcome.ending, outcome.rate_limited, outcome.ended_s) == ("rejected", rate_limited, approx(0.25))


@pytest.mark.parametrize(
    ("leaving", "tokens", "ended_s"),
    [({"cancel_after_tokens": 3}, 3, 3), ({"cancel_after_s": 0.5}, 0, 0.5), ({"cancel_after_s": 2.5}, 2, 2.5)],
)
def test_a_cancellation_reaches_the_server(against, leaving, tokens, ended_s):
    server = Paced(first_s=lambda n: 1, gap_s=lambda n: 1)

    async def send_and_look(driver):
        [outcome] = await driver.run(work(**leaving))
        await asyncio.sleep(0.01)
        return outcome, server.open

    outcome, still_open = against(server, send_and_look)
    assert (outcome.ending, outcome.output_tokens, outcome.ended_s, still_open) == ("cancelled", tokens, ended_s, 0)


def test_each_run_has_fresh_prompts_that_begin_with_what_was_cached_for_it(against):
    prefix = Segment(7, 16)
    requests = [Request(0, (prefix, Segment(index, 4)), 2) for index in range(2)]
    workload = Workload("test", lambda: iter(requests), 2, 0, 22, warm_up=(Request(0, (prefix,), 1),))

    async def twice(driver):
        return [await driver.run(workload) for _ in range(2)]

    server = Paced()
    assert [len(outcomes) for outcomes in against(server, twice)] == [2, 2]
    starts = [tuple(body["prompt"][:16]) for body in server.bodies]
    assert (len(set(starts[:3])), len(set(starts[3:])), len(set(starts))) == (1, 1, 2)


def test_a_trace_that_goes_wrong_midway_is_its_own_error(against):
    def requests():
        yield from work().requests()
        raise WorkError("line 2")

    with pytest.raises(WorkError, match="line 2"):
        against(Paced(), sending(replace(work(), requests=requests)))


def test_a_tenant_has_its_own_key_and_priority_and_no_error_repeats_a_key(against):
    server = Paced(key="right")

    async def as_tenants(driver):
        driver = replace(driver, prompter=replace(driver.prompter, tenant_keys={"gold": "right", "lead": "sk-wrong"}))
        return [(await driver.run(work(tenant=tenant, priority=-2)))[0] for tenant in ("gold", "lead", None)]

    gold, lead, nobody = against(server, as_tenants, key="sk-own")
    assert server.keys == ["right", "sk-wrong", "sk-own"]
    assert (gold.ending, gold.tenant, server.bodies[0]["priority"]) == ("completed", "gold", -2)
    assert lead.error == nobody.error == "HTTP 401: Incorrect API key provided: [key]"


def test_the_trial_finds_a_small_vocabulary_and_the_options_that_are_refused(against):
    def strict(_, body):
        unknown = {"ignore_eos", "continuous_usage_stats"} & {*body, *body["stream_options"]}
        return refusal(400, f"Unknown parameter: {min(unknown)}") if unknown else None

    async def try_and_send(driver):
        return await replace(driver, prompter=await find_prompter(driver.client)).run(work())

    server = Paced(vocabulary=300, refuse=strict, usage="final")
    assert against(server, try_and_send)[0].ending == "completed"
    assert server.bodies[-1]["stream_options"] == {"include_usage": True}


def test_a_server_that_takes_only_text_gets_a_hint_and_then_words(against):
    server = Paced(refuse=lambda _, body: refusal(422, "not a string") if "prompt" in body else None)
    with pytest.raises(StartError, match=r"not a string.*--prompts-as"):
        against(server, lambda driver: find_prompter(driver.client))

    async def as_chat(driver):
        return await replace(driver, prompter=await find_prompter(driver.client, form="chat")).run(work())

    assert against(server, as_chat)[0].output_tokens == 9
    assert len(server.bodies[-1]["messages"][0]["content"].split()) == 8


def test_metrics_with_the_names_of_vllm_show_a_sequence_cap_and_the_rest_stays_unknown(against):
    def page():
        served = len(server.bodies)
        return f"""# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{{model_name="a b"}} {min(server.open, 4)}.0
vllm:num_requests_waiting{{model_name="a b"}} {max(server.open - 4, 0)}.0
vllm:kv_cache_usage_perc 0.25
vllm:num_preemptions_total{{engine="0"}} 7.0
vllm:request_queue_time_seconds_sum {100 + 4 * served}
vllm:request_queue_time_seconds_count {50 + served}
vllm:broken{{ nonsense
"""

    server = Paced(first_s=lambda n: 5, metrics=page)
    point = against(server, measuring(work(10), Targets(1000, 100)))
    facts = point.server
    assert (facts.preemptions, facts.peak_running, facts.peak_queued, facts.mean_queue_ms) == (0, 4, 6, 4000)
    assert (facts.peak_memory_bytes, facts.mean_tokenize_ms, facts.max_num_seqs) == (None, None, None)
    assert (point.verdict.bottleneck, point.verdict.advice) == ("sequence cap", "Raise --max-num-seqs to 8.")
