"""The checkpoint that a run serves."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.models.source import fetch
from baton.settings import ModelSettings
from tests.support.checkpoints import write_checkpoint

HELP = "a hub model or a folder, in place of a small random checkpoint"


@contextmanager
def checkpoint(model: str | None) -> Iterator[Path]:
    """A folder, so that services need no way to the hub."""
    if model:
        yield fetch(ModelSettings(model), weights=True).folder
        return
    with tempfile.TemporaryDirectory(prefix="baton-model-") as folder:
        yield write_checkpoint(folder, tokenizer=True, max_position_embeddings=32_768)
