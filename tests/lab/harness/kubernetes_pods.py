"""Pods on the lab's Kubernetes: the job as one, their logs, and containerd's settings for them."""

import json
import subprocess

from . import job_image
from .jobs import VERBS_JOB, Job
from .kubernetes import CONTAINERD
from .kubernetes_control import kubectl
from .node import Json, Node, wait_for

PATIENCE = 900
BASE_SPEC = "/etc/containerd/base.json"
# What a device plugin's answer adds to a container: the node, and the device cgroup's leave.
UVERBS = 'type: "c", major: 231, minor: 192'
WITH_DEVICE = f"""
    .linux.devices += [{{path: "/dev/infiniband/uverbs0", {UVERBS}, fileMode: 438}}]
    | .linux.resources.devices += [{{allow: true, {UVERBS}, access: "rw"}}]
"""


def get(*what: str) -> Json:
    return json.loads(kubectl("get", "--output=json", *what))


def create(*objects: Json) -> None:
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    kubectl("create", "--filename=-", stdin=json.dumps(listed))


def ended(name: str) -> Json:
    def has_ended() -> Json | None:
        pod = get("pod", name)
        return pod if pod["status"]["phase"] in ("Succeeded", "Failed") else None

    return wait_for(has_ended, f"the pod {name} to end", PATIENCE, pause=1)


def log(node: Node, pod: Json, container: str) -> str:
    """From the node's own file, since the API server cannot reach the kubelets."""
    files = f"/var/log/pods/*_{pod['metadata']['uid']}/{container}/*.log"
    return node.out(f"cat {files} | cut -d' ' -f4-")


def run_job(node: Node, options: str = "", context: Json | None = None) -> Job:
    """By default not as root, and privileged: that gives it the device, and no capability."""
    container = {
        "name": "job",
        "image": job_image.IMAGE,
        "command": [VERBS_JOB, *options.split()],
        "securityContext": context or {"privileged": True, "runAsUser": 1000},
    }
    spec = {"nodeName": node.name, "hostNetwork": True, "restartPolicy": "Never"}
    spec |= {"automountServiceAccountToken": False, "containers": [container]}
    name = f"job-on-{node.name}"
    create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    try:
        output = log(node, ended(name), "job")
    finally:
        kubectl("delete", "pod", name)
    return Job.parse(subprocess.CompletedProcess("the pod", 0, output, ""))


def base_spec(node: Node, edit: str = ".") -> None:
    """Has containerd start pods from what `ctr oci spec` prints, after this filter of jq."""
    runtime = 'runtime_type = "io.containerd.runc.v2"\n'
    config = CONTAINERD.replace(runtime, f'{runtime}  base_runtime_spec = "{BASE_SPEC}"\n')
    node.run(
        f"""
        cat >/etc/containerd/config.toml
        ctr oci spec | jq '{edit}' >{BASE_SPEC}
        systemctl restart containerd
        """,
        stdin=config.encode(),
    )
