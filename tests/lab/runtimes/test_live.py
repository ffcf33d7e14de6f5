"""Containers that run: what the service says of them, of daemons in them and of what they take."""

import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import job_image
from harness.changes import FORGET
from harness.job_image import IMAGE, ROOT
from harness.jobs import MIB, VERBS_JOB, Job
from harness.node import wait_for
from harness.reports import alarms, bounds, finding, findings, named, node_failures
from harness.runtimes import START_DOCKER

LOW = f"--ulimit memlock={8 * MIB}:{8 * MIB}"
DEVICES = "--network host --device /dev/infiniband/uverbs0"
POD_UID = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0"
# The control group that kubelet asks a runtime for, under the systemd driver.
IN_POD = f"--cgroup-parent kubepods-pod{POD_UID.replace('-', '_')}.slice"
ADD_RXE0 = "rdma link add rxe0 type rxe netdev eth1; udevadm settle"
SLOW = 600
# With Slurm's client and no slurmd it would be a submit host, where a lost device only warns.
COMPUTE = 'boot_grace = "0s"\nroles = ["compute"]'


@pytest.fixture
def node(runtimes):
    return runtimes.node


@pytest.fixture(scope="module")
def dockerd(runtimes_as_it_is):
    """It takes long to start, so the cases share it."""
    node = runtimes_as_it_is.node
    node.run(START_DOCKER, timeout=SLOW)
    job_image.load(node, "docker")
    yield
    node.run("systemctl stop docker.socket docker containerd", timeout=SLOW)


@pytest.fixture
def docker(dockerd, node):
    """The node, with Docker running."""
    node.change(":", undo="docker ps -aq | xargs -r docker rm -f >/dev/null")
    return node


def start(node, engine, options, command):
    """Returns the container's id and the job, once that has printed its fate."""
    run = node.login if engine == "rootless" else node.run
    program = "podman" if engine == "rootless" else engine
    container = run(f"{program} run -d {options} {command}", timeout=SLOW).stdout.strip()
    wait_for(lambda: run(f"{program} logs {container}").stdout, "the job", SLOW)
    return container, Job.parse(run(f"{program} logs {container}"))


def the_container(report):
    (container,), (job,) = report["containers"], report["jobs"]
    assert container["pid"] == job["pid"]
    return container, job


@pytest.mark.parametrize(
    ("engine", "options", "why"),
    [
        ("docker", "--user 1000", "only for root"),
        ("docker", "", None),
        ("podman", "", None),
        ("rootless", "", "in a user namespace"),
    ],
)
def test_ipc_lock_is_said_to_free_a_container_just_where_it_does(
    request, node, engine, options, why
):
    if engine == "docker":
        request.getfixturevalue("docker")
    else:
        owner = "runuser -l alice -c" if engine == "rootless" else "sh -c"
        node.change(":", undo=f"{owner} 'podman rm -af -t 0' >/dev/null")
        job_image.load_into_podmans(node)
    options = f"{options} {DEVICES} {LOW} --cap-add IPC_LOCK {IMAGE}"
    # A small buffer fits under any limit, so that there is a process to look at.
    id_, held = start(node, engine, options, f"{VERBS_JOB} --hold --pin {MIB}")
    assert held.passed, held.output

    report = node.report()
    container, job = the_container(report)
    runtime = "docker" if engine == "docker" else "podman"
    # Without a user's D-Bus, a rootless container gets no control group that would tell its id.
    id_ = None if engine == "rootless" else id_
    assert (container["runtime"], container["id"], container["pod_uid"]) == (runtime, id_, None)
    assert container["user_namespace"] == (engine == "rootless")
    assert bounds(job["limits"]["memlock"]) == bounds(held.limits["memlock"])
    assert not node_failures(report)
    assert f"{runtime} {(id_ or '')[:12]}".strip() in node.get("/", accept="text/html")[1]

    assert container["ipc_lock"] == start(node, engine, options, VERBS_JOB)[1].passed == (not why)
    if why:
        assert why in finding(report, "container_memlock_low", scope="job")["summary"]
    else:
        assert not findings(report, code="container_memlock_low")


