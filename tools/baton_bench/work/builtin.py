"""The built-in work. Lengths and prompts depend on the seed alone, so a sweep of rates sends the same requests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from math import log
from random import Random

from baton_bench.work.prompts import seed_of
from baton_bench.work.request import Request, Segment

Draw = Callable[[Random], Iterator[Request]]


@dataclass(frozen=True)
class Recipe:
    draw: Draw  # an endless stream
    count: int
    rate: float | None = None  # None: the stream has its own times
    burstiness: float = 1.0
    concurrency: int | None = None
    first_segment_is_cached: bool = False

    def requests(self, seed: int) -> Iterator[Request]:
        return self.draw(Random(seed_of("work", seed)))


def _fresh(random: Random, tokens: int) -> Segment:
    return Segment(random.getrandbits(64), tokens)


def _skewed(random: Random, median: int, least: int, most: int) -> int:
    """A log-normal length: real traffic has many short requests and a long tail."""
    return min(max(round(random.lognormvariate(log(median), 0.7)), least), most)


def _short_chat(random: Random) -> Iterator[Request]:
    while True:
        yield Request(0.0, (_fresh(random, _skewed(random, 96, 8, 512)),), _skewed(random, 64, 8, 256))


def _long_context(random: Random) -> Iterator[Request]:
    while True:
        yield Request(0.0, (_fresh(random, random.randint(1024, 3584)),), _skewed(random, 64, 16, 256))


def _shared_prefix(random: Random) -> Iterator[Request]:
    """Eight sessions on two system prompts. Each turn repeats its session's last prompt and adds to it."""
    systems = [_fresh(random, 1024) for _ in range(2)]
    sessions: list[tuple[Segment, ...]] = [()] * 8
    while True:
        index = random.randrange(len(sessions))
        prompt = (*(sessions[index] or [random.choice(systems)]), _fresh(random, random.randint(32, 192)))
        sessions[index] = prompt if len(prompt) <= 6 else ()
        yield Request(0.0, prompt, _skewed(random, 48, 8, 192))


def _impatient_chat(random: Random) -> Iterator[Request]:
    """A fifth of the callers leave in mid-stream, and a tenth within half a second, wherever they are by then."""
    for request in _short_chat(random):
        lot = random.random()
        if lot < 0.2:
            yield replace(request, cancel_after_tokens=random.randrange(1, request.output_tokens))
        elif lot < 0.3:
            yield replace(request, cancel_after_s=random.uniform(0.01, 0.5))
        else:
            yield request


def _mix(random: Random) -> Iterator[Request]:
    streams = [draw(random) for draw in (_short_chat, _shared_prefix, _impatient_chat, _long_context)]
    while True:
        yield next(random.choices(streams, weights=(50, 25, 15, 10))[0])


def _fixed(prompt_tokens: int, output_tokens: int) -> Draw:
    return lambda random: (Request(0.0, (_fresh(random, prompt_tokens),), output_tokens) for _ in count())


def _chat(random: Random) -> Iterator[Request]:
    for index in count():
        yield Request(0.0, (_fresh(random, random.randint(32, 191)),), random.randint(32, 95) if index % 10 else 256)


def _agent(random: Random) -> Iterator[Request]:
    prefix = _fresh(random, 1024)
    while True:
        yield Request(0.0, (prefix, _fresh(random, 64)), 48)


def _stall(random: Random) -> Iterator[Request]:
    for _ in range(8):
        yield Request(0.0, (_fresh(random, 32),), 400)
    for index in count():
        yield Request(1.0 + 1.5 * index, (_fresh(random, 2048),), 2)


RECIPES = {
    "short-chat": Recipe(_short_chat, 100, rate=2.0),
    "long-context": Recipe(_long_context, 20, rate=0.2),
    "shared-prefix": Recipe(_shared_prefix, 60, rate=1.0),
    "bursts": Recipe(_impatient_chat, 100, rate=2.0, burstiness=0.1),
    "mix": Recipe(_mix, 100, rate=1.0, burstiness=0.5),
    "single": Recipe(_fixed(64, 128), 1, concurrency=1),
    "chat": Recipe(_chat, 64, concurrency=32),
    "long": Recipe(_fixed(2048, 32), 6, concurrency=4),
    "agent": Recipe(_agent, 32, concurrency=16, first_segment_is_cached=True),
    "stall": Recipe(_stall, 11),
}
