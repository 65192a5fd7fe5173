"""Who holds which KV block, and the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Every block is free, held by one or more users, or merely cached."""

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._holders = [0] * block_count
        self._free = list(reversed(range(block_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, the least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # whether each name has entered the cache or left it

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
        """One of the `available` blocks. The cache gives one up only when none is free."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            name = self._hashes.pop(block)
            del self._by_hash[name]
            self._note(name, cached=False)
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives its continuations, which are of no use without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._free.append(block)

    def index(self, block: int, name: bytes) -> None:
        """Caches a held block that is full and that nothing will write again."""
        if name not in self._by_hash:
            self._by_hash[name] = block
            self._hashes[block] = name
            self._note(name, cached=True)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The names that have left the cache since the last call, and those that have entered it."""
        changes, self._changes = self._changes, {}
        return [name for name in changes if not changes[name]], [name for name in changes if changes[name]]

    def restate_cache(self) -> None:
        """Makes the next changes the whole cache, for a listener that knows nothing yet."""
        self._changes = dict.fromkeys(self._by_hash, True)

    def _note(self, name: bytes, *, cached: bool) -> None:
        # A name's changes alternate, so a second one undoes the first.
        if self._changes.pop(name, None) is None:
            self._changes[name] = cached
