"""Buckets, padding, persistent buffers and overlap give the tokens of the serial, eager loop.

By default a CPU stands in for streams, events and graphs. `make test-gpu` runs the same tests on the real ones.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.checkpoints import runner_for, write_checkpoint
from tests.support.generation import Generation, random_record
from tests.support.lagging import LaggingDevice

SMALL = {"dtype": "float32", "max_num_seqs": 12, "max_num_batched_tokens": 48, "max_model_len": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen2")


@pytest.fixture(scope="module")
def serial(folder):
    runner = runner_for(folder, kernels="reference", **SMALL)
    return lambda records, constraints=None: Generation(runner, records, constraints).finish().ids()


@pytest.fixture(params=["lagging", pytest.param("cuda", marks=pytest.mark.gpu)])
def overlapping(request, folder):
    def load(**settings):
        if request.param == "cuda":
            return runner_for(folder, device="cuda", **SMALL, **settings)
        return runner_for(folder, kernels="reference", on=LaggingDevice(), **SMALL, **settings)

    return load


def crowd():
    """Ends one by one, so the batch shrinks through every bucket, while tables grow past those of the capture."""
    options = [
        {},
        {"temperature": 0},
        {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
        {"top_k": 5, "top_p": 0.9},
    ]
    return [random_record(i, 3 + 7 * i, 2 + 3 * i, **options[i % 4]) for i in range(11)]


def test_steps_are_padded_into_graphs_and_overlap(folder, serial):
    device = LaggingDevice()
    runner = runner_for(folder, kernels="reference", on=device, **SMALL)
    device.replays.clear()
    records = [random_record(i, 4, 3 + 2 * i) for i in range(11)]
    assert Generation(runner, records).finish().ids() == serial(records)
    assert device.replays == {12: 6, 8: 8, 4: 4, 2: 2, 1: 2}
    assert device.steps_overlapped == 22  # all but the last
    assert runner.pool[runner.block_count - 1].isnan().all()  # padding wrote to the scratch block and no other


def test_a_crowd_with_choices(overlapping, serial):
    records = [*crowd(), replace(random_record(11, 21, 9), choices=(0, 1, 2))]
    assert Generation(overlapping(), records).finish().ids() == serial(records)


def test_a_stop_token_while_the_next_step_is_in_flight(overlapping, serial):
    stops = {request: ids[len(ids) // 2] for (request, _), ids in serial(crowd()).items()}
    records = [replace(record, stop_token_ids={stops[record.attempt.request_id]}) for record in crowd()]
    ids = Generation(overlapping(), records).finish().ids()
    assert ids == serial(records)
    assert all(len(ids[record.attempt.request_id, 0]) < record.max_tokens for record in records[1:])


def test_a_cancel_in_flight_frees_blocks_for_a_newcomer(overlapping, serial):
    leaving, staying, newcomer = random_record(0, 60, 30), random_record(1, 10, 30), random_record(2, 60, 9)
    generation = Generation(overlapping(kv_cache_tokens=9 * 16), [leaving, staying])
    for _ in range(6):
        generation.loop.iterate()
    generation.loop.post(lambda batcher: batcher.cancel(leaving.attempt))
    generation.submit(newcomer)
    ids, expected = generation.finish().ids(), serial([leaving, staying, newcomer])
    delivered = ids.pop(("0", 0))
    assert 0 < len(delivered) < 30
    assert delivered == expected.pop(("0", 0))[: len(delivered)]
    assert ids == expected


def test_preemption_in_flight(overlapping, serial):
    records = [random_record(i, 12, 60) for i in range(4)]
    generation = Generation(overlapping(kv_cache_tokens=10 * 16), records).finish()
    assert generation.preemptions
    assert generation.ids() == serial(records)


class Ascending:
    """Allows the eight ids after the last one, so a mask made one token late would let wrong ones through."""

    def __init__(self, _):
        self.last = 0

    def ready(self):
        return True

    def mask(self):
        return np.packbits((np.arange(320) - self.last - 1) % 320 < 8, bitorder="little").view(np.int32)

    def accept(self, token_id):
        self.last = token_id


def test_masks_follow_the_token_of_the_step_in_flight(overlapping, serial):
    ids = Generation(overlapping(), crowd(), Ascending).finish().ids()
    assert ids == serial(crowd(), Ascending)
    assert all(set(np.diff([0, *each])) <= set(range(1, 9)) for each in ids.values())
