"""What a --config file means, and what is said of a wrong one."""

import os
import shutil
from pathlib import Path

import pytest

from baton.errors import StartError
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.config.reloading import ConfigSource
from tests.support.pieces import write_model

SAMPLE = Path(__file__).parent / "samples/config-v1.yaml"
TENANT = "version: 1\ntenants:\n  a:\n    key_files: [a.key]\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "small", tokenizer=False)
    Path("a.key").write_text("a-secret\n")

    def read(content=None, **flags):
        if content is not None:
            Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        settings = SchedulerSettings(**{"config": "c.yaml"} | flags)
        return ConfigSource(ModelSettings("small", load_format="dummy"), settings).read()

    return read


def test_the_sample_of_version_1(read, tmp_path):
    write_model(tmp_path / "models/small-v2", tokenizer=False, hidden_size=128)
    write_model(tmp_path / "models/large", tokenizer=False, vocab_size=1024)
    (tmp_path / "etc/keys").mkdir(parents=True)
    (tmp_path / "etc/keys/search").write_bytes(b"\xef\xbb\xbf# until March\r\n old \r\rnew")
    (tmp_path / "etc/keys/batch").write_text("third\n")
    tenants, models = read(config=str(shutil.copy(SAMPLE, tmp_path / "etc")), api_key=["fourth"], max_input_tokens=99)

    assert {name: entry.keys for name, entry in tenants.items()} == {
        "key-1": ["fourth"],
        "search": ["old", "new"],
        "batch": ["third"],
    }
    fields = ("weight", "requests_per_minute", "tokens_per_minute", "highest_priority", "max_output_tokens")
    assert [[getattr(t.terms, name) for name in (*fields, "excess_max_tokens")] for t in tenants.values()] == [
        [1, 600, None, None, None, "cut"],
        [3, None, None, -10, None, "cut"],
        [1, 600, 200_000, 0, 1024, "refuse"],
    ]
    assert "fourth" not in repr(tenants)
    small, large = models["small"], models["large"]
    assert {name: (each.name, each.source, each.max_input_tokens) for name, each in small.pools.items()} == {
        **dict.fromkeys(("default", "offline", "long"), ("small", "small", 99)),
        "canary": ("small", "models/small-v2", 99),
    }
    assert [(rule.weights, rule.tenants, rule.prompt_tokens.start, rule.fall_back) for rule in small.rules] == [
        ({"offline": 1}, {"batch"}, 0, False),
        ({"long": 1}, None, 2000, True),
        ({"default": 95, "canary": 5}, None, 0, True),
    ]
    served, [rule] = large.pools["essays"], large.rules
    assert (served.vocab_size, served.max_model_len, served.max_input_tokens) == (1024, 2048, 1024)
    assert (served.max_output_tokens, rule.prompt_tokens, rule.output_tokens) == (512, range(101), range(256, 513))


def test_the_manual_shows_the_sample():
    assert SAMPLE.read_text() in (Path(__file__).parents[2] / "docs/tenants.md").read_text()


