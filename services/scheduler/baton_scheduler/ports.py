"""The scheduler's ports, and their TLS.

grpcio cannot ask only some clients for a certificate. So with TLS of either kind, workers have a port of their own.
"""

import socket
import ssl
from contextlib import AsyncExitStack
from typing import NamedTuple

import grpc
from grpc_reflection.v1alpha import reflection

from baton.errors import StartError
from baton.rpc.certificates import front_certificate
from baton.rpc.endpoints import join_address, open_server
from baton.rpc.membership import Membership
from baton.settings import SchedulerSettings
from baton_scheduler.grpc_front import SERVICE
from baton_scheduler.http_front.listener import listening_sockets
from baton_scheduler.limits import MAX_REQUEST_BYTES
from baton_scheduler.status_service import STATUS_SERVICE

STOP_GRACE_S = 1  # for the last errors to reach their clients
KEYED_SERVICES = (SERVICE, STATUS_SERVICE, reflection.SERVICE_NAME)  # for an API key; all others need the secret


class Addresses(NamedTuple):
    grpc: str
    url: str
    cluster: str  # which workers dial


class Ports(NamedTuple):
    public: grpc.aio.Server
    internal: grpc.aio.Server  # the same one, unless there is a --cluster-port
    sockets: list[socket.socket]  # for HTTP
    http_tls: ssl.SSLContext | None
    addresses: Addresses

    @property
    def servers(self) -> set[grpc.aio.Server]:
        return {self.public, self.internal}


def open_ports(settings: SchedulerSettings, membership: Membership, stack: AsyncExitStack) -> Ports:
    """They are held until `stack` is closed, but nothing is started. Raises StartError."""
    host = settings.host
    certificate = front_certificate(settings)
    if (certificate or membership.certificate) and settings.cluster_port is None:
        raise StartError("With TLS, workers need a port of their own: give --cluster-port, and have them dial it.")
    public, port = open_server(
        host,
        settings.grpc_port,
        membership.secret,
        port_flag="--grpc-port",
        public_services=KEYED_SERVICES,
        max_receive_bytes=MAX_REQUEST_BYTES,
        credentials=certificate.for_grpc_server() if certificate else None,
    )
    stack.push_async_callback(public.stop, STOP_GRACE_S)
    internal, cluster_port = public, port
    if settings.cluster_port is not None:
        internal, cluster_port = membership.open_server(host, settings.cluster_port, port_flag="--cluster-port")
        stack.push_async_callback(internal.stop, STOP_GRACE_S)
    sockets = stack.enter_context(listening_sockets(host, settings.http_port))
    url = f"{'https' if certificate else 'http'}://{join_address(host, sockets[0].getsockname()[1])}"
    addresses = Addresses(join_address(host, port), url, join_address(host, cluster_port))
    return Ports(public, internal, sockets, certificate.for_http_server() if certificate else None, addresses)
