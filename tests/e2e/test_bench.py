"""The load driver against a real Baton, over both protocols."""

import asyncio

import pytest

from baton_bench.clients.connect import connect
from baton_bench.clients.interface import Call
from baton_bench.driver import Driver, Run, fresh_salt
from baton_bench.greedy import ask
from baton_bench.measure import Measurement
from baton_bench.outcome import Targets
from baton_bench.prompting import find_prompter, served_models
from baton_bench.status import describe_server, read_status
from baton_bench.watch import Watch
from baton_bench.work.request import Request, Segment, Workload

PREFIX = Segment(0, 32)
REQUESTS = [
    *(Request(0, (PREFIX, Segment(seed, 8)), 12) for seed in (1, 2, 3)),
    Request(0, (Segment(4, 8),), 30_000, cancel_after_tokens=3),
]
WORK = Workload("test", lambda: iter(REQUESTS), 4, 0, 30_008, concurrency=2, warm_up=(Request(0, (PREFIX,), 2),))


@pytest.mark.parametrize("where", ["address", "url"])
def test_a_point_has_what_baton_knows(split, where):
    async def measure():
        async with connect(getattr(split, where)) as client:
            driver, salt = Driver(client, await find_prompter(client)), fresh_salt()
            await driver.fill_cache(WORK, salt)
            measurement = Measurement(Run(driver, WORK, salt), Watch(client))
            await measurement.take()
            server = describe_server(client, driver.prompter.model, await read_status(client))
            return measurement.point("", Targets()), server

    point, server = asyncio.run(measure())
    split.wait_until_idle()
    card = point.scorecard
    assert (card.completed, card.cancelled, card.errors, point.notes) == (3, 1, {}, [])
    assert (card.prompt_tokens, card.cached_tokens, card.preemptions, card.queue_ms.count) == (128, 96, 0, 3)
    assert card.output_tokens >= 39
    assert point.server.mean_tokenize_ms > 0
    assert point.server.max_num_seqs == 256
    assert (server.revision, len(server.devices)) == (split.status().revision, 2)


def test_greedy_outputs_agree_across_protocols_and_placements(split, colocated):
    async def answer(url):
        async with connect(url) as client:
            model = next(iter(await served_models(client, None)))
            return await ask(client, Call(model, "Once upon a time", 24, greedy=True), 60)

    over_grpc, over_http = asyncio.run(answer(split.address)), asyncio.run(answer(colocated.url))
    assert over_grpc == over_http
    assert over_grpc.text
    assert not over_grpc.error
