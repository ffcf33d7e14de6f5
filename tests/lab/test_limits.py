"""Each way in which a job gets its limits: the prediction, the verdict and the fix, beside a real job."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from harness.changes import add_devices, apply_fix, execd_params, limits_conf
from harness.jobs import KIB, MIB, SERVICE_MEMLOCK, VERBS_JOB, Job, run_job
from harness.predictions import assert_predicted, job_and_report
from harness.reports import (
    UNLIMITED,
    alarms,
    bounds,
    finding,
    findings,
    named,
    node_failures,
)

PID_1 = "PID 1's"  # An eighth of the guest's memory.
# What a login gets when limits.conf is silent. Up to Debian 12, pam_limits first resets every
# limit to PID 1's. Debian 13's leaves what sshd has.
LOGIN_MEMLOCK = {11: PID_1, 12: PID_1, 13: SERVICE_MEMLOCK[13]}
NOT_PROPAGATED = "PropagateResourceLimitsExcept=MEMLOCK"
ABOVE_I64 = 18446744073708503040


@dataclass
class Case:
    """`memlock` and `code` may be dictionaries by release."""

    launcher: str
    set_up: Callable
    memlock: object
    """What the job gets: soft and hard, or one value for both."""
    code: str | None = None
    """The finding whose fix must cure the case."""
    scope: str = "node"
    mentions: tuple = ()
    user: str | None = None
    """Whom the service is asked about. The job is alice's unless this names another."""

    def on(self, release):
        by_release = {name: v[release] for name, v in vars(self).items() if isinstance(v, dict)}
        return replace(self, **by_release)


def pam(*lines):
    return lambda node: limits_conf(node, *lines)


def sshd_without_pam(node):
    node.write("/etc/ssh/sshd_config.d/lab.conf", "UsePAM no\n")
    node.run("systemctl restart ssh")


def slurmd(memlock, *slurm_conf):
    def set_up(node):
        node.run("cat >>/etc/slurm/slurm.conf", stdin="\n".join([*slurm_conf, ""]).encode())
        node.drop_in("slurmd", f"LimitMEMLOCK={memlock}")

    return set_up


def slurmd_with_pam(*lines):
    def set_up(node):
        limits_conf(node, *lines)
        node.run("""
            printf '%s\\n' 'auth required pam_permit.so' 'session required pam_limits.so' >/etc/pam.d/slurm
            printf '%s\\n' UsePAM=1 PropagateResourceLimits=NONE >>/etc/slurm/slurm.conf
            systemctl restart slurmd
        """)

    return set_up


def start_slurmd_by_hand(node, memlock):
    node.change(
        f"systemctl stop slurmd; prlimit --memlock={memlock} slurmd",
        undo="systemctl stop slurmd; pid=$(pidof slurmd) || exit 0; kill $pid; "
        "while [ -e /proc/$pid ]; do sleep 0.2; done",
    )


def hand_start_hides_a_low_unit(node):
    node.drop_in("slurmd", "LimitMEMLOCK=64K", restart=False)
    start_slurmd_by_hand(node, "unlimited")


def set_live_slurmd(memlock):
    return lambda node: node.change(
        f"prlimit --pid $(pidof slurmd) --memlock={memlock}", undo="systemctl stop slurmd"
    )


def execd(cluster_wide=None, this_host=None):
    def set_up(node):
        if cluster_wide:
            execd_params(node, cluster_wide=cluster_wide, this_host=this_host)
        node.drop_in("gridengine-exec")

    return set_up


