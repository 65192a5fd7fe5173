"""What is told of each step, and the cause that a gap between tokens is given."""

import pytest

from baton.core.batcher import Batcher
from baton.core.plan import StepPlan
from baton.core.request import Attempt, Token
from baton.core.steps import Delay, Gaps, PromptChunk, Step, Work
from baton.engine.loop import EngineLoop
from tests.support.toy_model import Alternation, Limits, ToyRunner
from tests.support.toy_records import make_record

ATTEMPT = Attempt("mine", 1)


def run(records, *, blocks=100, overlaps=False, **limits):
    news = []
    loop = EngineLoop(ToyRunner(blocks, Limits(**limits), overlaps), news.append)
    for record in records:
        loop.post(lambda batcher, record=record: batcher.submit(record))
    while loop.iterate():
        pass
    return news


def one_step(batcher):
    batcher.plan()
    return batcher.commit([Token(draw.position % 2) for draw in batcher.draws()])


@pytest.mark.parametrize("overlaps", [False, True])
def test_each_step_is_told_once_and_no_time_is_counted_twice(overlaps):
    record = make_record(0, [1] * 36, 3)
    steps = [news.step for news in run([record], overlaps=overlaps) if news.step]
    assert [(step.work.tokens, step.work.admitted) for step in steps] == [(16, 1), (16, 0), (4, 0), (1, 0), (1, 0)]
    chunks = [chunk for step in steps for chunk in step.work.prompt_chunks]
    assert chunks == [(record.attempt, 0, 16), (record.attempt, 16, 16), (record.attempt, 32, 4)]
    times = [time for step in steps for time in (step.started_s, step.ended_s)]
    assert times == sorted(times)


def test_sequences_without_a_seat_count_as_waiting():
    news = run([make_record(number, [number] * 3, 2) for number in range(3)], max_num_seqs=1)
    assert (news[0].waiting, news[-1].waiting) == (2, 0)


def test_a_step_says_who_sat_out_for_a_grammar():
    grammar, record = Alternation(), make_record(0, [1, 2], 9)
    batcher = Batcher(10, Limits(), lambda _: grammar)
    batcher.submit(record)
    assert one_step(batcher).masked
    grammar.ready = lambda: False
    assert batcher.plan() is None
    grammar.ready = lambda: True
    assert [one_step(batcher).latecomers for _ in range(2)] == [{record.attempt: Delay.GRAMMAR}, {}]


def test_a_step_says_who_sat_out_for_blocks():
    records = [make_record(0, [1] * 3, 12), make_record(1, [2] * 3, 12)]
    steps = [news.step for news in run(records, blocks=4, overlaps=True) if news.step]
    assert {records[0].attempt: Delay.BLOCKS} in [step.work.latecomers for step in steps]


def test_borrowing_leaves_blocks_for_running_sequences():
    batcher = Batcher(6, Limits())
    batcher.submit(make_record(0, [1] * 8, 9))
    one_step(batcher)
    assert [len(batcher.borrow(100)) for _ in range(3)] == [2, 1, 0]
    assert batcher.pool.available == 1


def step(started_s, ended_s, *, prompt=False, late=None, masks_s=0.0, masked=True):
    chunks = [PromptChunk(Attempt("other", 1), 0, 100)] if prompt else []
    return Step(Work(StepPlan([]), 1, 0, chunks, {ATTEMPT: late} if late else {}, masked), started_s, ended_s, masks_s)


@pytest.mark.parametrize(
    ("slow", "cause"),
    [
        (step(1, 10), Delay.STEP),
        (step(1, 10, prompt=True), Delay.PREFILL),
        (step(1, 10, masks_s=8), Delay.MASKS),
        (step(1, 10, masks_s=8, masked=False), Delay.STEP),
        (step(5, 10, late=Delay.GRAMMAR), Delay.GRAMMAR),
        (step(9, 10, late=Delay.BLOCKS, prompt=True), Delay.BLOCKS),
        (step(2, 10, late=Delay.BLOCKS, prompt=True), Delay.PREFILL),
        (step(9, 10), Delay.PAUSE),
    ],
)
def test_the_longest_gap_is_named_for_its_largest_part(slow, cause):
    gaps = Gaps(ATTEMPT, 0)
    for each in (step(0, 1), slow, step(10, 12, prompt=True)):
        gaps.token(0, each)
    assert (gaps.longest_s, gaps.cause) == (9, cause)


@pytest.mark.parametrize(
    ("for_blocks_s", "copy_s", "cause"), [(7, 1, Delay.BLOCKS), (1, 7, Delay.HAND_OFF), (0, 1, Delay.JOINING)]
)
def test_the_first_gap_after_a_hand_off(for_blocks_s, copy_s, cause):
    gaps = Gaps(ATTEMPT, 0, {Delay.BLOCKS: for_blocks_s, Delay.HAND_OFF: copy_s})
    gaps.token(0, step(9, 10))
    assert gaps.cause is cause
    gaps.token(0, step(10, 21))
    assert gaps.cause is Delay.STEP


def test_one_choices_tokens_do_not_hide_anothers_gap():
    gaps = Gaps(ATTEMPT, 0)
    for second in range(5):
        gaps.token(0, step(second, second + 1))
    gaps.token(1, step(4, 5, late=Delay.SEAT))
    assert (gaps.longest_s, gaps.cause) == (5, Delay.SEAT)
