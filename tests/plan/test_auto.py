"""`--placement auto` on simulated workers, over time."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from baton_bench.plan.simulation import Simulation
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet, Targets
from baton_scheduler.policy.roles import DWELL_S
from tests.plan.test_simulation import HARDWARE, SETUP, request, run

ROOMY = replace(SETUP, block_count=400, block_size=64, max_num_seqs=64, max_num_batched_tokens=512, max_model_len=4000)


def auto(prefill, decode, setup=ROOMY, **targets):
    setups = [replace(setup, role="prefill")] * prefill + [setup] * decode
    return Simulation(Dispatcher(Fleet("auto", Targets(**targets))), HARDWARE, setups)


def phase(random, start_s, prompt_tokens, output_tokens, rate=4, lasting_s=20):
    due_s = start_s
    while (due_s := due_s + random.expovariate(rate)) < start_s + lasting_s:
        lengths = (round(tokens * random.uniform(0.5, 1.5)) for tokens in (prompt_tokens, output_tokens))
        yield request(*lengths, due_s, seed=random.getrandbits(64))


def test_roles_follow_the_mix_and_no_request_is_lost():
    random, simulation = Random(0), auto(1, 3, itl_s=0.05)
    requests = [*phase(random, 0, 1000, 4), *phase(random, 20, 16, 300, rate=6)]
    assert [outcome.ending for outcome in run(simulation, requests)] == ["completed"] * len(requests)
    changes = [(change.at_s > 20, change.role) for change in simulation.role_changes]
    assert changes == [(False, "prefill")] * 2 + [(True, "decode")] * 2


@pytest.mark.parametrize("seed", range(2))
def test_a_steady_mix_settles(seed):
    random, simulation = Random(seed), auto(2, 2, itl_s=0.05)
    run(simulation, list(phase(random, 0, random.choice([200, 500, 900]), 60, lasting_s=40)))
    assert len(simulation.role_changes) <= 1


def test_a_mix_that_swings_quickly_does_not_make_roles_flap():
    random, simulation = Random(0), auto(2, 2, itl_s=0.05)
    mixes = [(1000, 4), (16, 100)] * 3
    run(simulation, [r for i, mix in enumerate(mixes) for r in phase(random, 7 * i, *mix, lasting_s=7)])
    for worker in simulation.fleet:
        times_s = [change.at_s for change in simulation.role_changes if change.worker_id == worker.id]
        assert all(later - earlier >= DWELL_S for earlier, later in pairwise(times_s))
    assert len(simulation.role_changes) < 4


def test_a_long_prompt_beside_streams_keeps_them_within_the_target():
    streams = [request(16, 200, seed=seed) for seed in range(4)]
    outcomes = run(auto(0, 1, itl_s=0.045), [*streams, request(2000, 2, due_s=0.3, seed=9)])
    assert 0.025 < max(max(outcome.gaps_s) for outcome in outcomes) <= 0.045


def test_a_burst_that_would_outgrow_the_pools_is_not_preempted():
    random = Random(0)
    requests = [request(20, random.randint(100, 400), seed=seed) for seed in range(30)]
    outcomes = run(auto(1, 1, replace(SETUP, max_num_seqs=64)), requests)
    assert {(outcome.ending, outcome.preemptions) for outcome in outcomes} == {("completed", 0)}
