"""A private network on which each worker has a namespace of its own, and whose cables can be pulled.

The caller moves into it, and the namespaces' names live in a mount that only the caller and its children see. So
nothing outside is touched, and the kernel removes it all with the last process, however that ends.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
BRIDGE = "10.78.0.1"  # the caller's own address
NOBODY = "02:00:00:00:00:ff"  # frames for this hardware address vanish without an error, as in a real partition


class Network:
    def __init__(self, hosts: list[str]) -> None:
        """Threads that exist already stay outside, so this must come before the first use of gRPC."""
        if not shutil.which("ip"):
            sys.exit("Partitions need the `ip` command; install iproute2.")
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
            sys.exit(f"Partitions need network namespaces ({os.strerror(ctypes.get_errno())}); run this as root.")
        os.makedirs("/run/netns", exist_ok=True)
        _run("mount --make-rprivate /", "mount -t tmpfs names /run/netns")
        _run("ip link set lo up", "ip link add bridge up type bridge", f"ip addr add {BRIDGE}/24 dev bridge")
        # A bridge would otherwise borrow a port's hardware address, and change it when that port is pulled.
        _run("ip link set bridge address 02:00:00:00:00:01")
        self.addresses = {host: f"10.78.0.{number}" for number, host in enumerate(hosts, 2)}
        for host, address in self.addresses.items():
            _run(f"ip netns add {host}", f"ip link add {host} up master bridge type veth peer name eth0 netns {host}")
            _run(*(f"ip -netns {host} link set {device} up" for device in ("lo", "eth0")))
            _run(f"ip -netns {host} addr add {address}/24 dev eth0")

    def inside(self, host: str) -> list[str]:
        """What to put before a command."""
        return ["ip", "netns", "exec", host]

    @contextmanager
    def cut_from_all(self, host: str) -> Iterator[None]:
        _run(f"ip link set {host} nomaster")
        try:
            yield
        finally:
            _run(f"ip link set {host} master bridge")

    @contextmanager
    def cut_from_peers(self, host: str) -> Iterator[None]:
        """It still reaches the caller."""
        ways = [way for peer in self.addresses if peer != host for way in ((host, peer), (peer, host))]
        entries = [(sender, f"{self.addresses[receiver]} dev eth0") for sender, receiver in ways]
        _run(*(f"ip -netns {sender} neigh replace {entry} lladdr {NOBODY}" for sender, entry in entries))
        try:
            yield
        finally:
            _run(*(f"ip -netns {sender} neigh delete {entry}" for sender, entry in entries))


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