def test_a_container_of_ctr_is_known_by_its_shim(dockerd, node):
    node.change(":", undo="ctr task rm -f held; ctr container rm held")
    node.run(
        "ctr run -d --null-io --net-host --device /dev/infiniband/uverbs0 "
        f"--rootfs {ROOT} held {VERBS_JOB} --hold --pin {MIB}",
        timeout=SLOW,
    )
    wait_for(lambda: "verbs-job" in node.out("rdma resource show mr"), "the job", SLOW)
    assert the_container(node.report())[0]["runtime"] == "containerd"


def test_a_pod_is_named_as_seen_from_the_host_and_from_another_cgroup_namespace(docker):
    options = f"{IN_POD} {DEVICES} --ulimit memlock=-1:-1 {IMAGE}"
    id_, held = start(docker, "docker", options, f"{VERBS_JOB} --hold")
    assert held.passed
    container, _ = the_container(docker.report())
    assert (container["pod_uid"], container["pod"]) == (POD_UID, None)

    docker.write(f"/var/log/containers/train-0_ml_main-{id_}.log", "")
    assert the_container(docker.report())[0]["pod"] == "ml/train-0"
    assert "train-0" not in docker.out("curl -sS http://127.0.0.1:10791/v1/report")
    assert "0::/../" in docker.out(f"unshare --cgroup cat /proc/{container['pid']}/cgroup")
    assert "pod ml/train-0" in docker.run("unshare --cgroup rdma-health check", check=False).stdout


def test_containers_that_bear_the_names_of_daemons_change_nothing(docker):
    def seen():
        report = docker.report()
        daemons = {it["name"]: it["daemons"] for it in report["launchers"]}
        return report["status"], report["roles"], daemons, findings(report, scope="node")

    before = seen()
    for name in ("slurmd", "sshd", "containerd"):
        options = f"--pid host {IN_POD} {DEVICES} {LOW} -v {VERBS_JOB}:/{name} {IMAGE}"
        _, held = start(docker, "docker", options, f"/{name} --hold --pin 0")
        assert docker.out(f"cat /proc/{held.pid}/comm") == name
    assert seen() == before
    assert len(docker.report()["containers"]) == 3


def test_a_slurmd_in_a_privileged_pod_is_the_nodes(docker):
    node = docker
    node.run("""
        sed -i 's/^SlurmctldHost=.*/SlurmctldHost=n001/' /etc/slurm/slurm.conf
        mkdir /etc/pod-slurm
        echo CgroupPlugin=disabled >/etc/pod-slurm/cgroup.conf
        { cat /etc/slurm/slurm.conf; echo PropagateResourceLimits=NONE; } >/etc/pod-slurm/slurm.conf
        echo DebugFlags=NO_CONF_HASH >>/etc/slurm/slurm.conf
    """)
    node.change(
        "systemctl start slurmctld",
        undo="systemctl stop slurmctld; rm -rf /var/lib/slurm/slurmctld/*",
    )
    shared = ("/usr", "/etc/alternatives", "/etc/passwd", "/etc/group", "/run/munge", "/var/log")
    node.run(
        f"docker run -d --init --privileged --network host {IN_POD} {LOW} "
        f"{' '.join(f'-v {path}:{path}' for path in shared)} --tmpfs /var/lib/slurm/slurmd "
        f"-v /etc/pod-slurm:/etc/slurm -v /etc/hosts:/etc/hosts {IMAGE} /usr/sbin/slurmd -D",
        timeout=SLOW,
    )
    wait_for(lambda: node.out("sinfo -h -o %t") == "idle", "slurmd", SLOW)

    def run_job():
        return Job.parse(node.login(f"srun --chdir=/tmp {VERBS_JOB}", check=False, timeout=SLOW))

    job, report = run_job(), node.report()
    slurm = named(report["launchers"], "slurm")
    assert (job.step, report["roles"]) == ("mr", ["compute"])
    assert slurm["propagation"]["resources"] == []
    for resource in ("memlock", "nofile"):
        assert bounds(slurm["job"][resource]) == bounds(job.limits[resource])
    fix = finding(report, "memlock_low", launcher="slurm", severity="fail", scope="node")["fix"]
    assert "systemctl" not in json.dumps(fix)

    # Only the reader can look into the pod.
    reader = "rdma-health-reader"
    node.change(
        f"systemctl stop {reader}.socket {reader}.service", undo=f"systemctl start {reader}.socket"
    )
    assert named(node.report()["launchers"], "slurm")["status"] == "unknown"
    node.run(f"systemctl start {reader}.socket")

    node.run("\n".join(fix["commands"]))
    assert run_job().passed
    assert named(node.report()["launchers"], "slurm")["status"] == "ok"


