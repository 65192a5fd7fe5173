"""Replays docker/Dockerfile without Docker: each step runs as written, in a new minimal Debian with Python.

That stands in for the image named by FROM. It needs root. To keep a replay: python -m tests.compose.image FOLDER
"""

import json
import os
import re
import shlex
import shutil
import ssl
import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import ROOT

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PYTHON_PACKAGES = "ca-certificates,python3-venv,python-is-python3,libpython3-dev"


def instructions():
    text = re.sub(r"^#.*\n", "", (ROOT / "docker/Dockerfile").read_text(), flags=re.MULTILINE)
    return [line.split(" ", 1) for line in text.replace("\\\n", "").splitlines() if line]


def mounting(root, binds):
    """Shell lines that furnish `root`. They are for a mount namespace of their own, so that nothing outlasts it."""
    lines = [f"mount --rbind /{folder} {root}/{folder}" for folder in ("dev", "sys")]
    lines.append(f"mount -t proc proc {root}/proc")
    for target, source in binds.items():
        place = f"{root}{target}"
        lines.append(f"mkdir -p {place if Path(source).is_dir() else Path(place).parent}")
        lines += [f"[ -e {place} ] || touch {place}", f"mount --bind {source} {place}"]
    return lines


class Image:
    def __init__(self, root):
        if os.geteuid() != 0 or not shutil.which("mmdebstrap"):
            pytest.fail("replaying the Dockerfile needs root and Debian's mmdebstrap", pytrace=False)
        self.root = root
        self.env, self.arguments = {"PATH": SYSTEM_PATH}, {}
        self.user, self.workdir, self.entrypoint = "0:0", "/", []
        for instruction, rest in instructions():
            if instruction not in ("EXPOSE", "CMD"):
                getattr(self, f"_{instruction.lower()}")(rest)

    def shell(self, script):
        """Runs as a RUN step does, with this machine's name server, certificates and options for pip."""
        pip = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
        binds = {path: path for path in pip.get("PIP_FIND_LINKS", "").split() if os.path.isdir(path)}
        binds["/etc/resolv.conf"] = "/etc/resolv.conf"
        if certificates := pip.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
            binds["/run/certificates"], pip["PIP_CERT"] = certificates, "/run/certificates"
        command = self.inside(self.root, ["sh", "-c", script], pip | self.arguments)
        lines = [*mounting(self.root, binds), command]
        result = subprocess.run(["unshare", "--mount", "sh", "-ec", "\n".join(lines)], capture_output=True, text=True)
        assert result.returncode == 0, f"{script}\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
        return result.stdout

    def inside(self, root, command, env):
        """The shell line that becomes `command`, as the image's user and with nothing of this environment."""
        home = "/root" if self.user == "0:0" else self.workdir
        variables = [f"{name}={value}" for name, value in ({"HOME": home} | self.env | env).items()]
        enter = ["chroot", f"--userspec={self.user}", "--groups=", str(root), "env", "-i", f"--chdir={self.workdir}"]
        return "exec " + shlex.join([*enter, *variables, *command])

    def _from(self, base):
        version, suite = re.fullmatch(r"python:([\d.]+)-slim-(\w+)", base).groups()
        command = ["mmdebstrap", "--quiet", "--variant=apt", f"--include={PYTHON_PACKAGES}", suite, self.root]
        subprocess.run(command, check=True)
        assert self.shell("python --version").startswith(f"Python {version}.")

    def _run(self, script):
        self.shell(script)

    def _copy(self, rest):
        *sources, target = rest.split()
        place = self.root / self.workdir.lstrip("/") / target
        for source in sources:
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().split(), f".dockerignore hides {source}"
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, place, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / source, place)

    def _env(self, rest):
        self.env |= self._pairs(rest)

    def _arg(self, rest):
        self.arguments |= {name: os.environ.get(name, default) for name, default in self._pairs(rest).items()}

    def _workdir(self, folder):
        self.workdir = folder
        (self.root / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)

    def _user(self, user):
        self.user = user

    def _entrypoint(self, words):
        self.entrypoint = json.loads(words)

    def _pairs(self, rest):
        return dict(string.Template(pair).substitute(self.env).split("=", 1) for pair in shlex.split(rest))


if __name__ == "__main__":
    print(Image(Path(sys.argv[1]).resolve()).shell("baton doctor"))
