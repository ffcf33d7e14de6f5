"""Healthy runs, the command that follows one, and drivers that misbehave."""

import pytest

from harness import faults, flow_faults, preflight
from harness.fabric import HOSTS, RAILS
from harness.install import FAULTY_VERBS_DIRECTORY
from harness.preflight import LAUNCHERS, PREFLIGHT, blamed

FAULTY = f"export LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY}"
# The variables that name a job or a login.
VARYING = "'^(SLURM|SSH_|XDG_SESSION_ID)'"


def hog(node):
    pid = node.out("sh -c 'while :; do :; done' </dev/null >/dev/null 2>&1 & echo $!")
    node.change(":", undo=f"kill {pid}")


@pytest.mark.slice
def test_a_healthy_fabric_passes_on_all_pairs(fabric):
    result = preflight.run(fabric, options="--pairs all")
    notes = [finding["code"] for finding in result["findings"]]
    assert (result["status"], notes, result["rounds"]) == ("ok", ["rails_isolated"], 3)
    assert [(link["result"], link["flows"]) for link in result["links"]] == [("ok", 16)] * 12
    assert [link["lost_packets"] for link in result["links"]] == [[0, 0]] * 12
    assert not preflight.leftovers(fabric)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_several_ranks_on_a_host_share_its_ports(fabric, launcher):
    result = preflight.run(fabric, launcher, hosts=["n003", "n004"], ranks_on_each=2)
    assert (result["status"], len(result["ranks"]), len(result["links"])) == ("ok", 4, 2)


@pytest.mark.wide
def test_fifty_healthy_runs_blame_nobody(fabric):
    options = ["", "--pairs all", "", "--pairs all", "--bandwidth"]
    for number in range(50):
        if number == 25:
            flow_faults.start_other_job(fabric, "n001", "n003", RAILS[0])
        if number == 35:
            hog(fabric["n002"])
        result = preflight.run(fabric, LAUNCHERS[number % 2], options[number % 5])
        assert not blamed(result), number
        assert result["status"] == "ok" or (number >= 25 and result["bandwidth"]), number
        assert not preflight.leftovers(fabric), number


def test_a_busy_host_is_not_slow(fabric):
    for _ in range(8):
        hog(fabric["n003"])
    assert not blamed(preflight.run(fabric, options="--bandwidth"))


@pytest.mark.slice
def test_the_command_starts_as_it_would_have_without(fabric):
    show = (
        "sh -c 'cat; env | sort; cat /proc/$$/limits; ls /proc/$$/fd; grep SigB /proc/self/status'"
    )
    rank = f"ulimit -S -n 2000; [ $SLURM_PROCID != 0 ] || exec >$0; exec $1 {show}"
    fabric.head.write("/tmp/rank", rank)
    fabric["n002"].write("/tmp/rank", rank)

    def seen(wrapper):
        start = f"srun -N 2 -i 0 sh -c '. /tmp/rank' /dev/stdout '{wrapper}' | grep -Ev {VARYING}"
        return sorted(fabric.head.login(start, stdin=b"the input\n").stdout.splitlines())

    plain = seen("")
    assert "the input" in plain
    assert seen(f"{PREFLIGHT} --") == plain


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_command_starts_on_no_rank_after_a_failure(fabric, launcher):
    faults.cut(fabric, RAILS[0], ["n004"], faults.others("n004"))
    done = preflight.launch(fabric, launcher, f"{PREFLIGHT} -- echo started")
    assert (done.returncode, "started\n" in done.stdout) == (2, False)
    assert "--exclude=n004" in done.stderr


def test_without_reliable_connections_datagrams_are_sent(fabric):
    fabric.each(lambda node: node.write("/run/faulty-verbs", "efa 1"))
    before = dict.fromkeys(HOSTS, FAULTY)
    done = preflight.launch(fabric, "srun", PREFLIGHT, before=before)
    assert (done.returncode, "as datagrams" in " ".join(done.stdout.split())) == (0, True)
    faults.drop_jumbo_frames(fabric, "n003", RAILS[1])
    assert blamed(preflight.run(fabric, before=before)) == {("path_mtu", "n003", "rxe1")}


@pytest.mark.parametrize(("action", "code"), [("hang", "trial_stuck"), ("crash", "trial_crashed")])
def test_a_driver_that_misbehaves_leaves_its_host_unknown(fabric, action, code):
    fabric["n002"].write("/run/faulty-verbs", f"destroy_qp {action}")
    result = preflight.run(fabric, options="--timeout 12s", before={"n002": FAULTY})
    assert [rank["status"] for rank in result["ranks"]] == ["ok", "unknown", "ok", "ok"]
    assert {finding["code"] for finding in result["findings"]} - {"rails_isolated"} == {code}
    assert not preflight.leftovers(fabric)


def test_check_in_a_doomed_job_says_so(fabric):
    def check(script):
        return fabric.head.login(f"srun -N 1 sh -c '{script}; rdma-health check'", check=False)

    assert "preflight" not in check(":").stdout
    doomed = check("ulimit -l 64").stdout
    assert "An RDMA job started from here would FAIL" in doomed
    assert "rdma-health preflight" in doomed
