"""Each fault of addressing is confirmed by perftest, named, and cured by what was printed."""

import json
import re
import shlex

import pytest

from harness import addressing, nccl, perftest, preflight
from harness.addressing import RXE0, RXE1, SECOND_PORT
from harness.fabric import HOSTS
from harness.preflight import blamed

ALL = "n[001-004]"


def fails(fabric, client, server, rail):
    return perftest.transfer(fabric, client, server, rail, patience=3).fate != "passed"


def assert_named(fabric, code, named, bad_hosts, **placement):
    """The default run gives this failure, and no other alarm. Returns the finding."""
    result = preflight.run(fabric, **placement)
    assert blamed(result) == {(code, named, None)}
    assert (result["status"], result["bad_hosts"]["list"]) == ("fail", bad_hosts)
    (finding,) = [it for it in result["findings"] if it["code"] == code]
    return finding


def assert_healthy(fabric):
    result = preflight.run(fabric)
    assert (result["status"], blamed(result)) == ("ok", set())


def quoted_commands(finding):
    return re.findall(r"`([^`]+)`", finding["fix"]["summary"])


def arp_finding(report):
    return next((it for it in report["findings"] if it["code"] == "arp_ambiguous"), None)


def compare(fabric):
    """What `cluster` adds to the hosts' reports, by code."""
    reports = fabric.each(lambda node: json.dumps(node.report()))
    for host, report in zip(HOSTS, reports):
        fabric.head.write(f"/tmp/reports/{host}.json", report)
    summary = json.loads(
        fabric.head.run("rdma-health cluster --json /tmp/reports", check=False).stdout
    )
    codes = ("address_duplicate", "rails_swapped", "rails_unreachable")
    return {it["code"]: it for it in summary["findings"] if it["code"] in codes}


def share_strictly(fabric):
    def change(node):
        addressing.share_subnet(node)
        addressing.set_arp(node, arp_ignore=0, rp_filter=1)

    fabric.each(change)
    assert fails(fabric, "n001", "n002", RXE1)
    return "arp_ambiguous", ALL, ""


def duplicate_an_address(fabric):
    addressing.set_addresses(fabric["n004"], {RXE1: [RXE1.address("n004"), RXE1.address("n002")]})
    addressing.forget_neighbours(fabric)
    assert fails(fabric, "n004", "n002", RXE1)
    return "address_duplicate", "n[002,004]", "n[002,004]"


def cross_cables(fabric):
    addressing.exchange_cables(fabric["n003"])
    addressing.forget_neighbours(fabric)
    assert fails(fabric, "n003", "n001", RXE0)
    return "rails_swapped", "n003", "n003"


@pytest.mark.wide
@pytest.mark.parametrize("fault", [share_strictly, duplicate_an_address, cross_cables])
def test_each_fault_is_named_in_20_runs_of_20(fabric, fault):
    expected = fault(fabric)
    for _ in range(20):
        assert_named(fabric, *expected)


def test_a_shared_subnet_under_strict_rp_filter_is_cured_by_the_fix_of_check(fabric):
    expected = share_strictly(fabric)
    assert not nccl.passes(fabric, versions=[nccl.NEW], patience=8)
    assert_named(fabric, *expected)

    finding = arp_finding(fabric.head.report())
    assert (finding["severity"], finding["device"]) == ("warn", "rxe1")
    replay = fabric.head.run(
        """
        folder=$(mktemp -d); trap 'rm -r $folder' EXIT; cd $folder
        rdma-health bundle b.tgz >/dev/null; tar xf b.tgz
        rdma-health check --json --path.sysfs=rdma-health-bundle/sys
        """,
        check=False,
    )
    assert arp_finding(json.loads(replay.stdout)) == finding

    fabric.each(lambda node: node.run("\n".join(arp_finding(node.report())["fix"]["commands"])))
    assert nccl.passes(fabric, versions=[nccl.NEW])
    assert_healthy(fabric)

    # At boot, systemd-sysctl applies the files.
    on_port = f"net/ipv4/conf/{SECOND_PORT}"
    fabric.head.run(f"sysctl -q {on_port}/arp_ignore=0 {on_port}/rp_filter=0")
    assert arp_finding(fabric.head.report())
    fabric.head.run(f"/lib/systemd/systemd-sysctl --prefix=/{on_port}")
    assert not arp_finding(fabric.head.report())


@pytest.mark.parametrize(
    ("settings", "hosts", "named", "bad_hosts"),
    [
        ({"arp_ignore": 0}, HOSTS, ALL, ""),
        ({"arp_filter": 1}, HOSTS, ALL, ""),
        ({"rp_filter": 1}, ["n003"], "n003", "n003"),
    ],
    ids=["defaults", "arp_filter", "one_strict_host"],
)
def test_a_shared_subnet_is_cured_by_the_advice_of_preflight(
    fabric, settings, hosts, named, bad_hosts
):
    fabric.each(addressing.share_subnet)
    fabric.each(lambda node: node.name in hosts and addressing.set_arp(node, **settings))
    assert any(fails(fabric, "n001", "n003", rail) for rail in (RXE1, RXE0))
    result = preflight.run(fabric)
    (finding,) = [it for it in result["findings"] if it["code"] == "arp_ambiguous"]
    assert (finding["hosts"]["list"], result["bad_hosts"]["list"]) == (named, bad_hosts)
    # With the kernel's defaults, the right answer sometimes wins before a link is tried again.
    if settings != {"arp_ignore": 0} or finding["severity"] != "warn":
        assert (result["status"], blamed(result)) == ("fail", {("arp_ambiguous", named, None)})
    cure, flush = quoted_commands(finding)
    fabric.each(lambda node: node.name in hosts and node.run(f"bash -c {shlex.quote(cure)}"))
    fabric.each(lambda node: node.run(flush))
    assert_healthy(fabric)


