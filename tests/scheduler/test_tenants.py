"""Keys, tenants' limits and reloading, through a real scheduler."""

import json
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from structlog.testing import capture_logs

from baton.core.hashing import block_hashes
from baton.rpc.stubs.status_pb2 import GetStatusRequest
from baton.rpc.stubs.status_service_pb2_grpc import StatusServiceStub
from baton_cli.status import Asker, show_status
from baton_cli.terminal import CommandError
from baton_client import AuthenticationError, Client
from baton_client.v1 import inference_pb2
from baton_scheduler.callers import Callers
from baton_scheduler.config import reloading
from baton_scheduler.model import load_model
from tests.support.configs import ConfigFile
from tests.support.metrics import Scrape
from tests.support.pieces import write_model
from tests.support.standins import DEADLINE_S, LENGTH, bearer, wait_until
from tests.support.web import CHAT, TEXT, Web

Code = grpc.StatusCode


def header(key):
    return dict(bearer(key))


@pytest.fixture
def start(scheduler, tmp_path):
    """A scheduler with these tenants and one replica. Calls are the first tenant's."""

    def start(tenants, **settings):
        config = ConfigFile(tmp_path, tenants=tenants)
        fleet = scheduler(placement="colocate", config=str(config.path), **settings)
        fleet.key = f"{next(iter(tenants))}-secret"
        return fleet, fleet.join("decode", max_num_seqs=1), config

    return start


def is_known(fleet, key):
    with Web(fleet.url) as web:
        return {200: True, 401: False}[web.get("/v1/models", headers=header(key)).status_code]


def test_only_health_and_metrics_are_open(start):
    with capture_logs() as logs:
        fleet, worker, _ = start({"a": {}}, api_key=["flag-secret"])
        reflect = reflection_pb2_grpc.ServerReflectionStub(fleet.channel).ServerReflectionInfo
        listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
        asides = [
            lambda: fleet.api.Tokenize(inference_pb2.TokenizeRequest(prompt="a"), metadata=bearer(fleet.key)),
            lambda: fleet.api.ListModels(inference_pb2.ListModelsRequest(), metadata=bearer(fleet.key)),
            lambda: StatusServiceStub(fleet.channel).GetStatus(GetStatusRequest(), metadata=bearer(fleet.key)),
            lambda: list(reflect(iter(listing), metadata=bearer(fleet.key))),
        ]
        assert all(call() for call in asides)
        for fleet.key in None, "a-secre", "a-secret2":
            for call in *asides, lambda: fleet.generate().result(), lambda: list(fleet.stream()):
                with pytest.raises(grpc.RpcError) as refusal:
                    call()
                assert (refusal.value.code(), "secre" in refusal.value.details()) == (Code.UNAUTHENTICATED, False)
        assert health_pb2_grpc.HealthStub(fleet.channel).Check(health_pb2.HealthCheckRequest()).status == 1

        with Web(fleet.url) as web:
            assert {web.get(path).status_code for path in ("/health", "/health/live", "/metrics")} == {200}
            closed = [web.get(path) for path in ("/status", "/v1/models", "/v1/models/a", "/health/../status")]
            wrong = ("a-secret", "Basic a-secret", "Bearer", b"Bearer \xff")
            closed += [web.ask(CHAT, {}, {"authorization": value}) for value in wrong]
            assert {(r.status_code, r.headers["www-authenticate"][:6]) for r in closed} == {(401, "Bearer")}
            reply = web.submit(TEXT, {"prompt": "a"}, {"authorization": "bearer  flag-secret"})
            worker.answer([7])
            assert reply.result().json()["route"]["tenant"] == "key-1"
        page = Scrape(fleet.url)
    assert page.sum("baton:unauthenticated_requests_total") == 3 * 6 + 8
    assert page.sum("vllm:request_success_total", tenant="key-1") == 1
    assert "request ended" in repr(logs)
    assert "secret" not in repr(logs) + page.text


def test_the_client_and_the_status_command_send_their_key(start, capsys):
    fleet, _, _ = start({"a": {}})
    with Client(fleet.address) as stranger, pytest.raises(AuthenticationError):
        stranger.list_models()
    with Client(fleet.address, api_key="a-secret") as known:
        assert known.list_models()
    for watch in False, True:
        with pytest.raises(CommandError, match="--api-key"):
            show_status(Asker(fleet.address), as_json=True, watch=watch)
    capsys.readouterr()
    show_status(Asker(fleet.address, "a-secret another"), as_json=True, watch=False)
    assert json.loads(capsys.readouterr().out)["tenants"] == [{"name": "a", "queued": 0}]