LOW = "memlock_low"
LIMITED = "memlock_limited"
CASES = {
    "C1": Case("slurm", slurmd("64K"), 64 * KIB, LOW, mentions=("slurmd.service",)),
    "C2": Case(
        "sge", execd(), SERVICE_MEMLOCK, LOW, mentions=("limits.conf", "gridengine-exec.service")
    ),
    "stock-debian": Case("ssh", pam(), LOGIN_MEMLOCK, {11: LIMITED, 12: LIMITED, 13: LOW}),
    "only-soft": Case(
        "ssh",
        pam("* soft memlock unlimited"),
        LOGIN_MEMLOCK,
        "setting_has_no_effect",
        mentions=("limits.conf:1",),
    ),
    "soft-above-hard": Case(
        "ssh",
        pam("* hard memlock 64", "* soft memlock unlimited"),
        64 * KIB,
        LOW,
        mentions=("limits.conf:1",),
    ),
    "user-beats-wildcard": Case(
        "ssh",
        pam("alice - memlock 128", "* - memlock unlimited"),
        128 * KIB,
        LOW,
        scope="job",
        user="alice",
    ),
    "group-beats-wildcard": Case(
        "ssh",
        pam("@alice - memlock 256", "* - memlock unlimited"),
        256 * KIB,
        LOW,
        scope="job",
        user="alice",
    ),
    "suffix-k": Case("ssh", pam("* - memlock 64k"), 64 * KIB, LOW),
    "suffix-G": Case("ssh", pam("* - memlock 64G"), 64 * KIB, "setting_misread", mentions=("64G",)),
    "capital": Case("ssh", pam("* - memlock Unlimited"), UNLIMITED),
    # PAM 1.7 takes the CR for a part of the word, and drops the line.
    "capital-and-crlf": Case(
        "ssh",
        pam("* - memlock Unlimited\r"),
        {11: UNLIMITED, 12: UNLIMITED, 13: LOGIN_MEMLOCK[13]},
        {11: None, 12: None, 13: LOW},
    ),
    "minus-one-and-comment": Case("ssh", pam("* - memlock -1 # for MPI"), UNLIMITED),
    "wildcard-skips-root": Case("ssh", pam("* - memlock unlimited"), LOGIN_MEMLOCK, user="root"),
    "sshd-without-pam": Case("ssh", sshd_without_pam, SERVICE_MEMLOCK, LOW, mentions=("UsePAM",)),
    "slurmd-low-soft": Case(
        "slurm", slurmd("64K:infinity", NOT_PROPAGATED), (64 * KIB, UNLIMITED), LOW
    ),
    "slurmd-pam-lowers": Case(
        "slurm",
        slurmd_with_pam(),
        {11: PID_1, 12: PID_1, 13: UNLIMITED},
        {11: LIMITED, 12: LIMITED, 13: None},
    ),
    "slurmd-pam-limits-conf": Case("slurm", slurmd_with_pam("* - memlock 64"), 64 * KIB, LOW),
    "slurmd-above-i64": Case("slurm", set_live_slurmd(ABOVE_I64), UNLIMITED),
    "slurmd-not-restarted": Case("slurm", set_live_slurmd(64 * KIB), 64 * KIB, LOW),
    "slurmd-by-hand-low": Case(
        "slurm", lambda node: start_slurmd_by_hand(node, 64 * KIB), 64 * KIB, LOW
    ),
    "slurmd-by-hand-hides-low-unit": Case(
        "slurm", hand_start_hides_a_low_unit, UNLIMITED, "restart_lowers_limit"
    ),
    "slurmd-unit-lowered": Case(
        "slurm",
        lambda node: node.drop_in("slurmd", "LimitMEMLOCK=64K", restart=False),
        UNLIMITED,
        "restart_lowers_limit",
    ),
    "sge-infinity": Case("sge", execd("H_MEMORYLOCKED=infinity"), UNLIMITED),
    "sge-host-over-global": Case(
        "sge", execd("H_MEMORYLOCKED=infinity", "H_MEMORYLOCKED=64M"), 64 * MIB, LIMITED
    ),
    "sge-decimal-soft": Case("sge", execd("S_MEMORYLOCKED=64m"), 64_000_000, LIMITED),
}


def expected_memlock(node, memlock):
    if memlock == PID_1:
        memlock = int(node.out("prlimit --pid 1 --memlock --noheadings --output HARD"))
    return memlock if isinstance(memlock, tuple) else (memlock, memlock)


SLICE = [
    "C1",
    "C2",
    "stock-debian",
    "suffix-G",
    "capital-and-crlf",
    "sshd-without-pam",
    "slurmd-low-soft",
    "slurmd-pam-lowers",
]
# test_pam_limits.py holds these spellings and precedences against the real pam_limits too.
WIDE = ["soft-above-hard", "group-beats-wildcard", "suffix-k", "capital", "minus-one-and-comment"]
# These spell the value of another case in another way.
WIDE += ["slurmd-above-i64", "sge-infinity", "sge-decimal-soft"]


