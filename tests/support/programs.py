"""Runs programs in the root of the checkout. A test whose program is missing fails, and says where to get it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import environment

ROOT = Path(__file__).parents[2]
SOURCES = {
    "buf": "conda-forge's buf",
    "grpcurl": "conda-forge's grpcurl",
    "go": "Debian's golang-go",
    "protoc-gen-go": "Debian's protoc-gen-go",
    "protoc-gen-go-grpc": "Debian's protoc-gen-go-grpc",
    "openssl": "Debian's openssl",
    "helm": "conda-forge's kubernetes-helm",
    "kube-apiserver": "conda-forge's kubernetes-server",
    "etcd": "conda-forge's etcd",
    "prometheus": "Debian's prometheus",
    "promtool": "Debian's prometheus",
    "docker-compose": "conda-forge's docker-compose",
    "actionlint": "conda-forge's actionlint",
    "ip": "Debian's iproute2",
    "chromium": "Debian's chromium",
}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.fail(f"{program} is not on PATH; install it, for example {SOURCES[program]}", pytrace=False)


def run(program, *arguments, status=0, env=None, cwd=ROOT):
    """Fails unless it exits with `status`. None allows any."""
    if program in SOURCES:
        require(program)
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment(env), capture_output=True, text=True, timeout=280)
    assert status in (None, result.returncode), f"exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result


def snippets(page, language, address):
    """The code blocks of a page of docs/, aimed at `address` instead of the default one."""
    text = (ROOT / "docs" / page).read_text().replace("127.0.0.1:50051", address)
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    return blocks
