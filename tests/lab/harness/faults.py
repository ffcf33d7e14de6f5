"""Breaks the fabric's rails for the length of a case.

Frames are dropped where they arrive, so that the sender hears as little of it as from a switch.
"""

from collections.abc import Sequence

from .changes import FORGET
from .fabric import HOSTS, NETWORKS, Fabric, Network
from .node import Node

ROCE = "protocol ip flower ip_proto udp dst_port 4791"


def _filter(node: Node, rail: Network, *rules: str) -> None:
    script = f"tc qdisc replace dev {rail.netdev} ingress\n"
    script += "".join(f"tc filter add dev {rail.netdev} ingress {rule}\n" for rule in rules)
    node.change(script, undo=f"tc qdisc delete dev {rail.netdev} ingress 2>/dev/null || true")


def drop_roce(fabric: Fabric, rail: Network, *, senders: list[str], receivers: list[str]) -> None:
    """One way. ARP and ping still pass."""
    rules = [f"{ROCE} src_ip {rail.address(sender)} action drop" for sender in senders]
    fabric.each(lambda node: node.name in receivers and _filter(node, rail, *rules))


def cut(fabric: Fabric, rail: Network, side: list[str], other_side: list[str]) -> None:
    drop_roce(fabric, rail, senders=side, receivers=other_side)
    drop_roce(fabric, rail, senders=other_side, receivers=side)


def drop_all_frames(node: Node, rail: Network) -> None:
    """As a switch port in the wrong VLAN does."""
    _filter(node, rail, "protocol all basic action drop")


def others(*hosts: str) -> list[str]:
    return [host for host in HOSTS if host not in hosts]


def drop_jumbo_frames(fabric: Fabric, host: str, rail: Network) -> None:
    """As a switch port with an MTU of 1500 does, both ways."""
    too_long = "meta(pkt_len gt 1514)"
    last_byte = HOSTS.index(host) + 1
    from_host = f" and cmp(u8 at 15 layer network eq {last_byte})"

    def drop(node: Node) -> None:
        match = too_long + from_host * (node.name != host)
        _filter(node, rail, f"protocol ip basic match '{match}' action drop")

    fabric.each(drop)


def throttle(node: Node, rail: Network, bytes_per_second: float) -> None:
    """Both ways, and without loss. What arrives is queued on an ifb."""
    bucket = f"root tbf rate {bytes_per_second:.0f}bps burst 16k limit 16m"
    queue = f"ifb{rail.number}"
    node.change(
        f"""
        ip link add {queue} up mtu 9000 txqueuelen 4096 type ifb
        tc qdisc add dev {queue} {bucket}
        tc qdisc add dev {rail.netdev} {bucket}
        """,
        undo=f"tc qdisc delete dev {rail.netdev} root; ip link delete {queue}",
    )
    _filter(node, rail, f"{ROCE} action mirred egress redirect dev {queue}")


def change_port(node: Node, rail: Network, script: str) -> None:
    """Runs a script that changes the rail's link or addresses."""
    node.change(script, undo=f"{FORGET}; {rail.bring_up(node.name)}")


def move_gid_index(node: Node, rail: Network) -> None:
    """An IPv6 address takes index 1, and the IPv4 one moves to 2."""
    address = f"{rail.address(node.name)}/24 dev {rail.netdev}"
    change_port(
        node,
        rail,
        f"""
        ip address delete {address}; ip address add 2001:db8::2/64 dev {rail.netdev} nodad
        ip address add {address}
        """,
    )


def block_preflight_ports(node: Node) -> None:
    """As a host's firewall does that admits only ssh and the scheduler.

    On the rails too, since Open MPI's ranks try each of mpirun's addresses.
    """
    for net in NETWORKS:
        _filter(node, net, "protocol ip flower ip_proto tcp dst_port 10792-10823 action drop")


def blackhole(node: Node, network: str) -> None:
    node.change(f"ip route add blackhole {network}", undo=f"ip route delete blackhole {network}")


def filter_ports(node: Node, networks: Sequence[Network], ports: str = "32768-60999") -> None:
    """Drops new connections to these ports, and lets the host's own connections pass."""
    rule = f"protocol ip flower ip_proto tcp tcp_flags 0x2/0x12 dst_port {ports} action drop"
    for network in networks:
        _filter(node, network, rule)
