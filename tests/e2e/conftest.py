"""Clusters that the tests share, as each takes many seconds to start. A test leaves them idle."""

import contextlib

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Client, Cluster, Process, free_port
from tests.support.collector import Collector


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """In bf16. Its context is long enough for a request that outlasts any test."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=True, max_position_embeddings=32_768)


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def split(model, collector):
    """One worker a side with room to spare, which compute a test's prompts whole."""
    with Cluster(model, "--device", "cpu", "--kv-cache-tokens", 2**18, env=collector.env) as baton:
        yield baton


@pytest.fixture(scope="session")
def colocated(model):
    """One replica with a small pool, which cuts prompts into chunks that end inside blocks."""
    flags = ("--placement", "colocate", "--prefill", 0, "--max-num-batched-tokens", 27, "--kv-cache-tokens", 512)
    with Cluster(model, "--device", "cpu", *flags) as baton:
        yield baton


@pytest.fixture(scope="session")
def tcp(model, collector):
    """Two workers a side with small pools, and NIXL over TCP, where a read takes time and needs both sides."""
    flags = ("--prefill", 2, "--decode", 2, "--max-num-batched-tokens", 48, "--kv-cache-tokens", 512)
    with Cluster(model, "--device", "cpu", *flags, env=collector.env | {"UCX_TLS": "tcp"}) as baton:
        yield baton


@pytest.fixture(scope="session")
def real(smollm):
    """SmolLM2 under its name on the hub, for what needs a model that makes sense."""
    flags = ("--served-model-name", "HuggingFaceTB/SmolLM2-135M-Instruct", "--kv-cache-tokens", 8192)
    with Cluster(smollm, "--device", "cpu", *flags) as baton:
        yield baton


class Apart(Client):
    """Services that are each started by their own command."""

    def __init__(self, model, stack):
        self._port = free_port()
        super().__init__(f"127.0.0.1:{self._port}")
        self._model, self._stack = model, stack
        self.processes = {}

    def start(self, service, *more, **options):
        flags = ("--scheduler-address", self.address, "--device", "cpu", "--threads", 1, "--kv-cache-tokens", 2**16)
        flags = ("--grpc-port", self._port) if service == "scheduler" else (*flags, "--kv-transport", "grpc")
        self.processes[service] = self._stack.enter_context(
            Process(service, "--model", self._model, *flags, *more, **options)
        )
        return self.processes[service]


@pytest.fixture(scope="session")
def apart(model):
    """With the gRPC transport. The workers are up before there is a scheduler."""
    with contextlib.ExitStack() as stack:
        baton = Apart(model, stack)
        for worker in [baton.start("decode"), baton.start("prefill")]:
            worker.wait_for_output("joining the scheduler")
        baton.start("scheduler")
        baton.wait_until_serving()
        with baton.channel:
            yield baton
