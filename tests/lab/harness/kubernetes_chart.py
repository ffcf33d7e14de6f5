"""The product on the lab's Kubernetes: its image, its chart, and what they show."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from . import debian, install
from .kubernetes import IMPORT, SETTINGS, Kubernetes
from .kubernetes_control import DIRECTORY, KUBECONFIG, kubectl, tool
from .kubernetes_pods import PATIENCE, get
from .node import CommandError, Json, Node, wait_for
from .paths import CACHE, CHECKOUT

CONDITION = "RDMAUnhealthy"
TAINT = "rdma-health/unhealthy"
NOT_ROOT = "nonRootPods=true"


def readme_command() -> list[str]:
    """The arguments of the README's `helm install`."""
    text = (CHECKOUT / "README.md").read_text().replace("\\\n", " ")
    (command,) = re.findall(r"^helm (install .*)", text, re.MULTILINE)
    return shlex.split(command, comments=True)


def namespace() -> str:
    words = readme_command()
    return f"--namespace={words[words.index('--namespace') + 1]}"


def helm(*arguments: str) -> str:
    homes = {f"HELM_{kind}_HOME": str(DIRECTORY) for kind in ("CACHE", "CONFIG", "DATA")}
    done = subprocess.run(
        [tool("helm"), *arguments],
        cwd=CHECKOUT,
        env=os.environ | homes | {"KUBECONFIG": str(KUBECONFIG)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise CommandError(f"helm {' '.join(arguments)}: {done.stderr}")
    return done.stdout


def load_image(lab: Kubernetes) -> None:
    """Builds it with the shipped script, and stands in for the registry that the README names."""
    repository = re.findall(r"image\.repository=(\S+)", " ".join(readme_command()))[0]
    chart = (CHECKOUT / "deploy/helm/rdma-health/Chart.yaml").read_text()
    version = re.findall(r'appVersion: "(.*)"', chart)[0]
    script = CHECKOUT / "deploy/image/build"
    with tempfile.TemporaryDirectory() as scratch:
        binary, archive = Path(scratch, "rdma-health"), Path(scratch, "image.tar")
        binary.write_bytes(install.binary())
        base = CACHE / f"image-base-{debian.digest([script.read_bytes()])}.tar"
        settings = {"BINARY": binary, "OUT": archive, "BASE": base}
        subprocess.run(
            [script, *debian.sources("trixie")],
            env=os.environ | settings | {"IMAGE": f"{repository}:{version}"},
            check=True,
        )
        image = archive.read_bytes()
    stamp = debian.digest([image])

    def load(node: Node) -> None:
        if node.out("cat /var/lib/lab/image 2>/dev/null || true") != stamp:
            node.run(f"{IMPORT}; echo {stamp} >/var/lib/lab/image", stdin=image, timeout=PATIENCE)

    lab.each(load)


def deploy(*settings: str) -> None:
    """With the README's command and the lab's timeouts, or as an upgrade where it is installed."""
    command = [*readme_command(), *(f"--set={it}" for it in settings)]
    if is_upgrade := helm("list", "--short", namespace()).strip():
        command[0] = "upgrade"
    config = "".join(f'{key} = "{value}"\n' for key, value in SETTINGS.items())
    helm(*command, f"--set-literal=config={config}")
    if is_upgrade:  # All nodes at once, where a rolling update would take each in turn.
        current = get("daemonset/rdma-health", namespace())["metadata"]["generation"]
        outdated = f"--selector=pod-template-generation,pod-template-generation!={current}"
        kubectl("delete", "pods", namespace(), outdated)
    kubectl("rollout", "status", namespace(), "daemonset/rdma-health")


def uninstall() -> None:
    helm("uninstall", "rdma-health", namespace(), "--ignore-not-found", f"--timeout={PATIENCE}s")
    wait_for(lambda: not get("pods", namespace())["items"], "the pods to go", PATIENCE, pause=3)


def pod_on(node: Node) -> Json:
    (pod,) = get("pods", namespace(), f"--field-selector=spec.nodeName={node.name}")["items"]
    return pod


def container_id(node: Node, name: str) -> str:
    (status,) = (it for it in pod_on(node)["status"]["containerStatuses"] if it["name"] == name)
    return status["containerID"].removeprefix("containerd://")


def report(node: Node, query: str = "fresh=1") -> Json:
    """From the daemon in the node's pod, on its socket. It may be starting, as after containerd has."""
    volumes = f"/var/lib/kubelet/pods/{pod_on(node)['metadata']['uid']}/volumes"
    script = f"""
        cd {volumes}/kubernetes.io~empty-dir/http-socket
        curl -sSf --retry 100 --retry-all-errors --retry-delay 3 \\
            --unix-socket http.sock 'http://localhost/v1/report?{query}'
    """
    return json.loads(node.run(script, timeout=PATIENCE).stdout)


def condition(name: str) -> Json:
    conditions = get("node", name)["status"].get("conditions", [])
    return next((it for it in conditions if it["type"] == CONDITION), {})


def await_condition(node: Node, status: str) -> Json:
    def has_it() -> Json | None:
        return found if (found := condition(node.name)).get("status") == status else None

    return wait_for(has_it, f"{CONDITION}={status} on {node.name}", PATIENCE, pause=3)


def tainted() -> list[str]:
    """The nodes that have our taint."""
    return [
        node["metadata"]["name"]
        for node in get("nodes")["items"]
        if any(taint["key"] == TAINT for taint in node["spec"].get("taints", []))
    ]
