import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("library", "pattern"),
    [("grpcio", r"GRPC_GENERATED_VERSION = '(.+)'"), ("protobuf", r"# Protobuf Python Version: (.+)")],
)
def test_the_package_asks_for_the_runtime_that_its_stubs_need(library, pattern):
    stubs = [path for folder in ("src", "clients") for path in (ROOT / folder).rglob("*_pb2*.py")]
    (version,) = {version for path in stubs for version in re.findall(pattern, path.read_text())}
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"{library}>={version}" in dependencies
