"""What the decoder would get wrong ends the start with one sentence that names it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import StartError
from baton.models.config import read_spec
from baton.models.files import INDEX, SINGLE_FILE
from baton.models.weights import EMBEDDING, HEAD
from tests.support.checkpoints import LLAMA3_ROPE, runner_for, write_checkpoint, write_config

NORM = "model.norm.weight"


def assert_refused(folder, reason, **settings):
    with pytest.raises(StartError, match=reason) as refusal:
        runner_for(folder, **settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("llama", {"model_type": "gemma2"}, "model type is 'gemma2'.*llama, mistral, qwen2, qwen3"),
        ("llama", {"model_type": None}, "model type is None"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "'LlamaForSequenceClassification'"),
        ("llama", {"architectures": 5}, "architecture is 5"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised with 'awq'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type is 'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "RoPE type is 'spiral'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "gelu"}, "activation is 'gelu'"),
        ("llama", {"torch_dtype": "float64"}, "dtype is 'float64'"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer type is 'linear_attention'"),
        ("llama", {"num_key_value_heads": 3}, "4 query and 3 KV heads"),
        ("llama", {"head_dim": 24}, "heads of size 24"),
        ("llama", {"head_dim": -16}, "heads of size -16"),
        ("llama", {"hidden_size": "64"}, "not a valid llama config.*hidden_size"),
        ("qwen3", {"num_attention_heads": 0}, "num_attention_heads must be a positive number, not 0"),
        ("llama", {"max_position_embeddings": -1}, "max_position_embeddings must be a positive"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive"),
        ("llama", {"rope_theta": "1e4"}, "rope_theta must be a positive number, not '1e4'"),
        ("llama3", {"rope_scaling": LLAMA3_ROPE | {"factor": 0}}, "factor must be a positive"),
        ("llama3", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ("mistral", {"sliding_window": -1}, "sliding_window must be a positive"),
        ("mistral", {"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_a_config(tmp_path, family, fields, reason):
    assert_refused(write_config(tmp_path, family, **fields), reason)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)}, "holds .*q_norm.weight, for which"),
        ("llama", {"model.layers.2.input_layernorm.weight": torch.ones(64)}, "holds model.layers.2"),
        ("llama", {NORM: None}, f"lacks {NORM}"),
        ("llama", {HEAD: None}, f"lacks {HEAD}"),
        ("llama", {EMBEDDING: None}, f"lacks {EMBEDDING}"),
        ("llama", {NORM: torch.ones(65)}, rf"{NORM} is \(65,\), but the config needs \(64,\)"),
        ("llama", {NORM: torch.ones(64, dtype=torch.int8)}, "stored as I8"),
        ("llama3", {HEAD: torch.ones(300, 64)}, "set tie_word_embeddings to false"),
    ],
)
def test_weights(tmp_path, family, changes, reason):
    weights = load_file(write_checkpoint(tmp_path, family) / SINGLE_FILE) | changes
    save_file({name: tensor.clone() for name, tensor in weights.items() if tensor is not None}, tmp_path / SINGLE_FILE)
    assert_refused(tmp_path, reason)


def test_a_weight_in_two_shards(tmp_path):
    (write_checkpoint(tmp_path) / SINGLE_FILE).rename(tmp_path / "a.safetensors")
    save_file({NORM: torch.ones(64)}, tmp_path / "b.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {HEAD: "a.safetensors", NORM: "b.safetensors"}}))
    assert_refused(tmp_path, f"Both a.safetensors and b.safetensors hold {NORM}")


def test_a_context_longer_than_the_models(tmp_path):
    assert_refused(write_config(tmp_path), "--max-model-len is 4097, but the model has only 4096", max_model_len=4097)


def test_too_little_memory_before_any_is_taken(tmp_path):
    assert_refused(write_checkpoint(tmp_path), "lower --kv-cache-tokens", kv_cache_tokens=2**45)
    assert_refused(write_config(tmp_path, vocab_size=2**45), "The weights need .* use a smaller model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_not_refused(tmp_path, encoding):
    expected, path = read_spec(write_config(tmp_path)), tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert read_spec(tmp_path) == expected
