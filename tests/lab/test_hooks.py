"""The scheduler hooks, run by the real schedulers, set up as docs/schedulers.md says."""

import re
import shlex

import pytest

from harness.hooks import HOOKS, drain_reason, install_hooks, settings
from harness.jobs import VERBS_JOB, run_job
from harness.node import wait_for
from harness.paths import CHECKOUT

PROLOGS = f"Prolog={HOOKS}/slurm-prolog\nTaskProlog={HOOKS}/slurm-task-prolog\n"
HEALTH_CHECK = f"HealthCheckProgram={HOOKS}/slurm-health-check\nHealthCheckInterval=5\n"
ENFORCE = "ENFORCE_CODES=memlock_low"
WARNING = "rdma-health: RDMA will fail in this job on n001: memlock_low"


def add_to_slurm(lab, lines):
    for node, unit in ((lab.head, "slurmctld"), (lab.node, "slurmd")):
        node.run(f"cat >>/etc/slurm/slurm.conf; systemctl restart {unit}", stdin=lines.encode())


def set_up_slurm(lab, lines):
    install_hooks(lab.node)
    settings(lab.node, ENFORCE)
    # Undone before the daemons go back to their old configuration.
    lab.head.change(":", undo="scancel -u alice; scontrol update NodeName=n001 State=RESUME || :")
    add_to_slurm(lab, lines)


def slurmd_memlock(lab, limit):
    lab.node.drop_in("slurmd", f"LimitMEMLOCK={limit}")
    lab.node.report()


def logs(node, action):
    """Runs an action, and gives a function that tells what the hooks have logged since."""
    cursor = node.out("journalctl -n 1 -q --show-cursor").rpartition("cursor: ")[2]
    action()
    return lambda: node.out(
        f"journalctl -q -o cat -t rdma-health-hook --after-cursor={shlex.quote(cursor)}"
    )


def batch_output(lab, script):
    path = "/tmp/hooks-job"
    job = lab.head.login(f"sbatch --parsable -n 2 -o {path} --wrap {shlex.quote(script)}").stdout
    wait_for(lambda: not lab.head.out(f"squeue --noheader --jobs {job}"), "the batch job")
    return lab.node.out(f"cat {path}; rm {path}")


def test_C1_slurm_stops_the_job_drains_and_resumes(lab):
    set_up_slurm(lab, PROLOGS)
    slurmd_memlock(lab, "64K")

    for not_enforced in ([], [ENFORCE, "ENFORCE_PARTITIONS=debug"], [ENFORCE, "MAX_DRAINED=0"]):
        settings(lab.node, *not_enforced)
        job = run_job(lab, "slurm")
        assert (job.errno, job.output.count(WARNING), drain_reason(lab)) == ("ENOMEM", 1, "")

    settings(lab.node, ENFORCE, "ENFORCE_PARTITIONS=batch")
    stopped = lab.head.login("srun --immediate=60 echo started", check=False)
    assert stopped.returncode != 0 and "started" not in stopped.stdout
    assert re.match("rdma-health: memlock_low: .*64 KiB", drain_reason(lab))

    add_to_slurm(lab, HEALTH_CHECK)
    slurmd_memlock(lab, "infinity")
    wait_for(lambda: not drain_reason(lab), "the health check to undo the Prolog's drain")
    job = run_job(lab, "slurm")
    assert job.passed and "rdma-health" not in job.output

    slurmd_memlock(lab, "64K")
    assert "rdma-health: memlock_low: " in wait_for(lambda: drain_reason(lab), "a drain")

    by_hand = "scontrol update NodeName=n001 State=DRAIN Reason='new DIMM'"
    log = logs(lab.node, lambda: lab.head.run(by_hand))
    wait_for(lambda: "another's reason" in log(), "a health check of the broken node")
    assert drain_reason(lab) == "new DIMM"
    slurmd_memlock(lab, "infinity")
    assert lab.node.get("/v1/check?launcher=slurm")[1].startswith("ok")
    lab.node.run(f"env -i {HOOKS}/slurm-health-check")
    assert drain_reason(lab) == "new DIMM"


