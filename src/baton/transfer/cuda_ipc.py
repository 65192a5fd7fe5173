"""Keeps a peer's pool mapped for as long as the peer lives, and no longer.

UCX can do only one of the two. With its cache, it never unmaps a dead peer's pool, whose GPU memory then stays taken.
Without it, it maps and unmaps the pool around every read. CUDA counts a process's references to a mapping, so with the
cache off and one reference held here, UCX's own are mere counting.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

from baton.rpc.stubs.transfer_pb2 import PoolMetadata

log = structlog.get_logger()

UCX_SETTINGS = {
    "UCX_CUDA_IPC_CACHE": "n",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # by itself, UCX reads over TCP wherever it sees no NVLink
}
REMEDY = (
    "workers on one host need the same PID and IPC namespaces, sight of each other's GPUs, and peer access between them"
)
LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_char * 64),)


def export(pool: PoolMetadata) -> None:
    """Adds what `mapped` needs to the description of a pool on the current GPU."""
    handle = _Handle()
    if status := _driver().cuIpcGetMemHandle(ctypes.byref(handle), ctypes.c_uint64(pool.address)):
        log.warning("CUDA IPC cannot export the KV pool, so hand-offs on this host will be slow", cuda_error=status)
        return
    pool.cuda_ipc_handle = bytes(handle)
    pool.host_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@contextmanager
def mapped(source: PoolMetadata, here: PoolMetadata) -> Iterator[None]:
    """Does nothing unless both pools are on GPUs of one host."""
    address = None
    if here.host_id and source.host_id == here.host_id:
        address = _open(source.cuda_ipc_handle)
    try:
        yield
    finally:
        if address:
            _driver().cuIpcCloseMemHandle(address)


def _open(handle: bytes) -> ctypes.c_uint64 | None:
    address = ctypes.c_uint64()
    if status := _driver().cuIpcOpenMemHandle_v2(
        ctypes.byref(address), _Handle.from_buffer_copy(handle), LAZY_PEER_ACCESS
    ):
        log.warning(f"CUDA IPC cannot map a peer's KV pool, so its hand-offs will be slow; {REMEDY}", cuda_error=status)
        return None
    return address


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
