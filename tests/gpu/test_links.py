"""The link check and the GPU's gauge, on real GPUs."""

import json

import pytest
import torch

from baton.worker.device_use import GpuGauge
from tests.support.cluster import Cluster

pytestmark = pytest.mark.gpu

FLAGS = ("--load-format", "dummy", "--max-model-len", 8192, "--gpu-memory-utilization", 0.5, "--placement", "split")


def link_check(model, env):
    """The decode worker's log line."""
    with Cluster(model, *FLAGS, env=env) as baton:
        line = json.loads(baton.up.wait_for_output(r'\{.*"event": "(link check|SLOW LINK).*\}')[0])
        assert line["event"] != "link check failed", line
        # The plain copy has mapped and unmapped the source's pool, which must not disturb NIXL's own mapping.
        route = baton.generate(token_ids={"ids": range(200)}, max_tokens=4, ignore_eos=True).route
        assert (route.transport, route.attempts) == ("nixl", 1)
    return line


@pytest.mark.parametrize("gpus", ["0", "0,1"])
def test_the_link_is_not_slow(slice_of_8b, gpus):
    if len(gpus.split(",")) > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    line = link_check(slice_of_8b, {"CUDA_VISIBLE_DEVICES": gpus})
    assert (line["event"], line["reference"]) == ("link checked", "a plain copy"), line


def test_a_fall_back_to_tcp_is_noticed(slice_of_8b):
    line = link_check(slice_of_8b, {"UCX_TLS": "tcp,cuda_copy"})
    assert line["event"].startswith("SLOW LINK"), line
    assert "UCX_TLS" in line["cause"]


def test_nvml_finds_the_gpu_that_torch_uses():
    gpu = torch.cuda.get_device_properties(0)
    use = GpuGauge(str(gpu.uuid), gpu.name, torch.version.cuda).read()
    assert use.memory_total_bytes == pytest.approx(gpu.total_memory, rel=0.05)
    assert use.power_watts > 0
