"""The scheduler and its workers over sockets."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.core.hashing import block_hashes
from baton.rpc.stubs import fleet_pb2, record_pb2
from baton_client.v1 import inference_pb2 as pb
from tests.support.pieces import EOS
from tests.support.standins import LENGTH, STOP, wait_until


@pytest.fixture
def fleet(scheduler):
    return scheduler()


def healthy(fleet):
    check = health_pb2_grpc.HealthStub(fleet.channel).Check
    statuses = {check(health_pb2.HealthCheckRequest(service=s)).status for s in ("", "baton.v1.InferenceService")}
    return statuses == {health_pb2.HealthCheckResponse.SERVING}


def hand_off(prefill, decode, first_id):
    """Takes the next split order up to the decode worker's repeat of the first token."""
    record = prefill.order("prefill")
    assert decode.order("decode").record == record
    prefill.prefilled(record)
    prefill.emit(record, [first_id], start=len(record.emitted_ids), choice=record.choices[0])
    decode.handed_off(record, kv_bytes=100)
    decode.emit(record, [first_id], start=len(record.emitted_ids), choice=record.choices[0])
    return record


def read(stream, count):
    ids = []
    while len(ids) < count:
        ids += [id for choice in next(stream).choices for id in choice.token_ids]
    return ids


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode", "prefill")])
def test_it_serves_once_it_has_a_worker_on_each_side_and_then_while_any_is_left(fleet, roles):
    assert not healthy(fleet)
    first = fleet.join(roles[0])
    error = fleet.generate().exception()
    assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, f"no {roles[1]} worker has joined")
    assert not healthy(fleet)
    second = fleet.join(roles[1])
    wait_until(lambda: healthy(fleet))
    assert [(w.role, w.state) for w in fleet.status().workers] == [("prefill", "ready"), ("decode", "ready")]
    second.die()
    wait_until(lambda: [w.state for w in fleet.status().workers] == ["ready"])
    call = fleet.generate()
    first.answer([7, 8])
    assert (call.result().route.transport, healthy(fleet)) == ("none", True)
    first.die()
    wait_until(lambda: not healthy(fleet))


def test_the_route_waits_for_the_prefill_workers_report(fleet):
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    stream = fleet.stream(token_ids={"ids": range(40)})
    record, order = prefill.order("prefill"), decode.order("decode")
    assert order.source == fleet_pb2.Peer(
        worker_id="prefill", boot_id=prefill.hello.boot_id, address="prefill.invalid:1"
    )
    decode.handed_off(record, kv_bytes=4096, handoff_ms=3)
    decode.emit(record, [7, 8], finish=LENGTH)
    assert read(stream, 2) == [7, 8]
    prefill.prefilled(record, cached_tokens=32, waited_ms=500, prefill_ms=20)
    prefill.emit(record, [7])
    (last,) = stream
    assert last.usage == pb.Usage(prompt_tokens=40, cached_tokens=32, output_tokens=2)
    route = last.route
    assert (route.prefill_worker, route.decode_worker, route.transport) == ("prefill", "decode", "nixl")
    assert (route.kv_bytes, route.prefill_ms, route.handoff_ms, route.queue_ms > 500) == (4096, 20, 3, True)


def test_an_end_token_at_the_prefill_worker_cancels_the_hand_off(fleet):
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    call = fleet.generate()
    record = prefill.order("prefill")
    prefill.prefilled(record)
    prefill.emit(record, [EOS], finish=STOP)
    assert (call.result().route.decode_worker, call.result().route.transport) == ("prefill", "none")
    decode.order("decode")
    assert decode.order("cancel") == prefill.order("cancel") == fleet_pb2.Cancel(attempt=record.attempt)


def test_one_token_needs_no_decode_worker(fleet):
    prefill, _ = fleet.join("prefill"), fleet.join("decode")
    call = fleet.generate(max_tokens=1)
    prefill.answer([7])
    assert call.result().choices[0].token_ids == [7]


def test_a_stream_outlives_its_decode_worker(fleet):
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    stream = fleet.stream()
    first = hand_off(prefill, decode, 7)
    decode.emit(first, [8], start=1)
    assert read(stream, 2) == [7, 8]
    spare = fleet.join("decode", "spare")
    decode.die()
    assert prefill.order("cancel").attempt == first.attempt
    prefill.emit(first, [99], start=2)
    second = hand_off(prefill, spare, 9)
    assert (second.attempt.number, second.emitted_ids, second.sampling) == (2, [7, 8], first.sampling)
    spare.emit(second, [10], start=3, finish=LENGTH)
    *_, last = messages = list(stream)
    assert [id for message in messages for choice in message.choices for id in choice.token_ids] == [9, 10]
    assert (last.route.decode_worker, last.route.attempts, last.route.kv_bytes) == ("spare", 2, 200)


