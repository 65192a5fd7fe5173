"""What a link check does to a pool's bytes. The caller holds the blocks that it names."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor

from baton.rpc.stubs.prefill_pb2 import PoolSite
from baton.transfer.blocks import merge
from baton.transfer.link_speed import Reference, reference_without_copy
from baton.transfer.plain_copy import NoPlainCopy, site_of, time_plain_copy
from baton.transfer.pool_thread import PoolThread

log = structlog.get_logger()

# Enough for the bytes, and not the fixed cost of a read, to decide its time.
GPU_BYTES = 2**30
HOST_BYTES = 2**25
LARGEST_SHARE = 1 / 8  # of the pool


class Probe:
    def __init__(self, pool: Tensor) -> None:
        self._thread = PoolThread(pool, "link-check")
        self._copier = PoolThread(pool, "plain-copy")  # apart, so that a copy that hangs holds up no other check
        self._rows = self._thread.rows
        words = self._rows.view(torch.int32)
        # On the host, torch would start a team of threads, which spin afterwards.
        self._words: Any = words if pool.is_cuda else words.numpy()  # [block, word]
        wanted = (GPU_BYTES if pool.is_cuda else HOST_BYTES) // self._rows.shape[1]
        self.most_blocks = max(min(wanted, int(len(pool) * LARGEST_SHARE)), 1)

    async def site(self) -> PoolSite:
        return await self._thread.run(lambda: site_of(self._rows))

    async def write(self, blocks: Sequence[int], seed: int) -> None:
        def write() -> None:
            for block, words in zip(blocks, self._pattern(seed), strict=False):
                self._words[block] = words

        await self._thread.run(write)

    async def count_wrong(self, blocks: Sequence[int], seed: int) -> int:
        """How many of the blocks differ from what `write` puts into as many blocks."""
        pairs = zip(blocks, self._pattern(seed), strict=False)
        return await self._thread.run(lambda: sum(bool((self._words[block] != words).any()) for block, words in pairs))

    async def reference(
        self, here: PoolSite, there: PoolSite, remote_blocks: Sequence[int], local_blocks: Sequence[int]
    ) -> Reference:
        """Overwrites the local blocks. It never fails: a link works whether or not it can be compared."""
        runs = merge(remote_blocks, local_blocks)
        try:
            seconds = await self._copier.run(lambda: time_plain_copy(self._rows, here, there, runs))
        except NoPlainCopy as obstacle:
            return reference_without_copy(here, there, str(obstacle))
        except Exception as error:
            log.exception("the plain copy of a link check has failed")
            return reference_without_copy(here, there, f"the plain copy failed ({type(error).__name__})")
        return Reference(len(local_blocks) * self._rows.shape[1] / seconds, "a plain copy", len(runs))

    def _pattern(self, seed: int) -> Iterator[Any]:
        """Block after block. Every word depends on the seed, the block's turn and the word's place."""
        random = np.random.default_rng(seed)
        base: Any = np.frombuffer(bytearray(random.bytes(self._rows.shape[1])), np.int32)
        if self._rows.is_cuda:
            base = torch.from_numpy(base).to(self._rows.device)
        while True:
            yield base ^ int(random.integers(2**31))
