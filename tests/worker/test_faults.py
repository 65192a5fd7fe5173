"""Hand-offs between two real workers, when something is cancelled, slow, lost or wrong."""

import asyncio
from dataclasses import replace

import pytest

from baton_decode.quarantine import QuarantineFull
from tests.support.checkpoints import runner_for
from tests.support.lagging import LaggingDevice
from tests.support.relay import Relay
from tests.support.worker_rig import Rig, alone, on_loop, record_of, until


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    """Between local processes UCX would copy at once, which hides a read that outlasts its hand-off."""
    monkeypatch.setenv("UCX_TLS", "tcp")


async def only_the_source_ordered(p, d, record):
    p.prefill(record)
    await until(lambda: p.tokens(record))


async def only_the_reader_ordered(p, d, record):
    d.decode(record, p)
    await until(lambda: d.held)


async def half_computed(p, d, record):
    reads = len(d.link.reads)
    p.pause_after(1)
    p.prefill(record)
    d.decode(record, p)
    await until(lambda: len(d.link.reads) > reads and d.held)


async def being_read(p, d, record):
    d.link.holding = True
    await only_the_source_ordered(p, d, record)
    d.decode(record, p)
    await until(lambda: d.link.held and d.held)


async def decoding(p, d, record):
    d.pause_after(2)
    p.prefill(record)
    d.decode(record, p)
    await until(lambda: len(d.tokens(record)) == 3)


async def let_go(p, d):
    p.resume()
    d.resume()
    await d.link.let_through()


@pytest.mark.parametrize("fault", ["cancel", "hang up"])
@on_loop
async def test_work_that_is_called_off_in_any_state_leaves_nothing_held(folder, plain, fault):
    async with Rig(folder) as rig:
        p, d = await rig.worker(max_num_batched_tokens=40), await rig.worker(kv_cache_tokens=4096)
        states = [only_the_source_ordered, only_the_reader_ordered, half_computed, being_read, decoding]
        for number, state in enumerate(states):
            record = record_of(number, 70, max_tokens=4000)
            await state(p, d, record)
            for member in p, d:
                member.cancel(record) if fault == "cancel" else member.hang_up()
            if fault == "hang up":
                await until(lambda number=number: p.attachments == d.attachments == number + 2)
            await let_go(p, d)
            await rig.emptied()
            assert not any(emitted.finish for emitted in d.tokens(record))

        record = record_of(9, 70)
        p.prefill(record)
        d.decode(record, p)
        assert await d.output(record) == plain(record)


@on_loop
async def test_a_source_that_dies_in_any_state_is_reported_and_forgotten(folder):
    async with Rig(folder) as rig:
        d = await rig.worker()
        for number, state in enumerate([only_the_reader_ordered, half_computed, being_read]):
            p, record = await rig.worker(max_num_batched_tokens=40), record_of(number, 200)
            await state(p, d, record)
            await p.stop()
            assert not (await d.returned(record)).preempted
            await d.link.let_through()
            await rig.emptied()
            await until(lambda p=p: p.hello.boot_id in d.link.forgotten)


@on_loop
async def test_a_reader_that_dies_in_any_state_ends_the_lease(folder):
    async with Rig(folder) as rig:
        p = await rig.worker(max_num_batched_tokens=40)
        for number, state in enumerate([half_computed, being_read]):
            d = await rig.worker()
            await state(p, d, record_of(number, 70))
            assert p.held
            await d.stop()
            p.resume()
            await rig.emptied()


