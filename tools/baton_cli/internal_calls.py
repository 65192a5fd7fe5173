"""How a command makes internal calls to a scheduler, and what it says when one fails."""

from dataclasses import asdict, dataclass, replace

import grpc

from baton.rpc.membership import Membership
from baton.settings import ClusterSettings
from baton_cli.calls import no_answer
from baton_cli.pass_file import find_pass
from baton_cli.terminal import CommandError


@dataclass(frozen=True)
class Insider:
    address: str
    membership: Membership

    @classmethod
    def at(cls, address: str, cluster: ClusterSettings) -> "Insider":
        """What `cluster` leaves unset comes from the scheduler's pass, if any. Raises StartError, CommandError."""
        if found := find_pass(address):
            given = {name: value for name, value in asdict(cluster).items() if value is not None}
            if cluster.cluster_secret_file:  # which the pass's own secret would outrank
                given.setdefault("cluster_secret", None)
            address, cluster = found.address, replace(found.cluster, **given)
        elif cluster.cluster_secret is None and not cluster.cluster_secret_file:
            raise CommandError(
                f"You run no scheduler at {address} on this machine; start one with `baton up`, or give the "
                "--scheduler-address and the BATON_CLUSTER_SECRET of another."
            )
        return cls(address, Membership.of(cluster))

    def dial(self) -> grpc.aio.Channel:
        return self.membership.dial(self.address)

    def explain(self, error: grpc.aio.AioRpcError) -> CommandError:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            return CommandError(f"The Baton at {self.address} has another secret; correct BATON_CLUSTER_SECRET.")
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return CommandError(f"{self.address} takes no internal calls; give a scheduler's --cluster-port.")
        return no_answer(self.address, error.code(), error.details(), tls_flag="--cluster-cert-file")


def can_be_insider(address: str, cluster: ClusterSettings) -> bool:
    return bool(cluster.cluster_secret or cluster.cluster_secret_file or find_pass(address))
