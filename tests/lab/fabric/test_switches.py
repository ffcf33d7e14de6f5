"""With two leaves of two hosts, a port is told from a leaf, and from the way between the leaves."""

import pytest

from harness import faults, perftest, preflight, switches
from harness.fabric import RAILS
from harness.preflight import blamed
from harness.switches import LEAF_OF, LEAVES

RXE0, RXE1 = RAILS
RUNS = [1, pytest.param(20, marks=pytest.mark.wide)]


def assert_between(result, code, rail):
    assert blamed(result) == {(code, "n[002,004]", rail.name)}
    finding = result["findings"][0]
    assert (finding["blame"], finding["peers"]["list"]) == ("switch", "n[001,003]")
    assert finding["switch"] == {"name": "leaf[1-2]", "rail": rail.name, "suspect": "between"}
    assert (result["status"], result["bad_hosts"]["list"]) == ("fail", "n[002,004]")


@pytest.mark.parametrize("runs", RUNS)
def test_the_uplink_between_slurms_two_leaves_is_dead(fabric, runs):
    switches.tell_slurm(fabric)
    healthy = preflight.run(fabric)
    assert healthy["status"] == "ok"
    named = {rank["host"]: rank["switches"] for rank in healthy["ranks"]}
    assert named == {host: ["spine1", leaf] for host, leaf in LEAF_OF.items()}
    ends = [(link["from"]["host"], link["to"]["host"]) for link in healthy["links"]]
    assert sorted(LEAF_OF[a] == LEAF_OF[b] for a, b in ends) == [False] * 4 + [True] * 4

    faults.cut(fabric, RXE1, *LEAVES.values())
    assert perftest.hangs(fabric, "n001", "n002", RXE1)
    assert perftest.passes(fabric, "n002", "n004", RXE1)
    for _ in range(runs):
        assert_between(preflight.run(fabric), "path_dead", RXE1)
    assert preflight.run(fabric, hosts=LEAVES["leaf1"])["status"] == "ok", "without the bad hosts"


@pytest.mark.parametrize("runs", [pytest.param(1, marks=pytest.mark.slice), RUNS[1]])
def test_one_uplink_of_eight_is_dead(fabric, runs):
    def sixteen_flows(client, server, patience):
        options = "-s 4096 -n 5 -q 16"
        return perftest.transfer(fabric, client, server, RXE0, options, patience=patience).fate

    switches.drop_one_flow_in_eight(fabric, RXE0)
    # perftest's flows get their source ports by chance, so all sixteen may miss the dead uplink.
    assert any(sixteen_flows("n001", "n002", perftest.HUNG_SECONDS) == "hung" for _ in range(4))
    assert sixteen_flows("n002", "n004", 60) == "passed"
    for _ in range(runs):
        assert_between(preflight.run(fabric, **switches.given()), "path_lossy", RXE0)


def test_a_dead_port_is_still_a_port_and_a_dead_leaf_is_a_switch(fabric):
    faults.cut(fabric, RXE0, ["n003"], faults.others("n003"))
    faults.cut(fabric, RXE1, LEAVES["leaf1"], faults.others())
    assert perftest.hangs(fabric, "n003", "n001", RXE0)
    assert perftest.hangs(fabric, "n003", "n001", RXE1)
    result = preflight.run(fabric, "mpirun", **switches.given())
    assert blamed(result) == {("path_dead", "n003", "rxe0"), ("path_dead", "n[001,003]", "rxe1")}
    found = {it["device"]: (it["blame"], it.get("switch")) for it in result["findings"]}
    assert found["rxe0"] == ("port", None)
    assert found["rxe1"] == ("switch", {"name": "leaf1", "rail": "rxe1", "suspect": "switch"})


def test_with_a_third_leaf_the_uplink_is_one_leafs(fabric):
    faults.cut(fabric, RXE1, *LEAVES.values())
    assert perftest.hangs(fabric, "n001", "n002", RXE1)
    placement = switches.given(LEAF_OF | {"n004": "leaf3"})
    command = f"{preflight.PREFLIGHT} {placement['options']}"
    done = preflight.launch(fabric, "srun", command, before=placement["before"])
    print(done.stdout)
    assert "FAIL path_dead on leaf1, rail rxe1: the way out of leaf1 passes nothing" in done.stdout
    assert "--exclude='n[001,003]'" in done.stdout


def test_an_address_that_mpirun_passes_on_counts_only_on_its_own_host(fabric):
    inherited = "export SLURM_TOPOLOGY_ADDR=leaf1.n001 SLURM_TOPOLOGY_ADDR_PATTERN=switch.node"
    result = preflight.run(fabric, "mpirun", before=dict.fromkeys(LEAF_OF, inherited))
    assert [rank.get("switches") for rank in result["ranks"]] == [["leaf1"], None, None, None]
    assert result["status"] == "ok"
