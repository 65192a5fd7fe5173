"""A checkpoint is data. Whatever it holds, none of it is run."""

import json
import pickle
from pathlib import Path

import pytest

from baton.errors import StartError
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.model import load_model
from baton_scheduler.text.template import Conversation
from tests.support.checkpoints import runner_for, write_checkpoint
from tests.support.pieces import write_model

HELLO = Conversation([{"role": "user", "content": "{{ 6 * 7 }}"}], [], {})


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def served(folder):
    return load_model(ModelSettings(str(folder)), SchedulerSettings())


def amend(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def mark(tmp_path):
    """What the checkpoint's code would make."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "shard.bin"])
def test_pickled_weights_are_refused_under_any_name(tmp_path, mark, name):
    folder = write_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(pickle.dumps(Touch(mark)))
    if name == "shard.bin":
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    with pytest.raises(StartError, match=r"safetensors|deserializing header"):
        runner_for(folder)


def test_a_models_own_code_is_never_imported(tmp_path, mark):
    folder = write_checkpoint(write_model(tmp_path / "model"), vocab_size=512)
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    amend(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    amend(folder / "config.json", trust_remote_code=True)
    amend(
        folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Slow", "own.Fast"]}, trust_remote_code=True
    )
    assert served(folder).encoder.encode_text("hello")
    assert runner_for(folder).block_count

    amend(folder / "tokenizer_config.json", tokenizer_class="Fast")  # which only its own code has
    try:
        served(folder)
    except StartError as refusal:
        assert "tokenizer" in str(refusal)  # noqa: PT017  # transformers may also fall back on tokenizer.json
    amend(folder / "config.json", model_type="own")
    for load in served, runner_for:
        with pytest.raises(StartError, match="own"):
            load(folder)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir(MARK) }}", "unsafe"),
        ("{{ raise_exception.__globals__.__builtins__.open(MARK, 'w') }}", "unsafe"),
        ("{{ ('{0.__init__.__globals__[os]}' | attr('format'))(cycler) }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include MARK %}", "no loader"),
        ("{% for _ in range(10**9) %}{% endfor %}", "Range too big"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ messages[0].content * 4 * 2**20 }}", "more text than any context holds"),
    ],
)
def test_a_chat_template_stays_in_its_sandbox(tmp_path, mark, template, reason):
    model = served(write_model(tmp_path / "model", template=template.replace("MARK", repr(str(mark)))))
    with pytest.raises(InvalidRequest, match=reason):
        model.encoder.template.render(HELLO)


def test_a_caller_cannot_bring_a_template(tmp_path):
    template = served(write_model(tmp_path)).encoder.template
    assert "{{ 6 * 7 }}" in template.render(HELLO)
    with pytest.raises(InvalidRequest, match="sets chat_template, which is not the caller's"):
        template.render(HELLO._replace(variables={"chat_template": "{{ 6 * 7 }}"}))


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}",
        "{% macro twice(n) %}{{ n and twice(n - 1) ~ twice(n - 1) }}{% endmacro %}{{ twice(60) }}",
    ],
)
def test_a_chat_template_that_never_ends_holds_up_neither_the_start_nor_a_thread(tmp_path, monkeypatch, template):
    monkeypatch.setattr("baton_scheduler.text.template.MAX_RENDER_S", 0.05)
    model = served(write_model(tmp_path, template=template))
    with pytest.raises(InvalidRequest, match=r"had not ended after 0\.05 s"):
        model.encoder.template.render(HELLO)
