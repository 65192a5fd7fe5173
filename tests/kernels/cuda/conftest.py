"""Every test here runs twice: under Triton's interpreter by default, and compiled under `make test-gpu`."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*"]  # it is built for Linux alone


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)


@pytest.fixture(params=["half", "float32"])
def dtype(request, device):
    """The interpreter gets bf16 products wrong, so fp16 stands in for it there."""
    if request.param == "float32":
        return torch.float32
    return torch.bfloat16 if device.type == "cuda" else torch.float16


@pytest.fixture
def fast(device):
    from baton.kernels.cuda import CudaKernels

    return CudaKernels.for_device(device, 64, deterministic=False)


@pytest.fixture
def exact(device):
    from baton.kernels.cuda import CudaKernels

    return CudaKernels.for_device(device, 64, deterministic=True)
