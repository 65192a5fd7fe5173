import pytest
import torch

from baton.kernels.cpu import CpuKernels


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    torch.manual_seed(0)
    return getattr(torch, request.param)


@pytest.fixture
def kernels(dtype):
    return CpuKernels(dtype)
