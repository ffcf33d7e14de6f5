"""Dead flows, dropped classes and lost packets, each confirmed by perftest and then named."""

import re

import pytest

from harness import faults, flow_faults, perftest, preflight
from harness.fabric import HOSTS, RAILS
from harness.preflight import LAUNCHERS, blamed

RXE0, RXE1 = RAILS
TWENTY_TIMES = pytest.param(20, marks=pytest.mark.wide)
LOSSES = {"sent": flow_faults.lose_sent_packets, "arriving": flow_faults.lose_arriving_packets}


def many_flows_hang(fabric, client, server, rail, size=64):
    """perftest sets no label, so the product of two QPs' numbers chooses a flow's port.

    Which ports come up depends on how far the two hosts' numbers are apart. One more QP between
    the client and a third host moves that on after each try.
    """
    options = f"-q 16 -s {size} -n 5"
    third = next(host for host in HOSTS if host not in (client, server))
    for _ in range(8):
        if perftest.transfer(fabric, client, server, rail, options, patience=3).fate == "hung":
            return True
        perftest.transfer(fabric, client, third, rail, "-s 64 -n 5", patience=3)
    return False


def printed_ports(finding):
    ports = re.search(r"UDP source ports? (.*?) shows? it", finding["summary"])[1]
    return [int(port) for port in re.findall(r"\d+", ports)]


def everywhere(script):
    return dict.fromkeys(HOSTS, script)


@pytest.mark.parametrize("runs", [pytest.param(1, marks=pytest.mark.slice), TWENTY_TIMES])
def test_one_flow_in_eight_is_dead_at_a_port(fabric, runs):
    flow_faults.drop_flows(fabric, RXE1, ["n003"], remainder=5)
    assert many_flows_hang(fabric, "n001", "n003", RXE1)
    for number in range(runs):
        result = preflight.run(fabric, LAUNCHERS[number % 2])
        assert blamed(result) == {("path_lossy", "n003", "rxe1")}, number
        assert (result["status"], result["bad_hosts"]["list"]) == ("fail", "n003")
        finding = result["findings"][0]
        assert "2 of 16 flows" in finding["summary"]
        assert [port % 8 for port in printed_ports(finding)] == [5, 5]
        failed = [link for link in result["links"] if link["result"] == "fail"]
        assert {port % 8 for link in failed for port in link["udp_source_ports"]} == {5}


def test_one_flow_in_eight_is_dead_on_the_whole_rail(fabric):
    flow_faults.drop_flows(fabric, RXE0, list(HOSTS))
    assert many_flows_hang(fabric, "n002", "n004", RXE0)
    result = preflight.run(fabric)
    assert blamed(result) == {("path_lossy", "n[001-004]", "rxe0")}
    assert (result["findings"][0]["blame"], result["bad_hosts"]["count"]) == ("rail", 0)
    assert [port % 8 for port in printed_ports(result["findings"][0])] == [0, 0]


def test_a_dead_flow_hides_no_fault_of_the_mtu(fabric):
    faults.drop_jumbo_frames(fabric, "n002", RXE0)
    flow_faults.drop_flows(fabric, RXE0, ["n002"])
    assert blamed(preflight.run(fabric)) == {("path_mtu", "n002", "rxe0")}


def test_one_path_in_eight_has_a_small_mtu(fabric):
    flow_faults.drop_long_packets_of_flows(fabric["n004"], RXE0, remainder=3)
    assert many_flows_hang(fabric, "n001", "n004", RXE0, size=4096)
    result = preflight.run(fabric)
    assert blamed(result) == {("path_mtu", "n004", "rxe0")}
    assert "but not 4096 on 2 of 16 flows" in result["findings"][0]["summary"]


