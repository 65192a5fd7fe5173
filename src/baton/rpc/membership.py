"""What makes a process a member of its cluster: the secret, and a certificate where the cluster uses mutual TLS."""

from dataclasses import dataclass, field

import grpc

from baton.rpc.certificates import CLUSTER_NAME, Certificate, cluster_certificate
from baton.rpc.endpoints import open_channel, open_server
from baton.rpc.secret import presenting, read_secret
from baton.settings import ClusterSettings


@dataclass(frozen=True)
class Membership:
    secret: str = field(repr=False)
    certificate: Certificate | None = None

    @classmethod
    def of(cls, settings: ClusterSettings) -> "Membership":
        """Raises StartError."""
        return cls(read_secret(settings), cluster_certificate(settings))

    def dial(self, address: str) -> grpc.aio.Channel:
        """A channel for internal calls to another member. See `open_channel`."""
        return presenting(self.secret, open_cluster_channel(address, self.certificate))

    def open_server(self, host: str, port: int, *, port_flag: str) -> tuple[grpc.aio.Server, int]:
        """A server for other members alone. See `open_server`."""
        credentials = self.certificate.for_grpc_server() if self.certificate else None
        return open_server(host, port, self.secret, port_flag=port_flag, credentials=credentials)


def open_cluster_channel(address: str, certificate: Certificate | None) -> grpc.aio.Channel:
    """Without the secret, so it is good for health checks alone."""
    return open_channel(address, certificate.for_grpc_channel() if certificate else None, CLUSTER_NAME)
