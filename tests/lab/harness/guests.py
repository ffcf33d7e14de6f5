"""Boots guests, remembers them between runs, and shuts them down."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from . import image
from .node import Node, wait_for
from .paths import STATE

T = TypeVar("T")

NODES_FILE = STATE / "nodes.json"
SSHD_UNIT = "ssh.service ssh/ default/ssh systemd/system/ssh.socket\n"
SLURMCTLD_UNIT = "slurmctld.service slurm/\n"
SLURMD_UNIT = "slurmd.service slurm/ default/slurmd\n"


@dataclass
class Cluster(ABC):
    """One shape of the lab."""

    NAMES: ClassVar[tuple[str, ...]]
    OPTION: ClassVar[str]
    """What selects it on the command line."""
    ONLY_RELEASE: ClassVar[int | None] = None
    MORE_PACKAGES: ClassVar[str] = ""
    SITE_FILES: ClassVar[dict[str, bytes]] = {}

    nodes: list[Node]
    release: int
    """Of Debian."""

    @abstractmethod
    def start(self, disk: Path) -> None:
        """Boots the guests, and makes a cluster of them."""

    @abstractmethod
    def units(self, node: Node) -> str:
        """Its daemons at the baseline, each with the paths under /etc that it reads at its start."""

    def __getitem__(self, name: str) -> Node:
        return self.nodes[self.NAMES.index(name)]

    def each(self, action: Callable[[Node], T]) -> list[T]:
        """Does something on all guests at once."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(action, self.nodes))

    @classmethod
    def running(cls) -> Self | None:
        if not NODES_FILE.exists():
            return None
        saved = json.loads(NODES_FILE.read_text())
        nodes = [Node(**node) for node in saved["nodes"]]
        if not all(pid_of(node.name) for node in nodes):
            return None
        if saved["option"] != cls.OPTION:
            raise SystemExit(
                f"the lab is up in another shape: run this {saved['option']}, "
                "or stop it with tests/lab/run down"
            )
        return cls(nodes, saved["release"])

    @classmethod
    def up(cls, release: int) -> Self:
        """Boots the lab, unless it is up already."""
        if lab := cls.running():
            if lab.release != release:
                raise SystemExit(
                    f"the lab is up with Debian {lab.release}, not {release}: "
                    f"give --release {lab.release}, or stop it with tests/lab/run down"
                )
            return lab
        disk = image.build(release, cls.MORE_PACKAGES)
        down()
        STATE.mkdir(mode=0o700, parents=True)
        shutil.copy(disk / "key", STATE / "key")
        ports = iter(free_ports(3 * len(cls.NAMES)))
        lab = cls([Node(name, *three) for name, *three in zip(cls.NAMES, *[ports] * 3)], release)
        try:
            lab.start(disk)
        except BaseException:
            down(keep_logs=True)
            raise
        NODES_FILE.write_text(json.dumps(asdict(lab) | {"option": cls.OPTION}))
        return lab


def running_option() -> str | None:
    """The OPTION of the shape that was started last."""
    option: str | None = (
        json.loads(NODES_FILE.read_text())["option"] if NODES_FILE.exists() else None
    )
    return option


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


def pid_of(name: str) -> int | None:
    """A guest's QEMU or a switch, unless it is gone and its pid means something else now."""
    pidfile = STATE / f"{name}.pid"
    try:
        pid = int(pidfile.read_text())
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return pid if bytes(pidfile) in command else None


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def boot(node: Node, disk: Path, links: Sequence[str], descriptors: Sequence[int] = ()) -> None:
    """`links` are the options of eth1 and onwards, which may name `descriptors`."""
    forwards = {node.control_port: 2222, node.ssh_port: 22, node.http_port: 10791}
    hostfwd = ",".join(f"hostfwd=tcp:127.0.0.1:{a}-:{b}" for a, b in forwards.items())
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
            *(word for link in links for word in ("-nic", f"socket,model=virtio-net-pci,{link}")),
        ],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        check=True,
    )


def await_boot(node: Node) -> None:
    console = f"see {STATE}/{node.name}.console"

    def answers() -> bool:
        if not pid_of(node.name):
            raise RuntimeError(f"{node.name} died as it booted: {console}")
        return node.run("true", check=False).returncode == 0

    wait_for(answers, f"{node.name} to boot ({console})", seconds=400)
    node.run("""
        systemctl is-system-running --wait >/dev/null || systemctl --failed >&2
        modprobe -a rdma_rxe rdma_ucm dummy
        mkdir -p /var/lib/lab/undo
    """)


def down(*, keep_logs: bool = False) -> None:
    """The disks are throwaway copies, so there is nothing to flush."""
    names = [pidfile.stem for pidfile in STATE.glob("*.pid")]
    for pid in filter(None, map(pid_of, names)):
        os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not any(map(pid_of, names)), "QEMU to exit")
    if STATE.exists() and not keep_logs:
        shutil.rmtree(STATE)
