#!/usr/bin/python3
"""Times the prolog's call while a user sends false outcomes. See docs/performance.md.

Runs as root. LAB_BINARY names another binary than the one that deploy/packaging/build leaves.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import rig

NOTICES_PER_SECOND = 1000
DEVICES = 8
CODES = ("path_dead", "path_mtu", "path_lossy", "transfer_failed", "link_slow")
CALLS, ROUNDS = 100, 5
MOST_SLOWDOWN = 1.25


def send_notices(socket: Path, sent: "Synchronized[int]") -> None:
    os.setuid(rig.NOBODY)
    start, client = time.monotonic(), rig.Client(socket)
    subjects = itertools.cycle(itertools.product(range(DEVICES), CODES))
    for number, (device, code) in enumerate(subjects):
        time.sleep(max(0, start + number / NOTICES_PER_SECOND - time.monotonic()))
        port = {"device": f"mlx5_{device}", "port": 1, "is_conclusive": True, "faults": [code]}
        notice = json.dumps({"run": {"is_private": True, "ports": [port]}})
        try:
            client.post("/v1/notice", notice)
            sent.value += 1
        except (IndexError, ConnectionError):
            client = rig.Client(socket)


@contextlib.contextmanager
def flood(socket: Path, rates: list[float]) -> Iterator[None]:
    """Adds the notices per second that were answered to `rates`."""
    sent = multiprocessing.Value("i", 0)
    sender = multiprocessing.Process(target=send_notices, args=(socket, sent))
    start = time.monotonic()
    sender.start()
    try:
        yield
    finally:
        rates.append(sent.value / (time.monotonic() - start))
        sender.terminate()
        sender.join()


def prolog_seconds(socket: Path) -> Iterator[float]:
    call = ["curl", "--silent", "--fail", "--unix-socket", str(socket), "http://n/v1/check"]
    for _ in range(CALLS):
        start = time.perf_counter()
        subprocess.run(call, stdout=subprocess.DEVNULL, check=True)
        yield time.perf_counter() - start


def main() -> int:
    quiet: list[float] = []
    flooded: list[float] = []
    rates: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        sysfs = rig.make_sysfs(Path(scratch) / "sys", DEVICES)
        with rig.daemon(sysfs, env={"STATE_DIRECTORY": scratch}) as daemon:
            for _ in range(ROUNDS):
                quiet += prolog_seconds(daemon.socket)
                with flood(daemon.socket, rates):
                    flooded += prolog_seconds(daemon.socket)
            blames = daemon.report()["blames"]
    ours, reference = statistics.median(flooded), statistics.median(quiet)
    confirmed = sum(it["confirmed"] for it in blames)
    print(f"{statistics.median(rates):.0f} notices a second")
    print(f"{len(blames) - confirmed} suspicions, and {confirmed} confirmed blames")
    print(f"The prolog's call: {ours * 1000:.1f} ms against {reference * 1000:.1f} ms", end=", ")
    print(f"{ours / reference:.2f} times (at most {MOST_SLOWDOWN})")
    return 0 if ours / reference <= MOST_SLOWDOWN and not confirmed else 1


if __name__ == "__main__":
    sys.exit(main())
