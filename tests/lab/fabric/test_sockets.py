"""`socket_unreachable`, held against the real NCCL in two releases."""

import shlex

import pytest

from harness import faults, nccl, preflight
from harness.fabric import HOSTS, NETWORKS, RAILS
from harness.faults import blackhole, filter_ports
from harness.preflight import PREFLIGHT, blamed
from harness.reports import findings

CODE = "socket_unreachable"
ALL = "n[001-004]"
ETH1 = {"NCCL_SOCKET_IFNAME": "=eth1"}
# An empty value overrides the site's file, and leaves the choice to NCCL.
UNSET = "NCCL_SOCKET_IFNAME="
ROOT = "NCCL_COMM_ID=n001:23456"
# NCCL tries a connection again for a minute or more, so a job that is to fail is cut short.
BRIEF = {"patience": 6, "devices": [(0, 0)]}


def exporting(variables, **of_hosts):
    return {host: f"export NCCL_DEBUG=INFO {of_hosts.get(host, variables)}" for host in HOSTS}


def add_ib0(node, kind, script):
    """An interface that NCCL prefers by its name. In the script, $n is the host's number."""
    number = HOSTS.index(node.name) + 1
    node.change(f"n={number}; ip link add ib0 up {kind}; {script}", undo="ip link delete ib0")


def the_finding(result):
    (found,) = (it for it in result["findings"] if it["code"] == CODE)
    return found


def assert_same_interfaces(result, job):
    predicted = {HOSTS[it["rank"]]: it["interface"] for it in result["sockets"]}
    assert [predicted[rank.host] for rank in job.ranks] == [rank.interface for rank in job.ranks]


def assert_passes(fabric, before):
    jobs = nccl.run(fabric, before, devices=[(0, 0)])
    result = preflight.run(fabric, before=before)
    assert [job.passed for job in jobs] == [True, True]
    assert result["status"] == "ok"
    assert all(it["reached"] for it in result["sockets"])
    for job in jobs:
        assert_same_interfaces(result, job)
    return result["sockets"][0]["interface"]


def assert_fails(fabric, before, hosts, words):
    jobs = nccl.run(fabric, before, **BRIEF)
    result = preflight.run(fabric, before=before)
    assert [job.passed for job in jobs] == [False, False]
    assert (result["status"], blamed(result)) == ("fail", {(CODE, hosts, None)})
    assert result["bad_hosts"]["list"] == ("" if hosts == ALL else hosts)
    for job in jobs:
        assert_same_interfaces(result, job)
    finding = the_finding(result)
    assert words in finding["summary"]
    return finding


def assert_cured(fabric, before, finding, expected):
    """Exports what the fix's own sentence says."""
    printed = finding["fix"]["summary"].removeprefix("Export ").split(" for all ranks")[0]
    assert dict(it.split("=", 1) for it in shlex.split(printed)) == finding["export"] == expected
    assert_passes(fabric, {host: f"{script}; export {printed}" for host, script in before.items()})


@pytest.mark.parametrize(
    ("variables", "interface"),
    [
        ("NCCL_SOCKET_IFNAME=eth3,eth2", "eth2"),
        ("NCCL_SOCKET_IFNAME=^=lo,eth0,eth1,eth2", "eth3"),
        ("NCCL_SOCKET_FAMILY=AF_INET6", "eth1"),
        (f"{UNSET} {ROOT}", "eth1"),
    ],
)
def test_a_setting_that_works(fabric, variables, interface):
    assert assert_passes(fabric, exporting(variables)) == interface


def test_an_interface_named_ib_is_preferred(fabric):
    address = "ip address add 10.9.0.$n/24 dev ib0"
    # The lab's switch finds a guest by the last byte of a MAC.
    macvlan = "link eth1 address 52:54:00:00:09:0$n type macvlan"
    fabric.each(lambda node: add_ib0(node, macvlan, address))
    assert assert_passes(fabric, exporting(UNSET)) == "ib0"


@pytest.mark.slice
def test_the_first_interface_has_one_address_on_all_hosts(fabric):
    fabric.each(lambda node: node.run("echo NCCL_IB_HCA=rxe >/etc/nccl.conf"))
    before = dict.fromkeys(HOSTS, ":")
    finding = assert_fails(fabric, before, ALL, "eth0, whose address other hosts have too")
    assert_cured(fabric, before, finding, ETH1)


def test_no_interface_has_the_name(fabric):
    before = exporting("NCCL_SOCKET_IFNAME=bond0")
    assert_cured(fabric, before, assert_fails(fabric, before, ALL, "no usable interface"), ETH1)


def test_check_agrees_with_nccl_on_an_interface_in_the_sites_file(fabric):
    for name, works in [("bond0", False), ("=eth", False), ("bond0,eth1", True)]:
        settings = f"printf '%s\\n' NCCL_IB_HCA=rxe NCCL_SOCKET_IFNAME={name} >/etc/nccl.conf"
        fabric.each(lambda node, settings=settings: node.run(settings))
        jobs = nccl.run(fabric, exporting(""), **({"devices": [(0, 0)]} if works else BRIEF))
        assert [job.passed for job in jobs] == [works, works]
        report = fabric.head.report()
        assert bool(findings(report, code="socket_interface_missing")) != works


