"""A real kube-apiserver with its etcd, on loopback. It stores and validates; nothing runs what it accepts."""

import json
import secrets
import ssl
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.cluster import Process, free_port, wait_for
from tests.support.programs import require, run

NAMESPACE = "serving"


class ApiServer:
    def __init__(self, folder, port):
        self._url, self._certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        self.token = secrets.token_hex()
        self.kubeconfig = folder / "kubeconfig"
        cluster = {"server": self._url, "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def call(self, path, body=None):
        """Returns the status, and the reply's text after any warnings."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), headers)
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._certificate))
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            warnings = "".join(f"Warning: {text}\n" for text in reply.headers.get_all("Warning", []))
            return reply.status, warnings + reply.read().decode()

    def create(self, path, body):
        status, text = self.call(path, body)
        assert status == 201, text

    def objection(self, manifest):
        """What the server holds against creating this, be it only a warning, with unknown fields refused."""
        version, kind = manifest["apiVersion"], manifest["kind"]
        plural = kind.lower().removesuffix("y") + ("ies" if kind.endswith("y") else "s")
        path = f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{NAMESPACE}/{plural}"
        status, text = self.call(f"{path}?dryRun=All&fieldValidation=Strict", manifest)
        return None if status == 201 and not text.startswith("Warning") else text

    def is_ready(self):
        try:
            return self.call("/readyz")[0] == 200
        except OSError:  # no certificate yet, or no listener
            return False


@contextmanager
def api_server(folder):
    """Its namespace admits only pods of the `restricted` Pod Security Standard."""
    require("etcd", "kube-apiserver")
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    server = ApiServer(folder, port)
    (folder / "tokens.csv").write_text(f"{server.token},test,test,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    etcd_flags = (
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peers}",
    )
    server_flags = (
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # any other refuses a loopback address
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://issuer.invalid",
        f"--service-account-key-file={folder / 'accounts.key'}",
        f"--service-account-signing-key-file={folder / 'accounts.key'}",
    )
    with ExitStack() as stack:
        stack.enter_context(Process(*etcd_flags, program=["etcd"]))
        process = stack.enter_context(Process(*server_flags, program=["kube-apiserver"]))
        wait_for(server.is_ready, process.output)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        server.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        server.create(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}})
        yield server
