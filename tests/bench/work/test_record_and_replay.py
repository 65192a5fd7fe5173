"""Live traffic is recorded by one scheduler and replayed against another, whose worker must be given the same work."""

import asyncio
import threading
from contextlib import contextmanager
from itertools import combinations

import grpc
import pytest

from baton.core.hashing import block_hashes
from baton_bench.clients.connect import connect
from baton_bench.driver import Driver
from baton_bench.prompting import Prompter
from baton_bench.work.load import load_workload
from baton_bench.work.settings import WorkSettings
from tests.support.pieces import write_model
from tests.support.standins import LENGTH, running_scheduler, wait_until

TOKEN = 300
SLOW, STUCK = 1, 2  # the priorities of requests that get three tokens, and none
PATIENCE_S = 1


def work(worker, records):
    while True:
        try:
            record = worker.order("decode").record
        except AssertionError:
            continue  # a cancel
        except grpc.RpcError:
            return
        records.append(record)
        worker.prefilled(record)
        if record.priority == SLOW:
            worker.emit(record, [TOKEN] * 3)
        elif record.priority != STUCK:
            worker.emit(record, [TOKEN] * record.max_tokens, finish=LENGTH)


@contextmanager
def serving(model, recording):
    records = []
    with running_scheduler(model, placement="colocate", served_model_name="m", record_trace=str(recording)) as fleet:
        thread = threading.Thread(target=work, args=(fleet.join("decode"), records), daemon=True)
        thread.start()
        yield fleet, records
        wait_until(lambda: len(recording.read_text().splitlines()) == 1 + len(records))
    thread.join()


def shape(records):
    """Each request's sizes, and the full blocks that each pair shares."""
    prompts = [list(record.prompt_ids) for record in sorted(records, key=lambda record: len(record.prompt_ids))]
    blocks = [set(block_hashes(prompt, 16, b"")) for prompt in prompts]
    sizes = sorted((len(record.prompt_ids), record.max_tokens, record.priority) for record in records)
    return sizes, [len(one & other) for one, other in combinations(blocks, 2)]


async def replay(address, workload):
    async with connect(address) as client:
        return await Driver(client, Prompter("m", vocabulary=range(20, 400))).run(workload)


def test_a_recording_replays_as_the_traffic_that_it_saw(tmp_path):
    model, system = write_model(tmp_path / "model"), list(range(100, 148))
    with serving(model, tmp_path / "live.jsonl") as (fleet, live):
        first_in_last_out = fleet.stream(token_ids={"ids": [*system, 7]}, max_tokens=90, priority=SLOW)
        next(first_in_last_out)
        fleet.generate(token_ids={"ids": system + [8] * 20}, max_tokens=5).result()
        fleet.generate(token_ids={"ids": system[:20] + [9] * 50}, max_tokens=6).result()
        fleet.generate(prompt="a private matter", max_tokens=7).result()
        with pytest.raises(grpc.RpcError, match="DEADLINE"):
            fleet.generate(
                token_ids={"ids": system + [8] * 40}, max_tokens=8, priority=STUCK, timeout=PATIENCE_S
            ).result()
        first_in_last_out.cancel()
    assert "private" not in (tmp_path / "live.jsonl").read_text()

    workload = load_workload(WorkSettings(trace=str(tmp_path / "live.jsonl")))
    assert [request.prompt_tokens for request in workload.requests()] == [len(record.prompt_ids) for record in live]
    with serving(model, tmp_path / "again.jsonl") as (fleet, replayed):
        outcomes = sorted(asyncio.run(replay(fleet.address, workload)), key=lambda outcome: outcome.due_s)

    assert shape(replayed) == shape(live)
    assert sorted(shape(live)[1])[-6:] == [1, 1, 1, 3, 3, 4]
    endings = [("cancelled", 3), ("completed", 5), ("completed", 6), ("completed", 7), ("cancelled", 0)]
    assert [(outcome.ending, outcome.output_tokens) for outcome in outcomes] == endings
