"""The decoder of every supported family, written once against the kernel interface."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from baton.kernels.interface import Activation, Batch, HeadNorms, Kernels, Packed, Remembering, Rope


@dataclass(frozen=True)
class Layer(Generic[Packed]):
    attention_norm: Tensor
    qkv: Packed
    head_norms: HeadNorms | None
    window: int | None
    output: Packed
    mlp_norm: Tensor
    gate_up: Packed
    down: Packed


@dataclass(frozen=True)
class Decoder(Generic[Packed]):
    kernels: Kernels[Packed]
    embedding: Packed
    layers: list[Layer[Packed]]
    final_norm: Tensor
    head: Packed
    rope: Rope
    norm_eps: float

    def forward(self, batch: Batch, pool: Tensor) -> Activation:
        """Stores the batch's KV in the pool and returns the final hidden states, [tokens, hidden]."""
        if isinstance(self.kernels, Remembering):
            return self.kernels.remember(self._forward, batch, pool)
        return self._forward(batch, pool)

    def _forward(self, batch: Batch, pool: Tensor) -> Activation:
        k = self.kernels
        residual = k.embed(self.embedding, batch.token_ids)  # [tokens, hidden]
        update = None
        for index, layer in enumerate(self.layers):
            x = k.add_norm(residual, update, layer.attention_norm, self.norm_eps)
            queries = k.rope_store(k.linear(x, layer.qkv), batch, pool, index, self.rope, layer.head_norms)
            update = k.linear(k.attend(queries, batch, pool, index, layer.window), layer.output)

            x = k.add_norm(residual, update, layer.mlp_norm, self.norm_eps)
            update = k.linear(k.silu_multiply(k.linear(x, layer.gate_up)), layer.down)
        return k.add_norm(residual, update, self.final_norm, self.norm_eps)

    def logits(self, hidden: Activation, rows: Tensor) -> Tensor:
        """[rows, vocabulary] float32."""
        return self.kernels.logits(hidden, rows, self.head)
