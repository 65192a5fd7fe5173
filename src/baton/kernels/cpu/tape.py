"""Records a step's kernel calls, and replays them on any number of threads in one call without the GIL.

Calls made one by one would each wait for the GIL on their return, for as long as another thread keeps it.
"""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu import compiler
from baton.kernels.cpu.language import Longs
from baton.kernels.cpu.vector import fetch_add, invoke, load_acquire, sleep, yield_core

# A call is these words and then its arguments. The tape ends with a call of no tasks.
_CLAIMED, _DONE, _TASKS, _ENTRY, _LENGTH, _ARGUMENTS = range(6)
_HEADER = struct.Struct("=16xqqq")

_SPINS, _YIELDS, _NAP_MICROSECONDS = 4000, 200, 50


def replay(task: int, call: Longs) -> None:
    """Threads claim tasks and wait for tasks, never for each other: one that starts late holds nobody up."""
    while call[_TASKS]:
        task = fetch_add(call + _CLAIMED, 1)
        while task < call[_TASKS]:
            invoke(call[_ENTRY], call + _ARGUMENTS, task)
            fetch_add(call + _DONE, 1)
            task = fetch_add(call + _CLAIMED, 1)
        tries = 0
        while load_acquire(call + _DONE) < call[_TASKS]:
            tries += 1
            if tries > _SPINS + _YIELDS:  # the thread that has the last task may be waiting for this core
                sleep(_NAP_MICROSECONDS)
            elif tries > _SPINS:
                yield_core()
        call = call + call[_LENGTH]


class Tape:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._words = bytearray()
        self._owners: list[object] = []

    def keep(self, owner: object) -> None:
        """Memory that a recorded call uses must outlive the replay."""
        self._owners.append(owner)

    def address(self, tensor: Tensor, dtype: torch.dtype) -> int:
        if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
            raise ValueError(
                f"The CPU kernels need a contiguous {dtype} tensor on the CPU, "
                f"not {tensor.dtype} with strides {tensor.stride()} on {tensor.device}."
            )
        self._owners.append(tensor)
        return tensor.data_ptr()

    def call(self, kernel: compiler.Compiled, tasks: int, *arguments: float) -> None:
        """Runs `kernel(task, *arguments)` for each task, in any order, once all earlier calls have ended."""
        if tasks:
            self._words += _HEADER.pack(tasks, kernel.address, _ARGUMENTS + len(arguments))
            self._words += kernel.layout.pack(*arguments)

    def extend(self, other: "Tape") -> None:
        self._words += other._words
        self.keep(other)

    def words(self) -> NDArray[np.int64]:
        """A copy, since a replay counts in it."""
        return np.frombuffer(self._words + _HEADER.pack(0, 0, 0), np.int64)


class Player:
    """Replays on the calling thread and on helpers, which sleep between steps."""

    def __init__(self) -> None:
        self._replay = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(compiler.load(replay).address)
        self._helpers, self._helper_count = ThreadPoolExecutor(1), 0

    def play(self, tape: Tape) -> None:
        words, helper_count = tape.words(), tape.threads - 1
        if helper_count > self._helper_count:
            self._helpers.shutdown(wait=False)
            self._helpers, self._helper_count = ThreadPoolExecutor(helper_count, "kernels"), helper_count
        # A helper that starts after the step has ended finds no task, and touches nothing but `words`.
        for _ in range(helper_count):
            self._helpers.submit(self._run, words)
        self._run(words)

    def _run(self, words: NDArray[np.int64]) -> None:
        self._replay(ctypes.byref(ctypes.c_int64(words.ctypes.data)), 0)
