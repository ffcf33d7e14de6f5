"""The shipped manifests of `preflight`, in pods that have no privilege."""

import json

import pytest
import yaml

from harness import job_image
from harness.jobs import VERBS_JOB
from harness.kubernetes_control import kubectl
from harness.kubernetes_pods import PATIENCE, WITH_DEVICE, base_spec, create, ended, get, log
from harness.node import wait_for
from harness.paths import CHECKOUT

MANIFESTS = CHECKOUT / "deploy/kubernetes"


@pytest.fixture
def cluster(kubernetes):
    """The nodes offer the manifests' resource. No plugin is behind it: `provide` stands in."""
    offer = json.dumps({"status": {it: {"rdma/hca": "8"} for it in ("capacity", "allocatable")}})
    for node in kubernetes.nodes:
        kubectl("patch", "node", node.name, "--subresource=status", f"--patch={offer}")
    yield kubernetes
    files = (f"--filename={file}" for file in MANIFESTS.glob("preflight-*.yaml"))
    kubectl("delete", "--ignore-not-found", "--cascade=foreground", *files)


def provide(node, *, device=True, memlock="infinity"):
    node.drop_in("containerd", f"LimitMEMLOCK={memlock}", restart=False)
    base_spec(node, "del(.process.rlimits)" + (f" | {WITH_DEVICE}" if device else ""))


def run_indexed_job(cluster):
    """Returns each pod's exit status, and what pod 0 printed."""
    kubectl("create", f"--filename={MANIFESTS}/preflight-job.yaml")
    selector = "--selector=batch.kubernetes.io/job-name=rdma-preflight"
    wait_for(lambda: len(get("pods", selector)["items"]) == 2, "the Job's pods", PATIENCE)
    pods = [ended(it["metadata"]["name"]) for it in get("pods", selector)["items"]]
    assert {pod["spec"]["nodeName"] for pod in pods} == set(cluster.NAMES)
    printed = log(cluster[pods[0]["spec"]["nodeName"]], pods[0], "preflight")
    print(printed)
    states = [pod["status"]["containerStatuses"][0]["state"] for pod in pods]
    return [state["terminated"]["exitCode"] for state in states], printed


def test_an_indexed_job_passes_traffic_between_two_pods(cluster):
    cluster.each(provide)
    statuses, printed = run_indexed_job(cluster)
    assert statuses == [0, 0]
    assert "2 ranks, 1 rail, 1 link" in printed


def test_the_pod_without_the_device_is_named(cluster):
    cluster.each(lambda node: provide(node, device=node.name == "n001"))
    statuses, printed = run_indexed_job(cluster)
    assert statuses == [86, 86]
    # Under the Job's failure policy, neither index is tried again.
    wait_for(
        lambda: get("job", "rdma-preflight")["status"].get("failedIndexes") == "0,1", "the Job"
    )
    assert len(get("pods", "--selector=batch.kubernetes.io/job-name=rdma-preflight")["items"]) == 2
    (failure,) = (line for line in printed.splitlines() if line.startswith("FAIL"))
    assert failure.startswith("FAIL device_node_missing on n002")
    assert "/dev/infiniband/uverbs0" in failure and "resources.limits" in printed


@pytest.mark.parametrize(("memlock", "starts"), [("8M", False), ("infinity", True)])
def test_the_init_container_starts_only_a_job_that_will_work(cluster, memlock, starts):
    provide(cluster.node, memlock=memlock)
    pod = yaml.safe_load((MANIFESTS / "preflight-init.yaml").read_text())
    pod["spec"]["nodeName"] = cluster.node.name
    pod["spec"]["containers"][0] |= {"image": job_image.IMAGE, "command": [VERBS_JOB]}
    create(pod)
    status = ended(pod["metadata"]["name"])["status"]
    assert status["phase"] == ("Succeeded" if starts else "Failed")
    if not starts:
        assert "waiting" in status["containerStatuses"][0]["state"]
        message = status["initContainerStatuses"][0]["state"]["terminated"]["message"]
        print(message)
        assert "FAIL memlock_low" in message
