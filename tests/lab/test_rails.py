"""Faults of a rail: a real tool fails, the service names the fault, and its fix makes the tool pass."""

import json
import re

import pytest

from harness.changes import FORGET, apply_fix
from harness.node import wait_for
from harness.rails import change_rail, perftest, rail, rping
from harness.reports import alarms, finding, findings, named

ADDRESS = "10.0.0.2/24 dev eth1"
MOVE_THE_INDEX = f"""
    ip address delete {ADDRESS}; ip address add 2001:db8::2/64 dev eth1 nodad
    ip address add {ADDRESS}
"""


@pytest.mark.slice
def test_a_flushed_address(lab):
    assert not alarms(lab.node.report())
    change_rail(lab, "ip -4 address flush dev eth1")
    # To itself, so that it is the GID that fails, and not perftest's own TCP.
    assert not perftest(lab, 1, peer=lab.node)

    report = lab.node.report()
    found = finding(report, "roce_gid_missing", device="rxe0", severity="fail", scope="node")
    assert len(alarms(report)) == 1
    apply_fix(lab, lab.node, found)
    assert perftest(lab, 1, peer=lab.node) and perftest(lab, 1)
    assert not alarms(lab.node.report())


def test_an_ipv6_address_takes_the_index_of_the_ipv4_one(lab):
    assert not alarms(lab.node.report())
    change_rail(lab, MOVE_THE_INDEX)
    assert not perftest(lab, 1)

    apply_fix(lab, lab.node, finding(lab.node.report(), "gid_index_moved", device="rxe0"))
    assert perftest(lab, 1)
    assert "2001:db8::2/64" in lab.node.out("ip address show dev eth1")
    assert not alarms(lab.node.report())


@pytest.mark.parametrize(
    ("library", "path"),
    [("ucx", "/etc/ucx/ucx.conf"), pytest.param("nccl", "/etc/nccl.conf", marks=pytest.mark.wide)],
)
def test_an_index_that_a_library_is_pinned_to_is_taken(lab, library, path):
    def pinned_index():
        return rail(lab.node.report())[library]["gid_index"]

    lab.node.write(path, f"{library.upper()}_IB_GID_INDEX=1\n")
    assert not alarms(lab.node.report())
    change_rail(lab, MOVE_THE_INDEX)
    assert not perftest(lab, pinned_index())

    report = lab.node.report()
    assert not findings(report, code="trial_failed")
    apply_fix(lab, lab.node, finding(report, "gid_index_wrong"))
    assert perftest(lab, pinned_index())
    assert not findings(lab.node.report(), code="gid_index_wrong")


def test_mtus_that_differ_between_nodes(lab):
    def differences():
        lab.each(lambda node: node.report())
        done = lab.head.run("rdma-health cluster --json --timeout 30s head,n001", check=False)
        return findings(json.loads(done.stdout), code="mtu_unlike_peers")

    lab.each(lambda node: node.configure('roles = ["compute"]\njob_launchers = ["ssh"]\n'))
    assert differences() == []
    change_rail(lab, "ip link set eth1 mtu 9000")
    assert rping(lab, 64).returncode == 0
    assert rping(lab, 8192, seconds=4).returncode != 0

    (found,) = differences()
    host = {"head": lab.head, "n001": lab.node}[found["hosts"]["list"]]
    lab.head.change(":", undo=f"{FORGET}; ip link set eth1 mtu 1500")
    apply_fix(lab, host, found)
    assert "ping data" in rping(lab, 8192).stdout
    assert perftest(lab, 1)
    assert differences() == []


@pytest.mark.wide
def test_three_flaps_of_4_seconds_are_named_and_outlast_a_restart(lab):
    node = lab.node
    assert not alarms(node.report())
    change_rail(lab, "ip link set eth1 down")
    assert not perftest(lab, 1, peer=node)
    flap = "ip link set eth1 down; sleep 4; ip link set eth1 up; sleep 1"
    node.run(f"sleep 2; ip link set eth1 up; sleep 1; {flap}; {flap}")
    wait_for(lambda: rail(node.report(fresh=False))["active"], "the port")
    assert perftest(lab, 1)

    for _ in ("before a restart", "after it"):
        report = node.report(fresh=False)
        finding(report, "link_flapping", device="rxe0", severity="warn")
        assert rail(report)["recent"]["link_downed"] == 3
        node.run("systemctl restart rdma-health")
    events = json.loads(node.out("rdma-health history --json --since 5m"))["events"]
    states = [it["after"] for it in events if (it["device"], it["what"]) == ("rxe0", "state")]
    assert states == ["down", "active"] * 3
    assert "link_flapping" in node.out("rdma-health history")

    # These are too short for any cycle to see the port down.
    node.run("for _ in 1 2; do ip link set eth1 down; ip link set eth1 up; sleep 1.2; done")
    finding(node.report(), "link_flapping", device="rxe0", severity="fail", scope="node")


