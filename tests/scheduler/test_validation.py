from dataclasses import replace
from math import inf, nan

import pytest

from baton.core.request import Sampling
from baton.errors import StartError
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.asked import Asked, AskedChat, AskedInput, AskedMessage, AskedSampling
from baton_scheduler.errors import InvalidRequest
from baton_scheduler.model import load_model
from baton_scheduler.validation import tokenize, validate
from tests.support.pieces import EOS, VOCAB_SIZE, write_model

FLOATS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def ask(**fields):
    def take(kind):
        return {name: fields.pop(name) for name in kind.__dataclass_fields__ if name in fields}

    if "messages" in fields:
        fields["chat"] = AskedChat(**take(AskedChat))
    return Asked(AskedInput(**take(AskedInput) or {"prompt": "hello"}), AskedSampling(**take(AskedSampling)), **fields)


def says(role="user", content="hello"):
    return AskedMessage(role, content)


def load(folder, load_format="safetensors", **settings):
    return load_model(ModelSettings(str(folder), load_format=load_format), SchedulerSettings(**settings))


REFUSALS = [
    *(({name: value}, f"sampling.{name}") for name in FLOATS for value in (nan, inf, -inf, -3.0, 101.0)),
    ({"top_k": -2}, "sampling.top_k"),
    ({"repetition_penalty": 0.0}, "sampling.repetition_penalty"),
    ({"seed": -1}, "sampling.seed"),
    ({"logit_bias": {VOCAB_SIZE: 1.0}}, "sampling.logit_bias"),
    ({"logit_bias": {5: nan}}, "sampling.logit_bias[5]"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"logprobs": -1}, "logprobs"),
    ({"logprobs": 21}, "logprobs"),
    ({"priority": 2**31}, "priority"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 4096}, "max_tokens"),
    ({"stop": ["a", ""]}, "stop[1]"),
    ({"stop": ["a" * 1025]}, "stop[0]"),
    ({"stop": ["\ud83d"]}, "stop[0]"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop_token_ids": [1, VOCAB_SIZE]}, "stop_token_ids"),
    ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
    ({"model": "pieces"}, "input"),
    ({"prompt": "a", "token_ids": [1]}, "input"),
    ({"prompt": "a\udc00"}, "prompt"),
    ({"prompt": "the " * 4096}, "prompt"),
    ({"token_ids": []}, "token_ids"),
    ({"token_ids": [1, -1]}, "token_ids"),
    ({"token_ids": [VOCAB_SIZE]}, "token_ids"),
    ({"token_ids": [1] * 4096}, "token_ids"),
    ({"messages": []}, "chat.messages"),
    ({"messages": [says()] * 8193}, "chat.messages"),
    ({"messages": [says(), says("user</s>")]}, "chat.messages[1].role"),
    ({"messages": [says(content="\ud83d")]}, "chat.messages[0].content"),
]


@pytest.mark.parametrize(("fields", "field"), REFUSALS, ids=[field for _, field in REFUSALS])
def test_a_refusal_names_the_field(pieces_model, fields, field):
    with pytest.raises(InvalidRequest) as refusal:
        validate(ask(**fields), pieces_model, None)
    assert refusal.value.field == field


@pytest.mark.parametrize("fields", [{"prompt": "a" * 30_000_000}, {"messages": [says(content="a" * 100_000)] * 300}])
def test_huge_text_is_refused_before_it_is_tokenised(pieces_model, fields):
    unusable = replace(pieces_model, encoder=object())
    with pytest.raises(InvalidRequest, match="characters or more, but at most 131072 are read"):
        validate(ask(**fields), unusable, None)


def test_tokenize_counts_a_prompt_that_is_too_long_to_continue(pieces_model):
    assert len(tokenize(AskedInput(prompt="the " * 5000), pieces_model)) > pieces_model.max_model_len


def test_extreme_options_become_ones_that_a_kernel_can_hold(pieces_model):
    sampling = validate(ask(temperature=1e-40, top_p=0, top_k=2**31, seed=2**64 - 1), pieces_model, None).sampling
    assert sampling == Sampling(temperature=0.0, top_p=1e-9, top_k=0, seed=2**64 - 1)


def test_a_request_must_fit_the_largest_worker(pieces_model):
    assert validate(ask(token_ids=[1] * 60, max_tokens=4), pieces_model, 64).max_tokens == 4
    assert validate(ask(token_ids=[1] * 60), pieces_model, 64).max_tokens == 4
    with pytest.raises(InvalidRequest, match=r"max_tokens is 5, but this prompt leaves room for 4 .*--kv-cache-tokens"):
        validate(ask(token_ids=[1] * 60, max_tokens=5), pieces_model, 64)
    with pytest.raises(InvalidRequest, match="token_ids has 64 tokens"):
        validate(ask(token_ids=[1] * 64), pieces_model, 64)


