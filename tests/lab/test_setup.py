"""The checks of a host's set-up that a guest without a card or a GPU can prove."""

import json
import re

import pytest

from harness.changes import apply_fix
from harness.rails import rping
from harness.reports import alarms, finding, findings, named, node_failures

SHM = "/dev/shm"


def unload_rdma_ucm(node):
    node.change("modprobe -r rdma_ucm", undo="modprobe rdma_ucm")


def preflight(node, script):
    """Runs `preflight` as alice, after `script` has mounted another /dev/shm over the guest's."""
    node.change(script, undo=f"umount {SHM}")
    done = node.login("rdma-health preflight --json", check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_a_blacklisted_rdma_ucm_stops_rping_until_the_fix_is_applied(lab):
    node = lab.node
    node.write("/etc/modprobe.d/site.conf", "blacklist rdma_ucm\n")
    unload_rdma_ucm(node)
    refused = node.run("timeout 10 rping -c -a 127.0.0.1 -C 1", check=False)
    assert refused.returncode and re.search("event.channel|No RDMA devices", refused.stderr)
    report = node.report()
    found = finding(report, "rdma_cm_missing", severity="warn")
    assert len(alarms(report)) == 1 and not node_failures(report)

    apply_fix(lab, node, found)
    assert not findings(node.report(), code="rdma_cm_missing")
    assert "ping data" in rping(lab, 64).stdout


@pytest.mark.wide
def test_an_rdma_ucm_that_the_kernel_loads_on_demand_raises_no_alarm(lab):
    node = lab.node
    unload_rdma_ucm(node)
    report = node.report()
    finding(report, "rdma_cm_missing", severity="info")
    assert not alarms(report)
    assert "ping data" in rping(lab, 64).stdout
    assert not findings(node.report(), code="rdma_cm_missing")


@pytest.mark.parametrize(
    "script",
    [
        f"mount -t tmpfs -o size=8M none {SHM}",
        f"mount -t tmpfs -o size=32M none {SHM}; fallocate -l 32M {SHM}/left-behind",
        f"mount -t tmpfs -o size=64M,nr_inodes=2 none {SHM}; touch {SHM}/left-behind",
    ],
    ids=["tiny", "full", "no inodes"],
)
def test_preflight_warns_of_a_dev_shm_without_room(lab, script):
    result = preflight(lab.node, script)
    assert SHM in finding(result, "shared_memory_low", severity="warn")["summary"]
    assert result["status"] == "warn"


@pytest.mark.wide
@pytest.mark.parametrize("size", ["64M", "0"], ids=["a container's default", "no limit"])
def test_a_dev_shm_with_room_is_enough_without_a_gpu(lab, size):
    result = preflight(lab.node, f"mount -t tmpfs -o size={size} none {SHM}")
    assert not findings(result, code="shared_memory_low")


@pytest.mark.slice
def test_an_interface_without_dcb_gives_no_finding_and_no_unreadable_source(lab):
    report = lab.node.report()
    dcb = named(report["sources"], "dcb")
    assert dcb["state"] == "absent" and "not supported" in dcb["detail"]
    assert [named(report["sources"], name)["state"] for name in ("pci", "setup")] == ["ok", "ok"]
    assert all("pfc" not in rail for rail in report["rails"])
    assert not findings(report, code="class_not_lossless")
    assert report["status"] == "ok" and not report["has_unknown"]