def test_listening_beyond_loopback_without_a_key_draws_a_warning(scheduler, monkeypatch):
    def warns(**settings):
        with capture_logs() as logs, Web(scheduler(**settings).url) as web:
            web.get("/health")
        return any("--api-key" in line["event"] for line in logs)

    assert not warns()
    monkeypatch.setattr("baton_scheduler.server._is_loopback", lambda listener: False)
    assert (warns(), warns(api_key=["a"])) == (True, False)


def test_tenants_share_no_block_names(start):
    fleet, worker, _ = start({"a": {}, "b": {}}, api_key=["c-secret", "d-secret"])
    names = []
    for tenant in "abcda":
        reply = fleet.generate(token_ids={"ids": range(40)}, metadata=bearer(f"{tenant}-secret"))
        record = worker.answer([7])
        reply.result()
        names += block_hashes(range(40), 16, record.cache_salt)
        assert record.block_hashes == b"".join(names[-2:])
    assert (len(set(names)), names[:2]) == (8, names[-2:])


def test_max_tokens_is_refused_or_cut_and_priority_has_a_ceiling(start):
    cutting = {"max_output_tokens": 80, "excess_max_tokens": "cut", "highest_priority": -2}
    fleet, worker, _ = start({"a": {"max_output_tokens": 20}, "b": cutting}, max_output_tokens=50)

    def served(**fields):
        reply = fleet.generate(**fields)
        record = worker.answer([7])
        reply.result()
        return record.max_tokens, record.priority

    assert "max_tokens is 21, but this tenant's max_output_tokens allows 20" in fleet.generate(max_tokens=21).details()
    assert served(priority=-9) == (20, 0)
    fleet.key = "b-secret"
    assert served(max_tokens=10**6, priority=-9) == (50, -2)
    assert served(max_tokens=50, token_ids={"ids": [5] * 4090}) == (6, 0)


def test_a_rate_limit_holds_across_fronts_and_reloads_and_for_its_tenant_alone(start):
    tenants = {"a": {"requests_per_minute": 1}, "b": {}}
    fleet, worker, config = start(tenants)
    reply = fleet.generate()
    worker.answer([7])
    assert reply.result().route.tenant == "a"
    config.put_in_force(fleet, tenants=tenants | {"c": {}})
    with Web(fleet.url) as web:
        refusal = web.ask(TEXT, {"prompt": "a"}, header("a-secret"))
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limited")
    assert Scrape(fleet.url).sum("vllm:admission_rejections_total", tenant="a", reason="rate_limit") == 1
    other = fleet.generate(metadata=bearer("b-secret"))
    worker.answer([7])
    assert other.code() == Code.OK
    config.put_in_force(fleet, tenants={"a": {}})
    again = fleet.generate()
    worker.answer([7])
    assert again.code() == Code.OK


def test_a_stream_whose_wait_runs_out_gets_a_429_with_no_further_traffic(start):
    fleet, worker, _ = start({"a": {}}, max_queue_wait_ms=50)
    running = fleet.stream()
    worker.order("decode")
    with Web(fleet.url) as web:
        for prompt in "a", ["a", "b"]:
            refusal = web.ask(TEXT, {"prompt": prompt, "stream": True}, header("a-secret"))
            assert (refusal.status_code, "--max-queue-wait-ms" in refusal.text) == (429, True)
    running.cancel()


def test_a_calls_deadline_orders_the_queue(start):
    fleet, worker, _ = start({"a": {}}, scheduling_policy="deadline")
    calls = []
    for queued, timeout in enumerate((300, 200, 100)):
        calls.append(fleet.generate(token_ids={"ids": [5 + queued]}, timeout=timeout))
        if not queued:
            first = worker.order("decode").record
        wait_until(lambda queued=queued: fleet.status().queued == queued)
    worker.prefilled(first)
    calls[0].cancel()
    worker.order("cancel")
    assert [list(worker.answer([7]).prompt_ids) for _ in range(2)] == [[7], [6]]