def test_a_device_in_another_namespace_is_not_gone_until_it_is(node):
    """Soft-RoCE refuses to change namespaces, so here the onlooker does, which sysfs shows alike."""

    def from_elsewhere():
        command = "ip netns exec other rdma-health check --json"
        return json.loads(node.run(command, check=False).stdout)

    node.configure(COMPUTE)
    node.change(
        "for try in $(seq 30); do rdma system set netns exclusive && break; sleep 1; done\n"
        "rdma system | grep -q exclusive; ip netns add other",
        undo=f"{FORGET}; ip netns delete other; [ -e /sys/class/infiniband/rxe0 ] || {{ {ADD_RXE0}; }}\n"
        "for try in $(seq 30); do rdma system set netns shared && exit; sleep 1; done; exit 1",
    )
    node.report()
    report = from_elsewhere()
    assert not report["devices"] and not node_failures(report)
    assert finding(report, "device_in_container")["evidence"][0]["source"] == "rxe0"

    node.run("rdma link delete rxe0")
    for report in (from_elsewhere(), node.report()):
        finding(report, "device_gone", device="rxe0", severity="fail", scope="node")


def test_a_soft_device_whose_interface_a_container_has_is_not_gone(docker):
    node = docker
    node.configure(COMPUTE)
    container = node.out(f"docker run -d --network none {IMAGE} sleep 3600")
    pid = node.out(f"docker inspect -f '{{{{.State.Pid}}}}' {container}")
    assert not node_failures(node.report())
    node.change(
        f"ip link set eth1 netns {pid}; nsenter -t {pid} -n ip link set eth1 name net1 up",
        undo=f"{FORGET}; ip link add eth1 type dummy; ip address add 10.0.0.2/24 dev eth1; "
        f"ip link set eth1 up; {ADD_RXE0}",
    )
    wait_for(lambda: not node.out("rdma link"), "the kernel to delete the device")
    report = node.report()
    assert not alarms(report)
    finding(report, "device_in_container")

    # A dummy interface ends with its namespace.
    node.run(f"docker rm -f {container}")
    finding(node.report(), "device_gone", device="rxe0", severity="fail", scope="node")


@pytest.mark.skipif("LAB_APPTAINER" not in os.environ, reason="LAB_APPTAINER is not set")
def test_apptainer_is_named_where_it_hides_the_devices(node):
    """LAB_APPTAINER is the prefix of an installation without setuid, such as conda-forge's."""
    prefix = Path(os.environ["LAB_APPTAINER"])
    parts = ["bin/apptainer", "libexec/apptainer/bin", "etc/apptainer", "var/apptainer"]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path in (*(prefix / part for part in parts), *prefix.glob("lib/libseccomp.so*")):
            tar.add(path)
    node.change(":", undo=f"rm -rf {prefix}")
    node.run("tar --extract --directory /", stdin=buffer.getvalue(), timeout=SLOW)
    job_image.make(node)

    def inside(options: str, command: str) -> subprocess.CompletedProcess[str]:
        line = f"{prefix}/bin/apptainer exec {options} --bind /usr {ROOT} {command}"
        return node.login(line, check=False, timeout=SLOW)

    assert Job.parse(inside("--contain", VERBS_JOB)).step == "list"
    for command in ("preflight", "check"):
        report = json.loads(inside("--contain", f"/usr/bin/rdma-health {command} --json").stdout)
        (failure,) = findings(report, severity="fail")
        assert failure["code"] == "device_node_missing"
        advice = failure["fix"]["summary"]
        assert "Apptainer" in advice and "`--contain`" in advice
    cure = advice.split("`")[-2]
    assert Job.parse(inside(f"--contain {cure}", VERBS_JOB)).passed
    assert inside(f"--contain {cure}", "/usr/bin/rdma-health preflight").returncode == 0
