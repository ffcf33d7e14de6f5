"""Boots the two guests, makes a cluster of them, and shuts them down."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from . import image
from .node import Node, wait_for
from .paths import STATE

NAMES = ("head", "n001")
NODES_FILE = STATE / "nodes.json"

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


@dataclass
class Lab:
    head: Node
    node: Node
    """The compute node, n001."""
    release: int
    """Of Debian."""

    def each(self, action: Callable[[Node], object]) -> None:
        """Does something on both guests at once."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(action, (self.head, self.node)))


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Lets one caller at a time use the lab."""
    STATE.parent.mkdir(parents=True, exist_ok=True)
    with STATE.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("waiting for another user of the lab", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def qemu_pid(name: str) -> int | None:
    """The guest's QEMU, unless it is gone and its pid means something else now."""
    pidfile = STATE / f"{name}.pid"
    try:
        pid = int(pidfile.read_text())
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return pid if bytes(pidfile) in command else None


def running() -> Lab | None:
    if not NODES_FILE.exists() or not all(map(qemu_pid, NAMES)):
        return None
    saved = json.loads(NODES_FILE.read_text())
    return Lab(Node(**saved["head"]), Node(**saved["node"]), saved["release"])


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def boot(node: Node, disk: Path, link: str) -> None:
    forwards = {node.control_port: 2222, node.ssh_port: 22, node.http_port: 10791}
    hostfwd = ",".join(f"hostfwd=tcp:127.0.0.1:{a}-:{b}" for a, b in forwards.items())
    mac = f"52:54:00:00:01:0{NAMES.index(node.name) + 1}"
    # With `norandmaps`, QEMU reuses its translations of a program: starting one is 3 times faster.
    kernel_options = (
        "console=ttyS0 quiet norandmaps mitigations=off apparmor=0 audit=0 init_on_alloc=0 "
        f"panic=-1 cryptomgr.notests net.ifnames=0 systemd.hostname={node.name}"
    )
    options = {
        "-accel": "tcg",
        "-cpu": "Nehalem",
        "-m": "2048",
        "-display": "none",
        "-serial": f"file:{STATE}/{node.name}.console",
        "-pidfile": f"{STATE}/{node.name}.pid",
        "-kernel": f"{disk}/vmlinuz",
        "-initrd": f"{disk}/initrd.img",
        "-append": kernel_options,
        "-drive": f"file={disk}/disk,format=raw,if=virtio,snapshot=on",
        "-device": "virtio-rng-pci",
    }
    subprocess.run(
        [
            *("qemu-system-x86_64", "-nodefaults", "-daemonize", "-no-reboot"),
            *(word for option in options.items() for word in option),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,{hostfwd}"),
            *("-nic", f"socket,model=virtio-net-pci,mac={mac},{link}"),
        ],
        stdin=subprocess.DEVNULL,
        check=True,
    )


def connect(node: Node) -> None:
    console = f"see {STATE}/{node.name}.console"

    def answers() -> bool:
        if not qemu_pid(node.name):
            raise RuntimeError(f"{node.name} died as it booted: {console}")
        return node.run("true", check=False).returncode == 0

    wait_for(answers, f"{node.name} to boot ({console})", seconds=400)
    node.run(f"""
        systemctl is-system-running --wait >/dev/null || systemctl --failed >&2
        ip address add 10.0.0.{NAMES.index(node.name) + 1}/24 dev eth1
        ip link set eth1 up
        modprobe -a rdma_rxe rdma_ucm dummy
        rdma link add rxe0 type rxe netdev eth1
        mkdir -p /var/lib/lab/undo
    """)


def up(release: int) -> Lab:
    """Boots the lab, unless it is up already."""
    if lab := running():
        if lab.release != release:
            raise SystemExit(
                f"the lab is up with Debian {lab.release}, not {release}: "
                f"give --release {lab.release}, or stop it with tests/lab/run down"
            )
        return lab
    disk = image.build(release)
    down()
    STATE.mkdir(mode=0o700, parents=True)
    shutil.copy(disk / "key", STATE / "key")
    link, *ports = free_ports(7)
    lab = Lab(Node(NAMES[0], *ports[:3]), Node(NAMES[1], *ports[3:]), release)
    try:
        boot(lab.head, disk, f"listen=127.0.0.1:{link}")
        boot(lab.node, disk, f"connect=127.0.0.1:{link}")
        lab.each(connect)
        lab.head.run(HEAD_SETUP)
        lab.node.run(NODE_SETUP)
        wait_for(lambda: lab.head.out("sinfo -h -o %t") == "idle", "slurmd to register")
    except BaseException:
        down(keep_logs=True)
        raise
    NODES_FILE.write_text(json.dumps(asdict(lab)))
    return lab


def down(*, keep_logs: bool = False) -> None:
    """The disks are throwaway copies, so there is nothing to flush."""
    for pid in filter(None, map(qemu_pid, NAMES)):
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not any(map(qemu_pid, NAMES)), "QEMU to exit")
    if STATE.exists() and not keep_logs:
        shutil.rmtree(STATE)
