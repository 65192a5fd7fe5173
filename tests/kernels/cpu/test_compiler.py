"""The cache of compiled code."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import baton
from baton.kernels.cpu import CpuKernels, compiler, target
from baton.kernels.cpu.language import BF16, Stored
from baton.kernels.cpu.tape import Player, Tape


def number(task: int, out: Stored) -> None:
    out[task] = task + 1


@pytest.fixture
def player():
    return Player()


@pytest.fixture
def start(player, tmp_path, monkeypatch):
    """Loads and runs a kernel as a new process would, on an empty cache. Says whether it had to be compiled."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    compiled, translate = [], compiler.translate
    monkeypatch.setattr(compiler, "translate", lambda *arguments: compiled.append(None) or translate(*arguments))

    def start(*stored):
        compiled.clear()
        kernel, tape = compiler.load.__wrapped__(number, *stored), Tape(1)
        out = np.zeros(3, np.uint16 if stored else np.float32)
        tape.call(kernel, 3, out.ctypes.data)
        player.play(tape)
        assert out.tolist() == [1, 2, 3]
        return bool(compiled)

    return start


def test_code_is_compiled_once_for_each_type_and_cpu(start, monkeypatch):
    assert [start(), start(), start(BF16), start(BF16), start()] == [True, False, True, False, False]
    monkeypatch.setattr(target, "CPU", "generic")
    assert start()


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + code[100:]])
def test_a_damaged_file_is_replaced(start, damage):
    start()
    [file] = compiler.cache_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [start(), start()] == [True, False]


def test_a_folder_that_cannot_be_written_costs_one_warning(start, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert [start(), start()] == [True, True]
    [warning] = caplog.messages
    assert "set NUMBA_CACHE_DIR" in warning


def test_a_new_process_compiles_nothing_until_a_source_changes(tmp_path):
    CpuKernels(torch.bfloat16)
    package = shutil.copytree(Path(baton.__file__).parent, tmp_path / "baton")
    program = (
        "import sys, torch; from baton.kernels.cpu import CpuKernels, compiler;"
        "compiler.translate = lambda *_: sys.exit(7); CpuKernels(torch.bfloat16)"
    )

    def status():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", program], env=environment, timeout=200).returncode

    assert status() == 0
    with (package / "kernels/cpu/vector.py").open("a") as file:  # it defines no kernel, but all of them use it
        file.write("# changed\n")
    assert status() == 7
