import json
import threading

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save

from baton.errors import StartError
from baton.models.files import INDEX
from baton.models.source import fetch
from baton.settings import ModelSettings
from tests.support.hub import TOKEN, Hub, Repository

NAME = "maker/model"
TENSORS = {name: np.random.default_rng(seed).random((64, 128), np.float32) for seed, name in enumerate("ab")}
SMALL = {"config.json": b"{}", "tokenizer.json": b"[]", "chat_template.jinja": b"template"}
SINGLE = SMALL | {"model.safetensors": save(TENSORS)}
SHARDED = SMALL | {f"{name}.safetensors": save({name: tensor}) for name, tensor in TENSORS.items()}
SHARDED[INDEX] = json.dumps({"weight_map": {n: f"{n}.safetensors" for n in TENSORS}}).encode()
UNNEEDED = dict.fromkeys(["consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin", "a.py"], b"x")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.repositories[NAME] = Repository()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_other")
        yield hub
        hub.shutdown()


def get(model=NAME, *, weights=True, **settings):
    return fetch(ModelSettings(str(model), **settings), weights=weights)


def contents(checkpoint):
    return {str(path.relative_to(checkpoint.folder)): path.read_bytes() for path in checkpoint.folder.rglob("*")}


def write(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("files", [SINGLE, SHARDED], ids=["single", "sharded"])
def test_only_what_is_needed_is_downloaded(hub, files):
    commit = hub.repositories[NAME].push(files | UNNEEDED)
    assert contents(get(load_format="dummy")) == SMALL
    scheduler = get(weights=False)
    assert contents(scheduler) == SMALL
    worker = get()
    assert contents(worker) == files
    assert worker.commit == commit
    assert worker.identity == scheduler.identity


def test_a_single_file_wins_over_an_index_left_behind_as_in_transformers(hub, tmp_path):
    files = SINGLE | {INDEX: SHARDED[INDEX]}
    hub.repositories[NAME].push(files)
    assert contents(get()) == SINGLE
    assert get(write(tmp_path / "stale", files)).identity == get(write(tmp_path / "clean", SINGLE)).identity


def test_a_revision_is_resolved_once_and_its_commit_outlasts_the_branch(hub):
    repository = hub.repositories[NAME]
    repository.push(SINGLE, "release/1")
    old = get(revision="release/1")
    assert sum("release" in request for request in hub.requests) == 1
    repository.push(SHARDED, "release/1")
    assert get(revision="release/1").identity != old.identity
    assert get(revision=old.commit) == old


def test_a_cached_model_serves_offline_and_without_the_hub(hub, monkeypatch):
    hub.repositories[NAME].push(SHARDED)
    online = get()
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get() == get(revision=online.commit) == online
    assert not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.shutdown()
    hub.server_close()
    assert get() == online
    with pytest.raises(StartError, match="the hub cannot be reached"):
        get("maker/other")


def test_half_a_download_is_not_served_offline(hub, monkeypatch):
    hub.repositories[NAME].push(SHARDED)
    (get().folder / "b.safetensors").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartError, match="unset HF_HUB_OFFLINE"):
        get()


def test_a_gated_model_names_the_remedy_which_works(hub, monkeypatch):
    hub.repositories[NAME].gated = True
    hub.repositories[NAME].push(SINGLE)
    with pytest.raises(StartError, match=f"gated; accept its terms at .*/{NAME} and set HF_TOKEN"):
        get()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert contents(get()) == SINGLE


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        (SINGLE, {"model": "maker/typo"}, "maker/typo is neither a folder nor a model on the hub"),
        (SINGLE, {"model": "maker/a--b"}, "neither a folder nor a model on the hub"),
        (SINGLE, {"model": "./no/such/folder"}, "no folder './no/such/folder'"),
        (SINGLE, {"model": ""}, "no folder ''"),
        (SINGLE, {"revision": "v9"}, "no revision 'v9'"),
        (SMALL | UNNEEDED, {}, "choose a model with safetensors"),
        (UNNEEDED, {}, "no config.json"),
    ],
)
def test_a_wrong_hub_model_is_refused_in_one_line(hub, files, settings, reason):
    hub.repositories[NAME].push(files)
    with pytest.raises(StartError, match=reason) as refusal:
        get(**settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        ({}, {}, "no config.json"),
        (SMALL, {}, "save the model's weights as safetensors"),
        (SINGLE, {"revision": "main"}, "leave out --revision"),
        (SINGLE | {"model.safetensors": SINGLE["model.safetensors"][:-1]}, {}, "cut short"),
        (SINGLE | {"model.safetensors": b"version https://git-lfs"}, {}, "not a safetensors file"),
        ({n: data for n, data in SHARDED.items() if n != "b.safetensors"}, {}, "b.safetensors is missing"),
        (SHARDED | {INDEX: b"[]"}, {}, "does not hold a JSON object"),
        (SHARDED | {INDEX: b'{"weight_map": {}}'}, {}, "not a safetensors index"),
        (SHARDED | {INDEX: b'{"weight_map": {"a": 1}}'}, {}, "puts 'a' in 1"),
        (SHARDED | {INDEX: b'{"weight_map": {"a": "../model/a.safetensors"}}'}, {}, "inside the checkpoint"),
        (SINGLE | {"config.json": b'{"a": 1,}'}, {}, r"config.json is not valid JSON \(.*line 1"),
    ],
)
def test_a_wrong_folder_is_refused(tmp_path, files, settings, reason):
    with pytest.raises(StartError, match=reason):
        get(write(tmp_path / "model", files), **settings)


def test_a_folders_identity_follows_its_weights_and_config_alone(tmp_path):
    def identity(name, files, **options):
        return get(write(tmp_path / name, files), **options).identity

    same = {identity("a", SINGLE), identity("b", SHARDED), identity("c", SINGLE, weights=False)}
    same.add(identity("saved on Windows", SINGLE | {"config.json": "{\r\n}".encode("utf-8-sig")}))
    assert len(same) == 1
    others = [
        identity("tuned", SINGLE | {"model.safetensors": save(TENSORS | {"b": TENSORS["b"] * 1.001})}),
        identity("swapped", SINGLE | {"model.safetensors": save({"a": TENSORS["b"], "b": TENSORS["a"]})}),
        identity("rope", SINGLE | {"config.json": b'{"rope_theta": 5}'}),
        identity("dummy", SINGLE, load_format="dummy"),
    ]
    assert len(same.union(others)) == 5
    assert identity("scheduler", SMALL, weights=False) == ""
