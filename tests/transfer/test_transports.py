"""Both transports between real processes. NIXL also runs over TCP, where a read needs both sides and takes time."""

import os
import random
import socket
import sys
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

import grpc
import psutil
import pytest
import torch

from baton.errors import StartError
from baton.rpc.secret import presenting
from baton.rpc.stubs.transfer_pb2 import PoolMetadata, ReadBlocksRequest
from baton.rpc.stubs.transfer_pb2_grpc import TransferServiceStub
from baton.transfer.blocks import Run, merge
from baton.transfer.interface import TransferError
from baton.transfer.over_nixl import NixlTransport
from tests.support.membership import SECRET
from tests.support.pools import BLOCKS, LocalPool, RemotePool

DEADLINE_S = 60


@pytest.fixture(scope="module", params=["nixl", "nixl-tcp", "grpc"])
def transport(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "nixl-tcp":
            patch.setenv("UCX_TLS", "tcp")
        yield request.param.removesuffix("-tcp")


@pytest.fixture(scope="module")
def there(transport):
    with RemotePool(transport) as pool:
        yield pool


@pytest.fixture
def here(transport):
    with LocalPool(transport) as pool:
        yield pool


def needs_the_source(transport):
    """On one host NIXL reads a peer's memory without its help."""
    return transport == "grpc" or os.environ.get("UCX_TLS") == "tcp"


def test_concurrent_reads_fill_their_blocks_and_no_others(here, there):
    shuffle = random.Random(0).sample
    remote = [*shuffle(range(BLOCKS), 30), *range(20, 30), 63]
    local = [*shuffle(range(40), 30), *range(50, 60), 63]
    expected = here.pool.clone()
    expected[local] = there.contents()[remote]
    reads = [here.transport.read(there.source, remote[i : i + 14], local[i : i + 14]) for i in range(0, 56, 14)]
    for read in reads:  # the last one is empty
        read.result(DEADLINE_S)
    assert torch.equal(here.pool, expected)


@pytest.mark.interop
def test_a_source_that_answers_no_connection_holds_up_no_other_read(monkeypatch):
    """As behind a firewall that drops packets. Here its queue of connections is full."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    with RemotePool("nixl", blocks=2) as mute, LocalPool("nixl", blocks=2) as here, LocalPool("nixl", blocks=2) as good:
        mute.freeze()
        for listener in 3 * psutil.Process(mute.process.pid).net_connections():  # a timeout may come early
            with suppress(TimeoutError):
                while listener.status == psutil.CONN_LISTEN:
                    socket.create_connection(listener.laddr, timeout=0.1).close()
        waiting = here.transport.read(mute.source, [0], [0])
        here.transport.read(good.source, [1], [1]).result(DEADLINE_S)
        assert not waiting.done()


def test_a_bad_read_fails_and_writes_nothing(here, there):
    before = here.pool.clone()

    def altered(**fields):
        metadata = PoolMetadata.FromString(there.source.metadata)
        metadata.MergeFrom(PoolMetadata(**fields))
        return replace(there.source, metadata=metadata.SerializeToString())

    for source, remote, local, reason in [
        (there.source, [0, BLOCKS], [0, 1], "outside the source pool"),
        (there.source, [-1], [0], "outside the source pool"),
        (there.source, [0], [BLOCKS], "outside the destination pool"),
        (there.source, [0, 1], [0], "2 blocks cannot be read into 1"),
        (altered(block_bytes=1024), [0], [0], "1024 bytes"),
        (altered(transport="other"), [0], [0], "transport is 'other'"),
        (altered(block_count=2 * BLOCKS), [BLOCKS], [0], "NIXL|outside the source pool"),
        (replace(there.source, metadata=b"\xff"), [0], [0], "not readable"),
    ]:
        with pytest.raises(TransferError, match=reason):
            here.transport.read(source, remote, local).result(DEADLINE_S)
    assert torch.equal(here.pool, before)
    here.transport.read(there.source, [5], [0]).result(DEADLINE_S)
    assert torch.equal(here.pool[0], there.contents()[5])


def test_a_forgotten_source_can_be_read_again(here, there):
    for block in range(3):
        here.transport.read(there.source, [block], [block]).result(DEADLINE_S)
        here.transport.forget(there.source.boot_id)
        here.transport.forget("never seen")
    assert torch.equal(here.pool[:3], there.contents()[:3])


def test_a_read_is_open_for_as_long_as_its_bytes_can_land(transport, here, there):
    here.transport.read(there.source, [0], [0]).result(DEADLINE_S)
    there.freeze()
    try:
        read = here.transport.read(there.source, range(BLOCKS), range(BLOCKS))
        assert not read.cancel()
        if transport == "nixl":
            here.transport.forget(there.source.boot_id)
        if needs_the_source(transport):
            assert wait([read], timeout=0.5).not_done
    finally:
        there.thaw()
    read.result(DEADLINE_S)
    assert torch.equal(here.pool, there.contents())


def test_reads_from_a_frozen_source_end_with_either_side_and_a_successor_is_read_anew(transport, here):
    # No hand-off is open at this source, as after a cancel: its reads must end all the same.
    with RemotePool(transport, seed=2, serving=False) as victim:
        here.transport.read(victim.source, [0], [0]).result(DEADLINE_S)
        with LocalPool(transport) as leaver:
            leaver.transport.read(victim.source, [0], [0]).result(DEADLINE_S)
            victim.freeze()
            reads = [leaver.transport.read(victim.source, [1], [1])]
            leaver.transport.close()
            wait(reads, DEADLINE_S)
            assert reads[0].done()
            with pytest.raises(TransferError, match="closed"):
                leaver.transport.read(victim.source, [0], [0]).result(DEADLINE_S)
        reads += [here.transport.read(victim.source, [i], [i]) for i in range(4)]
        wait(reads, timeout=0.2)
        victim.kill()
    assert not wait(reads, DEADLINE_S).not_done
    if needs_the_source(transport):
        assert all(isinstance(read.exception(), TransferError) for read in reads)

    with LocalPool(transport, seed=3, port=int(victim.source.address.split(":")[1])) as successor:
        for _ in range(2):
            with pytest.raises(TransferError):
                here.transport.read(victim.source, [0], [0]).result(DEADLINE_S)
        here.transport.forget(victim.source.boot_id)
        here.transport.read(successor.source, [7], [0]).result(DEADLINE_S)
        assert torch.equal(here.pool[0], successor.pool[7])


def test_grpc_messages_stay_small_however_large_a_block_is():
    with LocalPool("grpc", blocks=2, block_bytes=5_000_000) as pool, grpc.insecure_channel(pool.source.address) as line:
        request = ReadBlocksRequest(boot_id=pool.source.boot_id, blocks=[1, 0])
        pieces = [response.data for response in TransferServiceStub(presenting(SECRET, line)).ReadBlocks(request)]
    assert max(map(len, pieces)) <= 2**20
    assert b"".join(pieces) == pool.pool[[1, 0]].numpy().tobytes()


def test_without_nixl_the_start_fails_and_names_the_other_transport(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(StartError, match="--kv-transport grpc"):
        NixlTransport(torch.zeros(2, 8), "boot")


def test_neighbours_in_both_pools_become_one_run():
    assert merge([4, 5, 6, 9, 10, 2, 1], [0, 1, 2, 3, 7, 21, 20]) == [
        Run(1, 20, 2),
        Run(4, 0, 3),
        Run(9, 3, 1),
        Run(10, 7, 1),
    ]
