"""Runs the Baton services of a resolved compose file without Docker, in containers made of Linux's own parts.

Each has its own network, mount and host-name namespaces, and its own writable layer over the image. They share a
network on which names resolve, with no way out. PID and IPC namespaces are private unless the file says `host`.
"""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.compose.image import mounting
from tests.support.cluster import Process, wait_for
from tests.support.programs import ROOT, require, run

OUTSIDE = "10.77.0.1"  # the bridge, where a test serves what is no service of Baton's


def resolve(folder, *files, dotenv="", flags=()):
    """As `docker compose` sees the files, from `folder` and with no variables but those of `dotenv`."""
    require("docker-compose")
    if dotenv:
        (folder / ".env").write_text(dotenv)
    command = [shutil.which("docker-compose"), "--project-directory", folder, *flags]
    command += [f"--file={ROOT / file}" for file in files]
    result = subprocess.run([*command, "config", "--format", "json"], env={}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


class Stack(contextlib.ExitStack):
    def __init__(self, image, folder):
        super().__init__()
        require("ip")
        self.image, self.folder = image, folder
        self.hosts = folder / "hosts"
        self.hosts.write_text(f"127.0.0.1 localhost\n{OUTSIDE} jaeger hub\n")
        self._count = 1

    def __enter__(self):
        self.switch = self._network()
        self._ip(self.switch, "link add bridge type bridge", f"addr add {OUTSIDE}/24 dev bridge", "link set bridge up")
        return super().__enter__()

    def outside(self, function):
        """Calls it on a thread whose sockets are on the bridge."""

        def call():
            with open(f"/run/netns/{self.switch}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def start(self, project, name, variables):
        """`variables` are compose's own, which it reads secrets from."""
        service = project["services"][name]
        network, address = self._attach()
        with self.hosts.open("a") as hosts:
            hosts.write(f"{address} {name} {network}\n")  # the second is its host name, as a container's id is
        binds = {"/etc/hosts": self.hosts}
        for volume in service["volumes"]:
            binds[volume["target"]] = self._volume(volume)
        for use in service["secrets"]:
            binds[f"/run/secrets/{use['target']}"] = self._secret(project["secrets"][use["source"]], variables)
        return self.enter_context(Container(self.image, service, network, address, self.folder / network, binds))

    def _volume(self, volume):
        """A new one starts as a copy of the image's folder, with its owner."""
        if volume["type"] == "bind":
            return volume["source"]
        if not (place := self.folder / volume["source"]).exists():
            run("cp", "--archive", f"{self.image.root}{volume['target']}", place)
        return place

    def _secret(self, secret, variables):
        if "file" in secret:
            return secret["file"]
        place = self.folder / secret["name"]
        place.write_text(variables[secret["environment"]])
        place.chmod(0o444)
        return place

    def _attach(self):
        self._count += 1
        network, address, port = self._network(), f"10.77.0.{self._count}", f"port{self._count}"
        self._ip(self.switch, f"link add {port} type veth peer name eth0 netns {network}")
        self._ip(self.switch, f"link set {port} master bridge up")
        self._ip(network, f"addr add {address}/24 dev eth0", "link set eth0 up")
        return network, address

    def _network(self):
        name = f"baton-{uuid.uuid4().hex[:8]}"
        run("ip", "netns", "add", name)
        self.callback(run, "ip", "netns", "delete", name)
        self._ip(name, "link set lo up")
        return name

    def _ip(self, network, *commands):
        for command in commands:
            run("ip", "-netns", network, *command.split())


class Container(Process):
    def __init__(self, image, service, network, address, folder, binds):
        self.image, self.service, self.address, self.root = image, service, address, folder / "root"
        for part in ("root", "upper", "work"):
            (folder / part).mkdir(parents=True)
        layers = f"lowerdir={image.root},upperdir={folder}/upper,workdir={folder}/work"
        lines = [f"hostname {network}", f"mount -t overlay overlay -o {layers} {self.root}"]
        lines += mounting(self.root, binds)
        private = []
        if service.get("pid") != "host":
            private += ["--pid", "--kill-child"]
        if service.get("ipc") != "host":
            private += ["--ipc"]
            lines.append(f"mount -t tmpfs -o size=64m shm {self.root}/dev/shm")
        lines.append(image.inside(self.root, [*image.entrypoint, *service["command"]], service["environment"]))
        program = ["ip", "netns", "exec", network, "unshare", "--mount", "--uts", *private]
        super().__init__("sh", "-ec", "\n".join(lines), program=program)
        self.pid = wait_for(self._main_process, self.output)

    def __exit__(self, *error):
        """`unshare --kill-child` does not reach a child that has changed its user."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in self.children():
                child.kill()
        return super().__exit__(*error)

    def execute(self, *command):
        """As `docker exec`."""
        line = self.image.inside(self.root, command, self.service["environment"])
        enter = shlex.split(f"--target {self.pid} --mount --net --uts --ipc --pid")
        return run("nsenter", *enter, "sh", "-c", line, status=None)

    def is_healthy(self):
        assert self.process.poll() is None, self.output()
        kind, *command = self.service["healthcheck"]["test"]
        assert kind == "CMD"
        return self.execute(*command).returncode == 0

    def _main_process(self):
        """Once it has entered the image."""
        assert self.process.poll() is None, self.output()
        for pid in (self.process.pid, *(child.pid for child in self.children())):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/root") == str(self.root):
                    return pid
        return None
