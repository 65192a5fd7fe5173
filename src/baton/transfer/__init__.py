"""Copies KV blocks from one worker's pool into another's."""

from typing import TYPE_CHECKING, Literal

import grpc

from baton.rpc.late_services import LateServices
from baton.rpc.membership import Membership
from baton.transfer.interface import Transport

if TYPE_CHECKING:
    from torch import Tensor


def open_transport(
    name: Literal["nixl", "grpc"],
    pool: "Tensor",
    boot_id: str,
    server: grpc.aio.Server | LateServices,
    membership: Membership,
) -> Transport:
    """Call it on the event loop. `pool` is contiguous, and its first dimension is the block."""
    # Imported here, so that the interface can be had without torch.
    from baton.transfer.over_grpc import GrpcTransport
    from baton.transfer.over_nixl import NixlTransport

    return NixlTransport(pool, boot_id) if name == "nixl" else GrpcTransport(pool, boot_id, server, membership)
