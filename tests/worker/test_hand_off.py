"""Hand-offs between two real workers, when nothing goes wrong."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.worker_rig import Rig, on_loop, record_of, until


@pytest.mark.parametrize("transport", ["nixl", "grpc"])
@on_loop
async def test_either_order_of_arrival_gives_the_tokens_of_one_worker(folder, plain, transport):
    async with Rig(folder, transport) as rig:
        p, d = await rig.worker(), await rig.worker()
        first, second = record_of(0, 40, n=3), record_of(1, 32)
        p.prefill(first)
        await until(lambda: p.tokens(first))
        d.decode(first, p)
        assert await d.output(first) == plain(first)
        await rig.emptied()

        d.decode(second, p)
        await until(lambda: d.held)
        p.prefill(second)
        assert await d.output(second) == plain(second)
        await rig.emptied()

        assert p.tokens(first) == [emitted for emitted in plain(first) if emitted.position == 0]
        moved = [report.kv_bytes for record in (first, second) for report in d.told("handed_off", record)]
        assert moved == [blocks * d.runner.pool[0].nbytes for blocks in (3, 2)]


@on_loop
async def test_only_missing_blocks_move_and_a_replay_goes_on(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker()
        records = [record_of(0, 40), record_of(1, 55, start=0), record_of(2, 48, start=0)]
        for record in records:
            p.prefill(record)
            d.decode(record, p)
            assert await d.output(record) == plain(record)
        assert [len(blocks) for blocks in d.link.reads] == [3, 2]
        await until(lambda: p.told("prefilled", records[-1]))
        assert [p.told("prefilled", record)[0].cached_tokens for record in records] == [0, 32, 32]

        whole = record_of(3, 20, max_tokens=12)
        replay = replace(whole, emitted_ids=tuple(emitted.token.id for emitted in plain(whole)[:7]))
        p.prefill(replay)
        d.decode(replay, p)
        assert await d.output(replay) == plain(whole)[7:]


@on_loop
async def test_blocks_are_pulled_while_the_rest_is_computed(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(max_num_batched_tokens=40), await rig.worker()
        record = record_of(0, 70)
        p.pause_after(1)
        p.prefill(record)
        d.decode(record, p)
        await until(lambda: d.link.reads)
        assert not p.tokens(record)
        p.resume()
        assert await d.output(record) == plain(record)
        assert [len(blocks) for blocks in d.link.reads] == [2, 3]


@on_loop
async def test_a_first_token_that_ends_its_choice_is_finished_at_the_source(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker()
        records = [record_of(0, 20), record_of(1, 20, n=2)]
        stopped, mixed = (replace(record, stop_token_ids=frozenset([plain(record)[0].token.id])) for record in records)
        for record in stopped, record_of(2, 20, max_tokens=1):
            d.decode(record, p)
            p.prefill(record)
            assert await p.output(record) == plain(record)

        p.prefill(mixed)
        d.decode(mixed, p)
        assert await d.output(mixed) == plain(mixed)
        await rig.emptied()
        assert len(d.link.reads) == 1
        assert not any(report.returned for report in p.reports + d.reports)


@on_loop
async def test_one_choice_is_cancelled_during_the_hand_off(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(), await rig.worker()
        record, marker = record_of(0, 20, n=2), record_of(1, 3, max_tokens=1)
        d.link.holding = True
        p.prefill(record)
        d.decode(record, p)
        await until(lambda: d.link.held)
        for member in p, d:
            member.cancel(record, [0])
            member.decode(marker)
            await member.output(marker)
        await d.link.let_through()
        assert await d.output(record, choices=1) == [emitted for emitted in plain(record) if emitted.choice == 1]
        await rig.emptied()


@on_loop
async def test_a_wait_of_several_lease_terms_in_the_readers_queue_is_no_failure(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(lease_ms=1500), await rig.worker(lease_ms=1500, max_num_seqs=1)
        ahead, record = record_of(0, 5), record_of(1, 20)
        d.pause_after(1)
        d.decode(ahead)
        await until(lambda: d.tokens(ahead))
        p.prefill(record)
        d.decode(record, p)
        await asyncio.sleep(3.2)
        assert not d.link.reads
        d.resume()
        assert await d.output(record) == plain(record)


@on_loop
async def test_two_workers_that_each_reserve_for_the_other_let_the_older_request_advance(folder, plain):
    async with Rig(folder) as rig:
        a, b = await rig.worker(kv_cache_tokens=64), await rig.worker(kv_cache_tokens=64)
        older, newer = record_of(0, 50), record_of(1, 50)
        b.decode(older, a)
        a.decode(newer, b)
        await until(lambda: a.held and b.held)
        b.prefill(newer)
        a.prefill(older)
        assert await b.output(older) == plain(older)
        assert (await a.returned(newer)).preempted
        b.cancel(newer)
        await rig.emptied()


@on_loop
async def test_a_lease_yields_to_an_older_request_and_what_was_read_is_thrown_away(folder, plain):
    async with Rig(folder) as rig:
        p, d = await rig.worker(kv_cache_tokens=64), await rig.worker()
        older, newer = record_of(0, 50), record_of(1, 50)
        d.link.holding = True
        p.prefill(newer)
        d.decode(newer, p)
        await until(lambda: d.link.held)
        p.decode(older)
        assert await p.output(older) == plain(older)
        await d.link.let_through()
        assert [(await member.returned(newer)).preempted for member in (p, d)] == [True, True]
        await rig.emptied()
        assert not any(report.tokens or report.cached_hashes for report in d.reports)
