#!/usr/bin/python3
"""Measures rank 0 of `rdma-health preflight` among 250 and 1,000 ranks. See docs/performance.md."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from measure import BINARY, judge

RAILS = 8
NOFILE = 1024


@dataclass
class Cost:
    cpu_seconds: float = 0
    peak_mib: float = 0
    descriptors: int = 0


def make_host(folder: Path) -> None:
    silence = "[[silence]]\ncode = 'memlock_limited'"
    files = {"config.toml": f"required_memlock = '64KiB'\nrequired_nofile = 16\n{silence}"}
    for rail in range(RAILS):
        port = {
            "state": "4: ACTIVE",
            "link_layer": "InfiniBand",
            "rate": "400 Gb/sec (4X NDR)",
            "gids/0": f"fe80:0000:0000:0000:0000:0000:0000:000{rail + 1}",
            "pkeys/0": "0xffff",
        }
        files |= {f"sys/class/infiniband/mlx5_{rail}/ports/1/{k}": v for k, v in port.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def watch(pid: int) -> Cost:
    """Until the process ends."""
    cost = Cost()
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError, IndexError):
            cost.descriptors = max(cost.descriptors, len(os.listdir(f"/proc/{pid}/fd")))
            status = Path(f"/proc/{pid}/status").read_text()
            cost.peak_mib = int(status.split("VmHWM:")[1].split()[0]) / 1024
        time.sleep(0.01)
    cost.cpu_seconds = ended[2].ru_utime + ended[2].ru_stime
    return cost


def measure(folder: Path, ranks: int, nofile: int) -> Cost:
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"127.0.0.1:{free.getsockname()[1]}"
    command = [
        *("prlimit", f"--nofile={nofile}", BINARY, "preflight", "--json", "--timeout=5m"),
        *("--config=config.toml", "--path.sysfs=sys", f"--ranks={ranks}", f"--rendezvous={place}"),
    ]
    with tempfile.TemporaryFile() as output:

        def start(rank: int) -> subprocess.Popen[bytes]:
            env = {"PATH": os.defpath, "SLURMD_NODENAME": f"n{rank:04}"}
            return subprocess.Popen(
                [*command, f"--rank={rank}"], cwd=folder, env=env, stdout=output
            )

        others = [start(rank) for rank in range(1, ranks)]
        lead = start(0)
        cost = watch(lead.pid)
        statuses = {other.wait() for other in others}
        output.seek(0)
        result = json.load(output)
    hosts = {rank["host"] for rank in result["ranks"]} - {None}
    if (len(hosts), len(result["rails"]), statuses) != (ranks, RAILS, {3}):
        sys.exit(f"not every rank took part: {statuses}, {result['findings'][:3]}")
    print(
        f"{ranks} ranks, nofile {nofile}, in {result['seconds']:.1f} s: {cost.cpu_seconds:.2f} s of CPU, "
        f"{cost.peak_mib:.1f} MiB, {cost.descriptors} descriptors"
    )
    return cost


def over_ssh(folder: Path, ranks: int) -> bool:
    """The same ranks, started by `--hosts` through a stand-in for ssh."""
    ssh = """sh -c 'while [ "$1" != -- ]; do shift; done; exec sh -c "exec $3"' ssh"""
    command = [
        *("prlimit", f"--nofile={NOFILE}", BINARY, "preflight", "--json", "--timeout=5m"),
        *("--config=config.toml", "--path.sysfs=sys", f"--hosts=n[1-{ranks}]"),
        *(f"--ssh={ssh}", f"--remote-program={BINARY}"),
    ]
    with tempfile.TemporaryFile() as output:
        cost = watch(subprocess.Popen(command, cwd=folder, stdout=output).pid)
        output.seek(0)
        good = json.load(output)["good_hosts"]["count"]
    print(
        f"{good} of {ranks} ranks over ssh: {cost.peak_mib:.1f} MiB, {cost.descriptors} descriptors"
    )
    return bool(good == ranks)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        make_host(Path(folder))
        # Ranks that find no descriptor connect anew for each call, which is measured apart.
        cases = [(250, 2 * NOFILE), (1000, 2 * NOFILE), (1000, NOFILE)]
        rounds = [[measure(Path(folder), *case) for case in cases] for _ in range(5)]
        have_all_joined = over_ssh(Path(folder), 1000)
    small, large, tight = (sorted(runs, key=lambda it: it.cpu_seconds)[2] for runs in zip(*rounds))
    met = [
        judge("CPU time for 4 times the ranks", large.cpu_seconds / small.cpu_seconds, at_most=5),
        judge("memory for 4 times the ranks", large.peak_mib / small.peak_mib, at_most=4),
        judge("CPU time under a nofile of 1024", tight.cpu_seconds / large.cpu_seconds, at_most=2),
        judge("descriptors then, as a share of it", tight.descriptors / NOFILE, at_most=0.9),
    ]
    return 0 if all(met) and have_all_joined else 1


if __name__ == "__main__":
    sys.exit(main())
