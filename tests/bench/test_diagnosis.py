"""Each verdict, beside the nearest case that must get another. benchmarks/bottlenecks.py does this on a real Baton."""

from types import SimpleNamespace

import pytest

from baton_bench.diagnosis import Evidence, diagnose
from baton_bench.outcome import Outcome, Targets
from baton_bench.readings import from_status
from baton_bench.result import ServerFacts
from baton_bench.scorecard import score
from baton_bench.status import PoolStatus, Status, WorkerStatus, describe_server
from baton_bench.watch import sum_up

TARGETS = Targets(1000, 100)


def requests(count=20, ttft_s=0.1, gaps_s=(0.02,) * 9, due_s=0.0, **fields):
    fields = {"ending": "completed", "prompt_tokens": 100, "queue_s": 0.0, "prefill_s": 0.1} | fields
    first_s = due_s + ttft_s
    return [Outcome(due_s=due_s, first_token_s=first_s, ended_s=first_s + sum(gaps_s), gaps_s=gaps_s, **fields)] * count


QUEUED = requests(ttft_s=2, queue_s=1.9)
PAUSED = requests(gaps_s=(0.02, 0.9, *[0.02] * 50))
UNEVEN = requests(gaps_s=(0.02, 0.3, 0.2, *[0.02] * 9))


@pytest.mark.parametrize(
    ("outcomes", "facts", "bottleneck", "advice"),
    [
        (requests(), {}, "none", "--sweep rate"),
        (requests() + requests(5, ending="failed", error="gone"), {}, "errors", "log"),
        (requests() + requests(5, ending="rejected"), {}, "capacity", "--decode"),
        (requests() + requests(5, ending="rejected", rate_limited=True), {}, "rate limit", "--api-key"),
        (requests(late_s=0.05), {}, "client", "--request-rate"),
        (requests(), {"mean_tokenize_ms": 60}, "tokenising", "--prompts-as ids"),
        (requests(ttft_s=0.004), {"mean_tokenize_ms": 2}, "none", "--sweep rate"),
        (requests(), {"preemptions": 9}, "KV pressure", "--kv-cache-tokens"),
        (QUEUED, {"queued_for_kv": 0.9, "queued_at_cap": 0.9}, "KV pressure", "--kv-cache-tokens"),
        (QUEUED, {"queued_at_cap": 0.9, "max_num_seqs": 8}, "sequence cap", "--max-num-seqs to 16"),
        (requests(), {"queued_at_cap": 1.0}, "none", "--sweep rate"),
        (QUEUED, {"queued_at_cap": 0.1}, "over-admission", "--max-queued-requests to 4"),
        (requests(gaps_s=[0.2] * 9), {"peak_running": 64}, "over-admission", "--max-num-seqs to 32"),
        (requests(gaps_s=[0.2] * 9), {"peak_running": 1}, "capacity", "hardware"),
        (requests(handoff_s=0.2), {}, "slow link", "--placement colocate"),
        (requests(handoff_s=0.04), {}, "none", "--sweep rate"),
        (requests(handoff_s=0.04), {"slow_link": "TCP"}, "slow link", "--placement colocate"),
        (requests(handoff_s=0.002), {"slow_link": "TCP"}, "none", "--sweep rate"),
        (requests(ttft_s=3, queue_s=2.2, prefill_s=0.8, prompt_tokens=4000), {}, "long prefills", "--prefill"),
        (requests(ttft_s=3, queue_s=2.9, prompt_tokens=4000, cached_tokens=3900), {}, "over-admission", "queued"),
        (PAUSED + requests(1, ttft_s=1, prompt_tokens=4000), {"max_num_batched_tokens": 512}, "long prefills", "256"),
        (PAUSED + requests(1, ttft_s=1, due_s=5, prompt_tokens=4000), {}, "none", "--sweep rate"),
        (UNEVEN + requests(1, ttft_s=0.5), {"peak_running": 8}, "long prefills", "--max-num-batched-tokens"),
        (UNEVEN + requests(1, ttft_s=0.5, handoff_s=0.001), {"peak_running": 8}, "over-admission", "--max-num-seqs"),
        (requests(gaps_s=[0.2] * 9) + requests(1, ttft_s=0.5), {"peak_running": 8}, "over-admission", "--max-num-seqs"),
        (requests(ttft_s=2, queue_s=None, prefill_s=None), {}, "unknown", "--metrics-url"),
    ],
)
def test_verdict(outcomes, facts, bottleneck, advice):
    verdict = diagnose(Evidence(outcomes, score(outcomes, TARGETS), ServerFacts(**facts), TARGETS))
    assert verdict.bottleneck == bottleneck
    assert advice in verdict.advice


def test_auto_is_told_the_gap_when_one_of_its_long_prompts_stalls_streams():
    long = {"ttft_s": 1, "prompt_tokens": 4000}
    outcomes = PAUSED + requests(1, **long) + requests(1, due_s=5, handoff_s=0.001, **long)
    verdict = diagnose(Evidence(outcomes, score(outcomes, TARGETS), ServerFacts(), TARGETS, placement="auto"))
    assert (verdict.bottleneck, "--itl-slo-ms 100" in verdict.advice) == ("long prefills", True)


def test_a_busy_client_comes_before_all_that_it_measured():
    assert diagnose(Evidence(QUEUED, score(QUEUED, TARGETS), ServerFacts(), TARGETS, 0.97)).bottleneck == "client"


def test_requests_wait_for_a_cap_or_for_kv_only_while_every_worker_of_a_role_is_full():
    def reading(queued, *decoders, preemptions=5):
        workers = [
            WorkerStatus("w", role, "ready", running, 100, held, block_size=16, max_num_seqs=4)
            for role, running, held in [("prefill", 0, 0), *(("decode", *load) for load in decoders)]
        ]
        return from_status(Status(queued, workers, placement="split", preemptions=preemptions))

    during = [reading(3, (4, 10), (4, 10)), reading(3, (4, 10), (1, 95)), reading(3, (4, 80), (4, 95))]
    idle = reading(0, (0, 0), (0, 0))
    facts = sum_up([idle, *during, idle], typical_prompt_tokens=400)
    assert (facts.queued_at_cap, facts.queued_for_kv, facts.preemptions) == (2 / 3, 1 / 3, 0)
    growing = sum_up([idle, *during, idle], typical_prompt_tokens=16, typical_output_tokens=200)
    assert growing.queued_for_kv == 1 / 3 > sum_up([idle, *during, idle], 16, 16).queued_for_kv
    restarted = sum_up([idle, reading(0, preemptions=0)], 400)
    assert (restarted.preemptions, restarted.peak_kv_usage) == (None, None)


def test_an_idle_pool_hides_no_full_one_and_a_run_is_of_its_own_models_workers():
    full = WorkerStatus("a", "decode", "ready", 4, 100, 0, max_num_seqs=4, model="first")
    idle = WorkerStatus("b", "decode", "ready", 0, 100, 0, max_num_seqs=4, model="second")
    status = Status(3, [full, idle], revision="r1", pools=[PoolStatus("first", "r1"), PoolStatus("second", "r2")])
    assert sum_up([from_status(status)] * 3, 10).queued_at_cap == 1
    server = describe_server(SimpleNamespace(url="grpc://host:1", protocol="grpc"), "second", status)
    assert (server.revision, server.devices) == ("r2", ["b"])
