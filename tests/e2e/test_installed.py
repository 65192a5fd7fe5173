"""Baton installed as users install it, away from the checkout. Its dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.cluster import Cluster

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
PACKAGES = ("baton", "baton_scheduler", "baton_prefill", "baton_decode", "baton_client", "baton_cli")


def wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git])
def test_an_installed_baton_serves(source, model, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source(tmp_path)], check=True)
    # Python runs no .pth files in a folder that a .pth file names, so the editable install stays out of sight.
    site = next(home.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    options = {"cwd": tmp_path, "text": True, "env": {}}
    code = f"import sys; print(*(__import__(name).__path__[0] for name in {PACKAGES}), *sys.path, sep='\\n')"
    paths = list(map(Path, subprocess.check_output([python, "-c", code], **options).splitlines()))
    assert all(path.parent == site for path in paths[: len(PACKAGES)])
    assert not any((tmp_path / path / name).exists() for path in paths if path != site for name in PACKAGES)

    flags = ("--device", "cpu", "--kv-cache-tokens", 1024)
    with Cluster(model, *flags, program=[home / "bin/baton"], cwd=tmp_path, env={"PYTHONPATH": ""}) as baton:
        reply = baton.generate(prompt="Hello", max_tokens=8, ignore_eos=True)
        assert (reply.usage.output_tokens, reply.route.transport) == (8, "nixl")
        assert baton.up.stop() == 0
