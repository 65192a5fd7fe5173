"""Tries each new grammar in another process before a worker sees it. See `baton.grammar.trial` for why."""

import contextlib
import hashlib
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from baton_scheduler.errors import InvalidRequest, RequestError, ShuttingDown
from baton_scheduler.limits import MAX_COMPILE_S
from baton_scheduler.structure.grammars import Grammar

PROCESSES = 4  # more than one, so that a small grammar is not tried after a large one; each starts when it is needed
KEPT_VERDICTS = 4096

_OVERFLOW = "it is too deep to compile; it needs shorter chains of $ref, less nesting or fewer properties"
_CAUSES_OF_DEATH = {
    -signal.SIGPROF: f"it takes more than the {MAX_COMPILE_S} s that compiling may take; make it smaller or simpler",
    -signal.SIGSEGV: _OVERFLOW,
    -signal.SIGBUS: _OVERFLOW,
    -signal.SIGABRT: _OVERFLOW,
}


class Trials:
    def __init__(self, vocab_size: int) -> None:
        self.threads = ThreadPoolExecutor(PROCESSES, "trial")
        self._command = [sys.executable, "-P", "-m", "baton.grammar.trial", str(vocab_size), str(MAX_COMPILE_S)]
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, str] = OrderedDict()  # an objection, or none
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def has_passed(self, grammar: Grammar) -> bool:
        return self._verdicts.get(_key(grammar)) == ""

    def check(self, grammar: Grammar) -> None:
        """Blocks, so call it on `threads`. Raises InvalidRequest."""
        if self._closed:
            raise ShuttingDown("the scheduler is shutting down")
        key = _key(grammar)
        if (objection := self._verdicts.get(key)) is None:
            objection = self._try(grammar.text)
            with self._lock:
                self._verdicts[key] = objection
                if len(self._verdicts) > KEPT_VERDICTS:
                    self._verdicts.popitem(last=False)
        if objection:
            raise InvalidRequest(grammar.field, f"cannot be enforced: {objection}")

    def close(self) -> None:
        self.threads.shutdown(wait=False)
        with self._lock:
            self._closed = True
            while self._idle:
                _end(self._idle.pop())

    def _try(self, text: str) -> str:
        process = self._take_process()
        assert process.stdin and process.stdout  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(text).encode() + b"\n")
            process.stdin.flush()
        if answer := process.stdout.readline():
            self._put_back(process)
            return str(json.loads(answer))
        status = process.wait()
        _end(process)
        if status not in _CAUSES_OF_DEATH:
            raise RequestError(f"the process that compiles grammars ended with status {status}")
        return _CAUSES_OF_DEATH[status]

    def _take_process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).poll() is None:
                    return process
                _end(process)
        # In a session of its own it misses a terminal's Ctrl-C. It ends with its input, however the scheduler ends.
        pipe = subprocess.PIPE
        return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)

    def _put_back(self, process: subprocess.Popen[bytes]) -> None:
        with self._lock:
            if self._closed:
                _end(process)
            else:
                self._idle.append(process)


def _key(grammar: Grammar) -> bytes:
    return hashlib.sha256(grammar.text.encode()).digest()


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:  # leaving it closes the pipes and waits
        process.kill()
