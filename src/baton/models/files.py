"""The files in a checkpoint's folder, and a cheap name for what they hold."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.errors import StartError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SAMPLE_BYTES = 4096
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, in any of JSON's encodings, with or without a byte order mark."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise StartError(f"{path} cannot be read ({error.strerror}); check the file and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON ({error}); correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise StartError(f"{path} does not hold a JSON object; correct it or download it again.")
    return fields


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Others, such as consolidated.safetensors, repeat them."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise StartError(f"{folder} has no {SINGLE_FILE} or {INDEX}; save the model's weights as safetensors.")
    files = [folder / name for name in shard_names(folder / INDEX)]
    for file in files:
        if not file.is_file():
            raise StartError(f"{file} is missing, though {INDEX} lists it; copy the whole checkpoint.")
    return files


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict)):
        raise StartError(f"{index} has no weight_map, so it is not a safetensors index; copy the checkpoint again.")
    for tensor, name in weight_map.items():
        if not (isinstance(name, str) and name.isprintable()) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartError(f"{index} puts {tensor!r} in {name!r}; it must name a file inside the checkpoint.")
    return sorted(set(weight_map.values()))


def digest(folder: Path, files: Sequence[Path]) -> str:
    """Hashes the config's values, and each tensor's name, type, shape and three samples, however they are sharded.

    Reading all the weights would take minutes. Training or merging changes a tensor throughout, so samples show it.
    """
    total = hashlib.sha256(json.dumps(read_json(folder / CONFIG), sort_keys=True).encode())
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