@on_loop
async def test_an_idle_reader_lets_go_of_a_dead_source_and_greets_its_successor(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker()
        first, stale, second = (record_of(number, 20) for number in range(3))
        p.prefill(first)
        d.decode(first, p)
        await d.output(first)
        await p.stop()
        await until(lambda: d.link.forgotten == [p.hello.boot_id])

        successor = await rig.worker(port=int(p.hello.address.rpartition(":")[2]))
        d.decode(stale, p)
        assert "another worker has taken its address" in (await d.returned(stale)).reason
        successor.prefill(second)
        d.decode(second, successor)
        assert await d.output(second) == plain(second)


@on_loop
async def test_the_blocks_of_a_delayed_read_stay_pinned_until_it_ends(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker(kv_cache_tokens=64)
        cancelled, small, large = record_of(0, 40), record_of(1, 5), record_of(2, 40)
        await being_read(p, d, cancelled)
        d.cancel(cancelled)
        d.decode(small)
        d.decode(large)
        assert await d.output(small) == plain(small)
        await until(lambda: d.held == 3 and not p.held)
        assert not d.tokens(large)
        await d.link.let_through()
        assert await d.output(large) == plain(large)
        await rig.emptied()


@on_loop
async def test_a_read_that_does_not_end_fails_its_hand_off_though_the_source_answers(folder):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker(lease_ms=700)
        record = record_of(0, 40)
        await being_read(p, d, record)
        assert "a read did not end in 0.7" in (await d.returned(record)).reason
        await until(lambda: d.held == 3 and not p.held)
        await d.link.let_through()
        await rig.emptied()


@on_loop
async def test_a_source_that_is_cut_off_from_its_reader_fails_the_hand_off(folder):
    async with Rig(folder) as rig:
        p, d = await rig.worker(max_num_batched_tokens=40), await rig.worker(lease_ms=700)
        async with Relay(p.hello.address) as relay:
            p.peer.address, record = relay.address, record_of(0, 70)
            await half_computed(p, d, record)
            relay.cut()
            assert "has been silent" in (await d.returned(record)).reason
            p.cancel(record)
            p.resume()
            await rig.emptied()


@on_loop
async def test_a_block_that_a_queued_step_writes_is_not_read_into_until_the_step_ends(folder):
    async with Rig(folder) as rig:
        engine = {"kernels": "reference", "dtype": "float32", "max_num_seqs": 2, "kv_cache_tokens": 64}
        p, d = await rig.worker(**engine), await rig.worker(**engine, on=LaggingDevice())
        cancelled, record = record_of(0, 50), record_of(1, 50)
        d.pause_after(2)
        d.decode(cancelled)
        await until(lambda: d.tokens(cancelled))
        d.cancel(cancelled)
        await only_the_source_ordered(p, d, record)
        d.decode(record, p)
        await asyncio.sleep(0.1)
        assert not d.link.reads
        d.resume()
        expected = alone(runner_for(folder, **engine), record)
        assert [each.token.id for each in await d.output(record)] == [each.token.id for each in expected]


@on_loop
async def test_what_a_frozen_reader_reads_after_its_lease_is_thrown_away(folder, plain):
    async with Rig(folder) as rig:
        # With its long term, this reader renews too seldom for that source.
        p, d = await rig.worker(kv_cache_tokens=64, lease_ms=1500), await rig.worker()
        record, other = record_of(0, 50), record_of(1, 50)
        await being_read(p, d, record)
        p.decode(other)
        await p.output(other)
        assert "lease on its blocks expired" in (await p.returned(record)).reason
        await d.link.let_through()
        assert "lease on its blocks expired" in (await d.returned(record)).reason
        assert not d.tokens(record)

        again = replace(record, attempt=record.attempt._replace(number=1))
        d.decode(again)
        assert await d.output(again) == plain(again)
        await rig.emptied()


@on_loop
async def test_half_a_hand_off_expires(folder):
    async with Rig(folder) as rig:
        p, d = await rig.worker(lease_ms=200), await rig.worker()
        unread, unordered = record_of(0, 20), record_of(1, 20)
        p.prefill(unread)
        d.decode(unordered, p)
        assert "expired" in (await p.returned(unread)).reason
        assert "no such order" in (await d.returned(unordered)).reason
        await rig.emptied()


@on_loop
async def test_a_worker_exits_when_reads_that_never_end_fill_its_pool(folder, monkeypatch):
    monkeypatch.setattr("baton_decode.quarantine.STUCK_AFTER_TERMS", 2)
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker(kv_cache_tokens=64, lease_ms=700)
        record = record_of(0, 40)
        await being_read(p, d, record)
        d.cancel(record)
        failure = await rig.failure_of(d)
        assert isinstance(failure, QuarantineFull)
        assert "3 of 4 KV blocks" in str(failure)


@on_loop
async def test_an_unlike_source_is_refused_by_field_name(folder):
    async with Rig(folder) as rig:
        p, d = await rig.worker(weights="other", block_size=32), await rig.worker()
        record = record_of(0, 40)
        d.decode(record, p)
        reason = (await d.returned(record)).reason
        assert reason.endswith("weights is 'other' there and 'test' here; block_size is 32 there and 16 here")
        await rig.emptied()


@on_loop
async def test_a_record_too_large_for_either_pool_is_returned_with_the_reason(folder):
    async with Rig(folder) as rig:
        small, large = await rig.worker(kv_cache_tokens=32), await rig.worker()
        for number, (p, d) in enumerate([(small, large), (large, small)]):
            record = record_of(number, 40)
            p.prefill(record)
            d.decode(record, p)
            assert "the worker's pool holds 32" in (await small.returned(record)).reason
            large.cancel(record)
            await rig.emptied()
