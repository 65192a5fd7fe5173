"""Shows on stderr how far a benchmark is: on a terminal in one line that changes, and otherwise now and then."""

import asyncio
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from baton_bench.driver import Run
from baton_cli.terminal import printable

_TERMINAL_INTERVAL_S, _LOG_INTERVAL_S = 0.5, 10.0
_ERASE_LINE = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()

    def say(self, news: str) -> None:
        self._write(printable(news), "\n")

    @contextmanager
    def following(self, label: str, run: Run) -> Iterator[None]:
        tally = _Tally(label, run)
        task = asyncio.create_task(self._keep_showing(tally))
        try:
            yield
        finally:
            task.cancel()
            self.say(tally.line())

    async def _keep_showing(self, tally: "_Tally") -> None:
        while True:
            if self._on_terminal:
                self._write(tally.line()[: shutil.get_terminal_size().columns - 1], "")
            else:
                self.say(tally.line())
            await asyncio.sleep(_TERMINAL_INTERVAL_S if self._on_terminal else _LOG_INTERVAL_S)

    def _write(self, text: str, end: str) -> None:
        with suppress(OSError):  # a closed terminal must not lose the run
            print(_ERASE_LINE * self._on_terminal + text, end=end, file=sys.stderr, flush=True)


class _Tally:
    def __init__(self, label: str, run: Run) -> None:
        self._label, self._run, self._began = label, run, monotonic()
        self._endings: Counter[str] = Counter()

    def line(self) -> str:
        run = self._run
        self._endings.update(outcome.ending for outcome in run.outcomes[self._endings.total() :])
        others = "".join(f", {count} {ending}" for ending, count in self._endings.items() if ending != "completed")
        return (
            f"{self._label}: {self._endings['completed']} of {run.workload.count} completed{others}, "
            f"{run.sent - len(run.outcomes)} open, {monotonic() - self._began:.0f} s"
        )
