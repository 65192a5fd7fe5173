"""The shape of a decoder, in the terms that all supported families share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, itself included; None is all
    max_positions: int
    norm_eps: float
    rope: Mapping[str, Any]  # transformers' `rope_parameters`
    dtype: str  # the checkpoint's: bfloat16, float16 or float32
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)