def test_scalars_are_read_as_their_keys_need(read):
    config = read("version: 1\ntenants:\n  no: {key_files: [a.key], tokens_per_minute: 1e6}\npools: {007: }")
    assert config.tenants["no"].terms.tokens_per_minute == 1_000_000
    assert list(config.models["small"].pools) == ["default", "007"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "c.yaml: the file cannot be read (No such file"),
        ("# nothing yet\n", "c.yaml: the file is empty"),
        (b"\xff\xfev\0", "c.yaml: the file is not UTF-8"),
        ("- 1", "c.yaml: the file must be a mapping"),
        ("pools: {}", "c.yaml: version must be 1"),
        ("novel: 1\nversion: 2", "c.yaml:2: version must be 1"),
        ("version: 1\n\0", "c.yaml:2: the file has a control character"),
        ("version: 1\npools: {a: ", "c.yaml:2: the file is not valid YAML"),
        ("version: 1\npools:\n\ta:", "note that line 3 has a tab"),
        ("version: 1\n---\nversion: 1", "c.yaml:2: the file is not valid YAML: expected a single document"),
        pytest.param("version: 1\npools: " + "[" * 600, "nested too deeply", id="deep"),
        ("version: 1\npools: &p {a: *p}", "c.yaml:2: pools.a is an alias"),
        ("version: 1\n[a]: b", "has a key that is not text"),
        (
            TENANT + "    wieght: 2",
            "c.yaml:5: tenants.a.wieght is not a key that Baton knows here; did you mean weight",
        ),
        (TENANT + "    weight: 2\n    weight: 3", "c.yaml:6: tenants.a.weight is given twice, first on line 5"),
        (TENANT + "    weight: 0", "c.yaml:5: tenants.a.weight must be at least 0.001"),
        (TENANT + "    weight: nan", "tenants.a.weight must be a finite number"),
        (TENANT + "    tokens_per_minute:", "c.yaml:5: tenants.a.tokens_per_minute has no value"),
        (TENANT + "    max_output_tokens: 1.5", "tenants.a.max_output_tokens must be a whole number"),
        (TENANT + "    excess_max_tokens: trim", "tenants.a.excess_max_tokens must be 'refuse' or 'cut'"),
        (TENANT + "    keys: [a-secret]", "c.yaml:5: tenants.a.keys is not a key"),
        (TENANT + "  b: {weight: 1}", "c.yaml:5: tenants.b.key_files is required"),
        (TENANT + "  b: {key_files: a-secret}", "tenants.b.key_files must be a list"),
        (TENANT + "  b: {key_files: [a-secret]}", "c.yaml:5: tenants.b.key_files[0] must name a file of keys"),
        (TENANT + "  b: {key_files: [a.key]}", "tenants.b.key_files[0] has on its line 1 a key of the tenant a"),
        (TENANT + "  b: {key_files: [c.yaml]}", "tenants.b.key_files[0] has on its line 1 no key"),
        (TENANT + "  key-1: {key_files: [a.key]}", "tenants.key-1 is a name that Baton gives"),
        (TENANT + '  "b\\nc": {key_files: [a.key]}', "tenants['b\\nc'] must be a name"),
        (TENANT + "rules:\n- pools: {b: 1}", "c.yaml:6: rules[0].pools.b is no pool of this model, which has default"),
        (TENANT + "rules:\n- pools: {default: 0}", "rules[0].pools must give a pool a weight"),
        (TENANT + "rules:\n- {tenants: [b], pools: {default: 1}}", "rules[0].tenants[0] names no tenant"),
        (
            TENANT + "rules:\n- {min_prompt_tokens: 9, max_prompt_tokens: 8, pools: {default: 1}}",
            "rules[0].min_prompt_tokens is above max_prompt_tokens",
        ),
        (TENANT + "pools: {default: {revision: b}}", "pools.default runs the model itself"),
        (TENANT + "pools: {b: {model: /no/such}}", "c.yaml:5: pools.b cannot be loaded: There is no folder"),
        (TENANT + "models: {small: {model: small}}", "models.small is the name of --model"),
        (TENANT + "models: {b: {model: small, load_format: dummy}}", "models.b runs the same checkpoint as small"),
    ],
)
def test_a_wrong_file_is_refused_by_line_and_key(read, content, message):
    with pytest.raises(StartError) as refusal:
        read(content)
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_an_empty_key_file_a_pipe_and_a_key_with_a_space_are_refused(read):
    Path("a.key").write_text("\n")
    with pytest.raises(StartError, match="holds no key"):
        read(TENANT)
    os.mkfifo("pipe")
    with pytest.raises(StartError, match="not a plain file"):
        read(config="pipe")
    for key in "a b", "":
        with pytest.raises(StartError, match="Each --api-key must be"):
            read(config=None, api_key=[key])
