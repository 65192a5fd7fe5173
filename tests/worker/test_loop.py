"""The loop on the real runner: overlapped, it must give the serial loop's tokens."""

import threading
from dataclasses import replace

import pytest

from baton.core.events import Returned
from baton.core.request import Attempt, Finish, Sampling
from baton.engine.loop import EngineLoop
from tests.support.checkpoints import runner_for
from tests.support.toy_model import Alternation
from tests.support.toy_records import make_record

pytestmark = pytest.mark.parametrize("overlaps", [False, True], ids=["serial", "overlapped"])


def record_of(number, length, max_tokens, **more):
    sampling = Sampling(seed=number, logprobs=2, repetition_penalty=1.3, frequency_penalty=0.2 * (number % 2))
    return make_record(number, range(number, number + length), max_tokens, sampling=sampling, **more)


class Engine:
    """Places again whatever is preempted."""

    def __init__(self, folder, overlaps, constraints=None, **settings):
        runner = runner_for(folder, max_num_batched_tokens=24, **settings)
        runner.overlaps = overlaps
        runner.pool.fill_(float("nan"))
        self.loop = EngineLoop(runner, self.hear, constraints)
        self.records, self.tokens, self.preemptions, self.held = {}, [], 0, 0

    def submit(self, *records):
        for record in records:
            self.records.setdefault(record.attempt.request_id, record)
            self.loop.post(lambda batcher, record=record: batcher.submit(record))

    def hear(self, news):
        self.tokens += [emitted._replace(attempt=Attempt(emitted.attempt.request_id, 0)) for emitted in news.tokens]
        self.held = news.blocks_held
        for event in news.events:
            for choice in event.choices if isinstance(event, Returned) else ():
                self.preemptions += 1
                record = self.records[event.attempt.request_id]
                emitted_ids = tuple(emitted.token.id for emitted in self.output(record) if emitted.choice == choice)
                attempt = record.attempt._replace(number=self.preemptions)
                self.submit(replace(record, attempt=attempt, choices=(choice,), emitted_ids=emitted_ids))

    def output(self, record):
        return sorted(emitted for emitted in self.tokens if emitted.attempt == record.attempt)

    def finish(self):
        while self.loop.iterate():
            pass
        assert self.held == 0


def test_a_crowd_with_a_stop_while_the_next_step_is_in_flight(folder, plain, overlaps):
    stopping = record_of(0, 13, 20)
    stopping = replace(stopping, stop_token_ids=frozenset([plain(stopping)[3].token.id]))
    records = [stopping, record_of(1, 70, 9), record_of(2, 21, 15, n=3), record_of(3, 32, 1), record_of(4, 1, 18)]
    engine = Engine(folder, overlaps)
    engine.submit(*records)
    engine.finish()
    assert engine.output(stopping)[-1].finish is Finish.STOP
    assert [engine.output(record) for record in records] == [plain(record) for record in records]


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_cancel_in_flight_and_a_resend(folder, plain, overlaps, steps):
    cancelled, other = record_of(0, 40, 20), record_of(1, 5, 20)
    resent = replace(cancelled, attempt=Attempt("resent", 0))
    engine = Engine(folder, overlaps, kv_cache_tokens=96)
    engine.submit(cancelled, other)
    for _ in range(steps):
        engine.loop.iterate()
    before = engine.output(cancelled)
    engine.loop.post(lambda batcher: batcher.cancel(cancelled.attempt))
    engine.submit(resent)
    engine.finish()
    assert engine.output(cancelled) == before
    assert [engine.output(resent), engine.output(other)] == [plain(resent), plain(other)]


def test_preemption_in_flight_changes_no_token(folder, plain, overlaps):
    records = [record_of(0, 10, 60), record_of(1, 12, 50, n=2), record_of(2, 3, 40)]
    engine = Engine(folder, overlaps, kv_cache_tokens=96)
    engine.submit(*records)
    engine.finish()
    assert engine.preemptions
    assert [engine.output(record) for record in records] == [plain(record) for record in records]


def test_a_constraint_holds_from_the_first_token_and_through_replay(folder, overlaps):
    records = [record_of(0, 10, 41), record_of(1, 12, 40, n=2)]
    engine = Engine(folder, overlaps, lambda _: Alternation(300), kv_cache_tokens=80)
    engine.submit(*records)
    engine.finish()
    assert engine.preemptions
    assert len(engine.tokens) == 121
    assert all(emitted.token.id % 2 == emitted.position % 2 for emitted in engine.tokens)


def test_the_thread_sleeps_until_it_is_given_work(folder, plain, overlaps):
    engine, record = Engine(folder, overlaps), record_of(0, 5, 6)
    iterate, results, idle = engine.loop.iterate, [], threading.Semaphore(0)

    def watched_iterate():
        results.append(iterate())
        if not results[-1]:
            idle.release()
        return results[-1]

    engine.loop.iterate = watched_iterate
    thread = threading.Thread(target=engine.loop.run, daemon=True)
    thread.start()
    assert idle.acquire(timeout=60)
    assert not idle.acquire(timeout=0.1)
    engine.submit(record)
    assert idle.acquire(timeout=60)
    engine.loop.stop()
    thread.join(60)
    assert not thread.is_alive()
    assert results.count(False) == 2
    assert engine.output(record) == plain(record)
