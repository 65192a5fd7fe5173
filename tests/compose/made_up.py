"""Stands in for pynvml, on a made-up host. Run as a program, it claims a GPU there as a worker does, and keeps it."""

import asyncio
import sys
from types import SimpleNamespace

import structlog

from baton.errors import StartError
from baton.settings import EngineSettings, WorkerSettings
from baton_cli import claims, gpus

GIB = 2**30


class Nvml:
    NVML_P2P_STATUS_OK = 0

    class NVMLError(Exception):
        pass

    def __init__(self, count=8, used=None, island=8):
        """Peer access ends at every `island` GPUs."""
        self.count, self.used, self.island = count, used or {}, island
        self.lost = self.sliced = self.old = ()
        self.nvmlInit = self.nvmlShutdown = lambda: None

    def nvmlDeviceGetCount(self):
        return self.count

    def nvmlDeviceGetHandleByIndex(self, number):
        if number in self.lost:
            raise self.NVMLError("GPU is lost")
        return number

    def nvmlDeviceGetMigMode(self, number):
        if number in self.old:
            raise self.NVMLError("Not Supported")
        return [int(number in self.sliced), 1]

    def nvmlDeviceGetUUID(self, number):
        return f"GPU-{number}abc-def"

    def nvmlDeviceGetName(self, _):
        return "Made-up 80GB"

    def nvmlDeviceGetCudaComputeCapability(self, number):
        return (7, 5) if number in self.old else (9, 0)

    def nvmlDeviceGetMemoryInfo(self, number):
        return SimpleNamespace(total=80 * GIB, used=self.used.get(number, GIB // 2))

    def nvmlDeviceGetP2PStatus(self, first, second, _):
        return 0 if first // self.island == second // self.island else 3


async def hold(folder):
    print("set", flush=True)
    sys.stdin.readline()  # the start of the race
    try:
        with claims.claimed_gpu("decode", EngineSettings(), WorkerSettings(gpu_lock_dir=folder)) as engine:
            print(engine.device, flush=True)
            sys.stdin.readline()
    except StartError as error:
        print(error, flush=True)


if __name__ == "__main__":
    gpus.pynvml = Nvml()
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    asyncio.run(hold(sys.argv[1]))
