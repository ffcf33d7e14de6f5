"""A node that lost a device stays out until the device is back, or the admin says to forget it."""

import pytest

from harness.changes import FORGET, add_devices
from harness.hooks import HOOKS, drain_reason, install_hooks, settings
from harness.jobs import run_job
from harness.reports import alarms, finding, findings

ADD_RXE0 = "rdma link add rxe0 type rxe netdev eth1; udevadm settle"
STOP_AND_START = "systemctl stop rdma-health; {}; systemctl start rdma-health"
AS_AFTER_A_REBOOT = STOP_AND_START.format("rm -rf /run/rdma-health")


def gone(node):
    return sorted(found["device"] for found in findings(node.report(), code="device_gone"))


def test_a_node_without_its_device_stays_drained_until_the_device_is_back(lab):
    node = lab.node

    def reason_after_a_health_check():
        node.report()
        node.run(f"env -i {HOOKS}/slurm-health-check")
        return drain_reason(lab)

    install_hooks(node)
    settings(node, "ENFORCE_CODES=all")
    lab.head.change(":", undo="scontrol update NodeName=n001 State=RESUME 2>/dev/null || :")
    assert reason_after_a_health_check() == ""

    node.change(
        "rdma link delete rxe0",
        undo=f"{FORGET}; [ -e /sys/class/infiniband/rxe0 ] || {{ {ADD_RXE0}; }}",
    )
    assert run_job(lab, "slurm").step == "list"
    assert reason_after_a_health_check().startswith("rdma-health: ")

    for restart in (STOP_AND_START.format(":"), AS_AFTER_A_REBOOT):
        node.run(restart)
        finding(node.report(), "device_gone", device="rxe0", severity="fail", scope="node")
        assert reason_after_a_health_check().startswith("rdma-health: "), restart
    for directory in ("/var/lib", "/run"):
        assert "rxe0" in node.out(f"cat {directory}/rdma-health/seen.json")

    # A diskless node keeps nothing.
    node.run(f"{FORGET}; systemctl start rdma-health")
    assert gone(node) == []
    assert reason_after_a_health_check().startswith("rdma-health: ")

    node.run(ADD_RXE0)
    assert reason_after_a_health_check() == ""
    assert run_job(lab, "slurm").passed


@pytest.mark.wide
def test_forget_clears_a_device_that_was_removed_on_purpose(lab):
    node = lab.node
    add_devices(node, 3)
    assert not alarms(node.report())
    node.run("for n in 1 2 3; do rdma link delete rxe$n; done")
    assert gone(node) == ["rxe1", "rxe2", "rxe3"]

    assert node.login("rdma-health forget rxe2", check=False).returncode != 0
    node.run("rdma-health forget rxe1")
    assert gone(node) == ["rxe2", "rxe3"]
    node.run(AS_AFTER_A_REBOOT)
    assert gone(node) == ["rxe2", "rxe3"]

    node.run("rdma-health forget --all")
    assert not alarms(node.report())
    node.run(AS_AFTER_A_REBOOT)
    assert not alarms(node.report())
