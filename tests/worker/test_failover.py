"""Real workers under a real scheduler, all in this process, so that a test can stop one at any step."""

import asyncio
import json
from itertools import cycle

import pytest

from baton.models.source import fetch
from baton.settings import ModelSettings
from baton.worker import dialling
from baton_client.v1 import inference_pb2 as pb
from tests.support.checkpoints import TINY, write_weights
from tests.support.dialects import write_family
from tests.support.relay import Relay
from tests.support.schemas import closed, text
from tests.support.standins import running_scheduler
from tests.support.worker_rig import Rig, on_loop, until

SCHEMA = json.dumps(closed(code=text(pattern="^[0-9]{12}$"), town=text(pattern="^[A-Z]{9}$")))
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("failover"), "llama")
    config = folder / "config.json"
    config.write_text(json.dumps(TINY | json.loads(config.read_text())))
    return write_weights(folder)


@pytest.fixture(scope="module")
def weights(model):
    return fetch(ModelSettings(str(model)), weights=True).identity


def ask(fleet, **fields):
    """A future of each choice's tokens, logprobs, text, calls and ending as they were streamed, and the attempts."""

    def gather():
        whole = {}
        for message in fleet.stream(logprobs=2, **{"sampling": {"seed": 1} | PENALTIES, "max_tokens": 70} | fields):
            for part in message.choices:
                said = whole.setdefault(part.index, pb.Choice())
                part.text = said.text + part.text
                said.MergeFrom(part)
        for call in (call for said in whole.values() for call in said.tool_calls):
            call.ClearField("id")
        return whole, message.route.attempts

    return asyncio.ensure_future(asyncio.to_thread(gather))


@on_loop
async def test_every_kind_of_request_gets_the_same_answer_though_its_worker_is_replaced_again_and_again(
    model, weights, monkeypatch
):
    monkeypatch.setattr("baton_scheduler.policy.suspects.CLEARING_TOKENS", 0)  # or so many deaths would look guilty
    chat = {"messages": [{"role": "user", "content": "who"}], "tools": [{"name": "find", "parameters": SCHEMA}]}
    requests = [
        {"n": 3, "ignore_eos": True},
        {"n": 2, "response_format": {"json_schema": SCHEMA}, "max_tokens": 200},
        {"chat": chat | {"tool_choice": {"name": "find"}, "parallel_tool_calls": False}, "max_tokens": 200},
        {"response_format": {"regex": "[0-9]{12}<[0-9]{9}=(12345678){3}>[0-9]{9}"}, "stop": ["12345678" * 3]},
    ]
    with running_scheduler(model, placement="colocate", worker_wait=600) as fleet:
        async with Rig(model, "grpc", fleet.address) as rig:
            worker = await rig.worker(weights=weights)
            calm = [answer for answer, _ in await asyncio.gather(*(ask(fleet, **fields) for fields in requests))]
            assert [answer[0].finish_reason for answer in calm[1:]] == [
                pb.FINISH_REASON_STOP,
                pb.FINISH_REASON_TOOL_CALLS,
                pb.FINISH_REASON_STOP,
            ]
            assert calm[3][0].text.endswith("=")
            await worker.stop()

            calls, block_sizes = [ask(fleet, **fields) for fields in requests], cycle([32, 16])
            await until(lambda: fleet.status().queued == len(requests))
            while not all(call.done() for call in calls):
                worker = await rig.worker(weights=weights, block_size=next(block_sizes), steps=9)
                await until(lambda worker=worker: worker.paused or all(call.done() for call in calls))
                await asyncio.sleep(0.02)
                await worker.stop()
    assert [call.result()[0] for call in calls] == calm
    assert min(call.result()[1] for call in calls) >= 3


@on_loop
async def test_a_worker_that_was_cut_off_drops_its_work_and_joins_again_over_a_new_connection(
    model, weights, monkeypatch
):
    monkeypatch.setattr(dialling, "FRESH_TRY_S", 0.1)
    monkeypatch.setattr(dialling, "ODD_SILENCE_S", 0.75)
    with running_scheduler(model, placement="colocate", worker_wait=600, worker_timeout=1) as fleet:
        async with Relay(fleet.address) as relay, Rig(model, "grpc", relay.address) as rig:
            worker = await rig.worker(weights=weights, steps=5)
            call = ask(fleet, ignore_eos=True)
            await until(lambda: worker.paused)
            relay.cut()
            worker.resume()
            await until(lambda: not fleet.status().workers)
            relay.mend()
            await until(call.done)  # long before gRPC's keepalive would give up
            assert call.result() == ((await ask(fleet, ignore_eos=True))[0], 2)
            await until(lambda: not fleet.status().workers[0].kv_blocks_held)
