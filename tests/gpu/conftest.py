import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def slice_of_8b(tmp_path_factory):
    """Four layers of Llama-3.1-8B's shape, for --load-format dummy: the real tiles, at an eighth of the memory."""
    config = json.loads((Path(__file__).parents[2] / "benchmarks/shapes/llama-3.1-8b/config.json").read_text())
    folder = tmp_path_factory.mktemp("slice")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    return folder
