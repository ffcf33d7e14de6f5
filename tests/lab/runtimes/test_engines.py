"""Docker and Podman: the prediction, the verdict and the fix, beside a real container."""

import json

import pytest

from harness import job_image
from harness.changes import apply_fix, limits_conf
from harness.jobs import MIB, VERBS_JOB, Job
from harness.node import CommandError
from harness.predictions import (
    assert_predicted,
    assert_trial_is_the_jobs_fate,
    assert_verdict_is_the_jobs_fate,
)
from harness.reports import UNLIMITED, bounds, finding, named
from harness.runtimes import START_DOCKER

RUN = "run --rm --network host --device /dev/infiniband"
DAEMON_JSON = "/etc/docker/daemon.json"
CONTAINERS_CONF = "/etc/containers/containers.conf"
STOP_DOCKER = "systemctl stop docker.socket docker containerd"


def docker_job(node, options="--user 1000"):
    command = f"docker {RUN} {options} {job_image.IMAGE} {VERBS_JOB}"
    return Job.parse(node.run(command, check=False, timeout=400))


def podman_job(node, options="", user="alice"):
    command = f"podman {RUN} {options} {job_image.IMAGE} {VERBS_JOB}"
    return Job.parse(node.login(command, user=user, check=False, timeout=400))


def agreeing_report(node, name, job):
    report = node.report(launcher=name)
    launcher = named(report["launchers"], name)
    assert_predicted(launcher, job)
    assert_verdict_is_the_jobs_fate(launcher, job)
    assert_trial_is_the_jobs_fate(launcher, job)
    return report


def assert_predicted_and_cured(lab, name, run, memlock):
    job = run(lab.node)
    assert bounds(job.limits["memlock"])[0] == memlock
    report = agreeing_report(lab.node, name, job)
    if not job.passed:
        apply_fix(lab, lab.node, finding(report, "memlock_low", launcher=name))
        job = run(lab.node)
        assert job.passed, job.output
        agreeing_report(lab.node, name, job)


def ulimits(**limits):
    entries = {name: {"Name": name, "Soft": it, "Hard": it} for name, it in limits.items()}
    return json.dumps({"default-ulimits": entries}, indent=2)


def start_docker(node, units=(), daemon_json=None):
    node.configure('boot_grace = "0s"\njob_launchers = ["docker"]')
    for unit, *lines in units:
        node.drop_in(unit, *lines, restart=False)
    if daemon_json:
        # Only root can read it, as hardening guides ask.
        node.write(DAEMON_JSON, daemon_json, mode=0o600)
    node.change(":", undo=STOP_DOCKER)
    node.run(f"{STOP_DOCKER}; {START_DOCKER}", timeout=400)
    job_image.load(node, "docker")


NO_LIMIT = "LimitMEMLOCK=infinity"
DOCKER = [
    pytest.param([], None, 8 * MIB, id="stock", marks=pytest.mark.slice),
    pytest.param([("docker", NO_LIMIT)], None, 8 * MIB, id="dockerds_unit"),
    pytest.param(
        [("containerd", NO_LIMIT, "LimitNOFILE=2048:524288")],
        None,
        UNLIMITED,
        id="containerds_unit",
    ),
    pytest.param([], ulimits(memlock=-1, stack=64 * MIB), UNLIMITED, id="raised"),
    pytest.param([("containerd", NO_LIMIT)], ulimits(memlock=65536), 65536, id="lowered"),
]


@pytest.mark.parametrize("units, daemon_json, memlock", DOCKER)
def test_docker(runtimes, units, daemon_json, memlock):
    start_docker(runtimes.node, units, daemon_json)
    assert_predicted_and_cured(runtimes, "docker", docker_job, memlock)


def test_ipc_lock_helps_only_root_and_an_edit_only_after_a_restart(runtimes):
    node = runtimes.node
    start_docker(node)
    assert docker_job(node, "--cap-add IPC_LOCK").passed
    assert not docker_job(node, "--user 1000 --cap-add IPC_LOCK").passed
    assert not docker_job(node, "").passed
    assert node.report(launcher="docker", user="root")["status"] == "fail"

    node.write(DAEMON_JSON, ulimits(memlock=-1))
    assert not docker_job(node).passed
    report = node.report(launcher="docker")
    assert report["status"] == "unknown"
    apply_fix(runtimes, node, finding(report, "source_unreadable", launcher="docker"))
    agreeing_report(node, "docker", docker_job(node))


