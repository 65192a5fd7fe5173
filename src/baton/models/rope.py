"""The table of rotations that encodes positions."""

import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.kernels.interface import Rope
from baton.models.spec import ModelSpec


def rope_table(spec: ModelSpec, positions: int, device: torch.device) -> Rope:
    """Computed on the CPU in float32, as in training, and so the same on every device."""
    if spec.rope["rope_type"] == "default":
        exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
        frequencies, scale = 1.0 / spec.rope["rope_theta"] ** exponents, 1.0
    else:
        config = LlamaConfig(
            head_dim=spec.head_size, max_position_embeddings=spec.max_positions, rope_parameters=dict(spec.rope)
        )
        frequencies, scale = ROPE_INIT_FUNCTIONS[spec.rope["rope_type"]](config, torch.device("cpu"))
    angles = torch.arange(positions, dtype=torch.float32).outer(frequencies)
    return Rope((angles.cos() * scale).to(device), (angles.sin() * scale).to(device))