def test_the_operators_limits(pieces):
    model = load(pieces, max_input_tokens=4, max_output_tokens=8)
    assert validate(ask(token_ids=[1] * 4), model, None).max_tokens == 8
    with pytest.raises(InvalidRequest, match="--max-input-tokens allows 4"):
        validate(ask(token_ids=[1] * 5), model, None)
    with pytest.raises(InvalidRequest, match="--max-output-tokens allows 8"):
        validate(ask(token_ids=[1], max_tokens=9), model, None)


def test_unset_options_come_from_the_generation_config_and_zero_is_not_unset(tmp_path):
    generation = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1, "max_new_tokens": 77}
    model = load(write_model(tmp_path, generation=generation | {"min_p": None}))
    request = validate(ask(seed=0), model, None)
    assert request.sampling == Sampling(temperature=0.6, top_p=0.9, top_k=20, repetition_penalty=1.1)
    assert request.max_tokens == 77
    sampling = validate(ask(temperature=0.0, top_k=0), model, None).sampling
    assert (sampling.temperature, sampling.top_k) == (0, 0)


def test_defaults_without_a_generation_config(pieces_model):
    first, second = (validate(ask(), pieces_model, None) for _ in range(2))
    assert (replace(first.sampling, seed=0), first.max_tokens, first.n) == (Sampling(), 1024, 1)
    assert first.sampling.seed != second.sampling.seed


def test_a_config_that_turns_sampling_off_is_greedy(tmp_path):
    assert load(write_model(tmp_path, generation={"do_sample": False})).default_sampling.temperature == 0


def test_the_end_tokens_of_all_three_files_stop(tmp_path):
    model = load(write_model(tmp_path, eos_token_id=[7, 8], generation={"eos_token_id": 9}))
    assert validate(ask(stop_token_ids=[10]), model, None).stop_token_ids == {EOS, 7, 8, 9, 10}
    assert validate(ask(stop_token_ids=[10], ignore_eos=True), model, None).stop_token_ids == {10}


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    model = load(write_model(tmp_path, generation={"eos_token_id": [7.0, 9.0], "max_new_tokens": 2048.0, "top_k": 5.0}))
    request = validate(ask(), model, None)
    numbers = [*sorted(request.stop_token_ids), request.max_tokens, request.sampling.top_k]
    assert numbers == [EOS, 7, 9, 2048, 5]
    assert {type(number) for number in numbers} == {int}


@pytest.mark.parametrize("fields", [{"prompt": "a"}, {"messages": [says()]}, {"token_ids": [1], "stop": ["a"]}])
def test_text_needs_tokenizer_files(tmp_path, fields):
    model = load(write_model(tmp_path, tokenizer=False), "dummy")
    with pytest.raises(InvalidRequest, match="no tokenizer files"):
        validate(ask(**fields), model, None)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{", "tokenizer.json is not valid JSON .*line 1"),
        ("tokenizer.json", "{}", "tokenizer in .* cannot be loaded"),
        ("tokenizer_config.json", "{\n,", "tokenizer_config.json is not valid JSON .*line 2"),
        ("config.json", '\ufeff{"model_type": "llama"}', "/config.json has a byte order mark"),
        ("generation_config.json", "3", "generation_config.json does not hold a JSON object"),
        ("generation_config.json", '{"top_p": 2}', "generation_config.json, top_p is 2"),
        ("generation_config.json", '{"top_k": 2.5}', "top_k is 2.5, but must be a whole number"),
        ("generation_config.json", '{"temperature": "0.7"}', "temperature is '0.7', but must be a number"),
        ("generation_config.json", '{"do_sample": "false"}', "do_sample is 'false', but must be true or false"),
        ("generation_config.json", '{"max_new_tokens": "7"}', "max_new_tokens is '7', but must be a whole"),
        ("generation_config.json", '{"max_new_tokens": 0}', "max_new_tokens is 0, but must be at least 1"),
        ("generation_config.json", '{"eos_token_id": [2, "7"]}', r"eos_token_id is \[2, '7'\], but must be"),
        ("generation_config.json", '{"eos_token_id": true}', "eos_token_id is True, but must be"),
    ],
)
def test_a_broken_checkpoint_ends_the_start(tmp_path, file, text, cause):
    path = write_model(tmp_path) / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(StartError, match=cause):
        load(tmp_path)
