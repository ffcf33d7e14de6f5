"""Each fault is confirmed by perftest or a real job, and then blamed on its host and rail alone."""

from concurrent.futures import ThreadPoolExecutor

from harness import faults, perftest, preflight
from harness.fabric import HOSTS, RAILS
from harness.jobs import VERBS_JOB
from harness.node import wait_for
from harness.preflight import LAUNCHERS, blamed

RXE0, RXE1 = RAILS


def assert_blamed(fabric, code, hosts, device, options="", **placement):
    """Under each launcher. Returns the last finding."""
    for launcher in LAUNCHERS:
        result = preflight.run(fabric, launcher, options, **placement)
        assert blamed(result) == {(code, hosts, device)}, launcher
        assert (result["status"], result["bad_hosts"]["list"]) == ("fail", hosts), launcher
    return result["findings"][0]


def test_udp_is_dropped_both_ways(fabric):
    faults.cut(fabric, RXE1, ["n003"], faults.others("n003"))
    assert perftest.hangs(fabric, "n003", "n001", RXE1)
    assert assert_blamed(fabric, "path_dead", "n003", "rxe1")["blame"] == "port"


def test_udp_is_dropped_one_way(fabric):
    faults.drop_roce(fabric, RXE0, senders=faults.others("n001"), receivers=["n001"])
    assert perftest.hangs(fabric, "n002", "n001", RXE0)
    finding = assert_blamed(fabric, "path_dead", "n001", "rxe0")
    assert "sends but receives nothing" in finding["summary"]


def test_jumbo_frames_are_dropped(fabric):
    faults.drop_jumbo_frames(fabric, "n002", RXE0)
    assert perftest.passes(fabric, "n002", "n004", RXE0, size=64)
    assert perftest.hangs(fabric, "n002", "n004", RXE0)
    finding = assert_blamed(fabric, "path_mtu", "n002", "rxe0")
    assert "passes 64 bytes but not 4096" in finding["summary"]
    assert "switch port is the suspect" in finding["fix"]["summary"]


def test_an_address_is_lost(fabric):
    address = f"{RXE1.address('n004')}/24 dev {RXE1.netdev}"
    faults.change_port(fabric["n004"], RXE1, f"ip address delete {address}")
    assert not perftest.passes(fabric, "n004", "n001", RXE1)
    assert_blamed(fabric, "roce_gid_missing", "n004", "rxe1")


def test_nccl_has_a_gid_index_that_is_wrong_on_one_port(fabric):
    faults.move_gid_index(fabric["n002"], RXE1)
    assert not perftest.passes(fabric, "n002", "n001", RXE1)
    pinned = dict.fromkeys(HOSTS, "export NCCL_IB_GID_INDEX=1")
    finding = assert_blamed(fabric, "gid_index_wrong", "n002", "rxe1", before=pinned)
    assert "NCCL_IB_GID_INDEX" in finding["fix"]["summary"]
    assert not blamed(preflight.run(fabric, options="--library nccl"))


def test_a_port_is_down(fabric):
    faults.change_port(fabric["n003"], RXE0, f"ip link set {RXE0.netdev} down")
    assert not perftest.passes(fabric, "n003", "n001", RXE0)
    assert_blamed(fabric, "port_lost", "n003", "rxe0")


def test_a_rail_falls_into_two_halves(fabric):
    faults.cut(fabric, RXE1, ["n001", "n002"], ["n003", "n004"])
    assert perftest.hangs(fabric, "n002", "n003", RXE1)
    assert perftest.passes(fabric, "n003", "n004", RXE1)
    finding = assert_blamed(fabric, "path_dead", "n[003-004]", "rxe1")
    assert (finding["blame"], finding["peers"]["list"]) == ("partition", "n[001-002]")


def test_a_port_is_throttled_to_a_tenth(fabric):
    def bandwidth(messages):
        return perftest.bandwidth(fabric, "n002", "n003", RXE0, messages)

    before = bandwidth(200)
    faults.throttle(fabric["n002"], RXE0, before / 10)
    assert bandwidth(50) < before / 8
    for launcher in LAUNCHERS:
        result = preflight.run(fabric, launcher, "--bandwidth")
        assert blamed(result) == {("link_slow", "n002", "rxe0")}, launcher


def test_one_rank_lowers_its_memlock(fabric):
    lowered = {"n004": "ulimit -l 64"}
    job = preflight.launch(fabric, "srun", VERBS_JOB, before=lowered)
    assert (job.returncode, job.stdout.count('"done"')) == (1, 3)
    finding = assert_blamed(fabric, "memlock_low", "n004", None, before=lowered)
    assert "ulimit -l" in finding["fix"]["summary"]
    assert "lowered it" in finding["summary"], "the daemon's prediction was used"


def test_a_rank_is_killed_midway(fabric):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(perftest.transfer, fabric, "n001", "n003", RXE0, "-D 20", patience=25)
        in_use = (
            "rdma resource show qp | sed -n 's/.*state RT[RS].* pid \\([0-9]*\\) comm ib_.*/\\1/p'"
        )
        fabric["n003"].run(f"kill -KILL {wait_for(lambda: fabric['n003'].out(in_use), 'a QP')}")
        assert job.result().fate != "passed"
    kill = "(until pgrep -P $$ -f 'pass-traffi[c]'; do :; done; kill -KILL $$) >/dev/null 2>&1 &"
    assert_blamed(fabric, "rank_missing", "n003", None, "--bandwidth", before={"n003": kill})
    wait_for(lambda: not preflight.leftovers(fabric), "the ranks' children to end")


def test_ucx_is_given_only_a_transport_that_the_device_lacks(fabric):
    only_dc = {"n002": "export UCX_TLS=dc"}
    assert (
        fabric["n002"]
        .login("UCX_TLS=dc ucx_info -e -u t 2>&1", check=False)
        .stdout.count("no usable transports")
    )
    assert blamed(preflight.run(fabric, before=only_dc)) == {("no_active_port", "n002", None)}


def test_one_path_is_dead(fabric):
    faults.cut(fabric, RXE0, ["n001"], ["n003"])
    assert perftest.hangs(fabric, "n001", "n003", RXE0)
    result = preflight.run(fabric, options="--pairs all")
    assert blamed(result) == {("path_dead", "n[001,003]", "rxe0")}
    assert (result["findings"][0]["blame"], result["bad_hosts"]["count"]) == ("path", 0)


def test_a_node_is_cut_off_on_every_rail(fabric):
    for rail in RAILS:
        faults.cut(fabric, rail, ["n002"], faults.others("n002"))
    result = preflight.run(fabric)
    assert blamed(result) == {("path_dead", "n002", None)}
    assert result["findings"][0]["blame"] == "node"


def test_with_two_hosts_it_cannot_be_told(fabric):
    faults.cut(fabric, RXE0, ["n002"], faults.others("n002"))
    result = preflight.run(fabric, hosts=["n002", "n003"])
    assert blamed(result) == {("path_dead", "n[002-003]", "rxe0")}
    assert (result["findings"][0]["blame"], result["bad_hosts"]["count"]) == ("undecided", 0)
