"""Brings a checkpoint's weights to the device, one tensor at a time, and builds the decoder from them."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import StartError
from baton.kernels.interface import HeadNorms, Kernels, Packed, Rope
from baton.models.decoder import Decoder, Layer
from baton.models.files import weight_files
from baton.models.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]
Weights = Callable[[str], Tensor]  # from a name to that tensor, on the device and in the model's dtype

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def weight_shapes(spec: ModelSpec) -> Shapes:
    """Every tensor that a checkpoint of this spec holds."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.query_heads * spec.head_size, spec.kv_heads * spec.head_size
    layer: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, rows, columns, biased in (
        ("self_attn.q_proj", queries, hidden, spec.qkv_bias),
        ("self_attn.k_proj", keys, hidden, spec.qkv_bias),
        ("self_attn.v_proj", keys, hidden, spec.qkv_bias),
        ("self_attn.o_proj", hidden, queries, spec.output_bias),
        ("mlp.gate_proj", inner, hidden, spec.mlp_bias),
        ("mlp.up_proj", inner, hidden, spec.mlp_bias),
        ("mlp.down_proj", hidden, inner, spec.mlp_bias),
    ):
        layer[f"{name}.weight"] = (rows, columns)
        if biased:
            layer[f"{name}.bias"] = (rows,)
    if spec.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (spec.head_size,)

    shapes: Shapes = {EMBEDDING: (spec.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not spec.tied_embeddings:
        shapes[HEAD] = (spec.vocab_size, hidden)
    return shapes | {f"model.layers.{i}.{name}": shape for i in range(spec.layers) for name, shape in layer.items()}


def weight_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return sum(map(math.prod, weight_shapes(spec).values())) * dtype.itemsize


def build_decoder(spec: ModelSpec, weights: Weights, kernels: Kernels[Packed], rope: Rope) -> Decoder[Packed]:
    shapes = weight_shapes(spec)

    def stacked(names: list[str]) -> Tensor:
        return torch.cat([weights(name) for name in names]) if len(names) > 1 else weights(names[0])

    def matrix(*names: str) -> Packed:
        bias = stacked([f"{name}.bias" for name in names]) if f"{names[0]}.bias" in shapes else None
        return kernels.pack(stacked([f"{name}.weight" for name in names]), bias)

    def layer(index: int) -> Layer[Packed]:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        head_norms = None
        if spec.qk_norm:
            query, key = weights(f"{attention}.q_norm.weight"), weights(f"{attention}.k_norm.weight")
            head_norms = HeadNorms(query, key, spec.norm_eps)
        return Layer(
            attention_norm=weights(f"{prefix}.input_layernorm.weight"),
            qkv=matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            head_norms=head_norms,
            window=spec.windows[index],
            output=matrix(f"{attention}.o_proj"),
            mlp_norm=weights(f"{prefix}.post_attention_layernorm.weight"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=matrix(f"{mlp}.down_proj"),
        )

    embedding = matrix("model.embed_tokens")
    head = embedding if spec.tied_embeddings else matrix("lm_head")
    layers = [layer(index) for index in range(spec.layers)]
    return Decoder(kernels, embedding, layers, weights("model.norm.weight"), head, rope, spec.norm_eps)


def dummy_weights(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Weights:
    """Random weights that keep activations near 1, and are the same in every worker."""
    shapes = weight_shapes(spec)

    def make(name: str) -> Tensor:
        tensor = torch.empty(shapes[name], dtype=dtype, device=device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)

    return make


def stored_weights(folder: Path, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Weights:
    """Checks every name and shape before the first byte of a weight is read."""
    expected = weight_shapes(spec)
    files = _locate_tensors(folder, expected | {HEAD: expected[EMBEDDING]})
    # An exporter may store a tied table under either name, or under both.
    aliases = {EMBEDDING: HEAD} if spec.tied_embeddings and HEAD in files and EMBEDDING not in files else {}
    if missing := expected.keys() - files.keys() - aliases.keys():
        raise StartError(f"The checkpoint lacks {min(missing)} ({len(missing)} missing in all); download it again.")

    def read(name: str) -> Tensor:
        name = aliases.get(name, name)
        # Mapping the file anew for each tensor keeps the pages already read out of the process's memory.
        with safe_open(files[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor.to(device, dtype, copy=True)

    if spec.tied_embeddings and {EMBEDDING, HEAD} <= files.keys() and not torch.equal(read(EMBEDDING), read(HEAD)):
        raise StartError(
            f"The checkpoint's {HEAD} differs from {EMBEDDING}, though its config ties them; "
            "set tie_word_embeddings to false in config.json."
        )
    return read


def _locate_tensors(folder: Path, allowed: Shapes) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in weight_files(folder):
        for name, (shape, stored_type) in _list_tensors(path).items():
            if name.endswith("rotary_emb.inv_freq"):
                continue  # it follows from the config, but older exporters store it all the same
            if name not in allowed:
                raise StartError(f"{path.name} holds {name}, for which the config has no place; use a matching pair.")
            if name in files:
                raise StartError(f"Both {files[name].name} and {path.name} hold {name}; download the checkpoint again.")
            if stored_type not in ("BF16", "F16", "F32"):
                raise StartError(f"{name} is stored as {stored_type}; use a checkpoint in bf16, fp16 or fp32.")
            if shape != allowed[name]:
                raise StartError(f"{name} is {shape}, but the config needs {allowed[name]}; use a matching pair.")
            files[name] = path
    return files


def _list_tensors(path: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    try:
        with safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (OSError, SafetensorError) as error:
        raise StartError(f"{path} cannot be read ({error}); download it again.") from error
