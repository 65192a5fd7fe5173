"""Grammars on the real runner, in a vocabulary of bytes that is smaller than the model's."""

import re
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from baton.core.events import Failed
from baton.core.request import Finish, Sampling
from baton.grammar import constraints
from baton.grammar.constraints import Grammars
from tests.support.toy_records import make_record
from tests.worker.test_loop import Engine, record_of

pytestmark = pytest.mark.parametrize("overlaps", [False, True], ids=["serial", "overlapped"])

ENDS = (256, 257)
TOKENS = [bytes([byte]) * (byte != ord("~")) for byte in range(256)] + [b""] * 44
PATTERN = "([a-f]{3}-[0-9]{2} ){5}"


def held(number, pattern=PATTERN, **more):
    # The bias is for a token that no grammar here allows.
    sampling = Sampling(seed=number, logit_bias=((ord("Z"), 100.0), (299, 100.0)))
    fields = {"grammar": f"start: /{pattern}/", "stop_token_ids": frozenset(ENDS), "sampling": sampling}
    return make_record(number, range(10), 40, **fields | more)


class HeldEngine(Engine):
    def __init__(self, folder, overlaps, **settings):
        self.woken, self.failures = threading.Semaphore(0), []
        self.grammars = Grammars(self.woken.release)
        self.grammars.learn(TOKENS, ENDS)
        super().__init__(folder, overlaps, self.grammars, **settings)

    def hear(self, news):
        super().hear(news)
        self.failures += [event for event in news.events if isinstance(event, Failed)]

    def run_until(self, condition):
        """Sleeps as the engine's thread does, so a missed wake-up fails the test."""
        while True:
            while self.loop.iterate():
                pass
            if condition():
                return
            assert self.woken.acquire(timeout=60)

    def finish(self):
        with closing(self.grammars):
            self.run_until(lambda: not self.held)

    def texts(self, record):
        outputs = [[each for each in self.output(record) if each.choice == choice] for choice in record.choices]
        assert all(output[-1].finish is Finish.STOP for output in outputs)
        return [bytes(each.token.id for each in output[:-1]).decode() for output in outputs]


def run(folder, overlaps, records, **settings):
    engine = HeldEngine(folder, overlaps, **settings)
    engine.submit(*records)
    engine.finish()
    return engine


@pytest.mark.parametrize("slow_mask_s", [60, -1], ids=["masks on the engine's thread", "masks made ahead"])
def test_every_choice_keeps_to_it_and_preemption_changes_no_token(folder, overlaps, monkeypatch, slow_mask_s):
    records = [held(0), held(1, n=6)]
    roomy = run(folder, overlaps, records)
    monkeypatch.setattr(constraints, "SLOW_MASK_S", slow_mask_s)
    squeezed = run(folder, overlaps, records, kv_cache_tokens=80)
    assert squeezed.preemptions
    assert not roomy.preemptions
    texts = [text for record in records for text in squeezed.texts(record)]
    assert len({text for text in texts if re.fullmatch(PATTERN, text)}) == 7
    assert sorted(squeezed.tokens) == sorted(roomy.tokens)


def test_any_end_token_may_end_it(folder, overlaps):
    records = [replace(held(end, "a"), sampling=Sampling(logit_bias=((end, 100.0),))) for end in ENDS]
    engine = run(folder, overlaps, records)
    assert [[each.token.id for each in engine.output(record)] for record in records] == [[97, 256], [97, 257]]


@pytest.mark.parametrize("step", ["compile_grammar", "next_mask"])
def test_others_go_on_while_a_grammar_is_stuck(folder, plain, overlaps, monkeypatch, step):
    gate, original, engines_thread = threading.Event(), getattr(constraints, step), threading.current_thread()

    def stuck(*arguments):
        assert gate.is_set() or threading.current_thread() is not engines_thread
        gate.wait(60)
        return original(*arguments)

    monkeypatch.setattr(constraints, step, stuck)
    engine, record, other = HeldEngine(folder, overlaps), held(0), record_of(1, 5, 20)
    engine.submit(record, other)
    engine.run_until(lambda: True)
    assert (engine.output(record), engine.output(other)) == ([], plain(other))
    gate.set()
    engine.finish()
    assert re.fullmatch(PATTERN, *engine.texts(record))


@pytest.mark.parametrize(("n", "on_engines_thread"), [(1, 36), (6, 1)])
def test_masks_leave_the_engines_thread_if_those_of_all_choices_are_slow_together(
    folder, overlaps, monkeypatch, n, on_engines_thread
):
    threads, original, engines_thread = [], constraints.next_mask, threading.current_thread()

    def counted(matcher):
        threads.append(threading.current_thread())
        return original(matcher)

    def thread_time():
        return threads.count(threading.current_thread()) * constraints.SLOW_MASK_S / 4

    monkeypatch.setattr(constraints, "next_mask", counted)
    monkeypatch.setattr(constraints, "time", SimpleNamespace(thread_time=thread_time))
    record = held(0, n=n)
    assert all(re.fullmatch(PATTERN, text) for text in run(folder, overlaps, [record]).texts(record))
    assert threads.count(engines_thread) == on_engines_thread


@pytest.mark.parametrize(("pattern", "tokens", "cause"), [("ab~", 2, "no token"), ("(", 0, "unclosed group")])
def test_a_failing_grammar_ends_only_its_own_request(folder, plain, overlaps, pattern, tokens, cause):
    record, other = held(0, pattern), record_of(1, 5, 20)
    engine = run(folder, overlaps, [record, other])
    [failure] = engine.failures
    assert (failure.attempt, cause in failure.reason) == (record.attempt, True)
    assert [each.finish for each in engine.output(record)] == [None] * tokens
    assert engine.output(other) == plain(other)
