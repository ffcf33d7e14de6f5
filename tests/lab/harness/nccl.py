"""Runs NVIDIA's own libnccl as a job on the fabric. It shares no code with the product.

The library listens on the network, so it is loaded in guests only.
"""

import fcntl
import functools
import ipaddress
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import debian, install
from .fabric import HOSTS, MANAGEMENT, Fabric
from .node import CommandError, Node
from .paths import CACHE

VERSIONS = OLD, NEW = ("2.27.7", "2.32.7")
PAIR = HOSTS[:2]
DIRECTORY = "/var/lib/lab/nccl"
# With NCCL's own count of 7, soft-RoCE tries for ever. These give up within about 4 seconds.
DEFAULTS = (
    "NCCL_IB_RETRY_CNT=6 NCCL_IB_TIMEOUT=17 NCCL_IB_MQP_RETRY_CNT=1 NCCL_SOCKET_RETRY_CNT=4 "
    "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET,ENV"
)
# Left to itself NCCL takes eth0, which has the same address in every guest, and the job fails.
ON_MANAGEMENT = f"export NCCL_SOCKET_IFNAME={MANAGEMENT.netdev}"
AS_ALICE = "setpriv --reuid alice --regid alice --init-groups --reset-env"
UNUSED_SECTION = r"(?:\.nv_fatbin|__nv_relfatbin|\.debug_\w+) +PROGBITS +\w+ (\w+) (\w+)"


def _cut(library: Path) -> None:
    """Leaves holes in place of the GPU's code and the debugging data, which are 98% of the file."""
    sections = subprocess.check_output(["readelf", "--sections", "--wide", library], text=True)
    for offset, length in re.findall(UNUSED_SECTION, sections):
        hole = [f"--offset={int(offset, 16)}", f"--length={int(length, 16)}"]
        subprocess.run(["fallocate", "--punch-hole", *hole, library], check=True)


def _offset(library: Path, symbol: str) -> str:
    symbols = subprocess.check_output(["nm", library], text=True)
    (offset,) = re.findall(rf"^(\w+) . {symbol}$", symbols, re.MULTILINE)
    return offset


