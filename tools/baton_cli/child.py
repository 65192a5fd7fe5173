"""A process that `baton up` starts: `python -m baton_cli.child ROLE SOCKET`.

It and the supervisor exchange lines of JSON over the socket. A worker first says how many GPUs it sees; then the
supervisor sends the settings; then the child tells how its start goes. When the socket closes, the child dies.
"""

import ctypes
import importlib
import json
import os
import queue
import signal
import socket
import sys
import threading
from typing import Any

from baton.settings import (
    ClusterSettings,
    EngineSettings,
    LogSettings,
    ModelSettings,
    SchedulerSettings,
    WorkerSettings,
)
from baton_cli.service import Observer, run_scheduler, run_worker

PR_SET_PDEATHSIG = 1


class Link(Observer):
    """The child's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self.received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def send(self, kind: str, value: object) -> None:
        self._socket.sendall(json.dumps([kind, value]).encode() + b"\n")

    def progress(self, stage: str) -> None:
        self.send("progress", stage)

    def listening(self, address: str, url: str) -> None:
        self.send("listening", [address, url])

    def failed(self, reason: str) -> None:
        self.send("failed", reason)

    def _listen(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self.received.put(json.loads(line))
        finally:
            os._exit(1)


def main() -> None:
    role = sys.argv[1]
    if sys.platform == "linux":  # the link's thread cannot end a process that is frozen or never lets go of the GIL
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    link = Link(int(sys.argv[2]))
    if role == "scheduler":
        job = link.received.get()
        model, logs = ModelSettings(**job["model"]), LogSettings(**job["logs"])
        run_scheduler(model, SchedulerSettings(**job["scheduler"]), ClusterSettings(**job["cluster"]), logs, link)

    # A worker needs torch anyway, and only torch knows which GPUs its build can use. The supervisor is spared both.
    import torch

    link.send("gpus", torch.cuda.device_count())
    importlib.import_module("baton_cli.worker")  # while the scheduler starts
    job = link.received.get()
    model, logs = ModelSettings(**job["model"]), LogSettings(**job["logs"])
    engine, worker = EngineSettings(**job["engine"]), WorkerSettings(**job["worker"])
    run_worker(
        "prefill" if role == "prefill" else "decode",
        model,
        engine,
        worker,
        ClusterSettings(**job["cluster"]),
        logs,
        link,
    )


if __name__ == "__main__":
    main()
