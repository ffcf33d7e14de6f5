"""The playbook, run from the host through the guests' sshd. LAB_DEB names the package."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.hooks import HOOKS, drain_reason
from harness.install import PACKAGE
from harness.jobs import run_job
from harness.node import CONFIG, wait_for
from harness.paths import CHECKOUT
from harness.playbook import play, through_sshd

sys.path.append(str(CHECKOUT / "tests/monitoring"))
from prometheus_server import prometheus

pytestmark = pytest.mark.skipif("LAB_DEB" not in os.environ, reason="LAB_DEB names no package")

BOTH = {"head", "n001"}
HOOKS_CONFIG = "/etc/rdma-health/hooks.conf"
SETTINGS = {"boot_grace": "0s", "cluster": "first"}
# An emulated guest on a busy host can miss the default deadlines.
HOOK_SETTINGS = {"ENFORCE_CODES": ["memlock_low"], "TIMEOUT": 20, "CONFIRM_TIMEOUT": 40}
REINSTALL = f"""
dpkg --force-confold --install {PACKAGE} >/dev/null
systemctl --quiet enable rdma-health && systemctl restart rdma-health
"""
SLURM_HOOKS = ["slurm-prolog", "slurm-task-prolog", "slurm-health-check"]


@pytest.fixture
def roll_out(rollout, tmp_path, tmp_path_factory, monkeypatch):
    # Under emulation, gathering facts takes as long as four other tasks.
    monkeypatch.setenv("ANSIBLE_CACHE_PLUGIN", "jsonfile")
    monkeypatch.setenv(
        "ANSIBLE_CACHE_PLUGIN_CONNECTION", str(tmp_path_factory.getbasetemp() / "facts")
    )

    def run(*options, failing="", head=None, n001=None, **variables):
        def named(variables):
            return {f"rdma_health_{name}": value for name, value in (variables or {}).items()}

        hosts = {
            "head": through_sshd(rollout.head) | named(head),
            "n001": through_sshd(rollout.node) | named(n001),
        }
        folders = {"package_dirs": [str(Path(os.environ["LAB_DEB"]).parent)]}
        return play(tmp_path, hosts, named(folders | variables), *options, failing=failing)

    return run


def make_fresh(node):
    node.change("dpkg --purge rdma-health; userdel rdma-health", undo=REINSTALL)


def reloads(node):
    return node.out("journalctl -q -o cat -u rdma-health").count("reloaded the configuration")


def test_fresh_nodes_come_to_a_scraped_service_and_only_a_change_reloads(
    rollout, roll_out, tmp_path
):
    rollout.each(make_fresh)
    variables = {"config": SETTINGS, "hook_settings": HOOK_SETTINGS}
    assert roll_out("--check", **variables).changed == BOTH
    assert (
        rollout.each(lambda node: node.out("find /etc /usr/bin -name 'rdma-health*'")) == [""] * 2
    )

    assert roll_out(**variables).changed == BOTH
    targets = [
        {"targets": [f"127.0.0.1:{node.http_port}"], "labels": {"instance": node.name}}
        for node in rollout.nodes
    ]
    with prometheus(tmp_path, {"static_configs": targets, "scrape_interval": "5s"}) as server:

        def scraped():
            found = server.query("up == 1 and on (instance) rdma_health_cycles_total > 0")
            return {series["metric"]["instance"] for series in found}

        wait_for(lambda: scraped() == BOTH, "Prometheus to scrape both", seconds=120)
    for node in rollout.nodes:
        report = node.report()
        assert (report["status"], report["cluster"]) == ("ok", "first")
        assert node.out("systemctl is-enabled rdma-health") == "enabled"

    before = {node.name: (node.main_pid(), reloads(node)) for node in rollout.nodes}
    assert roll_out(**variables).changed == set()

    # The daemon does not read hooks.conf, so the head has no cause to reload.
    assert (
        roll_out(
            **variables,
            head={"hook_settings": HOOK_SETTINGS | {"MAX_DRAINED": 3}},
            n001={"config": SETTINGS | {"cluster": 'a "b" \\ $HOME'}},
        ).changed
        == BOTH
    )
    assert rollout.node.report()["cluster"] == 'a "b" \\ $HOME'
    assert 'MAX_DRAINED="3"' in rollout.head.out(f"cat {HOOKS_CONFIG}")
    for node, more in ((rollout.head, 0), (rollout.node, 1)):
        pid, count = before[node.name]
        assert (node.main_pid(), reloads(node)) == (pid, count + more)


@pytest.mark.parametrize("options", [[], pytest.param(["--check"], marks=pytest.mark.wide)])
def test_one_bad_file_keeps_both_from_being_written(rollout, roll_out, options):
    def state(node):
        return node.out(f"cat {CONFIG} {HOOKS_CONFIG}"), node.main_pid(), reloads(node)

    before = rollout.each(state)
    run = roll_out(
        *options,
        config=SETTINGS,
        hook_settings=HOOK_SETTINGS,
        head={"config": {"intervall": "1m"}},
        n001={"hook_settings": {"MAX_DRAINED": "some"}},
        failing="head n001",
    )
    assert "unknown field `intervall`" in run.output and "needs a whole number" in run.output
    assert rollout.each(state) == before


@pytest.mark.wide
def test_the_sites_repository_gives_the_version_that_is_asked_for(rollout, roll_out):
    node, deb = rollout.head, Path(os.environ["LAB_DEB"])
    control = subprocess.check_output(["dpkg-deb", "--field", deb], text=True)
    version = subprocess.check_output(["dpkg-deb", "--field", deb, "Version"], text=True).strip()
    make_fresh(node)
    node.change("mkdir /srv/site; rm -f /etc/apt/sources.list.d/*", undo="rm -r /srv/site")
    node.write("/etc/apt/sources.list", "deb [trusted=yes] file:/srv/site ./\n")
    node.write("/srv/site/ours.deb", deb)
    digest = hashlib.sha256(deb.read_bytes()).hexdigest()
    node.write(
        "/srv/site/Packages",
        f"{control}Filename: ./ours.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n",
    )

    assert roll_out("--limit=head", package_dirs=[], version=version).changed == {"head"}
    assert node.report(fresh=False)["host"] == "head"
    assert roll_out("--limit=head", package_dirs=[]).changed == set()
    run = roll_out("--limit=head", package_dirs=[], version="99.0.0-1", failing="head")
    assert "'99.0.0-1' for 'rdma-health' was not found" in run.output


@pytest.mark.wide
def test_the_timer_of_retest_runs_on_the_named_host_alone(rollout, roll_out):
    def timers():
        ask = "systemctl is-active rdma-health-retest.timer || :"
        return [node.out(ask) for node in (rollout.head, rollout.node)]

    for node in rollout.head, rollout.node:
        node.change(":", undo="systemctl disable --now rdma-health-retest.timer")
    arguments = ["--dry-run", "--ssh", "ssh -o 'User root'", "n[001]"]
    roll_out(retest_host="head", retest_args=arguments)
    assert timers() == ["active", "inactive"]
    rollout.head.run("systemctl start rdma-health-retest.service")
    log = "journalctl -q -o cat -u rdma-health-retest"
    wait_for(lambda: "1 host read: OK" in rollout.head.out(log), "the result of retest")
    assert roll_out(retest_host="head", retest_args=arguments).changed == set()
    roll_out(retest_host="n001")
    assert timers() == ["inactive", "active"]


def test_slurm_runs_the_hooks_that_were_added(rollout, roll_out):
    variables = {"hooks": SLURM_HOOKS, "hook_settings": HOOK_SETTINGS}
    rollout.head.change(
        ":", undo="scancel -u alice; scontrol update NodeName=n001 State=RESUME || :"
    )
    run = roll_out("--limit=head", **variables, failing="head")
    assert "has not reached 1 of the scheduler's nodes, such as n001" in run.output
    assert HOOKS not in rollout.head.out("cat /etc/slurm/slurm.conf")

    assert roll_out(**variables).changed == BOTH
    running = " ".join(rollout.head.out("scontrol show config").split())
    assert "SchedulerParameters = batch_sched_delay=0,nohold_on_prolog_fail" in running
    assert all(f"= {HOOKS}/{hook}" in running for hook in SLURM_HOOKS)
    assert run_job(rollout, "slurm").passed
    assert roll_out(**variables).changed == set()

    rollout.node.drop_in("slurmd", "LimitMEMLOCK=64K")
    rollout.node.report()
    assert "started" not in rollout.head.login("srun -I60 echo started", check=False).stdout
    assert drain_reason(rollout).startswith("rdma-health: memlock_low: ")


@pytest.mark.wide
def test_grid_engine_runs_the_hooks_that_were_added(rollout, roll_out):
    head, node = rollout.head, rollout.node
    variables = {"hooks": ["sge-prolog", "sge-load-sensor"], "hook_settings": {"TIMEOUT": 20}}
    node.change(":", undo="systemctl restart gridengine-exec")
    head.change(
        "mkdir /tmp/was; cd /tmp/was; qconf -sc >c; qconf -sconf >global; qconf -sq all.q >q",
        undo="cd /tmp/was; qconf -Mq q; qconf -Mconf global; qconf -Mc c; rm -r /tmp/was",
    )
    head.run("qconf -mattr queue prolog /bin/true all.q")
    run = roll_out(**variables, failing="head")
    assert "The prolog of all.q is /bin/true already" in run.output
    assert "rdma" not in head.out("qconf -sc; qconf -sconf; qconf -sq all.q")

    head.run("""
        qconf -mattr queue prolog NONE all.q
        qconf -mattr queue load_thresholds np_load_avg=99 all.q
    """)
    assert roll_out(**variables).changed == {"head"}
    assert "np_load_avg=99,rdma_blocked=1" in head.out("qconf -sq all.q")
    assert roll_out(**variables).changed == set()

    node.drop_in("gridengine-exec")
    node.report()
    assert "RDMA will fail in this job on n001: memlock_low" in run_job(rollout, "sge").output
    wait_for(lambda: "rdma_status=2" in head.out("qhost -h n001 -F"), "the sensor", seconds=180)
