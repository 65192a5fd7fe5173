from dataclasses import replace
from itertools import count

import pytest

from baton.core.request import Sampling
from baton_bench.work.request import Request, Segment, Workload
from benchmarks.static_batching import serve, streams_of
from tests.support.toy_model import VOCABULARY, Limits, ToyRunner, expected_tokens


@pytest.mark.parametrize(("static", "first_steps"), [(True, [1, 1, 11]), (False, [1, 1, 3])])
def test_only_admission_differs_and_nothing_is_padded(static, first_steps):
    requests = [Request(0, (Segment(seed, 3),), tokens) for seed, tokens in enumerate([10, 2, 5])]
    streams = streams_of(Workload("", lambda: iter(requests), 3, 0, 13), range(VOCABULARY))
    for index, stream in enumerate(streams):  # the toy model constrains odd seeds
        stream.record = replace(stream.record, sampling=Sampling(seed=2 * index))
    runner = ToyRunner(64, Limits(), overlaps=False)

    serve(runner, streams, 2, static=static, clock=count().__next__)  # a step takes 1

    assert [stream.times_s[0] for stream in streams] == first_steps
    assert [stream.due_s for stream in streams] == [0, 0, 2]
    assert [stream.ids for stream in streams] == [expected_tokens(stream.record, 0) for stream in streams]
    assert sum(len(chunk.token_ids) for plan in runner.plans for chunk in plan.chunks) == 3 * 3 + 9 + 1 + 4