@pytest.mark.parametrize("runs", [1, TWENTY_TIMES])
@pytest.mark.parametrize("way", LOSSES)
def test_a_port_loses_one_packet_in_a_hundred(fabric, way, runs):
    LOSSES[way](fabric["n002"], RXE0)
    client, server = ("n002", "n004") if way == "sent" else ("n004", "n002")
    before = flow_faults.counter(fabric[client], RXE0, "rcvd_seq_err")
    assert perftest.transfer(fabric, client, server, RXE0, "-s 16384 -n 400").fate == "passed"
    assert flow_faults.counter(fabric[client], RXE0, "rcvd_seq_err") > before
    for number in range(runs):
        result = preflight.run(fabric, LAUNCHERS[number % 2])
        assert blamed(result) == {("path_lossy", "n002", "rxe0")}, number
        assert (result["status"], result["bad_hosts"]["count"]) == ("warn", 0)
        assert any("rcvd_seq_err" in it["seen"] for it in result["findings"][0]["evidence"])


def test_loss_is_not_taken_for_a_slow_port_or_a_busy_host(fabric):
    flow_faults.lose_sent_packets(fabric["n003"], RXE1)
    result = preflight.run(fabric, options="--bandwidth")
    assert blamed(result) == {("path_lossy", "n003", "rxe1")}
    assert result["status"] == "warn"
    # On a loaded machine a guest can really be busy, but no link of the lossy port may say so.
    lossy = [link for link in result["links"] if link.get("lossy")]
    assert {(link["result"], link["slow"]) for link in lossy} == {("ok", False)}


def test_another_jobs_retries_are_no_evidence(fabric):
    """The other job sends in a class that is dropped, so it retries for as long as it runs."""
    flow_faults.drop_class(fabric, RXE0, 32)
    flow_faults.start_other_job(fabric, "n002", "n003", RXE0, "--tclass=32")
    flow_faults.start_other_job(fabric, "n001", "n002", RXE1)
    before = flow_faults.counter(fabric["n002"], RXE0, "completer_retry_err")
    assert preflight.run(fabric)["status"] == "ok"
    assert flow_faults.counter(fabric["n002"], RXE0, "completer_retry_err") > before


@pytest.mark.parametrize("setting", ["NCCL_IB_TC", "NCCL_IB_FIFO_TC"])
def test_a_class_is_dropped(fabric, setting):
    flow_faults.drop_class(fabric, RXE1, 96)
    options = "-s 64 -n 5 --tclass=96"
    assert perftest.transfer(fabric, "n001", "n002", RXE1, options, patience=3).fate == "hung"
    result = preflight.run(fabric, before=everywhere(f"export {setting}=96"))
    assert blamed(result) == {("path_dead", "n[001-004]", "rxe1")}
    finding = result["findings"][0]
    assert f"traffic class 96 ({setting})" in finding["summary"]
    fix = re.match(r"Export (.*?)\. ", finding["fix"]["summary"])[1]
    assert preflight.run(fabric, before=everywhere(f"export {setting}=96 {fix}"))["status"] == "ok"


def test_a_link_that_passes_only_when_tried_again_warns(fabric):
    flow_faults.drop_until_retest(fabric["n004"], RXE1)
    result = preflight.run(fabric)
    assert blamed(result) == {("path_lossy", "n004", "rxe1")}
    assert (result["status"], result["bad_hosts"]["count"]) == ("warn", 0)
    assert [link["retried"] for link in result["links"] if "retried" in link] == ["lost"] * 2


def test_a_job_with_room_for_few_qps_gets_fewer_flows(fabric):
    """The trial takes 51 objects, and three links with all their flows would take 61."""
    group = "/sys/fs/cgroup/few-qps"
    fabric["n002"].change(
        f"""
        echo +rdma >/sys/fs/cgroup/cgroup.subtree_control; mkdir {group}
        echo 'rxe0 hca_object=55' >{group}/rdma.max
        chmod o+w /sys/fs/cgroup/cgroup.procs {group}/cgroup.procs
        """,
        undo=f"""
        chmod o-w /sys/fs/cgroup/cgroup.procs; echo 'rxe0 hca_object=max' >{group}/rdma.max
        rmdir {group}
        """,
    )
    confined = {"n002": f"echo $$ >{group}/cgroup.procs"}
    result = preflight.run(fabric, options="--pairs all", before=confined)
    assert {link["result"] for link in result["links"]} == {"ok"}
    assert 1 <= min(link["flows"] for link in result["links"]) < 16
    assert not any(it["code"].startswith(("path_", "trial_")) for it in result["findings"])
