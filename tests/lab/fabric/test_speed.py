"""`--min-gbps` and the comparison of rails, on links whose speed perftest has confirmed."""

from harness import faults, perftest, preflight
from harness.fabric import HOSTS, MANAGEMENT, RAILS
from harness.install import FAULTY_VERBS_DIRECTORY
from harness.preflight import blamed

RXE0, RXE1 = RAILS
PAIR = ["n002", "n003"]
# Far below what the guests carry even on a loaded host, so that no case depends on that load.
THROTTLED_GBPS = 0.004
FLOOR = f"--min-gbps {2 * THROTTLED_GBPS}"


def throttle(fabric, host, rail):
    faults.throttle(fabric[host], rail, THROTTLED_GBPS * 1e9 / 8)


def slow_findings(result):
    return [it for it in result["findings"] if it["code"] == "link_slow"]


def perftest_gbps(fabric, rail, messages):
    return perftest.bandwidth(fabric, *PAIR, rail, messages) * 8 / 1e9


def test_a_floor_that_is_met_passes_and_the_cards_are_listed(fabric):
    assert perftest_gbps(fabric, RXE0, 50) > 2 * THROTTLED_GBPS
    result = preflight.run(fabric, options=FLOOR)
    assert (result["status"], result["bandwidth"], result["min_gbps"]) == ("ok", True, 0.008)
    assert all(min(it["gbps"], it["gbps_back"]) >= 0.008 for it in result["links"])
    guids = {(it["host"], it["device"]): it["node_guid"] for it in result["ports"]}
    assert len(guids) == len(HOSTS) * len(RAILS)
    assert guids["n003", "rxe1"] in fabric["n003"].out("ibv_devinfo -d rxe1 | grep node_guid")


def test_a_port_below_the_floor_fails(fabric):
    throttle(fabric, "n002", RXE0)
    assert perftest_gbps(fabric, RXE0, 10) < 1.1 * THROTTLED_GBPS
    result = preflight.run(fabric, options=FLOOR)
    assert blamed(result) == {("link_slow", "n002", "rxe0")}
    assert (result["status"], result["bad_hosts"]["list"]) == ("fail", "n002")
    assert "--min-gbps" in slow_findings(result)[0]["summary"]


def test_a_floor_above_every_link_fails_the_rails_and_no_host(fabric):
    assert perftest_gbps(fabric, RXE0, 50) < 100
    result = preflight.run(fabric, options="--min-gbps 100", hosts=HOSTS[1:])
    assert blamed(result) == {("link_slow", "n[002-004]", rail.name) for rail in RAILS}
    assert {it["blame"] for it in slow_findings(result)} == {"rail"}
    assert (result["status"], result["bad_hosts"]["count"]) == ("fail", 0)


def test_a_slow_rail_is_only_noted_until_a_floor_is_stated(fabric):
    throttle(fabric, "n002", RXE1)
    assert perftest_gbps(fabric, RXE1, 10) < 1.1 * THROTTLED_GBPS
    result = preflight.run(fabric, options="--bandwidth", hosts=PAIR)
    notes = [(it["severity"], it["device"]) for it in slow_findings(result)]
    assert (result["status"], notes) == ("ok", [("info", "rxe1")])
    result = preflight.run(fabric, options=FLOOR, hosts=PAIR)
    assert (result["status"], blamed(result)) == ("fail", {("link_slow", "n[002-003]", "rxe1")})


def test_relaxed_ordering_is_asked_for_unless_the_job_forbids_it(fabric):
    """The call that takes the flag crashes here, so its use shows."""
    fabric["n002"].write("/run/faulty-verbs", "reg_mr_iova2 crash\n")

    def run(options, settings=""):
        before = dict.fromkeys(PAIR, f"export LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY} {settings}")
        return preflight.run(fabric, options=options, hosts=PAIR, before=before)

    assert {it["code"] for it in run("--bandwidth")["findings"]} == {"trial_crashed"}
    assert run("")["status"] == "ok"
    nccl = f"NCCL_SOCKET_IFNAME={MANAGEMENT.netdev} NCCL_CROSS_NIC=0 NCCL_IB_PCI_RELAXED_ORDERING=0"
    for settings in (nccl, "UCX_IB_PCI_RELAXED_ORDERING=no"):
        assert all(link["gbps"] for link in run("--bandwidth", settings)["links"]), settings
    fabric["n002"].run("echo reg_mr_iova2 22 >/run/faulty-verbs")
    assert run(FLOOR)["status"] == "ok"
