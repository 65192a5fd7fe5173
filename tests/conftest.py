import os

import pytest

os.environ.setdefault("UCX_NET_DEVICES", "lo")

SHARED_CLUSTERS = {"split", "colocated", "tcp", "apart", "real"}  # fixtures of tests/e2e, each many seconds to start


def pytest_configure(config):
    # Triton reads this as it is imported. Only `make test-gpu` runs its kernels compiled.
    if config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, keeps in one process each file, and all the tests that share a cluster."""
    for item in items:
        shares_a_cluster = item.path.parent.name == "e2e" and SHARED_CLUSTERS.intersection(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("clusters" if shares_a_cluster else item.path.stem))


@pytest.fixture(scope="session")
def smollm():
    from baton.models.source import fetch
    from baton.settings import ModelSettings

    return fetch(ModelSettings(model="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=True).folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"), tokenizer=True)
