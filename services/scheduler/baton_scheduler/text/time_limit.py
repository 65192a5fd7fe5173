"""Limits the CPU time of a Jinja template. Its sandbox does not, and a thread cannot be stopped from outside."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

LINES_PER_LOOK = 64  # at the clock, which costs as much as several lines


class OutOfTime(BaseException):
    """No Exception, as Jinja passes over those in places."""


@contextmanager
def time_limit(limit_s: float) -> Iterator[None]:
    """Raises OutOfTime between two lines of a template that this thread runs, so never within one operation."""
    end_s, lines = time.thread_time() + limit_s, 0

    def on_line(*_: object) -> Any:
        nonlocal lines
        lines += 1
        if lines % LINES_PER_LOOK == 0 and time.thread_time() > end_s:
            raise OutOfTime
        return on_line

    def on_call(frame: FrameType, *_: object) -> Any:
        return on_line if frame.f_code.co_filename == "<template>" else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
