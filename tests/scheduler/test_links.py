"""No pair of workers carries a hand-off before its link has passed a check."""

from itertools import product

import pytest
from structlog.testing import capture_logs

from baton.rpc.stubs import fleet_pb2
from baton_scheduler.policy import links
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.links import Verdict
from tests.scheduler.test_fleet import hand_off, healthy
from tests.scheduler.test_placement import fleet_of, submit, worker
from tests.support.metrics import Scrape
from tests.support.standins import wait_until


def unchecked_fleet(*names):
    dispatcher = Dispatcher(Fleet("split"))
    for name in names:
        dispatcher.join(worker(name))
    return dispatcher


@pytest.mark.parametrize(("prefills", "decodes"), [(1, 7), (5, 3), (32, 32)])
def test_every_pair_is_checked_once_in_few_rounds_and_no_worker_is_in_two_checks(prefills, decodes):
    sides = [f"p{i}" for i in range(prefills)], [f"d{i}" for i in range(decodes)]
    dispatcher, rounds = unchecked_fleet(*sides[0], *sides[1]), []
    while pairs := dispatcher.links.start_checks(0):
        assert dispatcher.links.start_checks(0) == []
        rounds.append([(pair.prefill.id, pair.decode.id) for pair in pairs])
        assert len({name for pair in rounds[-1] for name in pair}) == 2 * len(pairs)
        for pair in pairs:
            dispatcher.link_checked(pair.decode, Verdict(), 0)
    assert sorted(pair for pairs in rounds for pair in pairs) == sorted(product(*sides))
    assert len(rounds[0]) == min(prefills, decodes)
    assert len(rounds) < 2 * max(prefills, decodes)


def test_a_failed_link_is_checked_again_less_and_less_often():
    dispatcher, times = unchecked_fleet("p", "d"), [0]
    for _ in range(7):
        [pair] = dispatcher.links.start_checks(times[-1])
        dispatcher.link_checked(pair.decode, Verdict(failure="wrong bytes"), times[-1])
        times.append(dispatcher.links.next_retry_s)
        assert dispatcher.links.start_checks(times[-1] - 0.1) == []
    assert times == [0, 2, 6, 14, 30, 62, 122, 182]


def test_a_verdict_on_a_worker_that_has_gone_does_not_count_for_its_successor():
    dispatcher = unchecked_fleet("p", "d")
    [old] = dispatcher.links.start_checks(0)
    dispatcher.leave(old.prefill)
    dispatcher.join(worker("p"))
    assert dispatcher.links.start_checks(0) == []
    assert dispatcher.link_checked(old.decode, Verdict(), 0) is None
    assert not dispatcher.serving
    assert len(dispatcher.links.start_checks(0)) == 1


def test_hand_offs_go_around_a_failed_link_and_a_worker_without_any_is_a_replica():
    failing = {("p1", "d1"), ("p1", "d2"), ("p2", "d2")}
    workers = map(worker, ("p1", "p2", "d1", "d2"))
    dispatcher = fleet_of(*workers, fails=lambda pair: (pair.prefill.id, pair.decode.id) in failing)
    for name in "abcd":
        submit(dispatcher, name)
    sites = [(site.prefill.id, site.decode.id, site.kind) for _, site in dispatcher.decide(0).starts]
    assert sites == [("p2", "d1", "hand_off"), ("d2", "d2", "no_link")] * 2
    assert [dispatcher.state_of(each) for each in dispatcher.workers] == ["unpaired", "ready", "ready", "ready"]


def test_a_request_waits_for_the_first_check_and_a_slow_link_carries_it(scheduler):
    fleet = scheduler()
    prefill, decode = fleet.join("prefill"), fleet.join("decode", link=None)
    source = decode.order("check_link")
    stream = fleet.stream()
    decode.link_checked(fleet_pb2.Peer(boot_id="of an earlier stay"), gb_per_s=99)
    wait_until(lambda: fleet.status().queued == 1)
    assert (source.boot_id, healthy(fleet)) == (prefill.hello.boot_id, False)
    assert {each.state for each in fleet.status().workers} == {"checking"}

    with capture_logs() as logs:
        decode.link_checked(source, gb_per_s=0.5, reference_gb_per_s=160, slow_cause="CUDA IPC is off")
        hand_off(prefill, decode, 7)
    assert [line["likely_cause"] for line in logs if line["log_level"] == "warning"] == ["CUDA IPC is off"]
    assert next(stream).choices[0].token_ids == [7]
    assert healthy(fleet)
    [link] = fleet.status().links
    assert (link.state, link.gb_per_s, link.plain_copy_gb_per_s, link.problem) == ("slow", 0.5, 160, "CUDA IPC is off")
    page = Scrape(fleet.url)
    assert page.sum("baton:link_bytes_per_second", prefill_worker="prefill", decode_worker="decode") == 5e8
    assert page.sum("baton:link_slow") == page.sum("baton:links", state="slow") == 1


def test_requests_are_served_without_a_hand_off_until_a_failed_link_passes(scheduler, monkeypatch):
    monkeypatch.setattr(links, "FIRST_RETRY_S", 0.01)
    fleet = scheduler()
    prefill, decode = fleet.join("prefill"), fleet.join("decode", link={"failure": "wrong bytes"})
    call = fleet.generate()
    decode.answer([7])
    assert (call.result().route.transport, healthy(fleet)) == ("none", True)
    assert "failed their check" in call.result().route.reason
    assert [(link.state, link.problem) for link in fleet.status().links] == [("failed", "wrong bytes")]

    decode.link = {"gb_per_s": 5}
    wait_until(lambda: fleet.status().links[0].state == "ok")
    stream = fleet.stream()
    hand_off(prefill, decode, 7)
    assert next(stream).choices[0].token_ids == [7]
