"""Workers that fall silent, are asked to leave, or leave nobody behind who could take their requests."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from structlog.testing import capture_logs

from baton.core.request import Attempt, Rank, Record, Sampling
from baton.rpc.stubs.fleet_pb2 import CheckAttachedRequest, DrainRequest, GetVocabularyRequest, GetVocabularyResponse
from baton_scheduler.errors import NoWorker
from baton_scheduler.fleet_service import FleetService
from baton_scheduler.policy.turns import LOOKAHEAD
from tests.scheduler.test_fleet import healthy, read
from tests.scheduler.test_placement import fleet_of, started, submit, worker
from tests.support.cluster import run_baton
from tests.support.metrics import Scrape
from tests.support.standins import DEADLINE_S, LENGTH, wait_until

Code = grpc.StatusCode


def is_attached(fleet, stand_in):
    return fleet.internal.CheckAttached(CheckAttachedRequest(boot_id=stand_in.hello.boot_id)).attached


def test_a_silent_worker_is_given_up_and_what_it_says_on_waking_is_dropped(scheduler):
    fleet = scheduler(placement="colocate", worker_timeout=1)
    frozen = fleet.join("decode", "frozen")
    stream = fleet.stream()
    record = frozen.order("decode").record
    frozen.prefilled(record)
    frozen.emit(record, [7])
    assert read(stream, 1) == [7]
    idle = fleet.join("decode", "idle")
    assert is_attached(fleet, frozen)
    frozen.silent = True
    again = idle.order("decode").record
    frozen.emit(record, [99], start=1, finish=LENGTH)
    assert (frozen.call.details(), is_attached(fleet, frozen)) == ("it was silent for 1 s", False)
    idle.prefilled(again)
    idle.emit(again, [8], start=1, finish=LENGTH)
    assert read(stream, 1) == [8]
    assert Scrape(fleet.url).sum("baton:workers_lost_total") == 1


def test_a_scheduler_that_stalls_holds_that_against_no_worker(scheduler, monkeypatch):
    async def stall(*_):
        time.sleep(1.5)  # noqa: ASYNC251
        return GetVocabularyResponse()

    monkeypatch.setattr(FleetService, "GetVocabulary", stall)
    fleet = scheduler(placement="colocate", worker_timeout=1)
    stand_in = fleet.join("decode")
    stand_in.silent = True  # so that no report which waited can hide it
    stand_in.report()
    fleet.internal.GetVocabulary(GetVocabularyRequest())
    stand_in.silent = False
    stand_in.report()
    call = fleet.generate()
    stand_in.answer([7])
    assert call.result().route.attempts == 1


@pytest.mark.parametrize("placement", ["colocate", "auto"])
def test_running_queued_and_new_requests_wait_for_the_successor_of_the_only_worker(scheduler, placement):
    fleet = scheduler(placement=placement, worker_wait=600)
    assert fleet.generate().code() == Code.UNAVAILABLE
    old = fleet.join("decode", "old", max_num_seqs=1, kv_blocks_total=8)
    running = fleet.stream(token_ids={"ids": range(40)})
    record = old.order("decode").record
    old.prefilled(record)
    old.emit(record, [7])
    assert read(running, 1) == [7]
    calls = []
    for event in lambda: None, old.drain, old.die:
        event()
        calls.append(fleet.generate(token_ids={"ids": range(40)}))
        wait_until(lambda: fleet.status().queued >= len(calls))
    wait_until(lambda: fleet.status().queued == 4)
    assert not healthy(fleet)
    assert fleet.generate(token_ids={"ids": range(200)}).code() == Code.INVALID_ARGUMENT

    new = fleet.join("decode", "new", fingerprint={"block_size": 32, "dtype": "float32"})
    records = [new.answer([8]) for _ in range(4)]
    assert [(each.emitted_ids, each.block_hashes) for each in records] == [([7], b"")] + [([], b"")] * 3
    assert read(running, 1) == [8]
    assert {call.result().route.decode_worker for call in calls} == {"new"}


def test_requests_that_only_a_missing_worker_could_hold_hold_nobody_up_and_wait_only_so_long():
    large, small = worker("d large", max_num_seqs=1), worker("d small", kv_blocks_total=4)
    dispatcher = fleet_of(large, small, split=False)
    for number in range(LOOKAHEAD + 2):
        submit(dispatcher, f"long {number}", 100)
    assert started(dispatcher) == ["long 0"]
    dispatcher.leave(large)
    submit(dispatcher, "short")
    assert started(dispatcher) == ["short"]
    dispatcher.decide(1)
    assert dispatcher.next_wake_s == dispatcher.rules.worker_wait_s
    assert not dispatcher.decide(dispatcher.next_wake_s - 1).ends
    ends = dispatcher.decide(dispatcher.next_wake_s).ends
    assert [type(error) for _, error in ends] == [NoWorker] * (LOOKAHEAD + 2)
    assert dispatcher.is_current(Attempt("short", 1))


def test_an_arrival_at_the_end_of_the_wait_leaves_no_ending_for_a_request_that_is_then_abandoned():
    dispatcher = fleet_of(only := worker("d"), split=False)
    submit(dispatcher, "a")
    dispatcher.leave(only)
    dispatcher.decide(0)
    late_s = dispatcher.next_wake_s
    with suppress(NoWorker):  # a refusal is followed by no decision
        dispatcher.submit(Record(Attempt("b", 0), Rank(0, 0), (1,), Sampling(), 8), 16, late_s)
    dispatcher.abandon("a")
    assert "a" not in dict(dispatcher.decide(late_s).ends)


def test_the_wait_begins_when_a_draining_worker_has_gone():
    dispatcher = fleet_of(only := worker("d"), split=False)
    dispatcher.drain(only)
    submit(dispatcher, "a")
    assert not dispatcher.decide(0).ends + dispatcher.decide(400).ends
    dispatcher.leave(only)
    assert (dispatcher.decide(400).ends, dispatcher.next_wake_s) == ([], 400 + dispatcher.rules.worker_wait_s)


def test_the_drain_command_waits_until_the_worker_has_left(scheduler):
    fleet = scheduler(placement="colocate")
    leaving, staying = fleet.join("decode", "leaving"), fleet.join("decode", "staying")
    waiting = ThreadPoolExecutor().submit(run_baton, "drain", "leaving", "--scheduler-address", fleet.address)
    leaving.order("leave"), leaving.order("no_more_work")
    result = run_baton("drain", "leaving", "--no-wait", "--scheduler-address", fleet.address)
    assert (result.returncode, result.stdout) == (0, "leaving is draining.\n")
    call = fleet.generate()
    staying.answer([7])
    assert (call.code(), waiting.done()) == (Code.OK, False)
    leaving.die()
    assert (waiting.result().returncode, waiting.result().stdout) == (0, "leaving has left.\n")

    result = run_baton("drain", "leaving", "--scheduler-address", fleet.address)
    assert (result.returncode, result.stderr) == (
        1,
        "error: No worker is named 'leaving'; the scheduler has staying.\n",
    )


def test_a_drain_is_refused_for_namesakes_and_fails_for_a_worker_that_does_not_answer(scheduler):
    def drain(name):
        with pytest.raises(grpc.RpcError) as refusal:
            fleet.internal.Drain(DrainRequest(worker_id=name, wait=True), timeout=DEADLINE_S)
        return refusal.value

    fleet = scheduler(placement="colocate", worker_timeout=1)
    fleet.join("decode", "twin"), fleet.join("decode", "twin")
    assert drain("twin").details().startswith("2 workers are named 'twin'")
    fleet.join("decode", "frozen").silent = True
    assert "given up before it had drained, as it was silent" in drain("frozen").details()
    assert [each.state for each in fleet.status().workers] == ["ready"] * 2


def test_a_link_whose_hand_offs_keep_failing_is_reported_avoided_and_tried_again(scheduler, monkeypatch):
    def fail_a_hand_off():
        record = prefill.order("prefill")
        decode.order("decode")
        decode.returned(record, reason="no route")
        prefill.order("cancel"), decode.order("cancel")

    monkeypatch.setattr("baton_scheduler.policy.links.FIRST_RETRY_S", 0.01)
    fleet = scheduler()
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    checks, answer_check = [], decode.link_checked
    decode.link_checked = lambda source, **_: checks.append(source)
    with capture_logs() as logs:
        call = fleet.generate()
        fail_a_hand_off()
        assert fleet.status().links[0].state == "ok"
        fail_a_hand_off()
        decode.answer([7])
    assert (call.result().route.transport, call.result().route.attempts) == ("none", 3)
    problem = "2 hand-offs in a row failed, last: no route"
    assert [(link.state, link.problem) for link in fleet.status().links] == [("failed", problem)]
    assert [line["reason"] for line in logs if line["log_level"] == "warning"] == [problem]
    assert Scrape(fleet.url).sum("baton:links", state="failed") == 1

    wait_until(lambda: checks)
    answer_check(checks[0], gb_per_s=5)
    wait_until(lambda: fleet.status().links[0].state == "ok")
    call = fleet.generate()
    fail_a_hand_off()
    assert fleet.status().links[0].state == "failed"  # a check that passed has not cleared its record
    call.cancel()


def test_a_good_hand_off_clears_a_links_record_and_a_preempted_one_is_not_on_it():
    dispatcher = fleet_of(worker("p"), decode := worker("d"))
    for number, outcome in enumerate(["failed", "good", "failed", "preempted", "preempted", "failed"]):
        assert dispatcher.links.overview.counts == {"ok": 1}
        submit(dispatcher, str(number))
        [(record, _)] = dispatcher.decide(0).starts
        if outcome == "good":
            dispatcher.handed_off(decode, record.attempt)
        else:
            dispatcher.returned(decode, record.attempt, (), preempted=outcome == "preempted", reason="")
        dispatcher.abandon(str(number))
    assert dispatcher.links.overview.counts == {"failed": 1}
