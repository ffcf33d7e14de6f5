"""The lab's other shape: four compute nodes with two rails, for traffic between ranks."""

import contextlib
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .debian import DEFAULT_RELEASE
from .guests import SLURMCTLD_UNIT, SLURMD_UNIT, SSHD_UNIT, Cluster, await_boot, boot
from .node import Node, wait_for
from .paths import LAB, STATE

HOSTS = ("n001", "n002", "n003", "n004")
MTU = 9000
SO_SNDBUFFORCE = 32
# Holds all that soft-RoCE sends before it waits for an answer, so that no frame is lost.
SWITCH_BUFFER = 4 << 20


@dataclass(frozen=True)
class Network:
    name: str
    """For a rail, that of its devices."""
    number: int

    @property
    def netdev(self) -> str:
        return f"eth{self.number + 1}"

    def address(self, host: str) -> str:
        return f"10.{self.number}.0.{HOSTS.index(host) + 1}"

    def mac(self, host: str) -> str:
        return f"52:54:00:00:0{self.number + 1}:0{HOSTS.index(host) + 1}"

    def bring_up(self, host: str) -> str:
        """A script. Taking the link down first empties the GID table, so the address gets index 1."""
        return f"""
            ip link set {self.netdev} down mtu {MTU if self in RAILS else 1500}
            ip address flush dev {self.netdev}
            ip link set {self.netdev} up
            ip address add {self.address(host)}/24 dev {self.netdev}
        """


MANAGEMENT = Network("management", 0)
RAILS = (Network("rxe0", 1), Network("rxe1", 2))
NETWORKS = (MANAGEMENT, *RAILS)

# By itself NCCL takes eth0, to which QEMU gives one address on all guests.
NCCL_CONF = f"NCCL_SOCKET_IFNAME={MANAGEMENT.netdev}\n"
HOSTS_FILE = "127.0.0.1 localhost\n" + "".join(f"{MANAGEMENT.address(h)} {h}\n" for h in HOSTS)
# Takes alice's private key as its input.
SETUP = f"""
install -o alice -m 600 /dev/stdin /home/alice/.ssh/id_ed25519
printf '{HOSTS_FILE}' >/etc/hosts
printf '%s\\n' 'StrictHostKeyChecking no' 'LogLevel ERROR' 'KexAlgorithms curve25519-sha256' \\
    >/etc/ssh/ssh_config.d/lab.conf
echo 'oob_tcp_if_include = {MANAGEMENT.netdev}' >>/etc/openmpi/openmpi-mca-params.conf
sed -i 's/=n001/=n[001-004]/; s/=head/=n001/' /etc/slurm/slurm.conf
printf '%s\\n' SelectType=select/cons_tres SelectTypeParameters=CR_CPU >>/etc/slurm/slurm.conf
ln -s /lib/systemd/system/slurmd.service /etc/systemd/system/multi-user.target.wants/
# Otherwise a node answers on one rail for its address on the other.
sysctl -q net.ipv4.conf.all.arp_ignore=1
modprobe ifb numifbs=0
modprobe -a sch_ingress sch_tbf cls_flower cls_basic em_meta em_cmp act_gact act_mirred
"""


def start_switch(network: Network, ports: list[socket.socket]) -> None:
    pidfile = STATE / f"{network.name}.pid"
    descriptors = [port.fileno() for port in ports]
    switch = subprocess.Popen(
        [STATE / "switch", pidfile, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )
    pidfile.write_text(str(switch.pid))


class Fabric(Cluster):
    NAMES = HOSTS
    OPTION = "with --fabric"
    ONLY_RELEASE = DEFAULT_RELEASE
    SITE_FILES: ClassVar = {"/etc/nccl.conf": NCCL_CONF.encode()}

    @property
    def head(self) -> Node:
        """The compute node that also runs slurmctld, and where jobs are submitted."""
        return self.nodes[0]

    def units(self, node: Node) -> str:
        return SSHD_UNIT + SLURMCTLD_UNIT * (node is self.head) + SLURMD_UNIT

    def start(self, disk: Path) -> None:
        self._boot(disk)
        self.each(self._connect)
        self.head.run("systemctl start slurmctld")
        self.each(lambda node: node.run("systemctl start slurmd"))
        wait_for(lambda: self.head.out("sinfo -h -o %t") == "idle", "each slurmd to register")

    def _boot(self, disk: Path) -> None:
        source = LAB / "programs/switch.c"
        subprocess.run(["gcc", "-O2", "-o", STATE / "switch", source], check=True)
        with contextlib.ExitStack() as stack:

            def cable() -> tuple[socket.socket, socket.socket]:
                ends = socket.socketpair(type=socket.SOCK_DGRAM)
                for end in map(stack.enter_context, ends):
                    end.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, SWITCH_BUFFER)
                return ends

            cables = {(network, host): cable() for network in NETWORKS for host in HOSTS}
            for network in NETWORKS:
                start_switch(network, [cables[network, host][0] for host in HOSTS])
            for node in self.nodes:
                ends = {network: cables[network, node.name][1].fileno() for network in NETWORKS}
                links = [f"mac={network.mac(node.name)},fd={fd}" for network, fd in ends.items()]
                boot(node, disk, links, list(ends.values()))

    def _connect(self, node: Node) -> None:
        await_boot(node)
        script = SETUP + "".join(network.bring_up(node.name) for network in NETWORKS)
        for rail in RAILS:
            script += f"rdma link add {rail.name} type rxe netdev {rail.netdev}\n"
        node.run(script + "systemctl daemon-reload", stdin=(STATE / "key").read_bytes())