@pytest.mark.parametrize(
    ("settings", "has_rules"),
    [
        ({"arp_ignore": 2, "arp_announce": 1, "rp_filter": 2}, False),
        ({"arp_ignore": 1, "arp_announce": 2, "arp_filter": 1}, True),
        ({"arp_ignore": 0, "rp_filter": 1}, True),
    ],
    ids=["oci_hosts", "oci_pods", "strict_with_rules"],
)
def test_a_shared_subnet_with_a_working_recipe_is_no_fault(fabric, settings, has_rules):
    def change(node):
        addressing.share_subnet(node)
        addressing.set_arp(node, **settings)
        if has_rules:
            addressing.route_by_source(node)

    fabric.each(change)
    assert perftest.passes(fabric, "n001", "n002", RXE1)
    assert not arp_finding(fabric.head.report())
    assert_healthy(fabric)


@pytest.mark.slice
def test_a_second_address_is_another_hosts(fabric):
    finding = assert_named(fabric, *duplicate_an_address(fabric))
    assert compare(fabric)["address_duplicate"]["fix"] == finding["fix"]
    cure, flush = quoted_commands(finding)
    assert "Jobs on n004 use another address" in finding["fix"]["summary"]
    fabric["n004"].run(cure)
    fabric.each(lambda node: node.run(flush))
    assert perftest.passes(fabric, "n004", "n002", RXE1)


def test_two_ports_have_the_same_address(fabric):
    addressing.set_addresses(fabric["n004"], {RXE1: [RXE1.address("n002")]})
    addressing.forget_neighbours(fabric)
    assert not nccl.passes(fabric, hosts=["n002", "n004"], versions=[nccl.NEW], patience=8)
    assert_named(fabric, "address_duplicate", "n[002,004]", "n[002,004]")
    assert compare(fabric)["address_duplicate"]["hosts"]["list"] == "n[002,004]"


def test_a_management_interface_has_the_address_of_a_rail(fabric):
    address = f"{RXE1.address('n002')}/32 dev eth1"
    fabric["n004"].change(f"ip address add {address}", undo=f"ip address delete {address} || true")
    addressing.forget_neighbours(fabric)
    assert fails(fabric, "n004", "n002", RXE1)
    finding = assert_named(fabric, "address_duplicate", "n[002,004]", "n[002,004]")
    assert compare(fabric)["address_duplicate"]["summary"] == finding["summary"]
    fabric["n004"].run(quoted_commands(finding)[0])
    assert_healthy(fabric)


def test_crossed_cables_are_cured_by_exchanging_them(fabric):
    expected = cross_cables(fabric)
    assert not nccl.passes(fabric, hosts=["n001", "n003"], versions=[nccl.NEW], patience=8)
    finding = assert_named(fabric, *expected)
    assert finding["fix"]["summary"].startswith("Exchange the cables of eth2 and eth3.")
    assert_named(fabric, "rails_swapped", "n[002-003]", "", hosts=["n002", "n003"])
    addressing.exchange_cables(fabric["n003"])
    fabric.each(lambda node: node.run(*quoted_commands(finding)))
    assert_healthy(fabric)


@pytest.mark.parametrize(
    ("settings", "has_ipv6"),
    [
        ({"arp_ignore": 0}, True),
        ({"rp_filter": 1, "arp_ignore": 2, "arp_announce": 2}, True),
        ({"rp_filter": 1}, False),
    ],
    ids=["defaults", "strict", "strict_without_ipv6"],
)
def test_crossed_cables_are_found_under_other_settings(fabric, settings, has_ipv6):
    fabric.each(lambda node: addressing.set_arp(node, **settings))
    if not has_ipv6:
        fabric.each(addressing.disable_ipv6)
    assert_named(fabric, *cross_cables(fabric))


def test_the_addresses_have_followed_the_crossed_cables(fabric):
    node = fabric["n003"]
    addressing.exchange_cables(node)
    addressing.set_addresses(node, {RXE0: [RXE1.address("n003")], RXE1: [RXE0.address("n003")]})
    addressing.forget_neighbours(fabric)
    assert fails(fabric, "n003", "n001", RXE0)
    as_nccl = {"options": "--library nccl", "before": dict.fromkeys(HOSTS, nccl.ON_MANAGEMENT)}
    finding = assert_named(fabric, "rails_swapped", "n003", "n003", **as_nccl)
    assert "and their addresses too" in finding["fix"]["summary"]

    compared = compare(fabric)
    assert {code: it["hosts"]["list"] for code, it in compared.items()} == {"rails_swapped": "n003"}
    # Exchanging the cables resets the addresses here, so they are crossed again before the fix.
    addressing.exchange_cables(node)
    addressing.set_addresses(node, {RXE0: [RXE1.address("n003")], RXE1: [RXE0.address("n003")]})
    node.run("\n".join(compared["rails_swapped"]["fix"]["restart"]))
    addressing.forget_neighbours(fabric)
    assert not blamed(preflight.run(fabric, **as_nccl))
