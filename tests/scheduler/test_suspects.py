"""A request that kills workers fails alone, and nobody else fails however many workers die."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from baton.core.request import Attempt, Rank, Record, Sampling
from baton_scheduler.errors import AttemptsExhausted
from baton_scheduler.policy.dispatcher import Dispatcher
from baton_scheduler.policy.fleet import Fleet
from baton_scheduler.policy.links import Verdict
from baton_scheduler.policy.suspects import CLEARING_TOKENS
from tests.scheduler.test_placement import worker

STEP_S, RESTART_S = 0.05, 1.0


class Scene:
    """Workers that step in turn. One dies of a step that has a deadly request in it, and is soon started again."""

    def __init__(self, names, placement="colocate"):
        self.dispatcher, self.now_s = Dispatcher(Fleet(placement)), 0.0
        self.jobs, self.due = {}, [(0, name) for name in names]  # by worker, each choice's next position and site
        self.deadly_from = {}  # the position at which a request kills
        self.lengths, self.endings, self.deaths, self.kinds = {}, {}, 0, Counter()
        self._arrivals = count()
        self.step()

    def submit(self, name, max_tokens=30, *, n=1, deadly_from=None):
        rank = Rank(0, next(self._arrivals))
        record = Record(Attempt(name, 0), rank, (1,) * 10, Sampling(), max_tokens, choices=tuple(range(n)))
        self.lengths[name] = max_tokens
        if deadly_from is not None:
            self.deadly_from[name] = deadly_from
        self.dispatcher.submit(record, 16, self.now_s)
        self.decide()

    def kill(self, victim):
        del self.jobs[victim]
        self.deaths += 1
        self.due.append((self.now_s + RESTART_S, victim.id))
        self.dispatcher.leave(victim)
        self.decide()

    def step(self):
        self.now_s += STEP_S
        for _, name in [due for due in self.due if due[0] <= self.now_s]:
            self.jobs[new := worker(name, heard_s=self.now_s)] = {}
            self.dispatcher.join(new)
        self.due = [due for due in self.due if due[0] > self.now_s]
        for pair in self.dispatcher.links.start_checks(self.now_s):
            self.dispatcher.link_checked(pair.decode, Verdict(), self.now_s)
        for each in list(self.jobs):
            self._step(each)
        self.decide()

    def _step(self, stepping):
        jobs = self.jobs[stepping]
        stepping.heard_s = self.now_s
        if any(at >= self.deadly_from.get(attempt.request_id, 1e9) for (attempt, _), (at, _) in jobs.items()):
            self.kill(stepping)
            return
        for (attempt, choice), (position, site) in list(jobs.items()):
            self.dispatcher.prefilled(site.prefill, attempt)
            self.dispatcher.handed_off(stepping, attempt)
            last = position + 1 == self.lengths[attempt.request_id]
            assert self.dispatcher.token(stepping, attempt, choice, position, 5, last)
            jobs[attempt, choice] = position + 1, site
            if last:
                del jobs[attempt, choice]
        self.decide()

    def decide(self):
        decision = self.dispatcher.decide(self.now_s)
        for cancelled, attempt, choices in decision.cancels:
            for key in [key for key in self.jobs.get(cancelled, ()) if key[0] == attempt]:
                if key[1] in choices or not choices:
                    del self.jobs[cancelled][key]
        for record, site in decision.starts:
            jobs = self.jobs[site.decode]
            jobs.update({(record.attempt, choice): (len(record.emitted_ids), site) for choice in record.choices})
            self.kinds[site.kind] += 1
        for each, jobs in self.jobs.items():
            assert not each.isolated or len({attempt.request_id for attempt, _ in jobs}) <= 1
        self.endings.update((name, type(error) if error else "ok") for name, error in decision.ends)

    def run_out(self):
        while self.endings.keys() != self.lengths.keys():
            assert self.now_s < 300, "it never ends"
            self.step()
        assert not any(each.isolated for each in self.jobs)
        return {name for name, ending in self.endings.items() if ending != "ok"}


@pytest.mark.parametrize("deadly_from", [0, 20])
@pytest.mark.parametrize(
    ("placement", "names"),
    [("colocate", "d"), ("colocate", "d d d d"), ("split", "p d"), ("split", "p d d"), ("auto", "p p d d")],
)
def test_a_deadly_request_fails_after_a_few_deaths_and_its_batch_mates_do_not(placement, names, deadly_from):
    scene = Scene(names.split(), placement)
    for number in range(12):
        scene.submit(f"mate {number}", 60, n=1 + number % 3)
        if number == 5:
            scene.submit("deadly", n=2, deadly_from=deadly_from)
    assert scene.run_out() == {"deadly"}
    assert (scene.endings["deadly"], scene.deaths in (5, 6)) == (AttemptsExhausted, True)


@pytest.mark.parametrize("seed", range(20))
def test_of_a_steady_stream_of_requests_exactly_the_deadly_ones_fail(seed):
    random = Random(seed)
    scene = Scene(["d"] * random.randint(1, 4))
    for number in range(40):
        deadly_from = random.randrange(15) if random.random() < 0.1 else None
        scene.submit(str(number), random.randint(15, 60), n=random.randint(1, 2), deadly_from=deadly_from)
        for _ in range(random.randrange(4)):
            scene.step()
    assert scene.run_out() == scene.deadly_from.keys()


def kill_at(scene, positions):
    while not scene.endings:
        scene.step()
        for each, jobs in list(scene.jobs.items()):
            if scene.deaths < len(positions) and any(at == positions[scene.deaths] for at, _ in jobs.values()):
                scene.kill(each)


def test_a_stream_that_gets_ever_further_between_deaths_is_never_isolated():
    scene = Scene(["d"])
    scene.submit("long", 700)
    kill_at(scene, [1, 1, 9, 9, 41, 41, 169, 169, 681, 681])
    assert (scene.endings, scene.deaths, scene.kinds["isolated"]) == ({"long": "ok"}, 10, 0)


@pytest.mark.parametrize(("every", "deaths"), [(16, 6), (100, 7)])
def test_a_request_that_kills_every_few_tokens_fails_too(every, deaths):
    scene = Scene(["d"])
    scene.submit("deadly", 2000)
    kill_at(scene, range(every, 2000, every))
    assert (scene.endings, scene.deaths) == ({"deadly": AttemptsExhausted}, deaths)


def test_a_stream_that_has_got_on_alone_is_kept_alone_no_longer_the_next_time():
    scene = Scene(["d"])
    scene.submit("mate", 100)
    kill_at(scene, sorted([*range(1, 100, CLEARING_TOKENS)] * 3))
    assert (scene.endings, scene.kinds["isolated"]) == ({"mate": "ok"}, 13)


def test_a_deadly_request_takes_its_failures_along_to_another_pool():
    here, there = Scene(["d"]), Scene(["d"])
    here.submit("deadly", deadly_from=0)
    there.deadly_from = here.deadly_from
    while not here.endings:
        assert here.deaths < 5
        here.step()
        there.step()
        for ticket in here.dispatcher.stranded:
            while not there.jobs:
                there.step()
            here.dispatcher.abandon(ticket.id)
            there.dispatcher.adopt(ticket, there.now_s)
            here, there = there, here
    assert (here.endings, here.deaths, there.deaths) == ({"deadly": AttemptsExhausted}, 3, 2)


def test_workers_that_die_together_and_are_missed_one_by_one_use_up_no_more_than_two_attempts():
    scene = Scene(["d"] * 8)
    scene.submit("unlucky")
    scene.step()
    while scene.jobs:
        scene.kill(max(scene.jobs, key=lambda each: len(scene.jobs[each])))
    assert (scene.run_out(), scene.kinds) == (set(), {"colocate": 3})


def test_one_death_of_the_worker_that_it_has_to_itself_is_not_held_against_a_suspect():
    scene = Scene(["d"])
    scene.submit("unlucky")
    kill_at(scene, [1] * 4)
    assert (scene.endings, scene.deaths, scene.kinds["isolated"]) == ({"unlucky": "ok"}, 4, 2)