def marks(name):
    return [pytest.mark.slice] * (name in SLICE) + [pytest.mark.wide] * (name in WIDE)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CASES])
def test_prediction_verdict_and_fix(lab, name):
    case = CASES[name].on(lab.release)
    case.set_up(lab.node)
    job, report = job_and_report(lab, case.launcher, case.user)
    assert bounds(job.limits["memlock"]) == expected_memlock(lab.node, case.memlock)

    drains = not job.passed and case.scope == "node"
    asked = f"launcher={case.launcher}" + (f"&user={case.user}" if case.user else "")
    status, line = lab.node.get(f"/v1/check?{asked}")
    assert (status, line.split()[0].rstrip(":")) == (503 if drains else 200, report["status"])
    if not case.code:
        assert case.user or report["status"] == "ok", alarms(report)
        return

    found = finding(report, case.code, launcher=case.launcher, scope=case.scope)
    assert report["status"] == ("warn" if job.passed else "fail")
    for text in case.mentions:
        assert text in json.dumps(found)

    apply_fix(lab, lab.node, found)
    job, report = job_and_report(lab, case.launcher, case.user)
    assert job.passed
    assert not findings(report, code=case.code, launcher=case.launcher), alarms(report)


@pytest.mark.slice
def test_C3_a_submitters_limit_fails_the_head_and_not_the_node(lab):
    limits_conf(lab.head, "* - memlock 64")
    job, _ = job_and_report(lab, "slurm", submitter_memlock=64 * KIB)
    assert (bounds(job.limits["memlock"]), job.errno) == ((64 * KIB, UNLIMITED), "ENOMEM")
    assert not alarms(lab.node.report(fresh=False))
    assert lab.node.get("/v1/check?launcher=slurm")[0] == 200
    assert lab.node.get(f"/v1/check?launcher=slurm&submitter_memlock={64 * KIB}")[0] == 200

    head = lab.head.report()
    assert head["status"] == "fail"
    assert not node_failures(head)
    assert named(head["launchers"], "slurm")["submit"]["memlock"]["soft"] == 64 * KIB
    found = finding(head, "slurm_propagates_low_memlock", severity="fail", scope="submit")

    apply_fix(lab, lab.head, found)
    assert run_job(lab, "slurm").passed
    assert not findings(lab.head.report(), code=found["code"])


@pytest.mark.slice
def test_a_uid_range_lifts_the_limit_for_every_ordinary_user(lab):
    limits_conf(lab.node, "* - memlock 64", "1000: - memlock unlimited")
    job, _ = job_and_report(lab, "ssh", "alice")
    assert job.passed and bounds(job.limits["memlock"]) == (UNLIMITED, UNLIMITED)
    report = lab.node.report()
    assert report["status"] in ("ok", "warn"), alarms(report)
    assert lab.node.get("/v1/check?launcher=ssh")[0] == 200


def test_a_pam_stack_that_denies_slurm_its_session(lab):
    lab.head.change(":", undo="scontrol update NodeName=n001 State=RESUME 2>/dev/null || :")
    lab.node.write(
        "/etc/pam.d/other", "auth required pam_permit.so\nsession required pam_deny.so\n"
    )
    lab.node.run("""
        rm -f /etc/pam.d/slurm
        echo UsePAM=1 >>/etc/slurm/slurm.conf
        systemctl restart slurmd
    """)
    denied = lab.head.login("srun --immediate=60 echo started", check=False)
    assert "started" not in denied.stdout  # Slurm 20.11's srun exits with 0 all the same.
    assert "pam_open_session" in lab.node.out("tail -n 30 /var/log/slurm/slurmd.log")

    report = lab.node.report(launcher="slurm")
    assert report["status"] == "fail"
    apply_fix(lab, lab.node, finding(report, "session_denied", launcher="slurm", severity="fail"))
    job, report = job_and_report(lab, "slurm")
    assert job.passed
    assert not findings(report, code="session_denied"), alarms(report)


