#!/usr/bin/python3
"""Measures the daemon beside node_exporter and process-exporter. See docs/performance.md.

Runs as root, in a pid namespace of its own, so that all three see the same known processes.
LAB_BINARY names another binary than the one that deploy/packaging/build leaves.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import rig
from rig import Client, Server

PROCESSES, MANY_PROCESSES = 2_000, 20_000
DEVICES, MANY_DEVICES = 9, 128
SCRAPES, CLIENTS = 400, 4
CURL_RUNS = 200


@dataclass
class Row:
    measure: str
    ours: float
    reference: float
    unit: str
    at_most: float
    """The target for ours / reference."""

    @property
    def missed(self) -> bool:
        return self.ours / self.reference > self.at_most

    def __str__(self) -> str:
        target = f"<= {fraction(self.at_most)}"
        return (
            f"{self.measure:<58}{self.ours:9.3f}{self.reference:10.3f} {self.unit:<4}"
            f"{fraction(self.ours / self.reference):>7}  {target:<10}{'MISSED' * self.missed}"
        ).rstrip()


def fraction(ratio: float) -> str:
    return f"1/{1 / ratio:.1f}" if 0 < ratio < 0.5 else f"{ratio:.2f}"


def scrape_seconds(server: Server, count: int, must_hold: bytes) -> list[float]:
    """A fast answer counts only if it is the whole answer."""
    seconds = []
    with Client(server.port) as client:
        for _ in range(count):
            start = time.perf_counter()
            status, body = client.get("/metrics")
            seconds.append(time.perf_counter() - start)
            if status != 200 or must_hold not in body:
                raise RuntimeError(f"{must_hold!r} is missing from {status}: {body[:2000]!r}")
    return seconds


def scrape_cpu(server: Server, count: int, must_hold: bytes) -> float:
    scrape_seconds(server, 1, must_hold)
    before = server.cpu_seconds()
    scrape_seconds(server, count, must_hold)
    return (server.cpu_seconds() - before) / count


def cycle_cpu(sysfs: Path, interval: float, cycles: int = 10) -> float:
    """Cycles keep their cadence, so a whole number of intervals holds that many of them."""
    with rig.daemon(sysfs, f'interval = "{int(interval * 1000)}ms"') as ours:
        time.sleep(interval)
        before = ours.cpu_seconds()
        time.sleep(interval * cycles)
        spent = (ours.cpu_seconds() - before) / cycles
        report = ours.report()
    found = {launcher["name"] for launcher in report["launchers"] if launcher["daemons"]}
    if not {"ssh", "slurm"} <= found or spent > interval / 3:
        raise RuntimeError(f"the cycle found {found} and took {spent} s of each {interval} s")
    return spent


def process_exporter_cpu(scratch: Path, selector: str) -> float:
    rig.write(scratch, {"names.yml": f"process_names: [{{name: '{{{{.Comm}}}}', {selector}}}]"})
    command: list[str | Path] = [
        "prometheus-process-exporter",
        "-config.path",
        scratch / "names.yml",
    ]
    with rig.started(command, scratch, {}) as exporter:
        return scrape_cpu(exporter, 10, b'groupname="slurmd"')


def curl_seconds(ours: Server, path: str) -> float:
    command = ["curl", "-q", "-s", "--noproxy", "*", "--unix-socket", str(ours.socket)]
    start = time.perf_counter()
    subprocess.run([*command, f"http://localhost{path}"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def wake_ups(sysfs: Path, scratch: Path) -> Row:
    """A thread that wakes goes back to sleep, which the kernel counts."""
    with (
        rig.systemd(scratch, watchdog_seconds=2) as (systemd, env),
        rig.daemon(sysfs, 'interval = "1h"', env=env) as ours,
    ):

        def sleeps() -> int:
            return sum(ours.status("voluntary_ctxt_switches", thread) for thread in ours.threads())

        # Counts from halfway between two pings.
        time.sleep(2)
        rig.watchdog_pings(systemd)
        rig.wait_for(lambda: rig.watchdog_pings(systemd), "the watchdog")
        time.sleep(0.5)
        before = sleeps()
        time.sleep(8)
        woke, pings = sleeps() - before, rig.watchdog_pings(systemd)
    return Row("wake-ups between cycles / watchdog pings", woke, pings, "", 1)


def measure(scratch: Path, sysfs: Path, stack: contextlib.ExitStack) -> Iterator[Row]:
    last_device = max(path.name for path in (sysfs / "class/infiniband").iterdir())
    whole = f'device="{last_device}"'.encode()
    os.environ.update(rig.slurm_conf(scratch))
    for name in ("sshd", "slurmd"):
        stack.enter_context(rig.crowd(1, name))
    stack.enter_context(rig.crowd(PROCESSES - 2, "rank", user=rig.NOBODY))

    node_exporter: list[str | Path] = ["prometheus-node-exporter", f"--path.sysfs={sysfs}"]
    node_exporter += ["--collector.disable-defaults", "--collector.infiniband"]
    node_exporter += ["--web.disable-exporter-metrics"]
    with rig.started(node_exporter, scratch, {}) as theirs, rig.daemon(sysfs) as ours:
        both = (ours, theirs)
        rounds = [[scrape_seconds(one, SCRAPES // 10, whole) for one in both] for _ in range(10)]
        own, other = (statistics.median(s for r in rounds for s in r[i]) * 1e3 for i in (0, 1))
        yield Row("/metrics, median / node_exporter", own, other, "ms", 1 / 40)

        paths = ("/v1/check?launcher=slurm", "/healthz")
        runs = [[curl_seconds(ours, path) for path in paths] for _ in range(CURL_RUNS)]
        own, other = (statistics.median(column) * 1e3 for column in zip(*runs))
        yield Row("curl /v1/check / curl /healthz", own, other, "ms", 1.1)

        for one in both:
            with ThreadPoolExecutor(CLIENTS) as pool:
                load = [
                    pool.submit(scrape_seconds, one, SCRAPES // 4, whole) for _ in range(CLIENTS)
                ]
            for client in load:
                client.result()
        for path in ("/", "/v1/report", "/v1/schema", "/v1/report?fresh=1"):
            ours.local(path)
        own, other = (one.status("VmRSS") / 1024 for one in both)
        yield Row("resident memory after load / node_exporter", own, other, "MiB", 2 / 3)
        # The rest is code, which the kernel can drop and read again.
        own, other = (one.status("RssAnon") / 1024 for one in both)
        yield Row("  of which private: heap, stacks and data", own, other, "MiB", 1 / 3)
        node_cpu = scrape_cpu(theirs, 50, whole) * 1e3

    cycle = cycle_cpu(sysfs, 1) * 1e3
    peers = node_cpu + process_exporter_cpu(scratch, "cmdline: ['.+']") * 1e3
    yield Row("CPU of a cycle / a scrape of both peers", cycle, peers, "ms", 1 / 10)
    peers = node_cpu + process_exporter_cpu(scratch, "comm: [sshd, slurmd]") * 1e3
    yield Row("  with process-exporter watching only the launchers", cycle, peers, "ms", 1 / 10)

    devices = len(list((sysfs / "class/infiniband").iterdir()))
    many = cycle_cpu(rig.make_sysfs(scratch / "many", MANY_DEVICES), 1) * 1e3
    measured = f"CPU of a cycle, {MANY_DEVICES} devices / {devices}"
    yield Row(measured, many, cycle, "ms", MANY_DEVICES / devices)
    with rig.crowd(MANY_PROCESSES - PROCESSES, "rank", user=rig.NOBODY):
        many = cycle_cpu(sysfs, 1) * 1e3
    measured = f"CPU of a cycle, {MANY_PROCESSES} processes / {PROCESSES}"
    yield Row(measured, many, cycle, "ms", 2)
    yield wake_ups(sysfs, scratch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sysfs", type=Path, help="a saved tree, in place of the made-up one")
    parser.add_argument("--strict", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    if os.getpid() != 1:
        namespace = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        return subprocess.call([*namespace, sys.executable, *sys.argv])

    print(f"{'':<58}{'ours':>9}{'reference':>10}{'ratio':>12}  target")
    missed = False
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        sysfs = options.sysfs or rig.make_sysfs(Path(scratch, "sys"), DEVICES)
        for row in measure(Path(scratch), sysfs, stack):
            print(row, flush=True)
            missed |= row.missed
    return int(missed and options.strict)


if __name__ == "__main__":
    sys.exit(main())
