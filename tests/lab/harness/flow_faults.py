"""Faults that take only some of a rail's packets: some flows, one class, or a share at random."""

from .fabric import HOSTS, Fabric, Network
from .faults import ROCE, _filter
from .node import Node

UDP_TO_ROCE = "cmp(u8 at 9 layer network eq 17) and cmp(u16 at 22 layer network eq 4791)"


def _drop(node: Node, rail: Network, match: str) -> None:
    _filter(node, rail, f"protocol ip basic match '{UDP_TO_ROCE} and {match}' action drop")


def drop_flows(fabric: Fabric, rail: Network, hosts: list[str], *, remainder: int = 0) -> None:
    """As one dead path of eight does: drops what arrives from every eighth UDP source port."""
    match = f"cmp(u16 at 20 layer network mask 7 eq {remainder})"
    fabric.each(lambda node: node.name in hosts and _drop(node, rail, match))


def drop_long_packets_of_flows(node: Node, rail: Network, remainder: int) -> None:
    """As one path of eight with a small MTU does, to packets of 4 KiB.

    It takes u32, since cmp reads only the part of a packet that the driver has copied.
    """
    matches = ["ip dport 4791 0xffff", f"ip sport {remainder} 7", "u16 0x1000 0x1000 at 2"]
    _filter(node, rail, f"protocol ip u32 match {' match '.join(matches)} action drop")


def drop_class(fabric: Fabric, rail: Network, traffic_class: int, hosts=HOSTS) -> None:
    match = f"cmp(u8 at 1 layer network mask 0xfc eq {traffic_class})"
    fabric.each(lambda node: node.name in hosts and _drop(node, rail, match))


def lose_sent_packets(node: Node, rail: Network) -> None:
    """1% of them. netem reports a lost packet as sent, so soft-RoCE does not lock up."""
    node.change(
        f"tc qdisc add dev {rail.netdev} root netem loss 1% limit 100000",
        undo=f"tc qdisc delete dev {rail.netdev} root",
    )


def lose_arriving_packets(node: Node, rail: Network) -> None:
    """1% of them. What arrives is queued on an ifb."""
    queue = f"ifb{rail.number}"
    node.change(
        f"""
        ip link add {queue} up mtu 9000 txqueuelen 100000 type ifb
        tc qdisc add dev {queue} root netem loss 1% limit 100000
        """,
        undo=f"ip link delete {queue}",
    )
    _filter(node, rail, f"{ROCE} action mirred egress redirect dev {queue}")


def drop_until_retest(node: Node, rail: Network) -> None:
    """Drops all RoCE that arrives, until a job has replaced the first RC QP that it connected."""
    _filter(node, rail, f"{ROCE} action drop")
    first_qp = (
        f"rdma resource show qp link {rail.name}/1 | grep -m1 -o 'lqpn [0-9]* .*RC state RTS'"
    )
    script = f"""
        until qp=$({first_qp}); do sleep 0.05; done
        while [ "$({first_qp})" = "$qp" ]; do sleep 0.05; done
        tc filter delete dev {rail.netdev} ingress
    """
    node.write("/run/heal-rail", script)
    pid = node.out("timeout 60 sh /run/heal-rail </dev/null >/dev/null 2>&1 & echo $!")
    node.change(":", undo=f"kill {pid} 2>/dev/null; rm /run/heal-rail")


def counter(node: Node, rail: Network, name: str) -> int:
    return int(node.out(f"cat /sys/class/infiniband/{rail.name}/ports/1/hw_counters/{name}"))


def start_other_job(
    fabric: Fabric, client: str, server: str, rail: Network, options: str = ""
) -> None:
    """Runs ib_write_bw as bob until the case ends, or for ten minutes."""
    port = 18400 + rail.number
    command = f"runuser -u bob -- ib_write_bw -d {rail.name} -x 1 -F -p {port} -D 600 {options}"
    for host, peer, ready in [
        (server, "", f"ss -Hlt sport {port} | grep -q ."),
        (client, server, f"rdma resource show qp link {rail.name}/1 | grep -q 'RTS.*ib_write_bw'"),
    ]:
        pid = fabric[host].out(f"""
            timeout -s KILL 660 {command} {peer} </dev/null >/dev/null 2>&1 &
            for _ in $(seq 200); do {ready} && break; sleep 0.1; done
            echo $!
        """)
        fabric[host].change(":", undo=f"kill -KILL -{pid} 2>/dev/null || true")
        fabric[host].run(ready)
