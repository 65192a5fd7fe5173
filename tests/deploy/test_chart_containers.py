"""The chart's containers, run as processes with their own arguments, probes and stop signal."""

import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import Authority
from tests.support.chart import command_line, container_of, pods, render
from tests.support.cluster import DEADLINE_S, START_DEADLINE_S, Client, Process, free_port, wait_for
from tests.support.programs import run
from tests.support.web import Web

pytestmark = pytest.mark.interop


class Container:
    """Each of its ports is moved to a free one on loopback, by flags that follow its own."""

    def __init__(self, pod, stack, scheduler_address=None, secrets=None):
        """`secrets` is a folder that stands for /etc/baton and for /run/secrets."""
        self._spec = container_of(pod)
        arguments, env = command_line(self._spec)
        mounts = re.compile("/etc/baton|/run/secrets")
        arguments = [mounts.sub(str(secrets), argument) for argument in arguments]
        self._env = env = {name: mounts.sub(str(secrets), value) for name, value in env.items()}
        self._ports = {}
        for port in self._spec["ports"]:
            self._ports[port["name"]] = self._ports[port["containerPort"]] = free_port()
        for flag, _, port in [argument.partition("=") for argument in arguments]:
            if flag.endswith("-port"):
                arguments.append(f"{flag}={self._ports[int(port)]}")
        arguments.append(f"--scheduler-address={scheduler_address}" if scheduler_address else "--host=127.0.0.1")
        del env["HOME"]  # a folder of the pod's
        self.process = stack.enter_context(Process(*arguments, env=env))
        self.address = f"127.0.0.1:{self._ports['grpc']}"
        self.cluster_address = f"127.0.0.1:{self._ports.get('cluster')}"
        self.url = f"http://127.0.0.1:{self._ports.get('http')}"

    def passes(self, probe):
        try:
            match self._spec[f"{probe}Probe"]:
                case {"httpGet": {"path": path, "port": port, "scheme": scheme}}:
                    with Web(f"{scheme.lower()}://127.0.0.1:{self._ports[port]}") as web:  # which trusts anyone
                        return web.get(path).status_code == 200
                case {"exec": {"command": command}}:
                    line = [word.replace("50052", str(self._ports[50052])) for word in command]
                    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
                    return run(*line, env=self._env | path, status=None).returncode == 0
                case {"grpc": {"service": service, "port": port}}:
                    with grpc.insecure_channel(f"127.0.0.1:{self._ports[port]}") as channel:
                        request = health_pb2.HealthCheckRequest(service=service)
                        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=DEADLINE_S)
                    return reply.status == reply.SERVING
        except (httpx2.TransportError, grpc.RpcError):
            return False

    def wait_for(self, probe):
        wait_for(lambda: self.passes(probe), self.process.output, START_DEADLINE_S)


def cpu_pods(layout, model, **values):
    flags = {"scheduler": {"placement": "split"}, "worker": {"threads": 1, "kv-cache-tokens": 4096}}
    values |= {"layout": layout, "model": {"name": str(model)}, "gpu": {"enabled": False}, "flags": flags}
    return pods(render(values))


def assert_a_stream_outlasts_sigterm(front):
    client = Client(front.address)
    with client.channel:
        stream = client.stream(prompt="Hello", max_tokens=400, ignore_eos=True)
        next(stream)
        front.process.process.send_signal(signal.SIGTERM)
        *_, last = stream
    assert (last.usage.output_tokens, last.route.transport) == (400, "nixl")
    assert front.process.process.wait(DEADLINE_S) == 0


def test_a_paired_pod_serves_and_drains(tiny_model):
    with ExitStack() as stack:
        pod = Container(cpu_pods("paired", tiny_model)["baton-paired"], stack)
        for probe in ("startup", "liveness", "readiness"):
            pod.wait_for(probe)
        assert_a_stream_outlasts_sigterm(pod)


def test_keys_close_the_routes_but_not_the_probes(tiny_model, tmp_path):
    (tmp_path / "config.yaml").write_text("version: 1\ntenants: {search: {key_files: [search.keys]}}")
    (tmp_path / "search.keys").write_text("of-search")
    templates = cpu_pods("separate", tiny_model, apiKeySecret="keys", configSecret="tenants")
    with ExitStack() as stack:
        scheduler = Container(templates["baton-scheduler"], stack, secrets=tmp_path)
        scheduler.wait_for("startup")
        assert scheduler.passes("liveness")
        web = stack.enter_context(Web(scheduler.url))
        for key, status in {"secret": 200, "of-search": 200, "other": 401}.items():
            assert web.get("/status", headers={"authorization": f"Bearer {key}"}).status_code == status


def test_separate_pods_are_alive_alone_and_ready_together(tiny_model):
    templates = cpu_pods("separate", tiny_model)
    with ExitStack() as stack:
        scheduler = Container(templates["baton-scheduler"], stack)
        scheduler.wait_for("startup")
        assert scheduler.passes("liveness")
        assert not scheduler.passes("readiness")

        workers = [
            Container(templates[f"baton-{role}"], stack, scheduler.cluster_address) for role in ("prefill", "decode")
        ]
        for container in (*workers, scheduler):
            container.wait_for("startup")
            container.wait_for("readiness")
        assert_a_stream_outlasts_sigterm(scheduler)

        for worker in workers:
            wait_for(lambda worker=worker: not worker.passes("readiness"), "ready without a scheduler")
            assert worker.passes("liveness")


def test_pods_pass_their_probes_under_both_kinds_of_tls(tiny_model, tmp_path):
    issued = Authority(tmp_path).issue("member")
    for mount in tmp_path / "tls", tmp_path / "cluster-tls":
        mount.mkdir()
        for file, key in zip(issued, ("tls.crt", "tls.key", "ca.crt"), strict=True):
            shutil.copyfile(file, mount / key)
    templates = cpu_pods("separate", tiny_model, tlsSecret="front", clusterTlsSecret="members")
    with ExitStack() as stack:
        scheduler = Container(templates["baton-scheduler"], stack, secrets=tmp_path)
        worker = Container(templates["baton-decode"], stack, scheduler.cluster_address, tmp_path)
        for container, probe in (scheduler, "startup"), (worker, "readiness"), (scheduler, "liveness"):
            container.wait_for(probe)
        assert scheduler.process.stop() == 0
        wait_for(lambda: not worker.passes("readiness"), "ready without a scheduler")
        assert worker.passes("liveness")