def fetch(version: str) -> Path:
    """A sparse tar of the library and the offset of its RDMA transport, from the cache or pip."""
    archive = CACHE / f"nccl-{version}.tar"
    CACHE.mkdir(parents=True, exist_ok=True)
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if archive.exists():
            return archive
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            download = ["download", "--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:"]
            wanted = ["--dest", scratch, f"nvidia-nccl-cu12=={version}"]
            subprocess.run([sys.executable, "-m", "pip", *download, *wanted], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                library = Path(wheel.extract("nvidia/nccl/lib/libnccl.so.2", scratch))
            _cut(library)
            library.with_name("offset").write_text(_offset(library, "ncclNetIb"))
            partial = Path(scratch, "partial.tar")
            tar = ["tar", "--create", "--sparse", "--mode=a+rX", "--file", partial]
            subprocess.run([*tar, "--directory", library.parent, "."], check=True)
            partial.rename(archive)
    return archive


@functools.cache
def socket_offset(version: str) -> str:
    """The offset of the library's TCP transport."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xf", fetch(version), "-C", scratch], check=True)
        return _offset(Path(scratch, "libnccl.so.2"), "ncclNetSocket")


@functools.cache
def _program() -> bytes:
    return install.compile_program(Fabric.ONLY_RELEASE, "nccl-job.c", "-ldl -pthread")


def rank_command(version: str, patience: int) -> str:
    """A script that becomes a rank. More of the program's arguments may follow it."""
    program, files = f"{DIRECTORY}/{debian.digest([_program()])}", f"{DIRECTORY}/{version}"
    return f"read -r offset <{files}/offset; exec {program} {files}/libnccl.so.2 $offset {patience}"


def install_on(node: Node) -> None:
    """Sends a guest what it lacks. The files stay from case to case."""
    stamp = debian.digest([_program()])
    present = node.out(f"mkdir -p {DIRECTORY}; ls {DIRECTORY}").split()
    for version in set(VERSIONS).difference(present):
        node.run(
            f"cd {DIRECTORY}; mkdir -p partial; tar -x -C partial; mv partial {version}",
            stdin=fetch(version).read_bytes(),
        )
    if stamp not in present:
        node.run(
            f"cd {DIRECTORY}; install /dev/stdin partial-job; mv partial-job {stamp}",
            stdin=_program(),
        )


@dataclass(frozen=True)
class Connection:
    """What NCCL logs of its own end of a RoCE connection."""

    gid_index: int
    gid: ipaddress.IPv6Address
    mtu: int

    @classmethod
    def of(cls, gid_index: int, gid: str | bytes, mtu: int) -> "Connection":
        return cls(gid_index, ipaddress.IPv6Address(gid), mtu)


@dataclass
class Rank:
    host: str
    log: str

    @property
    def passed(self) -> bool:
        return "job: passed" in self.log

    @property
    def devices(self) -> list[str]:
        """In NCCL's order."""
        return re.findall(r"job: device (\S+)", self.log)

    @property
    def interface(self) -> str | None:
        """The interface of NCCL's sockets."""
        found = re.search(r"; OOB ([^:\s]+)", self.log)
        return found[1] if found else None

    @property
    def connections(self) -> dict[str, Connection]:
        """By device, for those that the rank got as far as connecting."""

        def half(word: str) -> bytes:
            return int(word, 16).to_bytes(8, "little")

        logged = re.findall(r"IbDev (\d+) Port .* mtu (\d) GID (\d+) \((\w+)/(\w+)\)", self.log)
        return {
            self.devices[int(device)]: Connection.of(
                int(index), half(prefix) + half(rest), 128 << int(mtu)
            )
            for device, mtu, index, prefix, rest in logged
        }

    @property
    def settings(self) -> dict[str, str]:
        """The variables that NCCL says it took, such as NCCL_IB_TC. It logs no QP's class."""
        return dict(re.findall(r"(NCCL_\w+) set (?:by environment )?to (\S*[^\s.])", self.log))


@dataclass
class Job:
    version: str
    ranks: list[Rank]

    @property
    def passed(self) -> bool:
        return all(rank.passed for rank in self.ranks)

    def __getitem__(self, host: str) -> Rank:
        return next(rank for rank in self.ranks if rank.host == host)


def _run_pair(nodes: Sequence[Node], scripts: Sequence[str]) -> list[Rank]:
    pipes = [os.pipe(), os.pipe()]
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        logs = (first, second)
        processes = [
            subprocess.Popen(
                [*node.control(), script], stdin=pipes[n][0], stdout=pipes[1 - n][1], stderr=logs[n]
            )
            for n, (node, script) in enumerate(zip(nodes, scripts))
        ]
        for descriptor in (*pipes[0], *pipes[1]):
            os.close(descriptor)
        ranks = []
        for node, process, log in zip(nodes, processes, logs):
            process.wait()
            log.seek(0)
            ranks.append(Rank(node.name, log.read().decode(errors="replace")))
    for rank in ranks:
        if "job: version" not in rank.log:
            raise CommandError(f"{rank.host}: NCCL did not load: {rank.log}")
    return ranks


def run(
    fabric: Fabric,
    before: str | dict[str, str] = ON_MANAGEMENT,
    *,
    hosts: Sequence[str] = PAIR,
    versions: Sequence[str] = VERSIONS,
    devices: Sequence[tuple[int, int]] = (),
    patience: int = 20,
) -> list[Job]:
    """A job of each version, all at once, as alice. Each host talks to the next in a ring.

    `before` is a script for every rank, or for those of some hosts, as in `preflight.launch`.
    `devices` has pairs of numbers in the lists of a host and the next; by default each device talks
    to the one with its own number. A rank that waits `patience` seconds on one device has failed.
    """
    scripts = dict.fromkeys(hosts, before) if isinstance(before, str) else before
    fabric.each(lambda node: node.name in hosts and install_on(node))

    def script(version: str, host: str, side: int) -> str:
        numbers = " ".join(str(pair[side]) for pair in devices)
        rank = f"""
            cd; export {DEFAULTS}
            {{ :\n{scripts.get(host, "")}\n}} </dev/null >&2
            {rank_command(version, patience)} {numbers}
        """
        bound = f"timeout -s KILL {60 + 4 * patience}"
        return f"ulimit -l unlimited; exec {bound} {AS_ALICE} bash -c {shlex.quote(rank)}"

    def start(version: str, pair: tuple[str, str]) -> list[Rank]:
        nodes = [fabric[host] for host in pair]
        return _run_pair(nodes, [script(version, host, side) for side, host in enumerate(pair)])

    ring = list(zip(hosts, [*hosts[1:], hosts[0]]))
    pairs = ring if len(hosts) > 2 else ring[:1]
    with ThreadPoolExecutor(len(versions) * len(pairs)) as pool:
        started = {it: [pool.submit(start, it, pair) for pair in pairs] for it in versions}
    jobs = [
        Job(version, [rank for pair in running for rank in pair.result()])
        for version, running in started.items()
    ]
    for job in jobs:
        for rank in job.ranks:
            telling = re.findall(
                r"(?:job: [fp]|NCCL WARN (?!Could not find real path)|NET/IB : Using).*", rank.log
            )
            print(f"NCCL {job.version} on {rank.host}:", *telling[:6], sep="\n  ")
    return jobs


def passes(fabric: Fabric, before: str | dict[str, str] = ON_MANAGEMENT, **options) -> bool:
    """Whether the job passes. The versions must agree."""
    fates = {job.version: job.passed for job in run(fabric, before, **options)}
    assert len(set(fates.values())) == 1, f"NCCL's versions differ: {fates}"
    return all(fates.values())
