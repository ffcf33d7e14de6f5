"""The scheduler hooks, run by the real schedulers, set up as docs/schedulers.md says."""

import re
import shlex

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


def test_C2_grid_engine_reschedules_and_closes_the_queue(lab):
    head, node = lab.head, lab.node
    install_hooks(node)
    settings(node, ENFORCE)

    def queue(attribute, value):
        change = f"qconf -rattr queue {attribute} {{}} all.q"
        head.change(change.format(value), undo=change.format("NONE"))

    def in_alarm():
        return "all.q@n001" in head.run("qselect -qs a", check=False).stdout

    def reported():
        return dict(re.findall(r"(rdma_\w+)=(\d)", head.out("qhost -h n001 -F")))

    def node_has(name):
        return node.run(f"test -e /tmp/hooks-{name}", check=False).returncode == 0

    def submit(name):
        head.login(f"qsub -b y -j y -o /tmp/hooks-output touch /tmp/hooks-{name}")

    node.change(":", undo="rm -f /tmp/hooks-*")
    manual = (CHECKOUT / "docs/schedulers.md").read_text()
    complexes = "\n".join(re.findall(r"`qconf -mc` \| `(.*)`", manual))
    head.change(
        f"qconf -sc >/tmp/complexes; (cat /tmp/complexes; echo '{complexes}') >/tmp/ours\n"
        "qconf -Mc /tmp/ours",
        undo="qconf -Mc /tmp/complexes; rm /tmp/complexes /tmp/ours",
    )
    head.change(
        f"printf '%s\\n' 'load_sensor {HOOKS}/sge-load-sensor' 'load_report_time 0:0:3' "
        ">/tmp/n001; qconf -Aconf /tmp/n001",
        undo="qconf -dconf n001; rm /tmp/n001",
    )
    queue("prolog", f"{HOOKS}/sge-prolog")
    head.change(":", undo="qdel -u alice || :")
    node.drop_in("gridengine-exec")
    node.report()

    submit("first")
    wait_for(
        lambda: "rescheduling job" in node.out("cat /tmp/hooks-output 2>/dev/null || :"),
        "the prolog",
    )
    queue("load_thresholds", "rdma_blocked=1")
    wait_for(in_alarm, "the sensor to close the queue")
    assert reported() == {"rdma_status": "2", "rdma_blocked": "1"}
    wait_for(lambda: " Rq " in head.out("qstat -u alice"), "the job to be queued again")
    assert "memlock_low" in node.out("cat /tmp/hooks-output") and not node_has("first")

    node.drop_in("gridengine-exec", "LimitMEMLOCK=infinity")
    node.report()
    wait_for(lambda: node_has("first"), "the job to run on the mended node")
    assert reported() == {"rdma_status": "0", "rdma_blocked": "0"}

    node.run("systemctl stop rdma-health")
    node.drop_in("gridengine-exec")
    submit("second")
    wait_for(lambda: node_has("second"), "a job to run without the service")
    wait_for(lambda: reported() == {"rdma_status": "3", "rdma_blocked": "0"}, "unknown")
