"""Runs programs/verbs-job.c as a real job, through each launcher."""

import json
import subprocess
from dataclasses import dataclass

from .machines import Lab
from .node import CommandError, Json, Node, wait_for

KIB = 1 << 10
MIB = 1 << 20
# By release, what a service gets whose unit sets nothing. Linux 5.16 raised it.
SERVICE_MEMLOCK = {11: 64 * KIB, 12: 8 * MIB, 13: 8 * MIB}
VERBS_JOB = "/usr/local/bin/verbs-job"
# ssh runs a command without the profile that an interactive login would read.
FROM_PROFILE = "[ ! -e /etc/profile.d/slurm.sh ] || . /etc/profile.d/slurm.sh\n"


@dataclass
class Job:
    pid: int
    devices: int
    """On how many devices it got everything."""
    limits: Json
    """By resource, `soft` and `hard`, spelled as in a report."""
    step: str
    """`done`, or the step that failed."""
    device: str
    errno: str
    output: str

    @property
    def passed(self) -> bool:
        return self.step == "done"

    @classmethod
    def parse(cls, done: subprocess.CompletedProcess[str]) -> "Job":
        output = f"{done.stdout}\n{done.stderr}"
        for line in output.splitlines():
            if line.startswith('{"pid":'):
                return cls(**json.loads(line), output=output)
        raise CommandError(f"the job did not run: {done.args}\n{output}")


def run_job(lab: Lab, launcher: str, options: str = "", *, user: str = "alice") -> Job:
    """Runs the job on the compute node. Schedulers' jobs come from a new login on the head."""
    command = f"{VERBS_JOB} {options}"
    if launcher == "ssh":
        return Job.parse(lab.node.login(command, user=user, check=False))
    submit = {
        "slurm": f"{FROM_PROFILE}srun --immediate=60 {command}",
        # The guests share no file system, so the output is fetched from the compute node.
        "sge": f"qsub -sync y -b y -j y -o /tmp/sge-job.{user} {command}",
    }[launcher]
    done = lab.head.login(submit, user=user, check=False)
    if launcher == "sge":
        done.stdout += lab.node.out(f"cat /tmp/sge-job.{user} && rm /tmp/sge-job.{user}; true")
    return Job.parse(done)


def hold(
    node: Node, options: str = "", *, user: str = "alice", limits: str = "", wrapper: str = ""
) -> Job:
    """Starts a job that keeps its resources until the case ends. `limits` go to prlimit."""
    done = node.run(f"""
        output=$(mktemp -u) && mkfifo $output
        {wrapper} prlimit {limits} setpriv --reuid {user} --regid {user} --init-groups \\
            {VERBS_JOB} --hold {options} >$output 2>/dev/null </dev/null &
        head -n 1 $output
    """)
    job = Job.parse(done)
    if not job.passed:
        raise CommandError(f"the job cannot hold its resources: {job.output}")
    node.change(":", undo=f"kill {job.pid}; while [ -e /proc/{job.pid} ]; do sleep 0.2; done")
    return job


def hold_in_slurm(lab: Lab) -> tuple[str, Job]:
    """Starts a batch job that keeps its resources until the case ends. Returns it with its id."""
    lab.head.change(":", undo="scancel --user alice")
    submitted = lab.head.login(f"sbatch --parsable -o /tmp/held --wrap '{VERBS_JOB} --hold'")
    lab.node.change(":", undo="rm -f /tmp/held; while pidof verbs-job; do sleep 0.2; done")
    wait_for(lambda: lab.node.run("test -s /tmp/held", check=False).returncode == 0, "the job")
    return submitted.stdout.strip(), Job.parse(lab.node.run("cat /tmp/held"))


def next_pd_number(node: Node) -> int:
    """The kernel numbers PDs in sequence, which counts trials without the service's word for it."""
    printed = node.out(f"""
        output=$(mktemp -u) && mkfifo $output
        {VERBS_JOB} --hold --pin 0 >$output </dev/null &
        read -r _ <$output
        echo $!; rdma -j resource show pd
        kill $!; wait; rm $output
    """)
    pid, pds = printed.split("\n", 1)
    return next(pd["pdn"] for pd in json.loads(pds) if pd.get("pid") == int(pid))