def test_a_lost_prefill_worker_matters_only_before_the_hand_off(fleet):
    prefill, decode = fleet.join("prefill"), fleet.join("decode")
    safe = fleet.stream()
    handed = hand_off(prefill, decode, 7)
    decode.emit(handed, [8], start=1)
    read(safe, 2)
    exposed = fleet.generate()
    record = decode.order("decode").record
    prefill.die()
    assert decode.order("cancel").attempt == record.attempt
    assert decode.answer([5, 6]).attempt == record_pb2.Attempt(request_id=record.attempt.request_id, number=2)
    assert exposed.result().choices[0].token_ids == [5, 6]
    decode.emit(handed, [9], start=2, finish=LENGTH)
    assert next(safe).route.attempts == 1


def test_requests_fail_when_no_worker_takes_the_place_of_the_last(scheduler):
    fleet = scheduler(placement="colocate", worker_wait=0.2)
    decode = fleet.join("decode", max_num_seqs=1)
    calls = [fleet.generate(), fleet.generate()]
    wait_until(lambda: fleet.status().queued == 1)
    decode.die()
    assert [call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * 2
    assert calls[0].details() == "decode has gone, and no worker took its place within --worker-wait, which is 0.2 s"
    assert fleet.generate().details() == "no worker has joined"


def test_failures_are_limited_but_preemptions_are_not(scheduler):
    fleet = scheduler(placement="colocate")
    worker = fleet.join("decode")
    call = fleet.generate()
    for preempted in [True] * 5 + [False] * 5:
        worker.returned(worker.order("decode").record, preempted=preempted, reason="the lease expired")
        worker.order("cancel")
    assert call.code() == grpc.StatusCode.INTERNAL
    assert "failed 5 times in a row, last with a worker to itself (decode: the lease expired)" in call.details()


@pytest.mark.parametrize("fingerprint", [{"weights": "other"}, {"protocol": 999}])
def test_a_worker_of_another_model_or_version_is_refused(fleet, fingerprint):
    fleet.join("prefill")
    ((field, value),) = fingerprint.items()
    with pytest.raises(grpc.RpcError, match=f"{field} is {value} on the worker") as refusal:
        fleet.join("decode", fingerprint=fingerprint)
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_the_first_worker_must_have_the_schedulers_weights(scheduler, pieces):
    with pytest.raises(grpc.RpcError, match="weights is w on the worker but dummy-"):
        scheduler(load_format="dummy").join("prefill")


@pytest.mark.parametrize(
    ("hello", "cause"),
    [
        ({"fingerprint": {"block_size": 32}}, "block_size is 16 on prefill but 32 on odd"),
        ({"fingerprint": {"dtype": "float32"}}, "dtype is bfloat16 on prefill but float32 on odd"),
        ({"transport": "grpc"}, "transport is nixl on prefill but grpc on odd"),
    ],
)
def test_workers_that_cannot_share_kv_are_kept_apart(fleet, hello, cause):
    prefill, _ = fleet.join("prefill"), fleet.join("decode", "odd", **hello)
    assert cause in fleet.generate().details()
    decode = fleet.join("decode", "even")
    assert {w.id: w.state for w in fleet.status().workers} == {"prefill": "ready", "even": "ready", "odd": "unpaired"}
    calls = [fleet.stream() for _ in range(2)]
    for _ in calls:
        hand_off(prefill, decode, 7)


def test_a_worker_that_dials_again_replaces_its_old_stream(scheduler):
    fleet = scheduler(placement="colocate")
    old = fleet.join("decode")
    call = fleet.generate()
    old.order("decode")
    fleet.join("decode", boot_id=old.hello.boot_id).answer([7])
    assert (call.result().route.attempts, len(fleet.status().workers)) == (2, 1)
    assert "dialled again" in old.call.details()


def test_cache_and_load_reports_steer_placement(scheduler):
    fleet = scheduler(placement="colocate")
    cold, warm = fleet.join("decode", "cold"), fleet.join("decode", "warm")
    names = b"".join(block_hashes(range(100), 16, b""))
    for report, held, chosen in (({"cached_hashes": names}, 1, warm), ({"evicted_hashes": names}, 2, cold)):
        warm.report(**report, load=fleet_pb2.Load(kv_blocks_held=held))
        wait_until(lambda held=held: fleet.status().workers[1].kv_blocks_held == held)
        call = fleet.generate(token_ids={"ids": range(110)})
        chosen.answer([7])
        assert ("first 96 tokens cached" in call.result().route.reason) == (chosen is warm)


def test_a_request_larger_than_the_pool_is_refused_at_the_door(fleet):
    fleet.join("prefill"), fleet.join("decode", kv_blocks_total=4)
    error = fleet.generate(token_ids={"ids": range(60)}, max_tokens=5).exception()
    assert (error.code(), "--kv-cache-tokens" in error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
