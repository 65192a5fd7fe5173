"""A pattern is copied and verified through the real pools before a pair is trusted."""

import asyncio
import threading
from concurrent.futures import Future

import pytest
import torch
from structlog.testing import capture_logs

from baton.rpc.stubs.prefill_pb2 import LendPatternRequest
from baton.rpc.stubs.prefill_pb2_grpc import PrefillServiceStub
from baton.transfer import link_speed, probe
from baton_decode import link_check
from tests.support.membership import MEMBER
from tests.support.worker_rig import Rig, on_loop, record_of, until


@pytest.mark.parametrize("transport", ["nixl", "grpc"])
@on_loop
async def test_a_check_beside_running_requests_changes_no_token_and_caches_nothing(folder, plain, transport):
    async with Rig(folder, transport) as rig:
        source, reader = await rig.worker(kv_cache_tokens=512), await rig.worker(kv_cache_tokens=512)
        record = record_of(0, 40, max_tokens=20)
        for worker in (source, reader):
            worker.decode(record)
        result = await reader.check_link(source)
        assert (result.failure, result.source_boot_id) == ("", source.hello.boot_id)
        assert (result.reference, result.bytes % source.hello.block_bytes) == ("a plain copy", 0)
        assert min(result.gb_per_s, result.reference_gb_per_s) > 0
        assert await source.output(record) == await reader.output(record) == plain(record)
        await rig.emptied()
        for worker in (source, reader):
            assert len(b"".join(report.cached_hashes for report in worker.reports)) == (40 + 19) // 16 * 32


@on_loop
async def test_cached_blocks_that_a_check_overwrites_leave_the_cache(folder, plain):
    async with Rig(folder) as rig:
        source, reader = await rig.worker(kv_cache_tokens=64), await rig.worker(kv_cache_tokens=64)
        first, again = record_of(0, 60, max_tokens=5), record_of(1, 60, max_tokens=5, start=0)
        for worker in (source, reader):
            worker.decode(first)
            await worker.output(first)
        assert not (await reader.check_link(source)).failure
        for worker in (source, reader):
            await until(lambda worker=worker: any(report.evicted_hashes for report in worker.reports))
            worker.decode(again)
            assert await worker.output(again) == plain(again)


@pytest.mark.parametrize("fault", ["no bytes", "blocks swapped", "one bit"])
@on_loop
async def test_wrong_bytes_fail_a_check_even_after_a_good_one(folder, fault):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(kv_cache_tokens=8192), await rig.worker(kv_cache_tokens=8192)
        assert not (await reader.check_link(source)).failure

        def faulty_read(_, remote, local):
            here, there = reader.runner.pool.view(torch.int16), source.runner.pool.view(torch.int16)
            if fault != "no bytes":
                here[local] = there[list(remote)[:: -1 if fault == "blocks swapped" else 1]]
            if fault == "one bit":
                here[local[-1]].view(-1)[-1] ^= 1
            (done := Future()).set_result(None)
            return done

        reader.link.read = faulty_read
        assert "blocks arrived with wrong bytes" in (await reader.check_link(source)).failure
        await rig.emptied()


@on_loop
async def test_a_slow_link_is_said_aloud_with_its_cause(folder, monkeypatch):
    monkeypatch.setattr(link_speed, "READ_ALLOWANCE_S", -1)  # these pools are too small to be slow by themselves
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(), await rig.worker()
        with capture_logs() as logs:
            result = await reader.check_link(source)
        assert not result.failure
        assert "--kv-transport grpc" in result.slow_cause
        (line,) = logs
        assert (line["log_level"], line["event"][:9], line["cause"]) == ("warning", "SLOW LINK", result.slow_cause)


@pytest.mark.parametrize(("slow_times", "cause"), [(2, ""), (9, link_speed.UNEXPLAINED)])
@on_loop
async def test_a_busy_moment_does_not_condemn_a_link(folder, monkeypatch, slow_times, cause):
    verdicts = iter([True] * slow_times)
    monkeypatch.setattr(link_check, "is_slow", lambda *_: next(verdicts, False))
    monkeypatch.setattr(link_check, "SECOND_LOOK_PAUSE_S", 0)
    monkeypatch.delenv("UCX_TLS", raising=False)
    async with Rig(folder) as rig:
        source, reader = await rig.worker(), await rig.worker()
        result = await reader.check_link(source)
        assert (result.failure, result.slow_cause) == ("", cause)
        await rig.emptied()


@on_loop
async def test_a_read_that_hangs_is_answered_for_and_keeps_its_blocks_until_it_ends(folder):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(), await rig.worker(lease_ms=500)
        reader.link.holding = True
        assert "did not end" in (await reader.check_link(source)).failure
        assert "earlier check" in (await reader.check_link(source)).failure
        await until(lambda: not source.held)
        assert reader.held
        await reader.link.let_through()
        await rig.emptied()


@on_loop
async def test_a_plain_copy_that_breaks_or_hangs_does_not_fail_a_link(folder, monkeypatch):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(), await rig.worker(lease_ms=500)
        monkeypatch.setattr(probe, "time_plain_copy", lambda *_: 1 / 0)
        result = await reader.check_link(source)
        assert (result.failure, result.reference) == (
            "",
            "a fixed figure, as the plain copy failed (ZeroDivisionError)",
        )

        ended = threading.Event()
        monkeypatch.setattr(probe, "time_plain_copy", lambda *_: ended.wait(30))
        result = await reader.check_link(source)
        assert (result.failure, result.reference) == ("", "a fixed figure, as the plain copy hangs")
        assert result.gb_per_s > result.reference_gb_per_s == 0
        await until(lambda: reader.held and not source.held)  # the copy may still write to the reader's blocks
        ended.set()
        await rig.emptied()


@on_loop
async def test_a_source_that_dies_fails_the_check(folder):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(), await rig.worker()
        reader.link.holding = True
        checking = asyncio.create_task(reader.check_link(source))
        await until(lambda: reader.link.held)
        await source.stop()
        await reader.link.let_through()
        assert (await checking).failure
        assert "cannot read from" in (await reader.check_link(source)).failure
        await rig.emptied()


@on_loop
async def test_a_source_gets_its_blocks_back_from_a_reader_that_dies(folder):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(), await rig.worker()
        reader.link.holding = True
        checking = asyncio.create_task(reader.check_link(source))
        await until(lambda: reader.link.held and source.held)
        checking.cancel()
        await reader.stop()
        await rig.emptied()


@on_loop
async def test_a_source_gets_its_blocks_back_from_a_reader_that_is_frozen(folder):
    async with Rig(folder, "grpc") as rig:
        source = await rig.worker(lease_ms=200)
        async with MEMBER.dial(source.hello.address) as channel:
            call = PrefillServiceStub(channel).LendPattern(LendPatternRequest(most_blocks=2**31))
            assert 0 < len((await call.read()).blocks) <= (source.hello.kv_blocks_total + 1) / 8
            await until(lambda: any(report.load.kv_blocks_held for report in source.reports) and not source.held)


@on_loop
async def test_a_full_pool_fails_the_check_and_keeps_its_lease(folder):
    async with Rig(folder, "grpc") as rig:
        source, reader = await rig.worker(kv_cache_tokens=32), await rig.worker()
        record = record_of(0, 30, max_tokens=2)
        source.prefill(record)
        await until(lambda: source.tokens(record))
        assert "no KV block to spare" in (await reader.check_link(source)).failure
        reader.decode(record, source)
        await reader.output(record)
        await rig.emptied()
        assert not (await reader.check_link(source)).failure
