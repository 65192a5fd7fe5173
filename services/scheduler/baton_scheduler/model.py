"""What the scheduler needs to know of the model: its limits, defaults, end tokens and tokenizer."""

import hashlib
import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.errors import StartError
from baton.models.files import CONFIG, read_json
from baton.models.source import fetch
from baton.settings import ModelSettings, SchedulerSettings
from baton_scheduler.generation import Generation, read_generation
from baton_scheduler.text.dialects import MARKERS
from baton_scheduler.text.output import TokenBytes
from baton_scheduler.text.prompts import PromptEncoder
from baton_scheduler.validation import ServedModel

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEXT_FILES = ("tokenizer*", "chat_template*", "*chat_templates/*", "*_tokens*.json", "vocab.json", "merges.txt")
_READ_WITH_THE_TOKENIZER = (
    *(CONFIG, "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "tokenizer.json", "vocab.json"),
)


def forgo_torch() -> None:
    """For a process that runs only the scheduler, before it imports transformers. Torch cannot be imported after it.

    transformers imports torch wherever it is installed, which would triple the scheduler's start time and memory.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def load_model(settings: ModelSettings, scheduler: SchedulerSettings) -> ServedModel:
    """Fetches and reads everything but the weights. Raises StartError."""
    from baton.models.config import context_limit, read_spec  # imports transformers: see `forgo_torch`

    checkpoint = fetch(settings, weights=False)
    spec = read_spec(checkpoint.folder)
    max_model_len = context_limit(spec, settings.max_model_len)
    generation = read_generation(checkpoint.folder, spec.vocab_size)
    tokenizer = _load_tokenizer(checkpoint.folder, settings)

    end_tokens = {*generation.end_token_ids, getattr(tokenizer, "eos_token_id", None)}
    end_token_ids = frozenset(id for id in end_tokens if id is not None and 0 <= id < spec.vocab_size)

    added = {} if tokenizer is None else tokenizer.backend_tokenizer.get_added_tokens_decoder()
    marker_ids = {token.content: id for id, token in added.items() if token.content in MARKERS and id < spec.vocab_size}
    token_bytes: dict[int, bytes] = defaultdict(bytes) if tokenizer is None else TokenBytes(tokenizer.backend_tokenizer)
    token_bytes.update({id: marker.encode() for marker, id in marker_ids.items()})
    grammar_ids = range(spec.vocab_size if tokenizer is not None and end_token_ids else 0)

    text_identity = _text_identity(checkpoint.folder, spec.vocab_size, generation)
    identities = hashlib.sha256(ascii((checkpoint.identity or settings.model, text_identity)).encode())

    return ServedModel(
        name=scheduler.served_model_name or settings.model,
        source=settings.model,
        identity=checkpoint.identity,
        text_identity=text_identity,
        system_fingerprint=f"fp_{identities.hexdigest()[:16]}",
        vocab_size=spec.vocab_size,
        max_model_len=max_model_len,
        max_input_tokens=min(scheduler.max_input_tokens or max_model_len, max_model_len - 1),
        max_output_tokens=scheduler.max_output_tokens,
        default_max_tokens=generation.max_tokens,
        default_sampling=generation.sampling,
        end_token_ids=end_token_ids,
        encoder=None if tokenizer is None else PromptEncoder(tokenizer),
        token_bytes=token_bytes,
        vocabulary=[b"" if id in end_token_ids else token_bytes[id] for id in grammar_ids],
        marker_ids=marker_ids,
        control_names={id: token.content.encode() for id, token in added.items()},
    )


def _text_identity(folder: Path, vocab_size: int, generation: Generation) -> str:
    sampling = replace(generation.sampling, seed=0)  # each request draws its own
    defaults = (vocab_size, sampling, generation.max_tokens, sorted(generation.end_token_ids))
    digest = hashlib.sha256(repr(defaults).encode())
    for path in sorted({path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()}):
        with suppress(OSError):  # the tokenizer has been loaded without it
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _load_tokenizer(folder: Path, settings: ModelSettings) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        if settings.load_format == "dummy":
            return None
        raise StartError(f"{settings.model} has no tokenizer.json; give --model a checkpoint with its tokenizer.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # `tokenizers` raises nothing more specific
        _blame_a_file(folder)
        cause = " ".join(str(error).split())[:200]
        raise StartError(
            f"The tokenizer in {folder} cannot be loaded ({cause}); check tokenizer.json and tokenizer_config.json."
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartError(f"{type(tokenizer).__name__} is not supported; give --model a checkpoint with tokenizer.json.")
    return tokenizer


def _blame_a_file(folder: Path) -> None:
    """transformers does not say which file it could not parse."""
    for path in filter(Path.exists, (folder / name for name in _READ_WITH_THE_TOKENIZER)):
        read_json(path)
        if json.detect_encoding(path.read_bytes()) != "utf-8":
            raise StartError(f"{path} has a byte order mark or is not UTF-8; save it as plain UTF-8.")
