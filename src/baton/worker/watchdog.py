"""Ends a worker in which a thread is stuck, and leaves one alone that is merely busy, starved or frozen.

It counts its own ticks, so time for which the whole process was stopped does not count. Of a thread that can run, it
counts only the CPU time that it got.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import structlog

from baton.pulse import Beat, Pulse

log = structlog.get_logger()

TICK_S = 0.25
SLOWEST_STEP = 20  # times its expected time
LONGEST_CHORE = 6  # timeouts, for work other than a step, such as a full batch's first grammar masks
LONGEST_COMPILE_S = 600
COMPILERS = ("numba.core.", "triton.compiler.", "triton.runtime.build", "triton.runtime.autotuner")
EXIT_GRACE_S = 5  # for the worker to end itself, which takes an event loop that runs


class Stuck(Exception):
    """Ends the worker, so that it can be started afresh."""


class Look(NamedTuple):
    """At a thread."""

    runnable: bool
    cpu_s: float  # since it began
    compiling: bool


class Watch:
    """Judges one piece of work by a look at its thread in each tick."""

    def __init__(self, beat: Beat, timeout_s: float) -> None:
        self.beat = beat
        self._timeout_s = timeout_s
        self._cpu_s: float | None = None
        self._spent_s = self._still_s = self._compiling_s = 0.0

    def trouble(self, look: Look) -> str | None:
        cpu_s = 0.0 if self._cpu_s is None else look.cpu_s - self._cpu_s
        self._cpu_s = look.cpu_s
        if look.compiling:
            self._compiling_s += TICK_S
            return f"has compiled for {LONGEST_COMPILE_S} s" if self._compiling_s >= LONGEST_COMPILE_S else None
        self._spent_s += min(cpu_s, TICK_S) if look.runnable else TICK_S
        self._still_s = 0.0 if look.runnable or cpu_s else self._still_s + TICK_S
        if self._still_s >= self._timeout_s and not self.beat.on_device:
            return f"has been blocked for {self._still_s:.3g} s"
        if self.beat.expected_s is None:
            overdue = self._spent_s >= LONGEST_CHORE * self._timeout_s
            return f"has been at one thing for {self._spent_s:.3g} s" if overdue else None
        if self._spent_s >= self._timeout_s and self._spent_s >= SLOWEST_STEP * (expected_s := self.beat.expected_s()):
            return f"has spent {self._spent_s:.3g} s on a step that should take {expected_s:.2g} s"
        return None


class Watchdog:
    """Has a thread of its own. It calls `alarm` on that once, and ends the process unless it is then closed in time."""

    def __init__(self, pulses: Sequence[Pulse], timeout_s: float, alarm: Callable[[Stuck], object]) -> None:
        self._pulses, self._timeout_s, self._alarm = pulses, timeout_s, alarm
        self._watches: dict[Pulse, Watch] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(TICK_S):
            if stuck := next(filter(None, map(self._check, self._pulses)), None):
                self._alarm(stuck)
                if not self._closed.wait(EXIT_GRACE_S):
                    os._exit(1)

    def _check(self, pulse: Pulse) -> Stuck | None:
        if (beat := pulse.latest) is None:
            return None
        watch = self._watches.get(pulse)
        if watch is None or watch.beat is not beat:
            self._watches[pulse] = Watch(beat, self._timeout_s)
            return None
        if (frame := sys._current_frames().get(beat.thread.ident or 0)) is None:
            return None  # it has ended, and whoever waits for it hears why
        modules = (str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame))
        compiling = any(module.startswith(COMPILERS) for module in modules)
        if not (trouble := watch.trouble(Look(*_state_of(beat.thread), compiling))):
            return None
        stuck = Stuck(f"{pulse.name} {trouble}")
        log.error("stuck", reason=str(stuck), where="".join(traceback.format_stack(frame)))
        return stuck


def _state_of(thread: threading.Thread) -> tuple[bool, float]:
    """Whether it runs or waits for a core, and its CPU time. Without Linux's /proc, it is taken to run throughout."""
    try:
        fields = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True, time.process_time()
    return fields[0] == b"R", (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
