"""The files in a checkpoint's folder, and a cheap name for what they hold."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from baton.errors import StartError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SAMPLE_BYTES = 4096
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Others, such as consolidated.safetensors, repeat them."""
    if (folder / INDEX).is_file():
        files = [folder / name for name in shard_names(folder / INDEX)]
        for file in files:
            if not file.is_file():
                raise StartError(f"{file} is missing, though {INDEX} lists it; copy the whole checkpoint.")
        return files
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    raise StartError(f"{folder} has no {SINGLE_FILE} or {INDEX}; save the model's weights as safetensors.")


def shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(f"{index} is not a safetensors index; copy the checkpoint again.") from error


def digest(folder: Path, files: Sequence[Path]) -> str:
    """Hashes the config, and each tensor's name, type, shape and three samples, however the tensors are sharded.

    Reading all the weights would take minutes. Training or merging changes a tensor throughout, so samples show it.
    """
    try:
        total = hashlib.sha256((folder / CONFIG).read_bytes())
    except OSError as error:
        raise StartError(f"{folder / CONFIG} cannot be read ({error.strerror}); check its permissions.") from error
    tensors: dict[str, bytes] = {}
    for file in files:
        try:
            tensors |= _tensor_digests(file)
        except OSError as error:
            raise StartError(f"{file} cannot be read ({error.strerror}); check its permissions.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StartError(f"{file} is cut short or is not a safetensors file; copy it again.") from error
    for name in sorted(tensors):
        total.update(tensors[name])
    return total.hexdigest()[:40]


def _tensor_digests(path: Path) -> dict[str, bytes]:
    digests = {}
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ValueError("no header")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            size = min(SAMPLE_BYTES, end - start)
            hasher = hashlib.sha256(json.dumps([name, tensor["dtype"], tensor["shape"]]).encode())
            for offset in (start, start + (end - start - size) // 2, end - size):
                sample = os.pread(file.fileno(), size, offset)
                if len(sample) < size:
                    raise ValueError("cut short")
                hasher.update(sample)
            digests[name] = hasher.digest()
    return digests
