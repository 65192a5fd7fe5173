"""The decoder gives transformers' logits."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton.core.plan import Chunk, Draw, StepPlan
from baton.core.request import Sampling
from baton.models.weights import EMBEDDING, HEAD
from tests.support.checkpoints import FAMILIES, runner_for, write_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
CASES = {
    **{family: (family, {}) for family in FAMILIES},
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn with its factor left out": ("qwen2", {"rope_scaling": YARN | {"factor": None}}),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral with a window in one layer": (
        "mistral",
        {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16},
    ),
    "qwen2 with its window switched off": ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
}


def logprobs_at_every_position(runner, token_ids, chunk_size):
    """[tokens, vocabulary], through the runner's own sampling of logprobs."""
    rows, blocks = [], [7, 2, 9, 4, 0]
    everything = Sampling(logprobs=runner.spec.vocab_size)
    for start in range(0, len(token_ids), chunk_size):
        ids = token_ids[start : start + chunk_size]
        runner.forward(StepPlan([Chunk(start, ids, blocks, len(ids))]), 1)
        for token in runner.sample([Draw(row, everything, 0, 0) for row in range(len(ids))]).wait():
            rows.append([logprob for _, logprob in sorted(token.top)])
    return torch.tensor(rows)


def load_in_transformers(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return model


def assert_same_logprobs(folder, theirs, tolerance=2e-4, **settings):
    token_ids = torch.randint(300, (70,), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = theirs(token_ids[None]).logits[0].log_softmax(-1)
    ours = logprobs_at_every_position(runner_for(folder, **settings), token_ids.tolist(), chunk_size=23)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers(tmp_path, case, kernels):
    family, overrides = CASES[case]
    folder = write_checkpoint(tmp_path, family, **overrides)
    assert_same_logprobs(folder, load_in_transformers(folder), dtype="float32", kernels=kernels)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.02)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_half_precision_checkpoint_runs_in_its_own_type(tmp_path, family, dtype, tolerance):
    folder = write_checkpoint(tmp_path, family, torch_dtype=dtype)
    assert runner_for(folder).pool.dtype == getattr(torch, dtype)
    assert_same_logprobs(folder, load_in_transformers(folder), tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_and_a_config_as_transformers_saves_them(tmp_path, family):
    theirs = load_in_transformers(write_checkpoint(tmp_path / "single", family))
    theirs.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 3
    assert_same_logprobs(tmp_path / "sharded", theirs)


@pytest.mark.parametrize("names", [[HEAD], [HEAD, EMBEDDING]], ids=["as the head", "twice"])
def test_a_tied_table_under_other_names_and_an_old_exporters_buffers(tmp_path, names):
    theirs = load_in_transformers(write_checkpoint(tmp_path, "llama3"))
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    table = weights.pop(EMBEDDING)
    weights |= {name: table.clone() for name in names} | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    save_file(weights, tmp_path / "model.safetensors")
    assert_same_logprobs(tmp_path, theirs, dtype="float32")
