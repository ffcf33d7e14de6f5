"""Each privilege of the DaemonSet, shown to be needed by what a pod without it cannot see."""

import copy
import json

import pytest

from harness import kubernetes_chart as chart
from harness.kubernetes_control import kubectl
from harness.kubernetes_pods import get
from harness.reports import finding, named


@pytest.fixture(scope="module")
def shipped(kubernetes_as_it_is):
    """The chart's pod, on the first node alone."""
    chart.deploy("condition.enabled=false", r"nodeSelector.kubernetes\.io/hostname=n001")
    yield get("daemonset/rdma-health", chart.namespace())["spec"]["template"]["spec"]
    chart.uninstall()


@pytest.fixture
def pod(shipped):
    return copy.deepcopy(shipped)


def report_of(lab, pod):
    patch = json.dumps([{"op": "replace", "path": "/spec/template/spec", "value": pod}])
    kubectl("patch", chart.namespace(), "daemonset/rdma-health", "--type=json", f"--patch={patch}")
    kubectl("rollout", "status", chart.namespace(), "daemonset/rdma-health")
    return chart.report(lab.node)


def trial(report, launcher):
    return named(report["launchers"], launcher)["trials"][0]


def test_without_the_hosts_pids_it_finds_no_runtime(kubernetes, pod):
    report = report_of(kubernetes, pod | {"hostPID": False})
    assert named(kubernetes.node.report()["launchers"], "containerd")["daemons"]
    assert not named(report["launchers"], "containerd")["daemons"]


def test_without_the_hosts_network_it_knows_no_subnet(kubernetes, pod):
    def prefix_lengths(report):
        return [gid["prefix_length"] for gid in report["rails"][0]["gids"]]

    # The lab has no CNI plugin, so the container makes its own network, which no probe reaches.
    daemon = named(pod["containers"], "daemon")
    daemon["command"][:0] = ["unshare", "--net"]
    del daemon["startupProbe"], daemon["livenessProbe"]
    assert prefix_lengths(report_of(kubernetes, pod)) == [None, None]
    assert prefix_lengths(kubernetes.node.report()) == [64, 24]


def test_with_capabilities_alone_it_can_open_no_device(kubernetes, pod):
    context = named(pod["containers"], "daemon")["securityContext"]
    context |= {"privileged": False, "capabilities": {"add": ["ALL"]}}
    report = report_of(kubernetes, pod)
    assert (trial(report, "ssh")["step"], trial(report, "ssh")["errno"]) == ("open", "EPERM")
    assert finding(report, "device_node_restricted")["leaves_unknown"]


def test_unless_root_lifts_its_limit_it_proves_no_higher_one(kubernetes, pod):
    command = named(pod["containers"], "daemon")["command"]
    command[:] = (word.replace("--memlock=unlimited", "") for word in command)
    assert "cannot raise its own memlock" in trial(report_of(kubernetes, pod), "ssh")["reason"]
