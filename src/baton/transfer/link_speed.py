"""Judges a link's speed, since UCX falls back to TCP without a word."""

from typing import NamedTuple

from baton.rpc.stubs.prefill_pb2 import PoolSite

# What a read costs on the best of links: waking two threads and polling, and about 11 µs a piece on an H100.
READ_ALLOWANCE_S = 1e-3
PIECE_ALLOWANCE_S = 20e-6
# Half of this is above UCX over TCP, and well below PCIe or RDMA.
STAND_IN_BYTES_PER_S = 4e9

UNEXPLAINED = (
    "the machine is overloaded, or UCX passes over the direct copy; unset the UCX_* variables, give /dev/shm 1 GiB, "
    "and see its choice with UCX_PROTO_INFO=y"
)


class Reference(NamedTuple):
    """What a link is held against."""

    bytes_per_s: float  # 0: nothing
    name: str
    pieces: int = 1
    obstacle: str = ""  # why no plain copy could be made


def reference_without_copy(here: PoolSite, there: PoolSite, obstacle: str) -> Reference:
    if here.host != there.host and not here.gpu_uuid:  # between CPUs, the network is all that there is
        return Reference(0, f"nothing, as {obstacle}", obstacle=obstacle)
    return Reference(STAND_IN_BYTES_PER_S, f"a fixed figure, as {obstacle}", obstacle=obstacle)


def is_slow(size: int, seconds: float, reference: Reference) -> bool:
    """Whether a read was under half as fast as the reference, its fixed costs apart."""
    moving_s = seconds - READ_ALLOWANCE_S - reference.pieces * PIECE_ALLOWANCE_S
    return moving_s * reference.bytes_per_s > 2 * size


def likely_cause(transport: str, here: PoolSite, there: PoolSite, reference: Reference) -> str:
    """Why a link is slow, and the remedy."""
    if transport == "grpc":
        return "--kv-transport grpc sends KV through host memory and a socket; use nixl"
    apart = (here.pid_namespace, here.ipc_namespace) != (there.pid_namespace, there.ipc_namespace)
    if apart and here.host == there.host:
        return "the workers are in separate PID or IPC namespaces, so KV moves over TCP; let containers share both"
    if limit := here.ucx_tls or there.ucx_tls:
        return f"UCX_TLS={limit} limits the ways that UCX may use; unset it"
    if here.host != there.host:
        return (
            "KV moves between hosts over TCP; give both workers an RDMA device with GPUDirect and no memlock limit, "
            "or put them on one host"
        )
    if reference.obstacle and here.gpu_uuid:
        return f"{reference.obstacle}; show all GPUs to all workers, and check their peer access with `baton doctor`"
    if reference.obstacle:
        return f"{reference.obstacle}; run both as one user"
    return UNEXPLAINED
