"""Who owns each block of a worker, worked out without the pool's own counts."""

from collections import defaultdict
from typing import NamedTuple

from baton.core.request import Attempt


class Owner(NamedTuple):
    attempt: Attempt | None
    may_write: bool


def owners_of(batcher, pins):
    owners, size = defaultdict(list), batcher._limits.block_size
    sequences = {sequence for its in batcher._roster.by_attempt.values() for sequence in its}
    for step in batcher._steps:
        sequences.update(step.sequences)  # one that has ended keeps its blocks until its step has
        for source, _ in step.copies:
            owners[source].append(Owner(None, may_write=False))
    for sequence in sequences:
        first_written = len(sequence.blocks) if sequence.shares_last_block else sequence.computed // size
        for index, block in enumerate(sequence.blocks):
            owners[block].append(Owner(sequence.record.attempt, index >= first_written))
    for attempt, blocks in pins.items():
        for block in blocks:
            owners[block].append(Owner(attempt, may_write=True))
    return owners


def check_owners(batcher, pins, runner):
    """A block is free, merely cached, one writer's, or shared by readers alone."""
    pool, owners = batcher.pool, owners_of(batcher, pins)
    assert sorted([*pool._free, *pool._idle, *owners]) == list(range(pool.block_count)), (
        "a block is lost or has two uses"
    )
    for block, its in owners.items():
        assert pool.holders(block) == len(its)
        if any(owner.may_write for owner in its):
            assert len(its) == 1, "a block that may be written is shared"
            assert not pool._hashes[block], "a block that may be written is cached"
    assert runner.blocks_in_use() <= owners.keys()
