"""A container image of programs/verbs-job.c, made in a guest from the guest's own files."""

from .jobs import VERBS_JOB
from .node import Node

ROOT = "/var/lib/lab/job-root"
TAR = f"{ROOT}.tar"
IMAGE = "localhost/verbs-job:1"

MAKE = f"""
[ ! -e {TAR} ] || exit 0
mkdir -p {ROOT}/bin {ROOT}/tmp && cd {ROOT}
provider=$(ls /usr/lib/*/libibverbs/librxe-rdmav*.so)
libraries=$(ldd {VERBS_JOB} $provider | grep -o '/[^ :]*' | sort -u)
cp --parents --dereference $libraries /etc/libibverbs.d/rxe.driver .
cp /bin/busybox bin/
for applet in sh sleep cat; do ln -sf busybox bin/$applet; done
tar --create --file {TAR}.partial . && mv {TAR}.partial {TAR}
"""


def make(node: Node) -> None:
    """Leaves the image's files in `ROOT` and in `TAR`, with busybox as sh, sleep and cat."""
    node.run(MAKE)


def load(node: Node, engine: str) -> None:
    """Gives `IMAGE` to root's `docker`, which must be running, or `podman`."""
    make(node)
    node.run(f"{engine} image inspect {IMAGE} >/dev/null 2>&1 || {engine} import {TAR} {IMAGE}")


def load_into_podmans(node: Node) -> None:
    """Root's and alice's."""
    load(node, "podman")
    node.login(f"podman image exists {IMAGE} || podman import {TAR} {IMAGE}")
