"""The client installed without the server, into a new environment."""

import json
import re
import sys
import tomllib
import venv

import pytest

from tests.support.programs import ROOT, run, snippets

MISUSES = [
    "Client().generate('a', max_new_tokens=1)",
    "Client().generate('a', temperature='hot')",
    "Client().generate([{'role': 'pirate'}])",
    "Client().generate('a').usage.tokens",
    "Client().generate('a').choices[0].finish_reason == 'eos'",
    "[part for part in Client().stream('a')]",
    "AsyncClient().generate('a').text",
]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """By way of the source distribution, so that a file missing from it shows."""
    home = tmp_path_factory.mktemp("alone")
    venv.create(home / "venv", symlinks=True)
    python = home / "venv/bin/python"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, "clients/python")
    [wheel] = home.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--constraint", "constraints.txt", wheel)
    return python


def test_both_packages_have_one_version_and_the_same_needs():
    whole, alone = (tomllib.loads((ROOT / path / "pyproject.toml").read_text()) for path in (".", "clients/python"))
    assert set(alone["project"]["dependencies"]) < set(whole["project"]["dependencies"])
    for key in ("version", "requires-python"):
        assert alone["project"][key] == whole["project"][key]


@pytest.mark.interop
def test_it_brings_only_grpc_and_works_without_opentelemetry(python, split, tmp_path):
    listed = run(sys.executable, "-m", "pip", "--python", python, "list", "--format", "json", env={"PYTHONPATH": ""})
    names = {package["name"].replace("_", "-") for package in json.loads(listed.stdout)}
    assert names == {"baton-client", "googleapis-common-protos", "grpcio", "protobuf", "typing-extensions"}

    output = run(python, "-I", ROOT / "examples/stream.py", split.address, cwd=tmp_path).stdout
    assert re.search(r"\d+ tokens, prefill-0 -> decode-0", output)
    split.wait_until_idle()


@pytest.mark.interop
def test_strict_mypy_accepts_a_callers_code_and_finds_its_mistakes(python, tmp_path):
    (tmp_path / "manual.py").write_text("\n".join(snippets("client.md", "python", "address")))
    (tmp_path / "misuses.py").write_text("\n".join(["from baton_client import AsyncClient, Client", *MISUSES]))
    examples = [ROOT / "examples" / name for name in ("stream.py", "structured.py", "tool_call.py")]
    arguments = ("--strict", "--python-executable", python, "manual.py", "misuses.py", *examples)
    report = run(sys.executable, "-m", "mypy", *arguments, status=1, cwd=tmp_path, env={"PYTHONPATH": ""}).stdout
    blamed = set(re.findall(r"^(\S+:\d+): error", report, re.MULTILINE))
    assert blamed == {f"misuses.py:{line}" for line, _ in enumerate(MISUSES, 2)}, report
