"""Renders the Helm chart, and reads a container as a kubelet would."""

import re
import tempfile
from pathlib import Path

import yaml

from tests.support.membership import SECRET
from tests.support.programs import ROOT, run

CHART = ROOT / "deploy" / "helm"
POD_FIELDS = {"metadata.name": "pod-0", "status.podIP": "127.0.0.1"}


def helm(*arguments, values=None, kubeconfig=None, status=0):
    """Never reads the user's own configuration, nor reaches the user's cluster."""
    with tempfile.TemporaryDirectory() as home:
        env = {f"HELM_{kind}_HOME": home for kind in ("CACHE", "CONFIG", "DATA")}
        env["KUBECONFIG"] = str(kubeconfig or Path(home, "none"))
        if values is not None:
            file = Path(home, "values.yaml")
            file.write_text(yaml.safe_dump({"image": {"repository": "registry.example/baton"}} | values))
            arguments = (*arguments, "--values", file)
        return run("helm", *arguments, env=env, status=status)


def render(values, release="baton"):
    text = helm("template", release, CHART, values=values).stdout
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def of_kind(manifests, kind):
    return {manifest["metadata"]["name"]: manifest for manifest in manifests if manifest["kind"] == kind}


def pods(manifests):
    """Each Deployment's pod, by the Deployment's name."""
    return {name: deployment["spec"]["template"] for name, deployment in of_kind(manifests, "Deployment").items()}


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    return container


def command_line(container):
    """Its arguments and variables, with each $(NAME) filled in. A secret's value is made up."""
    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda reference: env[reference[1]], text)

    for variable in container["env"]:
        match variable:
            case {"value": value}:
                env[variable["name"]] = expand(value)
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                env[variable["name"]] = POD_FIELDS[path]
            case {"name": "BATON_CLUSTER_SECRET"}:
                env[variable["name"]] = SECRET
            case _:
                env[variable["name"]] = "secret"
    return [expand(argument) for argument in container["args"]], env
