import os
from pathlib import Path

import pytest

os.environ.setdefault("UCX_NET_DEVICES", "lo")


def pytest_configure(config):
    # Triton reads this as it is imported. Only `make test-gpu` runs its kernels compiled.
    if config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"), tokenizer=True)
