"""The source's side of a link check."""

import asyncio
from contextlib import suppress

from baton.worker.parts import Worker


class Patterns:
    """Lends to one reader at a time, so that checks neither slow each other nor fill the pool."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turn = asyncio.Lock()

    async def lend(self, seed: int, most_blocks: int, returned: asyncio.Event) -> list[int]:
        """Blocks that have the pattern until `returned` is set or time is up. Empty if there are none to spare."""
        written: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        # Not in the caller's task: a cancel there would free blocks that are still being written.
        self._worker.tasks.create_task(self._keep(seed, most_blocks, written, returned))
        return await asyncio.shield(written)

    async def _keep(
        self, seed: int, most_blocks: int, written: asyncio.Future[list[int]], returned: asyncio.Event
    ) -> None:
        worker = self._worker
        async with self._turn:
            wanted = 0 if returned.is_set() else min(most_blocks, worker.probe.most_blocks)
            blocks = await worker.ask(lambda batcher: batcher.borrow(wanted))
            await worker.probe.write(blocks, seed)
            written.set_result(blocks)
            with worker.transport.serving(), suppress(TimeoutError):
                await asyncio.wait_for(returned.wait(), worker.link_check_s)
            worker.post(lambda batcher: batcher.pool.release(blocks))
