"""The installed service: a healthy lab, its output beside the standard tools, and bad conditions."""

import json
import re
import subprocess
import urllib.request

import jsonschema
import pytest

from harness.changes import limits_conf
from harness.jobs import KIB, MIB, SERVICE_MEMLOCK, hold, run_job
from harness.node import CONFIG, SOCKET, wait_for
from harness.reports import UNLIMITED, alarms, bounds, named, node_failures

MAIN_PID = "$(systemctl show --value -p MainPID rdma-health)"


def job_memlock(report, launcher):
    return bounds(named(report["launchers"], launcher)["job"]["memlock"])


def faulty_sources(report):
    return [s for s in report["sources"] if s["state"] not in ("ok", "absent", "skipped")]


def test_a_healthy_lab_has_nothing_to_report(lab):
    for node, role in ((lab.head, "submit"), (lab.node, "compute")):
        report = node.report()
        assert (alarms(report), faulty_sources(report)) == ([], [])
        assert (report["status"], report["roles"][0]) == ("ok", role)
        assert node.run("rdma-health check").returncode == 0


@pytest.mark.parametrize("broken", [False, True], ids=["healthy", "broken"])
def test_live_output_passes_promtool_and_the_schema(lab, broken):
    if broken:
        lab.each(lambda node: limits_conf(node, "* - memlock 64"))
        hold(lab.node, limits=f"--memlock={50 * MIB}")
    for node in (lab.head, lab.node):
        report = node.report()
        assert bool(alarms(report)) == broken
        jsonschema.validate(report, json.loads(node.get("/v1/schema")[1]))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(f"http://127.0.0.1:{node.http_port}/metrics").read()
        assert b"rdma_health_trial_success" in metrics
        subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)


def kernel_counts(node):
    (counts,) = json.loads(node.out("rdma -j resource show rxe0"))
    return {name: count for name, count in counts.items() if name not in ("ifindex", "ifname")}


def test_caps_equal_ibv_devinfo_and_counts_equal_rdma_resource(lab):
    hold(lab.node, "--pin 4096 --qps 7")
    hold(lab.node, "--pin 0 --qps 2", user="bob")
    device = named(lab.node.report()["devices"], "rxe0")
    assert device["in_use"] == kernel_counts(lab.node)
    assert device["in_use"]["qp"] >= 9

    shown = re.findall(
        r"^\t(\w+):\s+(0x[0-9a-f]+|\d+)$", lab.node.out("ibv_devinfo -v"), re.MULTILINE
    )
    caps = {name: int(value, 0) for name, value in shown}
    assert {"max_cq", "max_cqe", "max_qp", "max_mr", "max_pd", "max_mr_size"} <= set(device["caps"])
    assert device["caps"] == {name: caps[name] for name in device["caps"]}


def test_the_listener_and_its_trials_hold_no_privilege(lab):
    status = lab.node.out(f"cat /proc/{MAIN_PID}/status")
    assert not re.search(r"^Uid:.*\b0\b", status, re.MULTILINE)
    assert re.findall(r"^Cap(?:Prm|Eff|Amb):\s+(\w+)", status, re.MULTILINE) == ["0" * 16] * 3
    asked = lab.node.login(
        f"curl -s -o /dev/null -w '%{{http_code}}' --unix-socket {SOCKET} 'http://x/v1/check?fresh=1'"
    )
    assert asked.stdout == "403"


def test_sigterm_stops_it_cleanly(lab):
    lab.node.run("systemctl stop rdma-health")
    shown = lab.node.out("systemctl show -p Result -p ExecMainCode -p ExecMainStatus rdma-health")
    exited = "ExecMainCode=1"
    assert set(shown.split()) <= {"Result=success", exited, "ExecMainStatus=0"}


def test_sshd_config_that_only_root_can_read(lab):
    lab.node.write("/etc/ssh/sshd_config.d/lab.conf", "UsePAM no\n", mode=0o600)
    lab.node.run("chmod 600 /etc/ssh/sshd_config; chmod 700 /etc/ssh/sshd_config.d")
    assert job_memlock(lab.node.report(), "ssh") == (SERVICE_MEMLOCK[lab.release],) * 2
    lab.node.run("rm /etc/ssh/sshd_config.d/lab.conf")
    assert job_memlock(lab.node.report(), "ssh") == (UNLIMITED, UNLIMITED)


def test_hidepid_gives_no_false_verdict(lab):
    lab.node.change(
        f"mount -o remount,hidepid=invisible /proc; prlimit --pid $(pidof slurmd) --memlock={64 * KIB}",
        undo="mount -o remount,hidepid=off /proc; systemctl stop slurmd rdma-health",
    )
    lab.node.run("systemctl restart rdma-health")
    assert not run_job(lab, "slurm").passed
    report = lab.node.report()
    slurm = named(report["launchers"], "slurm")
    # The unit says unlimited, so an ok would be a guess. The service may see through, or say that it cannot.
    assert (slurm["status"], bool(faulty_sources(report))) in (("fail", False), ("unknown", True))
    assert named(report["devices"], "rxe0")["caps"]


