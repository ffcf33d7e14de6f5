"""Gives the fabric's rails wrong addresses, cables and ARP settings for the length of a case."""

from .changes import FORGET
from .fabric import HOSTS, MTU, RAILS, Fabric, Network
from .node import Node

RXE0, RXE1 = RAILS
FLUSH = "ip neigh flush all"
# The dot makes sure that a printed sysctl key is right for a VLAN's name.
SECOND_PORT = "rail.1"
SETTINGS = ("arp_ignore", "arp_announce", "arp_filter", "rp_filter")


def set_arp(node: Node, **settings: int) -> None:
    """Sets those of `all`. The undo also reverts what a fix has set on the first rail."""
    keys = [f"net.ipv4.conf.{on}.{name}" for on in ("all", RXE0.netdev) for name in SETTINGS]
    earlier = node.out(f"sysctl {' '.join(keys)}").replace(" = ", "=").split()
    wanted = " ".join(f"net.ipv4.conf.all.{name}={value}" for name, value in settings.items())
    node.change(f"sysctl -q {wanted}; {FLUSH}", undo=f"sysctl -q {' '.join(earlier)}; {FLUSH}")


def second_address(host: str) -> str:
    return f"10.{RXE0.number}.0.{101 + HOSTS.index(host)}"


def share_subnet(node: Node) -> None:
    """Moves rxe1 to a second port in the subnet of rxe0. The switch goes by a MAC's last byte."""
    mac = f"52:54:00:00:09:0{HOSTS.index(node.name) + 1}"
    node.change(
        f"""
        ip link add {SECOND_PORT} link {RXE0.netdev} address {mac} mtu {MTU} type macvlan
        ip link set {SECOND_PORT} up
        ip address add {second_address(node.name)}/24 dev {SECOND_PORT}
        """,
        undo=f"ip link delete {SECOND_PORT}",
    )
    move = "rdma link delete rxe1; rdma link add rxe1 type rxe netdev {}; udevadm settle"
    node.change(move.format(SECOND_PORT), undo=f"{FORGET}; {move.format(RXE1.netdev)}")


def route_by_source(node: Node) -> None:
    rule = f"from {second_address(node.name)} table 101"
    node.change(
        f"ip route add 10.{RXE0.number}.0.0/24 dev {SECOND_PORT} table 101; ip rule add {rule}",
        undo=f"ip rule delete {rule}",
    )


def _exchange_script(node: Node) -> str:
    first, second = RXE0.netdev, RXE1.netdev
    return f"""
        rdma link delete rxe0; rdma link delete rxe1
        ip link set {first} down; ip link set {second} down
        ip link set {first} name crossed; ip link set {second} name {first}
        ip link set crossed name {second}
        {RXE0.bring_up(node.name)}{RXE1.bring_up(node.name)}
        rdma link add rxe0 type rxe netdev {first}; rdma link add rxe1 type rxe netdev {second}
        udevadm settle
    """


def exchange_cables(node: Node) -> None:
    """Each interface, with its usual address and its device, gets the other's network."""
    is_crossed = f"! grep -q {RXE0.mac(node.name)} /sys/class/net/{RXE0.netdev}/address"
    undo = f"{FORGET}; if {is_crossed}; then {_exchange_script(node)}\nfi"
    node.change(_exchange_script(node), undo=undo)


def set_addresses(node: Node, addresses: dict[Network, list[str]]) -> None:
    script = "".join(f"ip -4 address flush dev {rail.netdev}\n" for rail in addresses)
    for rail, own in addresses.items():
        script += "".join(f"ip address add {it}/24 dev {rail.netdev}\n" for it in own)
    node.change(script, undo=FORGET + "".join(rail.bring_up(node.name) for rail in addresses))


def disable_ipv6(node: Node) -> None:
    key = "net.ipv6.conf.all.disable_ipv6"
    node.change(f"sysctl -q {key}=1", undo=f"sysctl -q {key}=0")


def forget_neighbours(fabric: Fabric) -> None:
    """Now, and again when the case ends."""
    fabric.each(lambda node: node.change(FLUSH, undo=FLUSH))