def test_an_old_shell_on_the_head_is_found(lab):
    shell = lab.head.login(
        "ulimit -S -l 64; mkfifo /tmp/keys; "
        "script -qc 'bash -i' /dev/null <>/tmp/keys >/dev/null 2>&1 & "
        "until pgrep -xf 'bash -i'; do sleep 0.2; done"
    ).stdout.strip()
    lab.head.change(":", undo=f"kill -HUP {shell}; rm /tmp/keys")
    report = lab.head.report()
    found = finding(report, "submit_shell_memlock_low")
    assert shell in json.dumps(found)
    assert not node_failures(report)


def test_C4_a_users_old_launcher_keeps_its_limit(lab):
    node = lab.node

    def start_mpd():
        pid = node.login("/tmp/mpd/mpd <>/tmp/mpd/in >/dev/null 2>&1 & echo $!").stdout.strip()
        node.change(":", undo=f"kill {pid} || true")
        return pid

    def job_under_mpd():
        return Job.parse(
            node.run(f"echo '{VERBS_JOB} >/tmp/mpd/out' >/tmp/mpd/in; cat /tmp/mpd/out")
        )

    # A shell that reads commands from a pipe stands in for mpd.
    node.change(
        "mkdir /tmp/mpd; cp /bin/dash /tmp/mpd/mpd; mkfifo -m 666 /tmp/mpd/in /tmp/mpd/out",
        undo="rm -r /tmp/mpd",
    )
    limits_conf(node, "* - memlock 64")
    pid = start_mpd()
    node.write("/etc/security/limits.conf", "* - memlock unlimited\n")

    job, report = job_under_mpd(), node.report(launcher="mpd")
    assert (bounds(job.limits["memlock"]), job.errno) == ((64 * KIB, 64 * KIB), "ENOMEM")
    assert_predicted(named(report["launchers"], "mpd"), job)
    assert report["status"] == "fail"
    assert not node_failures(report)
    found = json.dumps(finding(report, LOW, launcher="mpd", scope="job"))
    assert pid in found and "alice" in found and "restart" in found.lower()

    node.run(f"kill {pid}")
    start_mpd()
    assert job_under_mpd().passed
    assert node.report(launcher="mpd")["status"] == "ok"


@pytest.mark.wide
def test_C5a_a_buffer_is_charged_once_per_device(lab):
    add_devices(lab.node, 3)
    lab.node.drop_in("slurmd", "LimitMEMLOCK=64M")
    assert run_job(lab, "slurm", f"--pin {16 * MIB}").passed
    assert run_job(lab, "slurm", f"--pin {17 * MIB}").devices == 3

    job, report = job_and_report(lab, "slurm")
    assert not job.passed
    assert report["required_memlock"] == 4 * 48 * MIB
    found = finding(report, LOW, launcher="slurm", scope="node")
    assert "once per device" in json.dumps(found)

    apply_fix(lab, lab.node, found)
    job, _ = job_and_report(lab, "slurm")
    assert job.devices == 4


@pytest.mark.wide
def test_grid_engine_does_not_know_the_word_unlimited(lab):
    execd("H_MEMORYLOCKED=unlimited")(lab.node)
    assert run_job(lab, "sge").limits["memlock"]["hard"] not in (
        UNLIMITED,
        SERVICE_MEMLOCK[lab.release],
    )
    report = lab.node.report(launcher="sge")
    assert report["status"] == "warn"
    assert bounds(named(report["launchers"], "sge")["job"]["memlock"]) == (None, None)
    found = finding(report, "setting_misread", launcher="sge")
    assert "infinity" in json.dumps(found)

    apply_fix(lab, lab.node, found)
    job, report = job_and_report(lab, "sge")
    assert (job.limits["memlock"]["soft"], report["status"]) == (UNLIMITED, "ok")


@pytest.mark.parametrize("launcher", ["slurm", "sge", "ssh"])
def test_the_baseline_is_predicted(lab, launcher):
    job, report = job_and_report(lab, launcher)
    assert job.passed
    assert report["status"] == "ok"