def test_a_stopped_daemon_is_judged_by_its_next_start(lab):
    lab.node.drop_in("slurmd", "LimitMEMLOCK=64K", restart=False)
    lab.node.run("systemctl stop slurmd")
    slurm = named(lab.node.report()["launchers"], "slurm")
    assert (slurm["daemons"], slurm["status"]) == ([], "fail")
    assert bounds(slurm["next_start"]["memlock"]) == (64 * KIB, 64 * KIB)

    lab.node.run("rm /etc/systemd/system/*.wants/slurmd.service; systemctl daemon-reload")
    assert not alarms(lab.node.report())


def test_a_socket_activated_sshd(lab):
    lab.node.write("/etc/ssh/sshd_config.d/lab.conf", "UsePAM no\n")
    lab.node.drop_in("ssh", "LimitMEMLOCK=100M", restart=False)
    lab.node.change(
        "systemctl stop ssh.service; systemctl start ssh.socket",
        undo="systemctl stop ssh.socket ssh.service",
    )
    report = lab.node.report()
    assert named(report["launchers"], "ssh")["daemons"] == []
    assert (
        job_memlock(report, "ssh")
        == bounds(run_job(lab, "ssh").limits["memlock"])
        == (100 * MIB, 100 * MIB)
    )


def test_logins_and_a_users_process_named_slurmd_are_not_daemons(lab):
    pid = lab.node.login(
        "cp /bin/sleep /tmp/slurmd; ulimit -l 64; /tmp/slurmd 600 >/dev/null 2>&1 & echo $!"
    ).stdout.strip()
    lab.node.change(":", undo=f"kill {pid}; rm /tmp/slurmd")
    # Asked from inside a login, so that sshd has children.
    asked = f"curl -sS --unix-socket {SOCKET} 'http://x/v1/report?fresh=1'"
    report = json.loads(lab.node.login(asked, user="root").stdout)
    assert not alarms(report)
    for launcher, unit in (("slurm", "slurmd"), ("ssh", "ssh")):
        real = int(lab.node.out(f"systemctl show --value -p MainPID {unit}"))
        assert [d["pid"] for d in named(report["launchers"], launcher)["daemons"]] == [real]


def test_where_qconf_refuses_this_host_the_configuration_supplies_execd_params(lab):
    lab.head.change("qconf -dh n001", undo="qconf -ah n001")
    assert lab.node.run("qconf -sconf", check=False).returncode != 0
    report = lab.node.report()
    assert named(report["launchers"], "sge")["status"] == report["status"] == "unknown"
    assert "n001" in json.dumps(faulty_sources(report))
    assert named(report["launchers"], "slurm")["status"] == "ok"
    assert not node_failures(report)

    lab.node.configure('[sge]\nexecd_params = "H_MEMORYLOCKED=64M"\n')
    assert job_memlock(lab.node.report(), "sge") == (64 * MIB, 64 * MIB)


@pytest.mark.wide
def test_a_restarted_slurmd_is_seen_in_the_next_cycle(lab):
    node = lab.node
    node.drop_in("slurmd", "LimitMEMLOCK=64K", restart=False)
    node.configure('interval = "3s"\n')
    assert job_memlock(node.report(fresh=False), "slurm") == (UNLIMITED, UNLIMITED)
    # Held still, so that no cycle falls between the two slurmds and notices the gap.
    service = node.main_pid()
    node.change(
        f"kill -STOP {service}; systemctl restart slurmd; kill -CONT {service}",
        undo=f"kill -CONT {service}",
    )
    node.wait_for_cycles(2)  # The first may have begun before the restart.
    report = node.report(fresh=False)
    daemons = named(report["launchers"], "slurm")["daemons"]
    assert [daemon["pid"] for daemon in daemons] == [node.main_pid("slurmd")]
    real = bounds(run_job(lab, "slurm").limits["memlock"])
    assert job_memlock(report, "slurm") == real == (64 * KIB, 64 * KIB)


@pytest.mark.parametrize(
    "reload", ["systemctl reload rdma-health", f"kill -HUP {MAIN_PID}"], ids=["systemctl", "sighup"]
)
def test_a_reload_takes_a_good_configuration_and_refuses_a_bad_one(lab, reload):
    node, pid = lab.node, lab.node.main_pid()
    node.write(CONFIG, 'cluster = "good"\n')
    node.run(reload)
    wait_for(lambda: node.report()["cluster"] == "good", "the new configuration")
    assert node.main_pid() == pid

    log = node.journal("-u rdma-health")
    node.write(CONFIG, 'cluster = "bad"\nintervall = "1m"\n')
    node.run(reload, check=False)
    wait_for(lambda: "intervall" in log(), "the log to name the bad key")
    report = node.report()
    assert (report["cluster"], node.main_pid()) == ("good", pid)
    assert not node_failures(report)


def test_a_failing_verdict_is_logged_as_a_warning_or_worse(lab):
    lab.node.report()
    warnings = lab.node.journal("-p warning -u rdma-health")
    lab.node.change(
        f"prlimit --pid $(pidof slurmd) --memlock={64 * KIB}", undo="systemctl stop slurmd"
    )
    assert lab.node.report()["status"] == "fail"
    wait_for(lambda: "memlock_low" in warnings(), "a warning in the journal", seconds=30)
