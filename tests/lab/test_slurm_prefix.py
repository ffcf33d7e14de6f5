"""A Slurm under /opt whose node fetches its configuration, beside a stale file that says otherwise."""

import pytest

from harness.changes import apply_fix, limits_conf
from harness.jobs import FROM_PROFILE, KIB
from harness.node import wait_for
from harness.predictions import job_and_report
from harness.reports import UNLIMITED, alarms, bounds, finding, findings, named, node_failures

# Only the profile and slurmctld's unit lead here.
CONF = "/opt/site/slurm.conf"
PROPAGATED = "PropagateResourceLimits=ALL"
NOT_PROPAGATED = "PropagateResourceLimitsExcept=MEMLOCK"
CLIENTS = "srun sbatch salloc scancel scontrol sinfo squeue"


def move_to_prefix(node, daemon, options):
    """Moves the daemon and the clients, gives the daemon a new unit, and sets up logins."""
    prefix = "/opt/slurm/" + node.out("sinfo --version").split()[1]
    node.change(
        f"""mkdir -p {prefix}/bin {prefix}/sbin /opt/site
        mv /usr/sbin/{daemon} {prefix}/sbin
        cd /usr/bin; mv {CLIENTS} {prefix}/bin""",
        undo=f"""systemctl stop {daemon}
        mv {prefix}/sbin/* /usr/sbin; mv {prefix}/bin/* /usr/bin
        rm -rf /opt/slurm /opt/site /run/slurm/conf /var/lib/slurm/slurmd/conf-cache""",
    )
    node.write("/etc/profile.d/slurm.sh", f"export PATH={prefix}/bin:$PATH\n")
    node.write(
        f"/etc/systemd/system/{daemon}.service",
        f"[Service]\nExecStart={prefix}/sbin/{daemon} -D {options}\nLimitMEMLOCK=infinity\n"
        + {"slurmd": "Delegate=yes\nKillMode=process\n", "slurmctld": ""}[daemon]
        + "[Install]\nWantedBy=multi-user.target\n",
    )


def set_up(lab, *, in_use, stale):
    """Users log in to the head with 64 KiB."""
    limits_conf(lab.head, "* - memlock 64")
    move_to_prefix(lab.head, "slurmctld", f"-f {CONF}")
    move_to_prefix(lab.node, "slurmd", "--conf-server head")
    lab.head.run(f"""
        mv /etc/slurm/slurm.conf {CONF}; rm -r /etc/slurm
        printf '%s\\n' SlurmctldParameters=enable_configless {in_use} >>{CONF}
        echo 'export SLURM_CONF={CONF}' >>/etc/profile.d/slurm.sh
        systemctl daemon-reload; systemctl restart slurmctld
    """)
    wait_for(lambda: " UP" in lab.head.out(f"{FROM_PROFILE}scontrol ping || :"), "slurmctld")
    lab.node.run(f"""
        sed -i 's/^ClusterName=.*/ClusterName=stale/' /etc/slurm/slurm.conf
        echo {stale} >>/etc/slurm/slurm.conf
        systemctl daemon-reload; systemctl restart slurmd
    """)
    wait_for(lambda: lab.node.out("ss -Hltn sport = :6818"), "slurmd")


@pytest.mark.slice
def test_the_heads_limit_reaches_jobs_although_the_stale_file_says_not(lab):
    set_up(lab, in_use=PROPAGATED, stale=NOT_PROPAGATED)
    job, report = job_and_report(lab, "slurm", submitter_memlock=64 * KIB)
    assert (bounds(job.limits["memlock"]), job.errno) == ((64 * KIB, UNLIMITED), "ENOMEM")
    assert (report["cluster"], node_failures(report)) == ("lab", [])

    head = lab.head.report()
    assert (head["status"], head["cluster"], head["roles"]) == ("fail", "lab", ["submit"])
    assert named(head["launchers"], "slurm")["submit"]["memlock"]["soft"] == 64 * KIB
    found = finding(head, "slurm_propagates_low_memlock", severity="fail", scope="submit")

    apply_fix(lab, lab.head, found)
    job, _ = job_and_report(lab, "slurm")
    assert job.passed
    assert not findings(lab.head.report(), code=found["code"])


@pytest.mark.wide
def test_slurmds_limit_decides_although_the_stale_file_says_not(lab):
    set_up(lab, in_use=NOT_PROPAGATED, stale=PROPAGATED)
    job, report = job_and_report(lab, "slurm", submitter_memlock=64 * KIB)
    assert (job.passed, report["status"]) == (True, "ok"), alarms(report)
    head = lab.head.report()
    assert head["cluster"] == "lab"
    assert named(head["launchers"], "slurm")["status"] == "ok", alarms(head)

    lab.node.drop_in("slurmd", "LimitMEMLOCK=64K:infinity")
    job, report = job_and_report(lab, "slurm")
    assert (bounds(job.limits["memlock"]), job.errno) == ((64 * KIB, UNLIMITED), "ENOMEM")
    apply_fix(lab, lab.node, finding(report, "memlock_low", launcher="slurm", scope="node"))
    job, report = job_and_report(lab, "slurm")
    assert (job.passed, report["status"]) == (True, "ok"), alarms(report)