def test_docker_takes_its_limit_from_the_containerd_at_its_socket(runtimes):
    node, socket = runtimes.node, "/run/own/containerd.sock"
    own = f"--address {socket} --root /var/lib/own --state /run/own"
    node.change(
        f"systemd-run --quiet --unit own -p Type=notify -p LimitMEMLOCK=16M containerd {own}",
        undo="systemctl stop own",
    )
    start = ("ExecStart=", f"ExecStart=/usr/sbin/dockerd -H fd:// --containerd={socket}")
    start_docker(node, [("containerd", NO_LIMIT), ("docker", *start)])
    node.run("systemctl start containerd")
    job = docker_job(node)
    assert bounds(job.limits["memlock"])[0] == 16 * MIB
    report = agreeing_report(node, "docker", job)
    fix = finding(report, "memlock_low", launcher="docker")["fix"]
    assert fix["restart"] == ["systemctl restart own.service"]


@pytest.mark.parametrize(
    "daemon_json",
    ['{"default-ulimits": {"memlock": {"Soft": -1, "Hard": -1}}}', ulimits(memlock=-1, nofile=-1)],
    ids=["no_name", "endless_nofile"],
)
def test_dockers_containers_do_not_start(runtimes, daemon_json):
    node = runtimes.node
    start_docker(node, [("containerd", NO_LIMIT)], daemon_json)
    with pytest.raises(CommandError, match="rlimit"):
        docker_job(node)
    refusal = finding(node.report(), "session_denied", launcher="docker", severity="fail")
    if refusal["fix"]["commands"]:
        apply_fix(runtimes, node, refusal)
        agreeing_report(node, "docker", docker_job(node))


def set_up_podman(node, login, files):
    node.configure('boot_grace = "0s"\njob_launchers = ["podman"]')
    job_image.load_into_podmans(node)
    if login:
        limits_conf(node, *login)
    for name, items in files.items():
        node.write(CONTAINERS_CONF + name, f"[containers]\r\ndefault_ulimits = [{items}]\r\n")


STOCK = ["# nothing"]
PODMAN = [
    pytest.param(STOCK, {}, 8 * MIB, id="stock", marks=pytest.mark.slice),
    pytest.param(None, {}, UNLIMITED, id="limits_conf"),
    pytest.param(STOCK, {"": '"memlock=-1:-1"'}, 8 * MIB, id="minus_one_is_the_hard_limit"),
    pytest.param(STOCK, {"": '"memlock=65536"'}, 65536, id="both_low"),
    pytest.param(
        None,
        {"": '"memlock=65536:65536"', ".d/9.conf": '"nofile=2048:4096", {append = true}'},
        65536,
        id="appended",
    ),
    pytest.param(
        None, {"": '"memlock=65536:65536"', ".d/9.conf": '"nofile=2048"'}, UNLIMITED, id="replaced"
    ),
]


@pytest.mark.parametrize("login, files, memlock", PODMAN)
def test_podman(runtimes, login, files, memlock):
    set_up_podman(runtimes.node, login, files)
    assert_predicted_and_cured(runtimes, "podman", podman_job, memlock)


def test_only_roots_podman_goes_above_the_logins_limit(runtimes):
    node = runtimes.node
    set_up_podman(node, STOCK, {"": f'"memlock={1 << 30}"'})
    with pytest.raises(CommandError, match="(?i)rlimit"):
        podman_job(node)
    finding(node.report(), "session_denied", launcher="podman", severity="fail")
    job = podman_job(node, user="root")
    assert job.passed
    assert_predicted(named(node.report(launcher="podman", user="root")["launchers"], "podman"), job)


def test_ipc_lock_does_nothing_without_root(runtimes):
    set_up_podman(runtimes.node, STOCK, {})
    assert not podman_job(runtimes.node, "--cap-add IPC_LOCK").passed
    assert podman_job(runtimes.node, "--cap-add IPC_LOCK", user="root").passed
