"""What a hand-off needs from a transport."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from baton.pulse import Pulse


class TransferError(Exception):
    """A read has failed, and nothing more will be written to its destination."""


@dataclass(frozen=True)
class Source:
    """A worker whose pool can be read."""

    boot_id: str
    address: str  # of its gRPC server
    metadata: bytes  # its transport's `metadata`


class Transport(Protocol):
    """Reads blocks of other workers' pools into this worker's. No method blocks, and any thread may call them."""

    name: str
    metadata: bytes  # what a peer needs in order to read this pool
    pulses: Sequence[Pulse]  # of its threads

    def serving(self) -> AbstractContextManager[None]:
        """Held by the side being read while a hand-off is open: over TCP a read advances only if that side polls."""

    def read(self, source: Source, remote_blocks: Sequence[int], local_blocks: Sequence[int]) -> Future[None]:
        """Starts a copy, which cannot be cancelled. `local_blocks` may be written until the future is done."""

    def forget(self, boot_id: str) -> None:
        """Lets go of a source that is gone, once the reads from it have ended."""

    def close(self) -> None: ...
