"""Measures each link between GPUs on its first large reads, since UCX falls back to TCP without a word."""

from collections import defaultdict

import structlog

log = structlog.get_logger()

LARGE_BYTES = 2**24  # the time of a smaller read is mostly that of polling
SAMPLES = 4  # the best one counts, since a read may wait behind others
SLOW_BYTES_PER_S = 2e9  # above TCP through host memory, and well below PCIe or RDMA


class LinkCheck:
    def __init__(self) -> None:
        self._rates: defaultdict[str, list[float]] = defaultdict(list)

    def record(self, boot_id: str, size: int, seconds: float) -> None:
        """Logs one verdict for each peer."""
        rates = self._rates[boot_id]
        if size < LARGE_BYTES or len(rates) == SAMPLES:
            return
        rates.append(size / seconds)
        if len(rates) < SAMPLES:
            return
        link = log.bind(peer=boot_id, gb_per_s=round(max(rates) / 1e9, 2))
        if max(rates) < SLOW_BYTES_PER_S:
            link.warning(
                "KV moves slowly from a peer's GPU, probably over TCP; workers on one host need the same PID and IPC "
                "namespaces, sight of each other's GPUs and peer access between them, and others need RDMA"
            )
        else:
            link.info("measured the link from a peer's GPU")

    def forget(self, boot_id: str) -> None:
        self._rates.pop(boot_id, None)
