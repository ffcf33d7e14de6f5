"""Containers that run: what the service says of them."""

import pytest

from harness import job_image
from harness.job_image import IMAGE
from harness.jobs import MIB, VERBS_JOB, Job
from harness.node import wait_for
from harness.reports import bounds, finding, findings, node_failures

LOW = f"--ulimit memlock={8 * MIB}:{8 * MIB}"
DEVICES = "--network host --device /dev/infiniband/uverbs0"
SLOW = 600


@pytest.fixture
def node(runtimes):
    return runtimes.node


@pytest.fixture(scope="module")
def dockerd(runtimes_as_it_is):
    """It takes long to start, so the cases share it."""
    node = runtimes_as_it_is.node
    node.run("systemctl start docker", timeout=SLOW)
    job_image.load(node, "docker")
    yield
    node.run("systemctl stop docker.socket docker containerd", timeout=SLOW)


@pytest.fixture
def docker(dockerd, node):
    """The node, with Docker running."""
    node.change(":", undo="docker ps -aq | xargs -r docker rm -f >/dev/null")
    return node


def start(node, options, command):
    """Returns the container's id and the job, once that has printed its fate."""
    container = node.run(f"docker run -d {options} {command}", timeout=SLOW).stdout.strip()
    wait_for(lambda: node.run(f"docker logs {container}").stdout, "the job", SLOW)
    return container, Job.parse(node.run(f"docker logs {container}"))


def the_container(report):
    (container,), (job,) = report["containers"], report["jobs"]
    assert container["pid"] == job["pid"]
    return container, job


@pytest.mark.parametrize(
    ("options", "why"),
    [
        pytest.param("--user 1000", "only for root", marks=pytest.mark.slice),
        ("", None),
    ],
)
def test_ipc_lock_is_said_to_free_a_container_just_where_it_does(docker, options, why):
    node = docker
    options = f"{options} {DEVICES} {LOW} --cap-add IPC_LOCK {IMAGE}"
    # A small buffer fits under any limit, so that there is a process to look at.
    id_, held = start(node, options, f"{VERBS_JOB} --hold --pin {MIB}")
    assert held.passed, held.output

    report = node.report()
    container, job = the_container(report)
    assert (container["runtime"], container["id"], container["pod_uid"]) == ("docker", id_, None)
    assert container["user_namespace"] is False
    assert bounds(job["limits"]["memlock"]) == bounds(held.limits["memlock"])
    assert not node_failures(report)
    assert f"docker {id_[:12]}" in node.get("/", accept="text/html")[1]

    assert container["ipc_lock"] == start(node, options, VERBS_JOB)[1].passed == (not why)
    if why:
        assert why in finding(report, "container_memlock_low", scope="job")["summary"]
    else:
        assert not findings(report, code="container_memlock_low")
