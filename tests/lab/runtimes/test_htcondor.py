"""HTCondor on one node: the prediction, the verdict, the fix and the hook, beside real jobs."""

import re

import pytest

from harness.hooks import install_hooks, settings
from harness.jobs import MIB, SERVICE_MEMLOCK, VERBS_JOB, Job
from harness.node import CONFIG
from harness.paths import CHECKOUT
from harness.predictions import (
    assert_predicted,
    assert_trial_is_the_jobs_fate,
    assert_verdict_is_the_jobs_fate,
)
from harness.reports import UNLIMITED, finding, findings, named, node_failures

CONFIG_D = "/etc/condor/config.d"
PATIENCE = 600
# Every start of an HTCondor program costs an emulated guest seconds, so this runs few of them.
POOL = """
use ROLE : Personal
NETWORK_INTERFACE = 127.0.0.1
ENABLE_IPV6 = false
USE_SHARED_PORT = false
NEGOTIATOR_INTERVAL = 15
UPDATE_INTERVAL = 15
NEGOTIATOR_CYCLE_DELAY = 2
ENABLE_URL_TRANSFERS = false
SINGULARITY =
DOCKER =
MASTER_MAX_FILE_DESCRIPTORS = 40000
STARTER_LOG_NAME_APPEND = JobId
"""
KILL = "systemctl kill --signal=KILL condor; systemctl stop condor; systemctl reset-failed"
SCHEDD_ADDRESS = "/var/spool/condor/.schedd_address"


@pytest.fixture(scope="module")
def node(runtimes_as_it_is):
    """A pool with the manual's hook. The cases share it, since it takes long to start."""
    node = runtimes_as_it_is.node
    node.change(":", undo=f"{KILL}; rm -rf /var/spool/condor/* {SCHEDD_ADDRESS} /tmp/job.*")
    # HTCondor keeps the guest's one core busy.
    patient = 'interval = "10m"\nsource_timeout = "2m"\ntrial_timeout = "2m"\n'
    node.run(f"cat >>{CONFIG}; kill -HUP {node.main_pid()}", stdin=patient.encode())
    install_hooks(node)
    settings(node)
    manual = (CHECKOUT / "docs/schedulers.md").read_text()
    node.write(*re.search(r"`(/etc/condor/\S+)`.*?```\n(.*?)```", manual, re.DOTALL).groups())
    node.write(f"{CONFIG_D}/50-lab.conf", POOL)
    node.drop_in("condor", "LimitSTACK=8M:16M", "LimitNPROC=3000:4000")
    yield node
    node.restore()


def wait_until(node, command):
    loop = f"for _ in $(seq {PATIENCE // 2}); do {command} && exit; sleep 2; done; exit 1"
    node.run(loop, timeout=2 * PATIENCE)


def submit(node, arguments=""):
    description = f"""
        executable = {VERBS_JOB}
        arguments = {arguments}
        transfer_executable = false
        should_transfer_files = no
        output = /tmp/job.out
        log = /tmp/job.log
        request_memory = 128
        queue
    """
    wait_until(node, f"test -s {SCHEDD_ADDRESS}")
    as_alice = "setpriv --reuid alice --regid alice --init-groups --reset-env"
    script = f"cd /tmp; rm -f job.*; {as_alice} condor_submit -terse"
    return node.run(script, stdin=description.encode(), timeout=PATIENCE).stdout.split()[0]


def result(node):
    wait_until(node, "grep -Eq 'Job (terminated|was held)' /tmp/job.log")
    return Job.parse(node.run("cat /tmp/job.out /tmp/job.log"))


def report_that_agrees(node, job):
    report = node.report()
    launcher = named(report["launchers"], "htcondor")
    assert_predicted(launcher, job)
    assert_verdict_is_the_jobs_fate(launcher, job)
    if job.step == "buffer":  # Where address space runs out depends on the size of the program.
        assert [trial["result"] for trial in launcher["trials"]] == ["fail"]
    else:
        assert_trial_is_the_jobs_fate(launcher, job)
    assert report["roles"] == ["compute"]
    assert bool(node_failures(report)) != job.passed
    return report


def job_and_report(node):
    submit(node)
    job = result(node)
    return job, report_that_agrees(node, job)


