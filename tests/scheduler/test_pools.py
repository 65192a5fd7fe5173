"""Several models and pools: the choice alone, and through a real scheduler."""

import json
from collections import Counter

import grpc
import pytest

from baton.rpc.stubs import fleet_pb2
from baton_cli.status_view import console, view
from baton_client.v1 import inference_pb2
from baton_scheduler.policy.routing import Rule, Traits, choose_pool
from tests.support.configs import ConfigFile
from tests.support.metrics import Scrape
from tests.support.pieces import write_model
from tests.support.standins import LENGTH, bearer, wait_until
from tests.support.web import TEXT, Web

Code = grpc.StatusCode
ANY = range(2**31)


def spread(**weights):
    rules = [Rule(weights, None, ANY, ANY, fall_back=True)]
    return [choose_pool(rules, Traits("a", 1, 1, b"%d" % number), weights) for number in range(4000)]


def test_weights_split_conversations_and_a_rising_weight_moves_them_one_way_only():
    before, after = spread(old=70, other=20, new=10), spread(old=70, other=20, new=90)
    assert Counter(before) == pytest.approx({"old": 2800, "other": 800, "new": 400}, abs=90)  # three deviations
    assert after.count("new") == pytest.approx(2000, abs=95)
    assert {now for was, now in zip(before, after, strict=True) if was != now} == {"new"}


