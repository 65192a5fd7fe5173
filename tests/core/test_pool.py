from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.core.pool import BlockPool

BLOCKS = 5
NAMES = [bytes([letter]) for letter in b"abcdefg"]


class PoolHistory(RuleBasedStateMachine):
    """Holds the pool to a plain model of it."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(BLOCKS)
        self.held, self.cache, self.idle, self.reported = [], {}, [], set()

    @precondition(lambda self: self.pool.available)
    @rule(name=st.none() | st.sampled_from(NAMES))
    def allocate(self, name):
        must_evict = len(set(self.held)) + len(self.idle) == BLOCKS
        block = self.pool.allocate()
        if must_evict:
            assert block == self.idle.pop(0)
            self.cache = {key: cached for key, cached in self.cache.items() if cached != block}
        assert block not in self.held + self.idle
        self.held.append(block)
        if name:
            self.pool.index(block, name)
            self.cache.setdefault(name, block)

    @rule(name=st.sampled_from(NAMES))
    def share(self, name):
        blocks = self.pool.match([name])
        self.pool.hold(blocks)
        self.held += blocks
        self.idle = [block for block in self.idle if block not in blocks]

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 10))
    def release(self, which):
        block = self.held.pop(which % len(self.held))
        self.pool.release([block])
        if block not in self.held and block in self.cache.values():
            self.idle.append(block)

    @rule(anew=st.booleans())
    def report(self, anew):
        if anew:
            self.pool.restate_cache()
            self.reported = set()
        evicted, cached = self.pool.take_changes()
        assert self.reported.issuperset(evicted)
        self.reported = self.reported.difference(evicted).union(cached)
        assert self.reported == set(self.cache)

    @invariant()
    def agrees(self):
        assert self.pool.held == len(set(self.held))
        assert [self.pool.holders(block) for block in range(BLOCKS)] == [Counter(self.held)[b] for b in range(BLOCKS)]
        assert {name: block for name in NAMES for block in self.pool.match([name])} == self.cache


TestPoolHistory = PoolHistory.TestCase
TestPoolHistory.settings = settings(derandomize=True, deadline=None, max_examples=40, stateful_step_count=60)


def test_a_prefix_outlives_its_continuation():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block, name in zip(blocks, NAMES, strict=False):
        pool.index(block, name)
    pool.release(blocks)
    pool.allocate()
    assert pool.match(NAMES) == blocks[:2]


def test_many_blocks_come_from_the_free_ones_and_then_from_the_end_of_the_cache():
    pool = BlockPool(4)
    pool.index_many(blocks := pool.allocate_many(3), NAMES[:3])
    pool.release(blocks)
    assert pool.take_changes() == ([], NAMES[:3])
    assert pool.allocate_many(3) == [3, blocks[2], blocks[1]]
    pool.index(blocks[1], NAMES[1])
    assert pool.take_changes() == ([NAMES[2]], [])


def test_a_match_ends_at_the_first_gap():
    pool = BlockPool(2)
    pool.index(first := pool.allocate(), b"a")
    pool.index(pool.allocate(), b"c")
    assert pool.match([b"a", b"b", b"c"]) == [first]