def apply_fix(node, report, code, parts=("commands", "restart")):
    fix = finding(report, code, launcher="htcondor")["fix"]
    node.run("\n".join(command for part in parts for command in fix[part]), timeout=PATIENCE)


def advertises(node, expected):
    query = "condor_status -af RdmaStatus RdmaBlocked RdmaReason"
    wait_until(node, f"{query} | grep -q '^{expected}'")


def is_turned_down(node, job_id):
    query = f"condor_q {job_id} -af JobStatus NumJobStarts 'LastRejMatchTime > 0'"
    wait_until(node, f"sleep 5; {query} | grep -qx '1 0 true'")


def test_the_stock_memlock_fails_a_job_and_the_hook_keeps_the_next_off_until_the_fix(node):
    job, report = job_and_report(node)
    assert (job.passed, job.limits["memlock"]["soft"]) == (False, SERVICE_MEMLOCK[13])
    assert job.limits["nofile"] == {"soft": 40000, "hard": 40000}
    assert job.limits["stack"]["soft"] == 16 * MIB

    settings(node, "ENFORCE_CODES=memlock_low")
    advertises(node, "fail true memlock_low: HTCondor jobs can pin 8 MiB")
    log = node.out("journalctl -q -o cat -t rdma-health-hook")
    assert "claim to a place under MAX_DRAINED" in log and "has no effect" not in log
    is_turned_down(node, submit(node))

    node.run("systemctl stop rdma-health")
    apply_fix(node, report, "memlock_low")
    wait_until(node, f"test -s {SCHEDD_ADDRESS}")
    advertises(node, "unknown true memlock_low")
    assert "Job executing" not in node.out("cat /tmp/job.log")

    node.run("systemctl start rdma-health", timeout=PATIENCE)
    job = result(node)
    assert (job.passed, job.limits["memlock"]["soft"]) == (True, UNLIMITED)
    report_that_agrees(node, job)


def test_what_the_starter_does_to_a_job(node):
    """Each starter reads the configuration anew. Each job meets a new fault, and the last one's fix."""
    settings(node)
    if node.out("systemctl show --value --property LimitMEMLOCK condor") != "infinity":
        node.drop_in("condor", "LimitMEMLOCK=infinity")

    few_files = """
        starter.max_file_descriptors = 5000
        STARTER.MAX_FILE_DESCRIPTORS = \\
            $(FEW)
        FEW = 700
        include ifexist : /etc/condor/$(HOSTNAME).conf
    """
    included = "if defined FEW\r\nFEW = 600\r\nelse\r\nFEW = 1\r\nendif\r\n"
    node.write("/etc/condor/n001.conf", included)
    node.write(f"{CONFIG_D}/70-files.dpkg-old", "FEW = 9000\n")
    node.write(f"{CONFIG_D}/60-files", few_files)
    job, report = job_and_report(node)
    assert (job.passed, job.limits["nofile"]) == (True, {"soft": 600, "hard": 40000})
    apply_fix(node, report, "nofile_low")

    node.write("/etc/condor/condor_config.local", "STARTER_RLIMIT_AS = 40")
    job, report = job_and_report(node)
    assert job.limits["nofile"]["soft"] == 131072
    assert (job.passed, job.limits["as"]["soft"]) == (False, 40 * MIB)
    apply_fix(node, report, "address_space_low")

    wrapper = '#!/bin/bash\nulimit -n 999999\nulimit -S -l 4096\nexec "$@"\n'
    node.write("/etc/condor/wrapper", wrapper, mode=0o755)
    node.write(f"{CONFIG_D}/60-wrapper", "USER_JOB_WRAPPER = $(ETC)/wrapper\n")
    job, report = job_and_report(node)
    assert (job.limits["as"]["soft"], job.step) == (UNLIMITED, "mr")
    assert job.limits["memlock"]["soft"] == 4 * MIB
    # The restart is for the unit's hard limit, which is high enough already.
    apply_fix(node, report, "memlock_low", parts=["commands"])

    job_id = submit(node, "--hold")
    wait_until(node, "test -s /tmp/job.out")
    job = Job.parse(node.run("cat /tmp/job.out"))
    assert job.passed
    report = node.report()
    assert_predicted(named(report["launchers"], "htcondor"), job)
    assert [(it["launcher"], it["job_id"]) for it in report["jobs"]] == [("htcondor", job_id)]
    assert not findings(report, launcher="htcondor")