@pytest.fixture
def start(scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr("baton_scheduler.config.reloading.POLL_S", 3600)  # so it reloads only when told to

    def start(settings=None, **content):
        config = ConfigFile(tmp_path, **content)
        flags = {"placement": "colocate", "served_model_name": "small"} | (settings or {})
        return scheduler(config=str(config.path), **flags), config

    return start


def served_by(worker, call):
    worker.answer([7])
    return call.result().route.pool


def refusal_of(fleet, **hello):
    with pytest.raises(grpc.RpcError) as refusal:
        fleet.join("decode", **hello)
    assert refusal.value.code() == Code.FAILED_PRECONDITION
    return refusal.value.details()


def test_rules_set_pools_aside_and_everything_names_the_pool(start, tmp_path):
    rules = [
        {"tenants": ["b"], "pools": {"own": 1}, "fall_back": False},
        {"min_prompt_tokens": 10, "pools": {"long": 1}},
        {"min_output_tokens": 100, "max_prompt_tokens": 5, "pools": {"long": 1}},
    ]
    recording = {"record_trace": str(tmp_path / "trace")}
    fleet, _ = start(recording, tenants={"a": {}, "b": {}}, pools={"own": {}, "long": {}}, rules=rules)
    fleet.key = "a-secret"

    def ask(prompt, max_tokens, tenant="a"):
        return fleet.generate(
            token_ids={"ids": [5] * prompt}, max_tokens=max_tokens, metadata=bearer(f"{tenant}-secret")
        )

    default = fleet.join("decode", "d")
    assert served_by(default, ask(10, 1)) == "default"
    refused = ask(1, 1, "b")
    assert (refused.code(), "in the pool own of small" in refused.details()) == (Code.UNAVAILABLE, True)
    own, long = fleet.join("decode", "o", pool="own"), fleet.join("decode", "l", pool="long", kv_blocks_total=16)
    assert served_by(own, ask(10, 1, "b")) == "own"
    assert [served_by(long, ask(*lengths)) for lengths in ((10, 1), (5, 100))] == ["long"] * 2
    assert [served_by(default, ask(*lengths)) for lengths in ((9, 99), (6, 100))] == ["default"] * 2
    assert "the largest worker" in ask(300, 1).details()

    wait_until(lambda: len((tmp_path / "trace").read_text().splitlines()) == 8)
    line = json.loads((tmp_path / "trace").read_text().splitlines()[3])
    assert [line[key] for key in ("model", "tenant", "pool", "placement")] == ["small", "b", "own", "colocate"]
    page = Scrape(fleet.url)
    for name in "vllm:request_success_total", "baton:placements_total", "vllm:time_to_first_token_seconds_count":
        assert [page.sum(name, pool=pool) for pool in ("default", "own", "long")] == [3, 1, 2]
    assert page.sum("baton:request_errors_total", tenant="b", pool="own", reason="no_worker") == 1
    assert {w.id: w.pool for w in fleet.status().workers} == {"d": "default", "o": "own", "l": "long"}
    assert "has only default, long, own" in refusal_of(fleet, pool="lung")


def test_a_full_pool_refuses_only_its_own(start):
    rules = [{"min_prompt_tokens": 10, "pools": {"long": 1}}]
    fleet, _ = start({"max_queued_requests": 1}, pools={"long": {}}, rules=rules)
    default, long = fleet.join("decode", "d"), fleet.join("decode", "l", pool="long", max_num_seqs=1)
    calls = [fleet.generate(token_ids={"ids": [5] * 10}) for _ in range(2)]
    long.order("decode")
    wait_until(lambda: fleet.status().queued == 1)
    assert fleet.generate(token_ids={"ids": [5] * 10}).code() == Code.RESOURCE_EXHAUSTED
    assert served_by(default, fleet.generate(token_ids={"ids": [5]})) == "default"
    assert not any(call.done() for call in calls)


def test_a_rollout_keeps_each_conversation_with_one_revision_and_its_template(start, tmp_path):
    newer = str(write_model(tmp_path / "v2", template="{{ messages[-1].content }}"))
    fleet, _ = start(pools={"canary": {"model": newer}}, rules=[{"pools": {"default": 1, "canary": 1}}])
    workers = {"default": fleet.join("decode", "old")}
    workers["canary"] = fleet.join("decode", "new", pool="canary", fingerprint={"weights": "w2"})
    assert "weights is w on the worker but w2 in the pool canary" in refusal_of(fleet, pool="canary")

    def pool_of(**fields):
        stream = fleet.stream(**fields)
        wait_until(lambda: any(worker.has_order for worker in workers.values()))
        [pool] = [name for name, worker in workers.items() if worker.has_order]
        record = workers[pool].answer([7])
        assert list(stream)[-1].route.pool == pool
        return pool, record

    def chat(*turns):
        roles = ("system", "user", "assistant", "user")
        return {"messages": [{"role": r, "content": c} for r, c in zip(roles, ("Be brief.", *turns), strict=False)]}

    lengths = {}
    for opening in "one", "two", "three", "four":
        pool, _ = pool_of(chat=chat(opening))
        later, record = pool_of(chat=chat(opening, "fox", "dog"))
        assert later == pool
        lengths[pool] = len(record.prompt_ids)
    assert lengths["canary"] == 1 < lengths["default"]
    assert len({pool_of(prompt=text, metadata=[("x-session-id", "s")])[0] for text in "abcd"}) == 1


def test_a_pool_that_is_removed_under_load_finishes_its_requests_and_can_come_back(start):
    content = {"pools": {"extra": {}}, "rules": [{"pools": {"extra": 1}}]}
    fleet, config = start(**content)
    default, extra = fleet.join("decode", "d"), fleet.join("decode", "e", pool="extra", max_num_seqs=1)
    calls = [fleet.generate(), fleet.generate()]
    wait_until(lambda: fleet.status().queued == 1)
    config.put_in_force(fleet)
    assert served_by(default, fleet.generate()) == "default"
    with (terminal := console()).capture() as shown:
        terminal.print(view(fleet.status()))
    assert ["small", "extra", "removed", "1", "e"] in [line.split() for line in shown.get().splitlines()]
    extra.answer([7]), extra.answer([7])
    assert [call.result().route.pool for call in calls] == ["extra"] * 2
    assert Scrape(fleet.url).sum("baton:workers", state="unused") == 1

    config.put_in_force(fleet, **content)
    assert served_by(extra, fleet.generate()) == "extra"
    config.put_in_force(fleet)
    extra.die()
    wait_until(lambda: [pool.name for pool in fleet.status().pools] == ["default"])


def test_each_model_has_its_own_workers_limits_and_vocabulary(start, pieces, tmp_path):
    folder = str(write_model(tmp_path / "large", vocab_size=640, max_position_embeddings=8192))
    fleet, config = start()
    small = fleet.join("decode", "s", model=str(pieces))
    assert "has only 'small'" in fleet.generate(model="large").details()
    config.put_in_force(fleet, models={"large": {"model": folder}})
    assert fleet.generate(model="large").code() == Code.UNAVAILABLE
    assert [Scrape(fleet.url).sum("baton:serving", model_name=name) for name in ("small", "large")] == [1, 0]
    assert "weights is x on the worker" in refusal_of(fleet, model="other", fingerprint={"weights": "x"})
    large = fleet.join("decode", "l", model=folder, fingerprint={"weights": "w2"})

    ask = fleet.internal.GetVocabulary
    assert [len(ask(fleet_pb2.GetVocabularyRequest(hello=w.hello)).tokens) for w in (small, large)] == [512, 640]
    listed = fleet.api.ListModels(inference_pb2.ListModelsRequest()).models
    assert [(model.id, model.max_model_len) for model in listed] == [("small", 4096), ("large", 8192)]
    with Web(fleet.url) as web:
        assert [card["id"] for card in web.get("/v1/models").json()["data"]] == ["small", "large"]
        assert web.get("/v1/models/large").json()["max_model_len"] == 8192
        assert web.ask(TEXT, {"prompt": [600]}).status_code == 400
        reply = web.submit(TEXT, {"model": "large", "prompt": [600]})
        large.answer([7])
        assert reply.result().json()["model"] == "large"
    served_by(small, fleet.generate())

    running = fleet.generate(model="large", token_ids={"ids": [600] * 5000})
    record = large.order("decode").record
    config.put_in_force(fleet)
    assert fleet.generate(model="large").code() == Code.NOT_FOUND
    large.prefilled(record)
    large.emit(record, [7], finish=LENGTH)
    assert running.code() == Code.OK
    page = Scrape(fleet.url)
    assert page.sum("vllm:prompt_tokens_total", model_name="large") == 5001
    assert page.sum("baton:serving", model_name="large") is None


def test_a_pool_that_loses_its_last_worker_passes_its_requests_on_unless_its_rule_forbids(start):
    rules = [{"tenants": ["b"], "pools": {"extra": 1}, "fall_back": False}, {"pools": {"extra": 1}}]
    fleet, _ = start(tenants={"a": {"requests_per_minute": 3}, "b": {}}, pools={"extra": {}}, rules=rules)
    fleet.key = "a-secret"
    default, extra = fleet.join("decode", "d"), fleet.join("decode", "e", pool="extra", max_num_seqs=1)
    running = fleet.stream(max_tokens=3)
    first = extra.order("decode").record
    extra.prefilled(first)
    extra.emit(first, [7])
    assert next(running).choices[0].token_ids == [7]
    calls = []
    for tenant in "aab":
        calls.append(fleet.generate(metadata=bearer(f"{tenant}-secret")))
        wait_until(lambda: fleet.status().queued == len(calls))
    waiting, leaving, confined = calls

    extra.die()
    assert confined.code() == Code.UNAVAILABLE
    again = default.answer([8, 9])
    assert (again.attempt.number, again.emitted_ids, again.sampling) == (2, [7], first.sampling)
    rest = list(running)
    assert [id for message in rest for choice in message.choices for id in choice.token_ids] == [8, 9]
    assert (rest[-1].route.pool, served_by(default, waiting)) == ("default", "default")
    last = default.order("decode").record
    leaving.cancel()
    assert default.order("cancel").attempt == last.attempt
    page = Scrape(fleet.url)
    assert page.sum("vllm:request_success_total", pool="default") == 3
    assert [page.sum("baton:request_errors_total"), page.sum("vllm:num_requests_waiting")] == [1, 0]


@pytest.mark.parametrize("template", [{}, {"template": "{{ messages[-1].content }}"}])
def test_other_weights_that_read_a_request_alike_begin_it_at_once_and_end_it_if_they_must(start, tmp_path, template):
    newer = str(write_model(tmp_path / "v2", **template))
    fleet, _ = start({"worker_wait": 0.5}, pools={"canary": {"model": newer}}, rules=[{"pools": {"canary": 1}}])
    default = fleet.join("decode", "old")
    canary = fleet.join("decode", "new", pool="canary", fingerprint={"weights": "w2"})
    begun = fleet.stream()
    record = canary.order("decode").record
    canary.prefilled(record)
    canary.emit(record, [7])
    next(begun)
    unbegun = fleet.generate()
    canary.order("decode")
    canary.die()
    if template:
        assert begun.code() == unbegun.code() == Code.UNAVAILABLE
    else:
        assert not default.answer([8]).emitted_ids  # though it came later
        assert default.answer([9]).emitted_ids == [7]
        assert unbegun.result().route.pool == list(begun)[-1].route.pool == "default"


def test_the_only_worker_is_replaced_by_one_with_other_weights_and_no_request_fails(start, tmp_path):
    pools = {"new": {"model": str(write_model(tmp_path / "v2"))}}
    fleet, config = start({"worker_wait": 600})
    old = fleet.join("decode", "old")
    begun = fleet.stream()
    record = old.order("decode").record
    old.prefilled(record)
    old.emit(record, [7])
    first = next(begun)
    config.put_in_force(fleet, pools=pools, rules=[{"pools": {"new": 1}}])
    old.drain()
    old.die()
    wait_until(lambda: not fleet.status().workers)
    in_the_gap = fleet.generate()
    wait_until(lambda: fleet.status().queued == 2)
    new = fleet.join("decode", "new", pool="new", fingerprint={"weights": "w2"})
    assert [new.answer([8]).emitted_ids for _ in range(2)] == [[7], []]
    rest = list(begun)
    assert rest[-1].route.pool == in_the_gap.result().route.pool == "new"
    # Or its client could not resume it, now that the old weights are gone.
    assert first.system_fingerprint != rest[0].system_fingerprint == in_the_gap.result().system_fingerprint