def test_C3_slurm_warns_once_repairs_and_drains_nothing(lab):
    set_up_slurm(lab, PROLOGS + HEALTH_CHECK)
    settings(lab.node, "ENFORCE_CODES=all")
    lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 64\n")
    lab.node.report()
    two_steps = f"srun {VERBS_JOB}; srun --export=NONE {VERBS_JOB}"

    for output, tasks in [
        (lab.head.login(f"srun -n 2 {VERBS_JOB}", check=False).stdout, 2),
        (batch_output(lab, two_steps), 4),
    ]:
        assert (output.count(WARNING), output.count("ENOMEM")) == (1, tasks), output
    assert output.startswith(WARNING)

    settings(lab.node, "ENFORCE_CODES=all", "REPAIR_SUBMITTER_MEMLOCK=yes")
    for output, tasks in [
        (lab.head.login(f"srun -n 2 {VERBS_JOB}").stdout, 2),
        (batch_output(lab, f"{VERBS_JOB}; srun {VERBS_JOB}"), 3),
    ]:
        assert (output.count(WARNING), output.count('"done"')) == (0, tasks), output
    assert drain_reason(lab) == ""

    # Here the submitter's limit is what saves the job, so the repair must keep it.
    lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 65536\n")
    slurmd_memlock(lab, "64K:infinity")
    job = run_job(lab, "slurm")
    assert job.passed and job.limits["memlock"]["soft"] == 64 << 20

    log = logs(lab.node, lambda: lab.node.run("systemctl stop rdma-health"))
    lab.node.drop_in("slurmd", "LimitMEMLOCK=64K")
    wait_for(lambda: "no verdict" in log(), "a health check without the service")
    assert lab.head.login("srun --immediate=60 echo started").stdout == "started\n"
    assert drain_reason(lab) == ""


@pytest.mark.wide
def test_slurm_claims_a_place_keeps_the_comment_and_regains_the_cap(lab):
    def update(words):
        lab.head.run(f"scontrol update {words}")

    def health_check(cap):
        settings(lab.node, ENFORCE, f"MAX_DRAINED={cap}")
        lab.node.run(f"env -i {HOOKS}/slurm-health-check")
        shown = lab.head.out("sinfo --noheader --nodes=n001 --Format='StateLong:0 ,Comment:0'")
        # A star only says that slurmd has not answered since its restart.
        return shown.replace("*", "")

    # No slurmd runs for this node.
    spare = "NodeName=a001 NodeAddr=10.0.0.1 Port=16818\nPartitionName=spare Nodes=a001\n"
    set_up_slurm(lab, spare)
    lab.head.change(":", undo="scontrol update NodeName=n001 Comment=")
    slurmd_memlock(lab, "64K")
    update("NodeName=n001 Comment='rack \"4\"'")

    update(f"NodeName=a001 Comment=rdma-health-claim-{lab.node.out('date +%s')}")
    assert health_check(1) == 'idle rack "4"'
    update("NodeName=a001 Comment= State=DRAIN Reason='rdma-health: memlock_low: 64 KiB'")
    assert health_check(2) == 'drained rack "4"'
    assert health_check(1) == 'idle rack "4"'


def set_queue(lab, attribute, value):
    change = f"qconf -rattr queue {attribute} {{}} all.q"
    lab.head.change(change.format(value), undo=change.format("NONE"))


def in_alarm(lab):
    return "all.q@n001" in lab.head.run("qselect -qs a", check=False).stdout


def reported(lab):
    return dict(re.findall(r"(rdma_\w+)=(-?\d)", lab.head.out("qhost -h n001 -F")))


def submit(lab, name):
    lab.head.login(f"qsub -b y -j y -o /tmp/hooks-output touch /tmp/hooks-{name}")


def has_run(lab, name):
    return lab.node.run(f"test -e /tmp/hooks-{name}", check=False).returncode == 0


