"""The plain copy's calls of the CUDA driver, against a stand-in that is compiled with NVIDIA's header."""

import ctypes
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from baton.rpc.stubs.prefill_pb2 import PoolSite
from baton.transfer import plain_copy
from baton.transfer.blocks import merge
from baton.transfer.plain_copy import NoPlainCopy, export, time_plain_copy
from tests.support.programs import run

pytestmark = pytest.mark.interop

STREAM = 2**40 + 8  # more than 32 bits hold
HERE = PoolSite(gpu_uuid="0")
RUNS = merge([1, 2, 5], [2, 3, 0])


@pytest.fixture
def driver(tmp_path, monkeypatch):
    headers = metadata.distribution("triton").locate_file("triton/backends/nvidia/include")
    library = tmp_path / "libcuda.so"
    run("gcc", "-shared", "-fPIC", f"-I{headers}", Path(__file__).with_name("made_up_cuda.c"), "-o", library)
    driver = ctypes.CDLL(library)
    monkeypatch.setattr(plain_copy, "_driver", lambda: driver)
    stream = SimpleNamespace(cuda_stream=STREAM, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    return driver


def pools():
    return torch.arange(6 * 32, dtype=torch.uint8).view(6, 32), torch.zeros(4, 32, dtype=torch.uint8)


def test_only_the_named_blocks_are_written_and_the_mapping_is_closed(driver):
    source, rows = pools()
    time_plain_copy(rows, HERE, PoolSite(gpu_uuid="1", cuda_ipc_handle=export(source.data_ptr())), RUNS)
    assert torch.equal(rows[[2, 3, 0]], source[[1, 2, 5]])
    assert not rows[1].any()
    assert torch.equal(source, pools()[0])
    assert ctypes.c_int.in_dll(driver, "mappings").value == 0
    assert ctypes.c_void_p.in_dll(driver, "last_stream").value == STREAM


@pytest.mark.parametrize(("status", "name"), [(217, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"), (12345, "12345")])
def test_a_refusal_is_named_and_closes_no_mapping(driver, status, name):
    source, rows = pools()
    ctypes.c_int.in_dll(driver, "refusal").value = status
    with pytest.raises(NoPlainCopy, match=f"cuIpcOpenMemHandle_v2: {name}"):
        time_plain_copy(rows, HERE, PoolSite(gpu_uuid="1", cuda_ipc_handle=export(source.data_ptr())), RUNS)
    assert ctypes.c_int.in_dll(driver, "mappings").value == 0
    assert not rows.any()


@pytest.mark.usefixtures("driver")
def test_a_pool_that_cannot_be_exported_has_no_plain_copy():
    with pytest.raises(NoPlainCopy, match="cannot export"):
        time_plain_copy(pools()[1], HERE, PoolSite(gpu_uuid="1", cuda_ipc_handle=export(0)), RUNS)
