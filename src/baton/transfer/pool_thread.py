"""Works on a pool's bytes beside the engine, without holding up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from baton.pulse import Pulse

T = TypeVar("T")


class PoolThread:
    def __init__(self, pool: Tensor, name: str) -> None:
        self.rows = pool.view(len(pool), -1).view(torch.uint8)  # [block, byte]
        # A stream of its own: on the engine's, each copy would wait for the steps that are queued.
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.pulse = Pulse(f"the {name} thread")

    async def run(self, work: Callable[[], T]) -> T:
        """Returns when the device has done the work. Cancelling the wait does not stop work that has begun."""

        @torch.inference_mode()  # the engine may have made the pool in this mode, and only in it may it be written
        def fenced() -> T:
            if self._stream is None:
                return work()
            # For good: `torch.cuda.stream` would switch back to GPU 0, and make a context there.
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
            try:
                return work()
            finally:
                self._stream.synchronize()

        def watched() -> T:
            self.pulse.beat(on_device=self._stream is not None)
            try:
                return fenced()
            finally:
                self.pulse.rest()

        return await asyncio.wrap_future(self._thread.submit(watched))
