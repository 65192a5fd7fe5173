"""The batcher's policies, one example each."""

from dataclasses import replace

import pytest

from baton.core.batcher import Batcher
from baton.core.events import Emitted, Ended, Offered, Prefilled, Recalled, Reserved, Returned
from baton.core.plan import pending
from baton.core.request import Attempt, Sampling, Token
from baton.core.sequence import Part
from baton.engine.loop import EngineLoop
from tests.support.toy_model import VOCABULARY, Limits, ToyRunner, constrain_odd_seeds, expected_tokens
from tests.support.toy_records import make_record


def prompt(length, start=0):
    return [(start + i) % VOCABULARY for i in range(length)]


class Engine:
    def __init__(self, block_count=100, overlaps=False, **limits):
        self.runner = ToyRunner(block_count, Limits(**limits), overlaps)
        self.news = []
        self.loop = EngineLoop(self.runner, self.news.append, constrain_odd_seeds)

    def submit(self, *records, part=Part.WHOLE):
        for record in records:
            self.loop.post(lambda batcher, record=record: batcher.submit(record, part))

    def cancel(self, record):
        self.loop.post(lambda batcher: batcher.cancel(record.attempt))

    def run(self, steps=1000):
        for _ in range(steps):
            if not self.loop.iterate():
                break

    def events(self, kind):
        return [event for news in self.news for event in news.events if isinstance(event, kind)]

    def output(self, record, choice=0):
        tokens = (emitted for news in self.news for emitted in news.tokens)
        return [t.token.id for t in tokens if (t.attempt, t.choice) == (record.attempt, choice)]

    def chunk_sizes(self):
        return [[len(chunk.token_ids) for chunk in plan.chunks] for plan in self.runner.plans]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine = Engine()
    long, short = make_record(0, prompt(200), 1), make_record(1, prompt(5, start=1), 1)
    engine.submit(long)
    engine.run(steps=1)
    engine.submit(short)
    engine.run(steps=1)
    assert engine.output(short)
    assert engine.chunk_sizes() == [[16], [5, 11]]


def test_a_cold_prompt_amid_steady_cache_hits_gets_half_of_every_step():
    engine = Engine(max_num_seqs=64)
    engine.submit(make_record(0, prompt(12), 1))
    engine.run()
    cold = make_record(1, prompt(80, start=5), 1)
    engine.submit(cold)
    for step in range(10):
        engine.submit(*(make_record(2 + 5 * step + i, prompt(16), 1) for i in range(5)))
        engine.run(steps=1)
    assert engine.output(cold)


def test_streams_advance_in_every_step_of_a_long_prompt():
    engine = Engine()
    engine.submit(make_record(1, prompt(3), 20))
    engine.run(steps=1)
    engine.submit(make_record(0, prompt(45, start=1), 1))
    engine.run(steps=3)
    assert engine.chunk_sizes()[1:] == [[1, 15]] * 3


def test_a_large_prompt_that_waits_for_room_is_not_passed():
    engine = Engine(block_count=10)
    engine.submit(make_record(0, prompt(8), 8), make_record(1, prompt(36, 1), 1), make_record(2, prompt(2, 2), 1))
    engine.run()
    assert [event.attempt.request_id for event in engine.events(Prefilled)] == ["0", "1", "2"]


@pytest.mark.parametrize(("length", "salt", "cached"), [(13, b"", 12), (12, b"", 8), (13, b"another tenant", 0)])
def test_full_blocks_are_reused_but_never_the_last_token(length, salt, cached):
    engine = Engine()
    for record in make_record(0, prompt(14), 1), make_record(1, prompt(length), 1, cache_salt=salt):
        engine.submit(record)
        engine.run()
    assert engine.events(Prefilled)[1].cached_tokens == cached


def test_the_next_turn_reuses_generated_tokens():
    engine, first = Engine(), make_record(0, prompt(3), 10)
    engine.submit(first)
    engine.run()
    engine.submit(make_record(1, [*first.prompt_ids, *engine.output(first), 1], 1))
    engine.run()
    assert engine.events(Prefilled)[1].cached_tokens == 12


def test_like_prompts_that_arrive_together_share_what_the_first_computes():
    engine = Engine()
    engine.submit(*(make_record(i, [*prompt(31), i, i], 1) for i in range(3)))
    engine.run()
    assert [event.cached_tokens for event in engine.events(Prefilled)] == [0, 28, 28]


def test_a_step_that_is_cancelled_in_flight_caches_nothing_and_keeps_its_blocks_until_it_ends():
    batcher, record = Batcher(10, Limits()), make_record(0, prompt(12), 4)
    batcher.submit(record)
    batcher.plan()
    batcher.draws()
    batcher.cancel(record.attempt)
    assert batcher.take_news()[2:6] == ([], [], 0, 3)
    batcher.commit([Token(1)])
    assert batcher.take_news()[:6] == ([], (), [], [], 0, 0)


def test_overlap_feeds_on_pending_tokens_and_wastes_no_step_past_max_tokens():
    engine = Engine(overlaps=True)
    engine.submit(make_record(0, [1, 2], 2), make_record(1, [3, 4], 4))
    engine.run()
    assert [[chunk.token_ids for chunk in plan.chunks] for plan in engine.runner.plans] == [
        [[1, 2], [3, 4]],
        [[pending(0)], [pending(1)]],
        [[pending(1)]],
        [[pending(0)]],
    ]