def test_a_bond_that_loses_a_member(lab):
    def speed():
        return int(node.out("cat /sys/class/net/bond7/speed"))

    node = lab.head
    node.change(
        """modprobe bonding max_bonds=0; ip link add bond7 type bond mode balance-xor miimon 100
        for n in 1 2; do
            ip link add member$n type veth peer name far$n
            ip link set member$n master bond7; ip link set far$n up
        done
        ip address add 10.0.1.1/24 dev bond7; ip link set bond7 up
        rdma link add rxe1 type rxe netdev bond7""",
        undo=f"{FORGET}; for name in bond7 member1 member2; do ip link delete $name; done",
    )
    wait_for(lambda: speed() == 20000, "both members")
    assert not findings(node.report(), code="rail_slow")

    node.run("ip link set far2 down")
    wait_for(lambda: speed() == 10000, "half the speed")
    report = node.report()
    assert rail(report, "rxe1")["active"]
    found = finding(report, "rail_slow", device="rxe1", severity="warn")
    assert [it["source"] for it in found["evidence"]] == ["member2"]

    node.run("ip link set far2 up")
    wait_for(lambda: speed() == 20000, "both members")
    assert not findings(node.report(), code="rail_slow")


def test_a_port_without_a_link_costs_no_line_in_the_kernel_log(lab):
    """Soft-RoCE asks for an interface's speed as irdma does, and a dummy has none to tell."""

    def lines():
        return node.out("dmesg").count("idle1 speed is unknown")

    node = lab.head
    node.change(
        """ip link add idle1 type dummy; rdma link add rxe1 type rxe netdev idle1
        udevadm settle""",
        undo=f"{FORGET}; ip link delete idle1",
    )
    before = lines()
    assert node.out("cat /sys/class/infiniband/rxe1/ports/1/state").endswith("DOWN")
    assert lines() > before

    for change in (":", "ip link set idle1 carrier off; ip link set idle1 up"):
        node.run(change)
        node.report()
        before = lines()
        assert named(node.report()["devices"], "rxe1")["ports"][0]["state"] == "down"
        assert lines() == before


def test_prefixes_routes_and_the_mtu_are_those_that_the_standard_tools_show(lab):
    node = lab.head
    node.change(
        """ip link add dummy1 up mtu 1104 type dummy; ip address add 10.0.1.1/25 dev dummy1
        ip link add link dummy1 name vlan7 up type vlan id 7
        ip address add 10.0.7.1/28 dev vlan7
        ip route add default via 10.0.1.2 table 1001
        ip route add 10.8.0.0/16 nexthop via 10.0.0.9 nexthop via 10.0.1.2
        ip route add blackhole 10.9.0.0/16 table 1001
        rdma link add rxe1 type rxe netdev dummy1""",
        undo=f"{FORGET}; ip link delete dummy1; ip route flush table 1001",
    )
    found = rail(node.report(), "rxe1")
    assert {
        gid["address"]: gid["prefix_length"] for gid in found["gids"] if "." in gid["address"]
    } == {
        "::ffff:10.0.1.1": 25,
        "::ffff:10.0.7.1": 28,
    }
    assert all(found[library]["gid"] in found["gids"] for library in ("nccl", "ucx"))
    assert found["routes"] == ["0.0.0.0/0", "10.0.1.0/25", "10.0.7.0/28", "10.8.0.0/16"]
    assert found["mtu"] == int(
        re.search(r"active_mtu:\s+(\d+)", node.out("ibv_devinfo -d rxe1"))[1]
    )

    routes = "".join(f"route add 10.10.{n}.0/24 dev dummy1\n" for n in range(64))
    node.run("ip -batch -", stdin=routes.encode())
    report = node.report()
    assert rail(report, "rxe1")["routes"] is None
    assert rail(report)["routes"] == ["10.0.0.0/24", "10.8.0.0/16", "fe80::/64"]


def test_a_bundle_replays_to_the_same_rails(lab):
    change_rail(lab, MOVE_THE_INDEX)
    lab.node.change("mkdir /tmp/bundle", undo="rm -r /tmp/bundle")
    lab.node.run("cd /tmp/bundle; rdma-health bundle; tar -xf *.tar.gz --strip-components 1")
    packed = json.loads(lab.node.out("cat /tmp/bundle/report.json"))
    replay = lab.node.run("rdma-health check --json --path.sysfs /tmp/bundle/sys", check=False)

    def from_sysfs(report):
        found = rail(report)
        gids = [(gid["index"], gid["address"], gid["netdev"]) for gid in found["gids"]]
        return gids, found["mtu"], found["netdev"], found["counters"]

    assert from_sysfs(json.loads(replay.stdout)) == from_sysfs(packed)
    assert rail(json.loads(replay.stdout))["ucx"]["gid_index"] == 2
