"""A GPU as the runner's device. This file holds all of the engine that cannot run without one."""

import ctypes
import gc
import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from baton.engine.device import Work


class CudaDevice:
    asynchronous = True

    def __init__(self, target: torch.device) -> None:
        self.target = target
        torch.cuda.set_device(target)
        # Not the default stream, which would wait for the transport's copies and make them wait.
        self._stream = torch.cuda.Stream(target)  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        torch.cuda.set_stream(self._stream)

    def launch(self, work: Work) -> None:
        torch.cuda.set_stream(self._stream)  # the current stream and device belong to the calling thread
        work()

    def upload(self, source: Tensor, destination: Tensor) -> None:
        # torch hands out a pinned buffer again only after the copy from it has ended, so none is refilled in flight.
        destination.copy_(source.pin_memory(), non_blocking=True)

    def download(self, source: Tensor) -> Tensor:
        return source.to("cpu", non_blocking=True)

    def fence(self) -> Work:
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # sleeps, where the default spins
        event.record(self._stream)
        return event.synchronize

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        forward()  # compiling and cuBLAS's first use cannot be captured
        # Graphs never run at the same time, so they share their memory. It can be named only while one of them lives.
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        gc.disable()  # freeing a dead graph during a capture would spoil it
        try:
            graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
            result = forward()
            graph.capture_end()
        finally:
            gc.enable()
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def allocate_pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        memory = _PlainMemory(math.prod(shape) * dtype.itemsize)
        return torch.as_tensor(memory, device=self.target).view(dtype).view(shape)


class _PlainMemory:
    """An allocation straight from the driver.

    CUDA IPC cannot export what torch allocates under `expandable_segments` or `cudaMallocAsync`, and UCX then falls
    back to TCP without a word.
    """

    def __init__(self, size: int) -> None:
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        if status := driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
            raise torch.OutOfMemoryError(f"cuMemAlloc of {size} bytes failed with CUDA error {status}")
        weakref.finalize(self, driver.cuMemFree_v2, address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
