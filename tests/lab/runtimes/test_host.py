"""The host around the runtimes: its network namespaces, and what only the reader can tell."""

import pytest

from harness.changes import apply_fix
from harness.node import wait_for
from harness.reports import finding, findings, named

READER = "rdma-health-reader"


def set_mode(mode):
    """A namespace lingers for a moment after its last process."""
    return f"for try in $(seq 30); do rdma system set netns {mode} && exit; sleep 1; done; exit 1"


@pytest.mark.slice
def test_the_namespace_mode_is_changed_beside_our_reader_as_the_fix_says(runtimes):
    node = runtimes.node
    node.run(f"systemctl start {READER}.service")
    node.change(set_mode("exclusive"), undo=f"ip netns delete other 2>&-; {set_mode('shared')}")
    exclusive = finding(node.report(), "netns_exclusive")
    assert node.main_pid(READER)
    apply_fix(runtimes, node, exclusive)
    assert not findings(node.report(), code="netns_exclusive")
    assert node.out("modprobe --showconfig | grep '^options ib_core'").endswith("netns_mode=1")

    node.run(f"({set_mode('exclusive')}); ip netns add other")
    assert "busy" in node.run(exclusive["fix"]["commands"][-1], check=False).stderr


@pytest.mark.slice
def test_a_daemon_counts_only_if_root_started_its_program(runtimes):
    """setpriv gives the program the ids that a setuid one begins with, and it then drops them all."""
    node = runtimes.node
    node.write("/etc/pbs.conf", "PBS_START_MOM=1\n")
    node.change("ln -s /usr/bin/python3 /run/pbs_mom", undo="rm /run/pbs_mom")
    node.change(":", undo="systemctl stop as-0 as-1000")
    program = "import os, time; os.setuid(0); os.setgid(0); time.sleep(600)"

    def daemons_after_a_start_by(uid):
        node.run(
            f"systemd-run --quiet --unit as-{uid} -p LimitMEMLOCK=64K "
            f"setpriv --ruid {uid} --euid 0 /run/pbs_mom -c '{program}'"
        )
        pid = node.main_pid(f"as-{uid}")
        is_roots = f"grep -Ec '^(Name:.pbs_mom|Uid:(.0){{4}})$' /proc/{pid}/status || true"
        wait_for(lambda: node.out(is_roots) == "2", "the program to become root's")
        launcher = named(node.report(launcher="pbs")["launchers"], "pbs")
        return pid, [daemon["pid"] for daemon in launcher["daemons"]]

    assert daemons_after_a_start_by(1000)[1] == []
    pid, daemons = daemons_after_a_start_by(0)
    assert daemons == [pid]


@pytest.mark.slice
def test_the_reader_finds_the_file_that_a_closed_options_file_names(runtimes):
    node = runtimes.node
    node.write("/etc/default/slurmd", "SLURMD_OPTIONS=-f /etc/slurm/other.conf\n", mode=0o600)
    node.write("/etc/slurm/other.conf", "ClusterName=other\n")
    assert node.report()["cluster"] == "other"
