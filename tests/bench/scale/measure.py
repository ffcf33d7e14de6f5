"""Runs a command under GNU time, and judges figures against their targets."""

import os
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
BINARY = os.environ.get("LAB_BINARY", str(CHECKOUT / "target/release/rdma-health"))


@dataclass
class Run:
    seconds: float
    peak_mib: float
    output: bytes
    cpu_seconds: float


def childrens_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command: list[str]) -> Run:
    # A child of this process would start with this process's peak memory as its own.
    with tempfile.NamedTemporaryFile("r") as usage:
        start, cpu = time.perf_counter(), childrens_cpu_seconds()
        timed = ["/usr/bin/time", "--quiet", "--format=%M", f"--output={usage.name}", *command]
        done = subprocess.run(timed, stdout=subprocess.PIPE, check=False)
        seconds, cpu = time.perf_counter() - start, childrens_cpu_seconds() - cpu
        return Run(seconds, int(usage.read()) / 1024, done.stdout, cpu)


def median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def judge(what: str, figure: float, *, at_least: float = 0, at_most: float = float("inf")) -> bool:
    met = at_least <= figure <= at_most
    target = f">= {at_least:g}" if at_least else f"<= {at_most:g}"
    print(f"{what:<62}{figure:7.2f}  {target:<8}{'' if met else 'MISSED'}".rstrip())
    return met
