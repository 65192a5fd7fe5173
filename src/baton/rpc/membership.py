"""What makes a process a member of its cluster."""

from dataclasses import dataclass, field

import grpc

from baton.rpc.endpoints import open_channel
from baton.rpc.secret import presenting, read_secret
from baton.settings import ClusterSettings


@dataclass(frozen=True)
class Membership:
    secret: str = field(repr=False)

    @classmethod
    def of(cls, settings: ClusterSettings) -> "Membership":
        """Raises StartError."""
        return cls(read_secret(settings))

    def dial(self, address: str) -> grpc.aio.Channel:
        """A channel for internal calls to another member. See `open_channel`."""
        return presenting(self.secret, open_channel(address))
