"""How rails are paired and crossed, beside the real NCCL. At the baseline they are isolated."""

import re

import pytest

from harness import nccl, preflight
from harness.changes import FORGET
from harness.fabric import HOSTS, RAILS
from harness.preflight import blamed

CODE = "rails_isolated"
THREE, ROUTER = HOSTS[:3], HOSTS[3]
ACROSS = [(0, 1)]
ALWAYS_CROSS = "export NCCL_CROSS_NIC=1"


def run(fabric, settings=":", options="", hosts=HOSTS):
    """`settings` is a script for every rank, or for those of some hosts."""
    scripts = dict.fromkeys(hosts, settings) if isinstance(settings, str) else settings
    before = {host: f"{nccl.ON_MANAGEMENT}; {scripts.get(host, ':')}" for host in hosts}
    return preflight.run(fabric, options=options, before=before, hosts=hosts)


def nccl_passes(fabric, before=nccl.ON_MANAGEMENT, **options):
    return nccl.passes(fabric, before, versions=[nccl.NEW], **options)


def the_finding(result):
    (found,) = (it for it in result["findings"] if it["code"] == CODE)
    return found


def add_route(node, rail):
    """From one rail to the other, through the router."""
    (other,) = set(RAILS) - {rail}
    route = f"10.{other.number}.0.0/24 via {rail.address(ROUTER)} dev {rail.netdev} metric 100"
    node.change(f"ip route add {route}", undo=f"ip route delete {route} 2>/dev/null || true")


def connect_rails(fabric, *, forward=True, without=None):
    setting = "sysctl -q net.ipv4.ip_forward"
    fabric[ROUTER].change(f"{setting}={forward:d}", undo=f"{setting}=0")
    for host in THREE:
        for rail in RAILS:
            if (host, rail) != without:
                add_route(fabric[host], rail)


def test_isolated_rails_are_a_note_under_nccls_default_and_cost_no_traffic(fabric):
    result = run(fabric)
    assert (result["status"], the_finding(result)["severity"]) == ("ok", "info")
    assert result["cross_rail"] == {"passed": 0, "failed": 0}
    assert "NCCL_CROSS_NIC=0" in the_finding(result)["summary"]


@pytest.mark.slice
def test_isolated_rails_fail_a_job_that_crosses_them_until_it_follows_the_advice(fabric):
    assert not nccl_passes(fabric, devices=ACROSS)
    result = run(fabric, ALWAYS_CROSS)
    assert blamed(result) == {(CODE, "n[001-004]", None)}
    assert (result["status"], result["bad_hosts"]["count"]) == ("fail", 0)

    (setting,) = re.findall(r"Export (\S+)", the_finding(result)["fix"]["summary"])
    cured = run(fabric, f"export {setting}")
    assert (cured["status"], cured["findings"]) == ("ok", [])
    assert nccl_passes(fabric, f"{nccl.ON_MANAGEMENT} {setting}")


def test_the_option_overrides_the_jobs_setting(fabric):
    assert run(fabric, ALWAYS_CROSS, "--cross-rail no")["findings"] == []
    result = run(fabric, "export NCCL_CROSS_NIC=0", "--cross-rail yes", hosts=nccl.PAIR)
    assert (result["status"], the_finding(result)["blame"]) == ("fail", "rail")


def test_routes_that_lead_nowhere_are_a_note_too(fabric):
    connect_rails(fabric, forward=False)
    assert not nccl_passes(fabric, devices=ACROSS)
    result = run(fabric, hosts=THREE)
    assert (result["status"], the_finding(result)["severity"]) == ("ok", "info")
    assert result["cross_rail"] == {"passed": 0, "failed": 6}


def test_a_host_that_lacks_the_route_between_connected_rails_is_blamed(fabric):
    connect_rails(fabric, without=("n002", RAILS[1]))
    assert not nccl_passes(fabric, devices=ACROSS)
    assert nccl_passes(fabric, devices=ACROSS, hosts=["n001", "n003"])
    for settings, status, bad_hosts in ((":", "warn", ""), (ALWAYS_CROSS, "fail", "n002")):
        result = run(fabric, settings, hosts=THREE)
        assert blamed(result) == {(CODE, "n002", "rxe1")}
        assert (result["status"], result["bad_hosts"]["list"]) == (status, bad_hosts)
    assert "from eth3 to the rail rxe0" in the_finding(result)["fix"]["summary"]

    add_route(fabric["n002"], RAILS[1])
    assert nccl_passes(fabric, devices=ACROSS)
    cured = run(fabric, ALWAYS_CROSS, hosts=THREE)
    assert (cured["findings"], cured["cross_rail"]) == ([], {"passed": 6, "failed": 0})


def test_a_host_without_the_first_rail_makes_nccl_cross_whatever_it_is_told(fabric):
    settings = dict.fromkeys(HOSTS, f"{nccl.ON_MANAGEMENT} NCCL_CROSS_NIC=0")
    settings["n002"] += " NCCL_IB_HCA=rxe1"
    assert not nccl_passes(fabric, settings, devices=[(0, 0)])
    result = run(fabric, settings)
    assert blamed(result) == {(CODE, "n002", None), ("rail_missing", "n002", "rxe0")}
    assert (result["status"], result["bad_hosts"]["list"]) == ("fail", "n002")

    same_rails = f"{nccl.ON_MANAGEMENT} NCCL_IB_HCA=rxe1"
    assert nccl_passes(fabric, same_rails)
    assert run(fabric, same_rails)["findings"] == []


def recreate_devices(node, *devices):
    """`devices` are pairs of a name and a rail, in the order in which libibverbs will list them."""

    def script(devices):
        remove = "for path in /sys/class/infiniband/*; do rdma link delete ${path##*/}; done"
        added = [f"rdma link add {name} type rxe netdev {rail.netdev}" for name, rail in devices]
        return "\n".join([remove, *added, FORGET])

    node.change(script(devices), undo=script([(rail.name, rail) for rail in RAILS]))


def test_devices_are_paired_by_their_order_and_not_by_their_names(fabric):
    recreate_devices(fabric["n002"], ("rxe1", RAILS[0]), ("rxe0", RAILS[1]))
    assert nccl_passes(fabric)
    assert run(fabric)["status"] == "ok"

    recreate_devices(fabric["n002"], ("rxe1", RAILS[1]), ("rxe0", RAILS[0]))
    assert not nccl_passes(fabric)
    result = run(fabric)
    assert (result["status"], result["bad_hosts"]["list"]) == ("fail", "n002")