def test_choices_share_full_blocks_and_copy_the_partial_one():
    engine = Engine()
    engine.submit(make_record(0, prompt(10), 2, n=3))
    engine.run()
    first, second = engine.runner.plans
    shared, partial = first.chunks[0].blocks[:2], first.chunks[0].blocks[2]
    assert [chunk.blocks[:2] for chunk in second.chunks] == [shared] * 3
    assert second.copies == [(partial, chunk.blocks[2]) for chunk in second.chunks]


def test_more_choices_than_seats_take_turns():
    engine, record = Engine(block_count=300, max_num_seqs=2), make_record(0, prompt(6), 4, n=128)
    engine.submit(record)
    engine.run()
    assert all(engine.output(record, choice) == expected_tokens(record, choice) for choice in record.choices)


def test_penalties_hold_over_a_long_and_varied_output():
    batcher = Batcher(100, Limits())
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias=((900, 3.0),))
    batcher.submit(make_record(0, [800], 300, sampling=sampling))
    for token_id in [*range(200), 7]:
        batcher.plan()
        batcher.draws()
        batcher.commit([Token(token_id)])
    batcher.plan()
    (draw,) = batcher.draws()
    edits = {token_id: tuple(rest) for token_id, *rest in zip(*draw.edits, strict=True)}
    assert edits == dict.fromkeys(range(200), (0, 2, 0.75)) | {7: (0, 2, 1), 800: (0, 2, 0), 900: (3, 1, 0)}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("priorities", "victim"), [((0, 0), 1), ((1, 0), 0)])
def test_the_newest_least_important_sequence_makes_room(overlaps, priorities, victim):
    engine = Engine(block_count=6, overlaps=overlaps)
    records = [make_record(i, prompt(4, start=i), 20, priority=priority) for i, priority in enumerate(priorities)]
    engine.submit(*records)
    engine.run()
    assert [event[:3] for event in engine.events(Returned)] == [(records[victim].attempt, (0,), True)]
    assert engine.output(records[1 - victim]) == expected_tokens(records[1 - victim], 0)


@pytest.mark.parametrize(
    ("part", "length", "max_tokens", "reason"),
    [
        (Part.WHOLE, 10, 7, None),
        (Part.WHOLE, 10, 8, "KV for 17 tokens, but the worker's pool holds 16"),
        (Part.DESTINATION, 10, 8, "KV for 17 tokens"),
        (Part.SOURCE, 16, 8, None),
        (Part.SOURCE, 17, 1, "KV for 17 tokens"),
        (Part.SOURCE, 10, 21, "31 tokens, but --max-model-len is 30"),
    ],
)
def test_a_record_that_can_never_fit_is_returned_at_once(part, length, max_tokens, reason):
    engine = Engine(block_count=4, max_model_len=30)
    engine.submit(make_record(0, prompt(length), max_tokens), part=part)
    engine.run()
    if reason is None:
        assert engine.events(Prefilled)
        assert not engine.events(Returned)
    else:
        (returned,) = engine.events(Returned)
        assert reason in returned.reason
        assert not returned.preempted
        assert engine.events(Ended)
        assert not engine.runner.plans


def test_a_source_offers_full_blocks_chunk_by_chunk_and_the_partial_one_last():
    engine = Engine(max_num_batched_tokens=10)
    engine.submit(make_record(0, prompt(23), 5, n=2), part=Part.SOURCE)
    engine.run()
    assert [(len(offer.blocks), len(offer.tokens)) for offer in engine.events(Offered)] == [(2, 0), (3, 0), (1, 2)]
    assert engine.news[-1].blocks_held == 6


@pytest.mark.parametrize("part", [Part.SOURCE, Part.DESTINATION])
def test_parked_blocks_are_recalled_for_an_older_request_only_and_held_until_let_go(part):
    engine = Engine(block_count=4)
    older, parked, newer = (make_record(i, prompt(12, start=i), 2) for i in range(3))
    engine.submit(parked, part=part)
    engine.run()
    engine.submit(newer)
    engine.run()
    assert not engine.events(Recalled)
    engine.submit(older)
    engine.run()
    assert engine.events(Recalled) == [Recalled(parked.attempt)]
    assert not engine.output(older)
    engine.cancel(parked)
    engine.run()
    assert [len(engine.output(record)) for record in (older, newer)] == [2, 2]


def test_a_destination_reserves_around_its_cached_blocks_and_caches_nothing_unconfirmed():
    engine, record = Engine(), make_record(1, prompt(18), 2)
    engine.submit(make_record(0, prompt(9), 1))
    engine.run()
    for number in range(2):
        attempt = replace(record, attempt=Attempt("1", number))
        engine.submit(attempt, part=Part.DESTINATION)
        engine.run()
        engine.cancel(attempt)
    assert [(len(event.blocks), event.cached_blocks) for event in engine.events(Reserved)] == [(5, 2), (5, 2)]


def test_hand_offs_that_bring_the_same_prefix_share_one_copy_of_it():
    batcher, records = Batcher(100, Limits()), [make_record(number, prompt(17), 5) for number in range(3)]
    for record in records:
        batcher.submit(record, Part.DESTINATION)
    batcher.plan()
    assert batcher.pool.held == 3 * 5
    for record in records:
        batcher.adopt(record.attempt, [Emitted(record.attempt, 0, 0, Token(1), None)])
    assert batcher.pool.held == 4 + 3
