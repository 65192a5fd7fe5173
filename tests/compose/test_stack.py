"""The image and the CPU stack, as near to `docker compose up` as a machine without Docker comes."""

import json
import os
import shutil
import signal
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.compose.image import Image
from tests.compose.stack import OUTSIDE, Stack, resolve
from tests.support.cluster import START_DEADLINE_S, wait_for
from tests.support.collector import Collector
from tests.support.hub import TOKEN, Handler, Hub, Repository

pytestmark = [pytest.mark.interop, pytest.mark.timeout(1200)]

MODEL = "maker/gated"
VARIABLES = {
    "BATON_MODEL": MODEL,
    "HF_TOKEN": TOKEN,
    "HF_ENDPOINT": "http://hub:8080",
    "BATON_THREADS": "1",
    "BATON_PLACEMENT": "split",
    "BATON_API_KEY": "of-the-operator",
    "BATON_CONFIG_DIR": "./config",
}


class HeldDownloads(Handler):
    def do_GET(self):
        if self.path.endswith(".safetensors"):
            self.server.downloads[self.path] += 1
            self.server.released.wait(START_DEADLINE_S)
        super().do_GET()


class SlowHub(Hub):
    """Sends no weights until it is released."""

    def __init__(self, folder, gated=True):
        super().__init__()
        self.RequestHandlerClass, self.downloads, self.released = HeldDownloads, Counter(), threading.Event()
        self.repositories[MODEL] = Repository(gated=gated)
        self.repositories[MODEL].push({path.name: path.read_bytes() for path in folder.iterdir()})
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_bind(self):
        self.server_address = (OUTSIDE, 8080)
        super().server_bind()


def serve_as_jaeger(collector):
    server = grpc.server(ThreadPoolExecutor(2))
    add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port(f"{OUTSIDE}:4317")
    server.start()
    return server


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Image(folder / "root")
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


def test_the_image_is_not_root_and_can_compile_what_triton_does(image):
    assert image.shell("id -u").strip() == "10001"
    (image.root / "tmp/launcher.c").write_text("#include <Python.h>\nint answer(void) { return 42; }")
    headers = image.shell("python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))'").strip()
    image.shell(f"gcc -shared -fPIC -I{headers} /tmp/launcher.c -o /cache/launcher.so")
    assert image.shell("python -c 'import ctypes; print(ctypes.CDLL(\"/cache/launcher.so\").answer())'") == "42\n"
    image.shell("rm /cache/launcher.so")


def test_the_scheduler_starts_with_no_token_key_or_config(image, tiny_model, tmp_path):
    """Their mounts are then /dev/null, and their variables empty."""
    project = resolve(tmp_path, "compose.yaml", dotenv=f"BATON_MODEL={MODEL}\nHF_ENDPOINT=http://hub:8080\n")
    with Stack(image, tmp_path) as stack:
        stack.callback(stack.enter_context(stack.outside(lambda: SlowHub(tiny_model, gated=False))).shutdown)
        scheduler = stack.start(project, "scheduler", {})
        scheduler.wait_for_output("is listening")
        assert json.loads(scheduler.execute("baton", "status", "--json").stdout)["model"] == MODEL


def test_the_cpu_stack_downloads_once_and_answers_through_the_split_path(image, tiny_model, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("version: 1\ntenants: {search: {key_files: [search.keys]}}")
    (tmp_path / "config/search.keys").write_text("of-search")
    dotenv = "".join(f"{name}={value}\n" for name, value in VARIABLES.items())
    project = resolve(tmp_path, "compose.yaml", "compose.cpu.yaml", dotenv=dotenv)
    with Stack(image, tmp_path) as stack, Collector() as collector:
        stack.callback(stack.outside(lambda: serve_as_jaeger(collector)).stop, None)
        hub = stack.enter_context(stack.outside(lambda: SlowHub(tiny_model)))
        stack.callback(hub.shutdown)
        stack.callback(hub.released.set)
        *workers, scheduler = everyone = [
            stack.start(project, name, VARIABLES) for name in ("prefill", "decode", "scheduler")
        ]

        for worker in workers:
            worker.wait_for_output("downloading weights")
        scheduler.wait_for_output("is listening")
        assert not any(container.is_healthy() for container in everyone)
        hub.released.set()
        for container in everyone:
            wait_for(lambda: container.is_healthy() or time.sleep(2), container.output, START_DEADLINE_S)  # noqa: B023
        assert list(hub.downloads.values()) == [1]
        assert len({os.readlink(f"/proc/{container.pid}/ns/net") for container in everyone}) == len(everyone)

        body = json.dumps({"model": MODEL, "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}).encode()
        headers = {"Content-Type": "application/json", "Authorization": "Bearer of-search"}
        request = urllib.request.Request(f"http://{scheduler.address}:8000/v1/completions", body, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        reply = stack.outside(lambda: json.load(direct.open(request, timeout=60)))
        route = reply["route"]
        assert (reply["usage"]["completion_tokens"], route["transport"], route["tenant"]) == (8, "nixl", "search")
        assert route["prefill_worker"].startswith("prefill")
        assert route["decode_worker"].startswith("decode")
        wait_for(lambda: len({service for service, _ in collector.trace(route["trace_id"])}) == 3, "no whole trace")
        assert list((tmp_path / "kernels").iterdir())
        # A plain copy exists only between workers that see each other's processes.
        [link] = json.loads(scheduler.execute("baton", "status", "--json").stdout)["links"]
        assert link["plain_copy_gb_per_s"] > 0

        # The scheduler's container is Docker's default one, and the doctor must tell it from a worker's.
        assert "does not share its PID or IPC" in scheduler.execute("baton", "doctor").stdout
        doctor = workers[0].execute("baton", "doctor")
        assert (doctor.returncode, "ok    namespaces" in doctor.stdout) == (0, True), doctor.stdout

        for container in reversed(everyone):
            os.kill(container.pid, signal.SIGTERM)
            assert container.process.wait(45) == 0
            assert TOKEN not in container.output()