def set_up_grid_engine(lab):
    """With the sensor and the prolog. Both act once sge_execd is restarted."""
    install_hooks(lab.node)
    lab.node.change(":", undo="rm -f /tmp/hooks-*")
    manual = (CHECKOUT / "docs/schedulers.md").read_text()
    complexes = "\n".join(re.findall(r"`qconf -mc` \| `(.*)`", manual))
    lab.head.change(
        f"qconf -sc >/tmp/complexes; (grep -v ^rdma_ /tmp/complexes; echo '{complexes}') >/tmp/ours\n"
        "qconf -Mc /tmp/ours",
        undo="qconf -Mc /tmp/complexes; rm /tmp/complexes /tmp/ours",
    )
    lab.head.change(
        f"printf '%s\\n' 'load_sensor {HOOKS}/sge-load-sensor' 'load_report_time 0:0:3' "
        ">/tmp/n001; qconf -Aconf /tmp/n001",
        undo="qconf -dconf n001; rm /tmp/n001",
    )
    set_queue(lab, "prolog", f"{HOOKS}/sge-prolog")
    lab.head.change(":", undo="qdel -u alice || :")


def test_C2_grid_engine_reschedules_and_closes_the_queue(lab):
    head, node = lab.head, lab.node
    settings(node, ENFORCE)
    set_up_grid_engine(lab)
    node.drop_in("gridengine-exec")
    node.report()

    submit(lab, "first")
    wait_for(
        lambda: "rescheduling job" in node.out("cat /tmp/hooks-output 2>/dev/null || :"),
        "the prolog",
    )
    set_queue(lab, "load_thresholds", "rdma_blocked=1")
    wait_for(lambda: in_alarm(lab), "the sensor to close the queue")
    assert reported(lab) == {"rdma_status": "2", "rdma_blocked": "1"}
    wait_for(lambda: " Rq " in head.out("qstat -u alice"), "the job to be queued again")
    assert "memlock_low" in node.out("cat /tmp/hooks-output") and not has_run(lab, "first")

    node.drop_in("gridengine-exec", "LimitMEMLOCK=infinity")
    node.report()
    wait_for(lambda: has_run(lab, "first"), "the job to run on the mended node")
    assert reported(lab) == {"rdma_status": "0", "rdma_blocked": "0"}

    node.run("systemctl stop rdma-health")
    node.drop_in("gridengine-exec")
    submit(lab, "second")
    wait_for(lambda: has_run(lab, "second"), "a job to run without the service")
    wait_for(lambda: reported(lab) == {"rdma_status": "3", "rdma_blocked": "0"}, "unknown")


@pytest.mark.wide
def test_grid_engine_keeps_within_the_cap(lab):
    head, node = lab.head, lab.node

    def await_blocked(value):
        wait_for(lambda: reported(lab).get("rdma_blocked") == value, f"rdma_blocked={value}")

    settings(node, ENFORCE, "MAX_DRAINED=1")
    set_up_grid_engine(lab)
    set_queue(lab, "load_thresholds", "rdma_blocked=1")
    # A fixed value stands for the sensor of a second host.
    head.change(
        "qconf -se n001 | sed -E '/^(load_values|processors| )/d; s/n001/head/' >/tmp/host\n"
        "qconf -Ae /tmp/host; qconf -rattr exechost complex_values rdma_blocked=1 head",
        undo="qconf -de head; rm /tmp/host",
    )
    log = logs(node, lambda: node.drop_in("gridengine-exec"))
    node.report()
    wait_for(lambda: "would exceed MAX_DRAINED=1" in log(), "the sensor to meet the cap")
    submit(lab, "capped")
    wait_for(lambda: has_run(lab, "capped"), "a job to run on the host that stays open")
    assert "no place under MAX_DRAINED=1" in node.out("cat /tmp/hooks-output")

    head.change("qconf -dh n001", undo="qconf -ah n001 || :")
    await_blocked("1")
    assert "MAX_DRAINED has no effect" in log()
    head.change("qconf -as n001", undo="qconf -ds n001")
    await_blocked("0")

    settings(node, ENFORCE, "MAX_DRAINED=2")
    await_blocked("1")
    assert in_alarm(lab) and "not yet decided" in log()

    settings(node, ENFORCE, "MAX_DRAINED=1")
    await_blocked("0")
    assert not in_alarm(lab)
