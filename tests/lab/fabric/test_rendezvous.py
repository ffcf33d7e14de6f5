"""How the ranks meet: with the launcher's own key, behind firewalls, and beside another user."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import faults, preflight
from harness.fabric import HOSTS, RAILS
from harness.node import wait_for
from harness.preflight import LAUNCHERS, PREFLIGHT, blamed

BAD_HOSTS = "/tmp/bad-hosts"


def guard(fabric, launcher, options=""):
    """Returns the hosts on which the command ran, what was said, and the list of bad hosts."""
    fabric.head.change(f"echo n009 >{BAD_HOSTS}; chown alice {BAD_HOSTS}", undo=f"rm {BAD_HOSTS}")
    command = f"{PREFLIGHT} --bad-hosts {BAD_HOSTS} {options} -- hostname"
    done = preflight.launch(fabric, launcher, command)
    print(done.stdout, done.stderr)
    started = tuple(sorted(word for word in done.stdout.splitlines() if word in HOSTS))
    return started, " ".join(done.stderr.split()), fabric.head.out(f"cat {BAD_HOSTS}")


@pytest.mark.slice
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_command_runs_on_all_four_nodes(fabric, launcher):
    started, said, bad = guard(fabric, launcher)
    assert (started, bad) == (HOSTS, "")
    assert "4 ranks, 2 rails, 8 links" in said and ": OK" in said


@pytest.mark.slice
def test_a_firewalled_rank_0_lets_the_job_start(fabric):
    faults.block_preflight_ports(fabric.head)
    started, said, bad = guard(fabric, "srun")
    assert (started, bad) == (HOSTS, "")
    assert "UNKNOWN rendezvous_unreachable" in said and "TCP port 10" in said
    assert "8 links" in said, "rank 0 called the others"
    assert "FAIL" not in said and "--exclude" not in said


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_firewall_on_every_node_lets_the_job_start(fabric, launcher):
    fabric.each(faults.block_preflight_ports)
    started, said, bad = guard(fabric, launcher, "--timeout 8s")
    assert (started, bad) == (HOSTS, "")
    assert said.count("UNKNOWN rendezvous_unreachable") == len(HOSTS)
    assert "FAIL" not in said and "--exclude" not in said


def test_behind_a_firewall_a_dead_port_still_stops_every_rank(fabric):
    faults.block_preflight_ports(fabric.head)
    faults.cut(fabric, RAILS[0], ["n004"], faults.others("n004"))
    started, _, bad = guard(fabric, "srun")
    assert (started, bad) == ((), "n004")


def test_another_user_with_all_of_a_steps_variables_cannot_join(fabric):
    node = fabric["n003"]
    node.change(":", undo="rm -f /tmp/variables /tmp/go")
    late = {
        "n003": "export -p | grep ' SLURM' >/tmp/variables; until [ -e /tmp/go ]; do sleep 1; done"
    }
    with ThreadPoolExecutor() as pool:
        job = pool.submit(preflight.run, fabric, before=late)
        wait_for(lambda: node.out("cat /tmp/variables 2>/dev/null || true"), "the step")
        script = f". /tmp/variables; ulimit -l 64; {PREFLIGHT} --timeout 10s"
        other = node.run(f"runuser -u bob -- bash -c '{script}'", check=False)
        node.run("touch /tmp/go")
        result = job.result()
    assert "Unauthorized credential" in other.stderr
    assert (result["status"], blamed(result)) == ("ok", set())


def test_a_node_without_munges_commands_lets_the_job_start(fabric):
    fabric["n003"].change("chmod a-x /usr/bin/munge", undo="chmod a+x /usr/bin/munge")
    started, said, bad = guard(fabric, "srun", "--timeout 10s")
    assert (started, bad) == (HOSTS, "")
    assert "rank 2 on n003 could not join, since MUNGE" in said and "FAIL" not in said


def test_a_rank_with_another_key_stops_every_rank(fabric):
    keys = {host: f"export RDMA_HEALTH_RUN_KEY={host == 'n003'}" for host in HOSTS}
    command = f"{PREFLIGHT} --timeout 10s -- echo started"
    done = preflight.launch(fabric, "srun", command, before=keys)
    assert (done.returncode, done.stdout) == (2, "")
    assert "has another RDMA_HEALTH_RUN_KEY" in done.stderr


def test_open_mpis_key_is_in_no_command_line(fabric):
    search = "key=$OMPI_MCA_orte_precondition_transports; all=$(ps -eww -o args); echo ${#key}"
    script = (
        search + ' $(case $all in (*"$key"*) echo shown;; (*orted*|*mpirun*) echo hidden;; esac)'
    )
    done = preflight.launch(fabric, "mpirun", "true", before=dict.fromkeys(HOSTS, script))
    assert done.stdout.splitlines() == ["33 hidden"] * len(HOSTS)


def test_a_healthy_run_whose_file_cannot_be_written_is_not_ok(fabric):
    done = preflight.launch(fabric, "srun", f"{PREFLIGHT} --metrics /etc/run.prom", hosts=HOSTS[:2])
    assert (done.returncode, ": OK" in done.stdout) == (3, True)
    assert "cannot write /etc/run.prom" in done.stderr
