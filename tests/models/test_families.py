"""The decoder gives transformers' logits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton.core.plan import Chunk, Draw, StepPlan
from baton.core.request import Sampling
from tests.support.checkpoints import FAMILIES, runner_for, write_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
CASES = {
    **{family: (family, {}) for family in FAMILIES},
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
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


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers(tmp_path, case, kernels):
    family, overrides = CASES[case]
    folder = write_checkpoint(tmp_path, family, **overrides)
    theirs, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    token_ids = torch.randint(300, (70,), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = theirs(token_ids[None]).logits[0].log_softmax(-1)

    runner = runner_for(folder, dtype="float32", kernels=kernels)
    ours = logprobs_at_every_position(runner, token_ids.tolist(), chunk_size=23)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
