"""Changes to the rails, and the real tools that use them."""

import subprocess

from .changes import FORGET
from .machines import Lab
from .node import Json, Node

# Taking it down first empties the GID table, so that the address gets its old index.
RESET_ETH1 = """
    ip link set eth1 down mtu 1500; ip address flush dev eth1
    ip address add 10.0.0.2/24 dev eth1; ip link set eth1 up
"""


def change_rail(lab: Lab, script: str) -> str:
    """Runs a script that changes eth1 on the compute node."""
    return lab.node.change(script, undo=f"{FORGET}; {RESET_ETH1}")


def rail(report: Json, device: str = "rxe0") -> Json:
    found = [rail for rail in report["rails"] if rail["device"] == device]
    assert found, f"{device} is no rail: {report['other_ports']}"
    return found[0]


def serve(node: Node, command: str, listens: str) -> None:
    """Starts a server, which ends with its one client or with the case."""
    node.change(
        f"""timeout 60 {command} >/dev/null 2>&1 </dev/null & echo $! >>/run/servers
        for _ in $(seq 100); do {listens} && break; kill -0 $! || break; sleep 0.1; done""",
        undo="kill $(cat /run/servers) 2>/dev/null; rm -f /run/servers",
    )


def perftest(lab: Lab, gid_index: int, *, peer: Node | None = None) -> bool:
    """Whether ib_write_bw passes from the compute node with this GID: to the head, or to `peer`."""
    peer = peer or lab.head
    command = "ib_write_bw -d rxe0 -F -s 4096 -n 20 -x"
    is_local = peer is lab.node
    serve(peer, f"{command} {gid_index if is_local else 1}", "ss -Hlt sport 18515 | grep -q .")
    host = "127.0.0.1" if is_local else peer.name
    done = lab.node.run(f"timeout 30 {command} {gid_index} {host}", check=False)
    print(done.stdout[-200:], done.stderr)
    return done.returncode == 0 and "BW average" in done.stdout


def rping(lab: Lab, size: int, seconds: int = 30) -> subprocess.CompletedProcess[str]:
    """From the compute node to the head. Each try has its own port, since a server may be stuck."""
    port = 7174 + int(lab.head.out("cat /run/servers 2>/dev/null | wc -l"))
    options = f"-a 10.0.0.1 -p {port} -C 1 -S {size}"
    serve(lab.head, f"rping -s {options}", f"rdma resource show cm_id | grep -q 'LISTEN.*:{port}'")
    return lab.node.run(f"timeout -s KILL {seconds} rping -c -v {options}", check=False)
