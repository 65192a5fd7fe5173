"""Who holds which KV block, and the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

_UNNAMED = b""


class BlockPool:
    """Every block is free, held by one or more users, or merely cached."""

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._holders = [0] * block_count
        self._free = list(reversed(range(block_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, the least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes = [_UNNAMED] * block_count
        self._left: list[bytes] = []  # this and the next: the cache, since changes were last taken
        self._entered: list[bytes] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.block_count - self.available

    def holders(self, block: int) -> int:
        return self._holders[block]

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for as many leading names as there are. Hold them before allocating."""
        blocks = []
        for name in hashes:
            block = self._by_hash.get(name)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Adds a holder to blocks that are held or cached."""
        for block in blocks:
            if not self._holders[block]:
                del self._idle[block]
            self._holders[block] += 1

    def allocate(self) -> int:
        return self.allocate_many(1)[0]

    def allocate_many(self, count: int) -> list[int]:
        """So many of the `available` blocks. The cache gives one up only when none is free."""
        blocks = [self._free.pop() for _ in range(min(count, len(self._free)))]
        blocks += self._evict(count - len(blocks))
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        holders, hashes, idle = self._holders, self._hashes, self._idle
        # Backwards, so that a prefix outlives its continuations, which are of no use without it.
        for block in reversed(blocks):
            holders[block] -= 1
            if holders[block]:
                continue
            if hashes[block]:
                idle[block] = None
            else:
                self._free.append(block)

    def index(self, block: int, name: bytes) -> None:
        self.index_many([block], [name])

    def index_many(self, blocks: Sequence[int], names: Sequence[bytes]) -> None:
        """Caches held blocks that are full and that nothing will write again."""
        by_hash, hashes, entered = self._by_hash, self._hashes, self._entered
        for block, name in zip(blocks, names, strict=True):
            if name not in by_hash:
                by_hash[name] = block
                hashes[block] = name
                entered.append(name)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The names that have left the cache since the last call, and those that have entered it."""
        left, entered = self._left, self._entered
        self._left, self._entered = [], []
        if not (left and entered) or set(left).isdisjoint(entered):
            return left, entered
        # A name's changes alternate, so a second one undoes the first.
        return list(Counter(left) - Counter(entered)), list(Counter(entered) - Counter(left))

    def restate_cache(self) -> None:
        """Makes the next changes the whole cache, for a listener that knows nothing yet."""
        self._left, self._entered = [], list(self._by_hash)

    def _evict(self, count: int) -> list[int]:
        by_hash, hashes, idle = self._by_hash, self._hashes, self._idle
        blocks = list(islice(idle, count))
        for block in blocks:
            self._left.append(name := hashes[block])
            del idle[block], by_hash[name]
            hashes[block] = _UNNAMED
        return blocks
