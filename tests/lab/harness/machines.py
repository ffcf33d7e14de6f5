"""The lab's usual shape: a head and a compute node, with both schedulers."""

from pathlib import Path

from .guests import SLURMCTLD_UNIT, SLURMD_UNIT, SSHD_UNIT, Cluster, await_boot, boot, free_ports
from .node import Node, wait_for

HEAD_SETUP = """
systemctl start slurmctld gridengine-master
for _ in $(seq 30); do qconf -sh >/dev/null 2>&1 && break; sleep 1; done
qconf -ah n001
qconf -as head
qconf -Aq /var/lib/gridengine/lab.queue
qconf -ssconf | sed -E 's/^(schedule_interval).*/\\1 0:0:15/; s/^(flush_[a-z]*_sec).*/\\1 1/' >/tmp/s
qconf -Msconf /tmp/s
"""
# Enabled by hand, since `systemctl enable` reloads systemd several times over.
NODE_SETUP = """
ln -s /lib/systemd/system/slurmd.service /etc/systemd/system/multi-user.target.wants/
for level in 2 3 4 5; do
    mv /etc/rc$level.d/K01gridengine-exec /etc/rc$level.d/S01gridengine-exec
done
systemctl daemon-reload
systemctl start slurmd gridengine-exec
"""


class Lab(Cluster):
    NAMES = ("head", "n001")
    OPTION = "with no option for a shape"

    @property
    def head(self) -> Node:
        return self["head"]

    @property
    def node(self) -> Node:
        """The compute node."""
        return self["n001"]

    def units(self, node: Node) -> str:
        if node is self.head:
            return SSHD_UNIT + SLURMCTLD_UNIT
        return SSHD_UNIT + SLURMD_UNIT + "gridengine-exec.service\n"

    def start(self, disk: Path) -> None:
        taken = {port for node in self.nodes for port in node.ports()}
        link = next(port for port in free_ports(len(taken) + 1) if port not in taken)
        boot(self.head, disk, [f"mac=52:54:00:00:01:01,listen=127.0.0.1:{link}"])
        boot(self.node, disk, [f"mac=52:54:00:00:01:02,connect=127.0.0.1:{link}"])
        self.each(self._connect)
        self.head.run(HEAD_SETUP)
        self.node.run(NODE_SETUP)
        wait_for(lambda: self.head.out("sinfo -h -o %t") == "idle", "slurmd to register")

    def _connect(self, node: Node) -> None:
        await_boot(node)
        node.run(f"""
            ip address add 10.0.0.{self.NAMES.index(node.name) + 1}/24 dev eth1
            ip link set eth1 up
            rdma link add rxe0 type rxe netdev eth1
        """)
