"""Which links are called slow, and why."""

import pytest
import torch

from baton.rpc.stubs.prefill_pb2 import PoolSite
from baton.transfer.blocks import merge
from baton.transfer.link_speed import Reference, is_slow, likely_cause, reference_without_copy
from baton.transfer.plain_copy import NoPlainCopy, site_of, time_plain_copy

BLOCK_BYTES = 2**21


def site(**changes):
    return PoolSite(**{"host": "a", "pid_namespace": 1, "ipc_namespace": 1, "gpu_uuid": "0"} | changes)


@pytest.mark.parametrize(("blocks", "gb_per_s"), [(1, 11), (64, 89), (512, 187)])
def test_an_h100s_scattered_reads_pass_and_tcp_does_not(blocks, gb_per_s):
    size, plain = blocks * BLOCK_BYTES, Reference(1200e9, "a plain copy", pieces=blocks)
    assert not is_slow(size, size / gb_per_s / 1e9, plain)
    assert is_slow(size, size / 0.4e9, plain)


@pytest.mark.parametrize(("share", "slow"), [(0.51, False), (0.48, True)])
def test_the_line_is_at_half_of_a_plain_copy(share, slow):
    assert is_slow(2**30, 2**30 / (share * 25e9), Reference(25e9, "a plain copy")) is slow


@pytest.mark.parametrize(("gpu", "gb_per_s", "slow"), [("0", 0.4, True), ("0", 11, False), ("", 0.1, False)])
def test_between_hosts(gpu, gb_per_s, slow):
    reference = reference_without_copy(site(gpu_uuid=gpu), site(gpu_uuid=gpu, host="b"), "they are far apart")
    assert "plain copy" not in reference.name
    assert is_slow(2**30, 2**30 / gb_per_s / 1e9, reference) is slow


@pytest.mark.parametrize(
    ("there", "obstacle", "words"),
    [
        (site(ucx_tls="tcp"), "", "UCX_TLS=tcp"),
        (site(host="b"), "far apart", "RDMA"),
        (site(pid_namespace=2), "", "namespaces"),
        (site(ipc_namespace=2), "", "namespaces"),
        (site(), "CUDA IPC fails", "CUDA IPC fails; show all GPUs"),
        (site(), "", "UCX_PROTO_INFO"),
    ],
)
def test_the_likely_cause(there, obstacle, words):
    assert words in likely_cause("nixl", site(), there, Reference(1, "", obstacle=obstacle))


def test_a_plain_copy_moves_the_same_pieces_and_only_within_a_host_and_namespace():
    source, rows = torch.arange(6 * 32, dtype=torch.uint8).view(6, 32), torch.zeros(4, 32, dtype=torch.uint8)
    here, runs = site_of(rows), merge([1, 2, 5], [2, 3, 0])
    for difference in ({"host": "other"}, {"pid_namespace": 1}, {"address": 1}):
        there = site_of(source)
        there.MergeFrom(PoolSite(**difference))
        with pytest.raises(NoPlainCopy):
            time_plain_copy(rows, here, there, runs)
    assert not rows.any()
    time_plain_copy(rows, here, site_of(source), runs)
    assert torch.equal(rows[[2, 3, 0]], source[[1, 2, 5]])
    assert not rows[1].any()
