"""What the footprint benchmark and the fault tests share: a made-up node, and ways to watch it."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

HERE = Path(__file__).resolve().parent
BINARY = Path(
    os.environ.get("LAB_BINARY", HERE.parents[2] / "target/packages/rdma-health")
).resolve()
NOBODY = 65534
T = TypeVar("T")

# The files in an mlx5 port's counters/.
COUNTERS = """
    VL15_dropped excessive_buffer_overrun_errors link_downed link_error_recovery
    local_link_integrity_errors multicast_rcv_packets multicast_xmit_packets
    port_rcv_constraint_errors port_rcv_data port_rcv_errors port_rcv_packets
    port_rcv_remote_physical_errors port_rcv_switch_relay_errors port_xmit_constraint_errors
    port_xmit_data port_xmit_discards port_xmit_packets port_xmit_wait symbol_error
    unicast_rcv_packets unicast_xmit_packets
"""


def wait_for(condition: Callable[[], T], what: str, seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return answer


def write(directory: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")


def make_sysfs(sysfs: Path, devices: int) -> Path:
    """ConnectX-7 cards with one active port each."""
    (sysfs / "class/infiniband").mkdir(parents=True)
    (sysfs / "bus/pci/drivers/mlx5_core").mkdir(parents=True)
    for index in range(devices):
        name, pci = f"mlx5_{index}", sysfs / f"devices/pci0000:00/0000:{index + 1:02x}:00.0"
        link = {"link_width": "16", "link_speed": "32.0 GT/s PCIe"}
        write(pci, {f"{kind}_{key}": link[key] for kind in ("current", "max") for key in link})
        write(pci, {"vendor": "0x15b3", "device": "0x1021"})
        (pci / "driver").symlink_to("../../../bus/pci/drivers/mlx5_core")
        device = pci / "infiniband" / name
        write(device, {"board_id": "MT_0000000838", "fw_ver": "28.39.1002", "hca_type": "MT4129"})
        write(device, {"node_guid": f"0002:c903:0000:{index:04x}", "node_desc": f"n001 {name}"})
        port = device / "ports/1"
        write(port, {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": "InfiniBand"})
        write(port, {"rate": "400 Gb/sec (4X NDR)", "lid": f"{index + 1:#x}", "sm_lid": "0x1"})
        write(port / "counters", dict.fromkeys(COUNTERS.split(), "12345"))
        (device / "device").symlink_to("../..")
        (sysfs / "class/infiniband" / name).symlink_to(f"../../{device.relative_to(sysfs)}")
        write(sysfs / f"class/infiniband_verbs/uverbs{index}", {"ibdev": name})
    return sysfs


def slurm_conf(directory: Path) -> dict[str, str]:
    """Writes one, and returns the environment that leads a daemon to it."""
    write(directory, {"slurm.conf": "ClusterName=bench\nPropagateResourceLimitsExcept=MEMLOCK"})
    return {"SLURM_CONF": str(directory / "slurm.conf")}


@contextlib.contextmanager
def crowd(count: int, name: str, *, user: int | None = None, memlock: int = -1) -> Iterator[None]:
    """Idle processes for the length of the block. A negative `memlock` leaves the limit alone."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        program = f"{scratch}/crowd"
        subprocess.run(["cc", "-O2", "-static", "-o", program, HERE / "crowd.c"], check=True)
        limit = ["prlimit", f"--memlock={memlock}"] if memlock >= 0 else []
        command = [*limit, program, str(count), name]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, user=user, group=user) as parent:
            if not parent.stdout or not parent.stdout.readline():
                raise RuntimeError(f"cannot start {count} processes")
            yield


class Client:
    """One kept-alive connection, with as little work of its own as Python allows."""

    def __init__(self, address: int | Path) -> None:
        local = isinstance(address, Path)
        self.socket = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
        try:
            self.socket.connect(str(address) if local else ("127.0.0.1", address))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(60)
        self.stream = self.socket.makefile("rb", 1 << 16)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()
        self.socket.close()

    def get(self, path: str, headers: str = "") -> tuple[int, bytes]:
        return self.ask(f"GET {path} HTTP/1.1\r\nHost: n\r\n{headers}\r\n")

    def post(self, path: str, body: str) -> tuple[int, bytes]:
        head = f"POST {path} HTTP/1.1\r\nHost: n\r\nContent-Length: {len(body.encode())}"
        return self.ask(f"{head}\r\n\r\n{body}")

    def ask(self, request: str) -> tuple[int, bytes]:
        # A refusal can be there to read although the connection is closed already.
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(request.encode())
        status, length = int(self.stream.readline().split()[1]), None
        while line := self.stream.readline().strip().lower():
            if line.startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        if length is not None:
            return status, self.stream.read(length)
        chunks = []
        while size := int(self.stream.readline(), 16):
            chunks.append(self.stream.read(size + 2)[:-2])
        self.stream.readline()
        return status, b"".join(chunks)


@dataclass
class Server:
    pid: int
    port: int
    socket: Path

    def remote(self, path: str, headers: str = "") -> tuple[int, str]:
        with Client(self.port) as client:
            status, body = client.get(path, headers)
        return status, body.decode()

    def local(self, path: str) -> tuple[int, str]:
        with Client(self.socket) as client:
            status, body = client.get(path)
        return status, body.decode()

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = json.loads(self.local("/v1/report")[1])
        return report

    def status(self, field: str, thread: int | None = None) -> int:
        lines = Path(f"/proc/{self.pid}/task/{thread or self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))

    def threads(self) -> dict[int, str]:
        names = {}
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names[int(task.name)] = (task / "comm").read_text().strip()
        return names

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def cpu_seconds(self) -> float:
        """Of all threads, and of the children that have ended."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        children = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
        process_clock = (~self.pid << 3) | 2  # clock_getcpuclockid
        return time.clock_gettime(process_clock) + children


@contextlib.contextmanager
def started(command: list[str | Path], directory: Path, env: dict[str, str]) -> Iterator[Server]:
    """Runs any of the three programs, which name their listening address alike."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, f"--web.listen-address=127.0.0.1:{port}"]
    log = directory / f"{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env)

    def listens() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} ended: {log.read_text()}")
        with contextlib.suppress(ConnectionRefusedError), Client(port):
            return True
        return False

    try:
        wait_for(listens, f"{command[0]} to listen")
        yield Server(process.pid, port, directory / "http.sock")
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def daemon(
    sysfs: Path, config: str = "", *options: str, env: dict[str, str] | None = None
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        directory.chmod(0o755)
        write(directory, {"config.toml": config})
        command: list[str | Path] = [BINARY, "serve", f"--config={directory}/config.toml", *options]
        command += [f"--path.sysfs={sysfs}", f"--web.socket={directory}/http.sock"]
        with started(command, directory, env or {}) as server:
            wait_for(server.socket.exists, "the socket")
            wait_for(lambda: server.local("/healthz")[0] == 200, "the first report")
            yield server


@contextlib.contextmanager
def systemd(
    directory: Path, watchdog_seconds: float
) -> Iterator[tuple[socket.socket, dict[str, str]]]:
    """The receiving end of sd_notify, and the environment that leads a daemon to it."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(str(directory / "notify"))
        receiver.setblocking(False)
        microseconds = str(int(watchdog_seconds * 1e6))
        yield receiver, {"NOTIFY_SOCKET": str(directory / "notify"), "WATCHDOG_USEC": microseconds}


def watchdog_pings(receiver: socket.socket) -> int:
    """How many have come since the last call."""
    pings = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            pings += receiver.recv(4096).startswith(b"WATCHDOG=1")
    return pings
