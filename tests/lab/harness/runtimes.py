"""A shape of the lab: one node with Docker, containerd, Podman and HTCondor, all stopped."""

from pathlib import Path
from typing import ClassVar

from .debian import RUNTIME_PACKAGES
from .guests import SSHD_UNIT, Cluster, await_boot, boot
from .node import Node
from .paths import LAB

# dockerd ends if it cannot connect to containerd in time, which happens on a starved guest.
START_DOCKER = "systemctl start docker || systemctl restart docker || systemctl restart docker"


class Runtimes(Cluster):
    NAMES = ("n001",)
    OPTION = "with --runtimes"
    ONLY_RELEASE = 13
    MORE_PACKAGES = RUNTIME_PACKAGES
    SITE_FILES: ClassVar = {"/usr/local/bin/docker": (LAB / "guest/docker").read_bytes()}

    @property
    def node(self) -> Node:
        return self.nodes[0]

    def units(self, node: Node) -> str:
        return SSHD_UNIT

    def start(self, disk: Path) -> None:
        boot(self.node, disk, [])
        await_boot(self.node)
        self.node.run("""
            ip link add eth1 type dummy
            ip address add 10.0.0.2/24 dev eth1
            ip link set eth1 up
            rdma link add rxe0 type rxe netdev eth1
        """)