def test_one_host_listens_on_loopback(fabric):
    before = exporting("", n002="NCCL_SOCKET_IFNAME=^eth0")
    assert_cured(fabric, before, assert_fails(fabric, before, "n002", "lo, a loopback"), ETH1)


def test_the_hosts_have_no_route_to_each_other(fabric):
    fabric.each(lambda node: add_ib0(node, "type dummy", "ip address add 10.9.$n.1/24 dev ib0"))
    fabric.each(lambda node: blackhole(node, "10.9.0.0/16"))
    before = exporting(UNSET)
    assert_cured(fabric, before, assert_fails(fabric, before, ALL, "no route"), ETH1)


def test_one_host_has_only_ipv6_on_its_interface(fabric):
    add_ib0(fabric["n002"], "type dummy", "ip address add fd00:9::2/64 dev ib0 nodad")
    fabric.each(lambda node: blackhole(node, "fd00:9::/48"))
    before = exporting("", n002="NCCL_SOCKET_IFNAME=ib0 NCCL_SOCKET_FAMILY=AF_INET6")
    finding = assert_fails(fabric, before, "n002", "IPv6 on others")
    assert_cured(fabric, before, finding, ETH1 | {"NCCL_SOCKET_FAMILY": "AF_INET"})


def test_one_network_is_filtered(fabric):
    fabric.each(lambda node: filter_ports(node, RAILS[:1]))
    before = exporting("NCCL_SOCKET_IFNAME=eth2")
    assert_cured(fabric, before, assert_fails(fabric, before, ALL, "no answer"), ETH1)


def test_one_host_is_filtered_on_every_interface(fabric):
    node, before = fabric["n002"], exporting("")
    filter_ports(node, NETWORKS)
    finding = assert_fails(fabric, before, "n002", "no answer")
    assert "export" not in finding
    assert "open TCP ports 32768 to 60999" in finding["fix"]["summary"]
    node.run("tc qdisc delete dev eth1 ingress")
    assert_passes(fabric, before)


def test_a_switch_port_drops_the_full_sized_packets_of_tcp(fabric):
    faults.drop_jumbo_frames(fabric, "n002", RAILS[1])
    before = exporting("NCCL_SOCKET_IFNAME=eth3 NCCL_IB_HCA=rxe0")
    assert_cured(fabric, before, assert_fails(fabric, before, "n002", "full-sized"), ETH1)


def test_only_the_older_nccl_takes_an_interface_without_a_carrier(fabric):
    unplugged = "ip address add 10.9.0.1/24 dev ib0; ip link set ib0 carrier off"
    fabric.each(lambda node: add_ib0(node, "type dummy", unplugged))
    before = exporting(f"{UNSET} {ROOT}")
    assert not nccl.passes(fabric, before, versions=[nccl.OLD], **BRIEF)
    assert nccl.passes(fabric, before, versions=[nccl.NEW], devices=[(0, 0)])
    finding = the_finding(preflight.run(fabric, before=before))
    assert (finding["severity"], finding["export"]) == ("warn", ETH1)
    assert "an older NCCL" in finding["summary"]


def test_a_filter_on_half_of_the_ephemeral_ports_blames_no_host(fabric):
    fabric.each(lambda node: filter_ports(node, RAILS[:1], "46000-60999"))
    result = preflight.run(fabric, before=exporting("NCCL_SOCKET_IFNAME=eth2"))
    assert (blamed(result), result["bad_hosts"]["count"]) == ({(CODE, ALL, None)}, 0)


def test_gloo_is_tested_where_the_job_names_an_interface(fabric):
    before = dict.fromkeys(HOSTS, "export GLOO_SOCKET_IFNAME=eth0")
    finding = the_finding(preflight.run(fabric, before=before))
    assert (finding["severity"], finding["export"]) == ("fail", {"GLOO_SOCKET_IFNAME": "eth1"})


def test_a_job_of_ucx_is_not_stopped_for_nccls_sockets(fabric):
    fabric.each(lambda node: node.write("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=lo\n"))
    before = dict.fromkeys(HOSTS, "export UCX_NET_DEVICES=rxe0:1")
    assert preflight.run(fabric, before=before)["status"] == "ok"


def test_a_job_on_one_host_may_use_loopback_and_inherits_no_listener(fabric):
    command = f"{PREFLIGHT} -- sh -c 'echo started; ss -Hltne | grep uid:$(id -u); true'"
    before = exporting("NCCL_SOCKET_IFNAME=lo")
    done = preflight.launch(fabric, "srun", command, before=before, hosts=["n002"])
    assert (done.returncode, done.stdout) == (0, "started\n")
    result = preflight.run(fabric, before=before, hosts=["n002"], ranks_on_each=2)
    assert [(it["interface"], it["status"]) for it in result["sockets"]] == [("lo", "ok")] * 2
