"""Counts the blocks of reads that outlast their purpose. No timeout may free them, as the bytes may still land."""

import asyncio
from typing import Any

from baton.worker.parts import Worker

# A read that outlasts its hand-off by so many lease terms is stuck. Only an exit gets its blocks back.
STUCK_AFTER_TERMS = 12
MOST_STUCK_SHARE = 0.25  # of the pool


class QuarantineFull(Exception):
    """Ends the worker, so that it can be started afresh."""


class Quarantine:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._stuck_blocks = 0

    async def wait_out(self, ending: asyncio.Future[Any], blocks: int) -> None:
        """Returns when the read has ended, however it did."""
        total = self._worker.block_count
        await asyncio.wait((ending,), timeout=STUCK_AFTER_TERMS * self._worker.lease_term_s)
        if not ending.done():
            self._stuck_blocks += blocks
            if self._stuck_blocks > MOST_STUCK_SHARE * total:
                raise QuarantineFull(f"{self._stuck_blocks} of {total} KV blocks are held by reads that do not end")
            await asyncio.wait((ending,))
            self._stuck_blocks -= blocks
