"""Finds a checkpoint's files, on the hub or in a folder."""

import errno
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from baton.errors import StartError
from baton.models.files import CONFIG, INDEX, SINGLE_FILE, digest, shard_names, weight_files
from baton.settings import ModelSettings

log = structlog.get_logger()

SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
HUB_TIMEOUT_S = 10


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None  # of a hub model
    # Equal for equal weights; part of a worker's fingerprint. A hub model is known by its commit and a folder by its
    # contents. Empty only for a folder that holds no weights, fetched without them.
    identity: str


def fetch(settings: ModelSettings, *, weights: bool) -> Checkpoint:
    """Downloads what is missing. Without `weights`, only the configs and the tokenizer."""
    dummy = settings.load_format == "dummy"
    folder = Path(settings.model).expanduser()
    commit = None
    if not (settings.model and os.path.isdir(folder)):
        folder = _from_hub(settings.model, settings.revision or "main", weights=weights and not dummy)
        commit = folder.name
    elif settings.revision is not None:
        raise StartError(f"{folder} is a folder, which has no revisions; leave out --revision.")
    if not (folder / CONFIG).is_file():
        raise StartError(f"{settings.model} has no {CONFIG}; give --model a checkpoint in the Hugging Face format.")
    if dummy:
        return Checkpoint(folder, commit, f"dummy-{digest(folder, [])}")
    try:
        return Checkpoint(folder, commit, commit or digest(folder, weight_files(folder)))
    except StartError:
        if weights:
            raise
        return Checkpoint(folder, None, "")


def _from_hub(name: str, revision: str, *, weights: bool) -> Path:
    """The snapshot's folder, which is named after its commit."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise StartError(f"There is no folder {name!r}; give --model a checkpoint's folder or a name on the hub.")
    try:
        return _download(name, revision, weights=weights)
    except StartError:
        raise
    except Exception as error:  # the hub's client passes on those of its HTTP library, which differs by version
        folder = _cached(name, revision, weights=weights)
        if folder is None:
            raise StartError(_explain(error, name, revision)) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("using the cached model, as the hub did not serve it", model=name, error=type(error).__name__)
        return folder


def _download(name: str, revision: str, *, weights: bool) -> Path:
    info = HfApi().model_info(name, revision=revision, timeout=HUB_TIMEOUT_S)
    listed = {file.rfilename for file in info.siblings or []}

    def download(file: str) -> Path:
        # By commit, so that a branch that moves meanwhile cannot mix two versions.
        return Path(hf_hub_download(name, file, revision=info.sha))

    if CONFIG not in listed:
        raise StartError(f"{name} has no {CONFIG}; give --model a checkpoint in the Hugging Face format.")
    if weights and not listed & {INDEX, SINGLE_FILE}:
        raise StartError(f"{name} has no {SINGLE_FILE} or {INDEX}; choose a model with safetensors weights.")
    folder = download(CONFIG).parent
    for file in sorted(listed.intersection(SMALL_FILES)):
        download(file)
    if weights:
        for file in [SINGLE_FILE] if SINGLE_FILE in listed else shard_names(download(INDEX)):
            if not (folder / file).is_file():
                # The hub's client locks each file: of workers that share a cache, one downloads and the rest wait.
                log.info("downloading weights, or waiting for the worker that does", model=name, file=file)
            download(file)
    _remember(revision, folder)
    return folder


def _remember(revision: str, snapshot: Path) -> None:
    """Notes in the hub's cache where a branch or tag points, which a download by commit does not."""
    ref = snapshot.parent.parent / "refs" / revision
    with suppress(OSError):  # the cache may be read-only
        if revision != snapshot.name and not (ref.is_file() and ref.read_text() == snapshot.name):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}")  # containers share the cache, and process ids
            draft.write_text(snapshot.name)
            draft.replace(ref)


def _cached(name: str, revision: str, *, weights: bool) -> Path | None:
    try:
        config = try_to_load_from_cache(name, CONFIG, revision=revision)
        if not isinstance(config, str):
            return None
        if weights:
            weight_files(Path(config).parent)
    except (StartError, errors.HFValidationError):
        return None
    return Path(config).parent


def _explain(error: Exception, name: str, revision: str) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated; accept its terms at https://huggingface.co/{name} and set HF_TOKEN to a token of "
                "that account."
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}; give --revision one of its branches, tags or commits."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name} is neither a folder nor a model on the hub; check --model, or set HF_TOKEN if it is private."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{name} at {revision!r} is not fully cached and offline mode is on; unset HF_HUB_OFFLINE or give "
                "--model a folder."
            )
        case errors.HfHubHTTPError() if error.response.status_code < 500:
            return (
                f"The hub refused {name} at {revision!r} with status {error.response.status_code}; check --model, "
                "--revision and HF_TOKEN."
            )
        case OSError(errno=int(), filename=str()) | OSError(errno=errno.ENOSPC):
            return f"{name} cannot be stored ({error.strerror}); point HF_HOME at a writable disk with room for it."
    return (
        f"{name} is not cached and the hub cannot be reached ({type(error).__name__}); check the network or give "
        "--model a folder."
    )