def test_keys_rotate_through_a_swap_of_links_and_open_streams_go_on(scheduler, tmp_path, monkeypatch):
    def publish(version, keys):
        """As the kubelet does."""
        (tmp_path / version).mkdir()
        ConfigFile(tmp_path / version, tenants={"a": {"key_files": ["keys"]}})
        (tmp_path / version / "keys").write_text(keys)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    monkeypatch.setattr(reloading, "POLL_S", 0.01)
    publish("..1", "one\ntwo\n")
    for name in "baton.yaml", "keys":
        (tmp_path / name).symlink_to(f"..data/{name}")
    fleet = scheduler(placement="colocate", config=str(tmp_path / "baton.yaml"))
    fleet.key = "one"
    worker, reply = fleet.join("decode"), fleet.generate()
    record = worker.order("decode").record
    publish("..2", "two\nsix\n")
    wait_until(lambda: is_known(fleet, "six"))
    assert (is_known(fleet, "one"), is_known(fleet, "two")) == (False, True)
    worker.prefilled(record)
    worker.emit(record, [7], finish=LENGTH)
    assert reply.code() == Code.OK
    fleet.key = "two"
    time.sleep(0.1)
    assert fleet.status().config_reloads == 1


def test_a_broken_file_leaves_the_old_settings_in_force_and_says_so(start, monkeypatch):
    monkeypatch.setattr(reloading, "POLL_S", 0.01)
    fleet, _, config = start({"a": {}})
    good = config.path.read_text()
    for text, news in (
        (good + "pools: {a", "baton.yaml:6: the file is not valid YAML"),
        ("", "the file is empty"),
        ("version: 1\n", "no key would be needed"),
        (None, "cannot be read"),
    ):
        with capture_logs() as logs:
            config.path.unlink() if text is None else config.path.write_text(text)
            wait_until(lambda news=news: news in fleet.status().config_error)
        assert any(line["log_level"] == "error" and news in line["reason"] for line in logs)
        assert (is_known(fleet, "a-secret"), is_known(fleet, "other")) == (True, False)
    assert Scrape(fleet.url).sum("baton:config_valid") == 0
    config.path.write_text(good)
    wait_until(lambda: not fleet.status().config_error)
    assert Scrape(fleet.url).sum("baton:config_valid") == 1


def test_a_key_is_revoked_while_the_file_is_broken(start, tmp_path):
    fleet, _, config = start({"a": {}, "b": {}, "c": {}, "d": {}})
    config.path.write_text("pools: {a")
    (tmp_path / "b.key").write_text("b-newer\n")
    (tmp_path / "c.key").unlink()
    (tmp_path / "d.key").write_bytes(b"d-secret\n\xff")  # a file that cannot be read revokes nothing
    fleet.reload()
    wait_until(lambda: not is_known(fleet, "b-secret"))
    assert [is_known(fleet, key) for key in ("a-secret", "b-newer", "c-secret", "d-secret")] == [1, 0, 0, 1]


def test_a_key_is_revoked_while_a_model_loads_and_stays_so_when_it_has_loaded(start, tmp_path, monkeypatch):
    fleet, _, config = start({"a": {}, "b": {}})
    loading, loaded, known_at_reloads = threading.Event(), threading.Event(), []

    def load_slowly(*arguments):
        loading.set()
        loaded.wait(DEADLINE_S)
        return load_model(*arguments)

    def apply(callers, tenants, apply=Callers.apply):
        known_at_reloads.extend(key for entry in tenants.values() for key in entry.keys)
        apply(callers, tenants)

    monkeypatch.setattr("baton_scheduler.config.models.load_model", load_slowly)
    monkeypatch.setattr(Callers, "apply", apply)
    models = {"large": {"model": str(write_model(tmp_path / "large"))}}
    config.write(tenants={"a": {}, "b": {}}, models=models)
    fleet.reload()
    assert loading.wait(DEADLINE_S)
    config.write(tenants={"a": {}}, models=models)
    fleet.reload()
    wait_until(lambda: not is_known(fleet, "b-secret"))
    assert not fleet.status().config_reloads
    loaded.set()
    wait_until(lambda: len(fleet.status().pools) == 2)
    assert set(known_at_reloads) == {"a-secret"}


def test_a_stream_that_may_wait_long_has_its_ids_at_once(start):
    fleet, worker, _ = start({"a": {}})
    running = fleet.stream()
    record = worker.order("decode").record
    with Web(fleet.url) as web:
        with web.stream("POST", TEXT, json={"prompt": "a", "stream": True}, headers=header("a-secret")) as waiting:
            assert (waiting.status_code, fleet.status().queued) == (200, 1)
            assert waiting.headers["x-baton-request-id"] != record.attempt.request_id
        wait_until(lambda: not fleet.status().queued)
    running.cancel()
