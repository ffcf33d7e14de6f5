"""Puts the fabric's hosts on two leaves, and breaks the way between them."""

from .fabric import Fabric, Network
from .faults import _filter
from .node import wait_for

# Neighbouring names are on different leaves, so only the topology can put a pair inside a leaf.
LEAVES = {"leaf1": ["n001", "n003"], "leaf2": ["n002", "n004"]}
LEAF_OF = {host: leaf for leaf, hosts in LEAVES.items() for host in hosts}
TOPOLOGY = "".join(f"SwitchName={leaf} Nodes={','.join(it)}\n" for leaf, it in LEAVES.items())
TOPOLOGY += f"SwitchName=spine1 Switches={','.join(LEAVES)}\n"


def tell_slurm(fabric: Fabric) -> None:
    """Gives Slurm a topology.conf. Restoring /etc after the case takes it away again."""

    def configure(node):
        node.write("/etc/slurm/topology.conf", TOPOLOGY)
        node.run("echo TopologyPlugin=topology/tree >>/etc/slurm/slurm.conf")

    fabric.each(configure)
    fabric.head.run("systemctl restart slurmctld")
    fabric.each(lambda node: node.run("systemctl restart slurmd"))
    wait_for(lambda: fabric.head.out("sinfo -h -o %t") == "idle", "each slurmd to register")


def given(leaves: dict[str, str] = LEAF_OF) -> dict:
    """The arguments of `preflight.run` that give each rank its switches on the command line."""
    before = {host: f"leaf={leaf}" for host, leaf in leaves.items()}
    return {"options": "--switches spine1,$leaf", "before": before}


def drop_one_flow_in_eight(fabric: Fabric, rail: Network) -> None:
    """As one dead uplink of eight does, where the switches choose by the UDP source port."""

    def drop(node):
        far = [host for host, leaf in LEAF_OF.items() if leaf != LEAF_OF[node.name]]
        flow = "match ip protocol 17 0xff match ip dport 4791 0xffff match ip sport 0 0x7"
        rules = [
            f"protocol ip u32 match ip src {rail.address(it)} {flow} action drop" for it in far
        ]
        _filter(node, rail, *rules)

    fabric.each(drop)
