#!/usr/bin/python3
"""`preflight` beside perftest on the fabric, in interleaved runs. See docs/performance.md."""

import argparse
import contextlib
import io
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import faults, guests, install, perftest, preflight
from harness.fabric import HOSTS, RAILS, Fabric

PAIR = ["n002", "n003"]
# As many as `preflight` measures with: MEASURED_FLOWS in probes/src/verbs/traffic/speed.rs.
QPS = 8
EARLIER = "/usr/local/bin/rdma-health-earlier"


def interleaved(times: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each."""
    with contextlib.redirect_stdout(io.StringIO()):
        rows = [[measure() for measure in measures] for _ in range(times)]
    return [median(column) for column in zip(*rows)]


def seconds_of(work: Callable[[], bool]) -> float:
    start = time.monotonic()
    if not work():
        sys.exit("a run did not end as it should")
    return time.monotonic() - start


def bandwidth(fabric: Fabric) -> bool:
    def ours() -> float:
        links = preflight.run(fabric, options="--bandwidth", hosts=PAIR)["links"]
        return next(link["gbps"] for link in links if link["rail"] == RAILS[0].name)

    def theirs() -> float:
        return perftest.bandwidth(fabric, *PAIR, RAILS[0], 512 // QPS, QPS) * 8 / 1e9

    own, reference = interleaved(7, ours, theirs)
    print(f"bandwidth: {own:.3f} Gb/s, ib_write_bw -q {QPS} {reference:.3f}", end=": ")
    print(f"{own / reference:.2f} (>= 0.9)")
    return own >= 0.9 * reference


def all_pairs(fabric: Fabric) -> bool:
    """Both with their launch. perftest sends only five messages on each link."""

    def ours() -> bool:
        return preflight.run(fabric, options="--pairs all")["status"] == "ok"

    def theirs() -> bool:
        links = itertools.product(itertools.combinations(HOSTS, 2), RAILS)
        return all(perftest.passes(fabric, *pair, rail) for pair, rail in links)

    own, reference = interleaved(3, lambda: seconds_of(ours), lambda: seconds_of(theirs))
    print(f"all pairs: {own:.1f} s, perftest {reference:.1f}: {own / reference:.2f} (<= 0.2)")
    return own <= reference / 5


def dead_path(fabric: Fabric) -> bool:
    def run(status: str) -> float:
        return seconds_of(lambda: preflight.run(fabric)["status"] == status)

    def with_fault() -> float:
        faults.cut(fabric, RAILS[0], ["n002"], faults.others("n002"))
        try:
            return run("fail")
        finally:
            fabric.each(lambda node: node.restore())

    healthy, dead = interleaved(5, lambda: run("ok"), with_fault)
    print(f"a dead port: {dead:.1f} s, healthy {healthy:.1f}: {dead - healthy:.1f} more (<= 5)")
    return dead - healthy <= 5


def default_run(fabric: Fabric, earlier: Path) -> bool:
    """A healthy run beside that of an earlier build, with its launch and by its own clock."""

    def times(program: str) -> tuple[float, float]:
        start = time.monotonic()
        done = preflight.launch(fabric, "srun", f"{program} preflight --json")
        if done.returncode != 0:
            sys.exit(f"a run of {program} was not ok: {done.stdout}{done.stderr}")
        return time.monotonic() - start, json.loads(done.stdout)["seconds"]

    # The installed build is stripped too, and a smaller file loads faster.
    with tempfile.NamedTemporaryFile() as stripped:
        subprocess.run(["strip", "-o", stripped.name, earlier], check=True)
        program = Path(stripped.name).read_bytes()
    try:
        fabric.each(lambda node: node.write(EARLIER, program, mode=0o755))
        rows = [(*times("rdma-health"), *times(EARLIER)) for _ in range(10)]
    finally:
        fabric.each(lambda node: node.restore())
    # The first pair of runs only fills the caches.
    medians = [median(column) for column in zip(*rows[1:])]
    pairs = list(zip(("with its launch", "by its own clock"), medians[:2], medians[2:]))
    for name, own, reference in pairs:
        print(f"a default run, {name}: {own:.2f} s, earlier {reference:.2f}", end=": ")
        print(f"{own / reference:.2f} (<= 2)")
    return all(own <= 2 * reference for _, own, reference in pairs)


def main() -> int:
    measures: dict[str, Callable[[Fabric], bool]] = {
        "bandwidth": bandwidth,
        "all_pairs": all_pairs,
        "dead_path": dead_path,
        "default_run": lambda fabric: default_run(fabric, arguments.earlier),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASURE", help=", ".join(measures))
    parser.add_argument("--earlier", type=Path, metavar="BINARY", help="for default_run")
    arguments = parser.parse_args()
    names = arguments.names or [it for it in measures if arguments.earlier or it != "default_run"]
    if unknown := set(names) - set(measures):
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    if "default_run" in names and not (arguments.earlier and arguments.earlier.is_file()):
        parser.error("default_run needs --earlier, with a binary of the same build profile")
    with guests.locked():
        fabric = Fabric.running() or sys.exit("the lab is not up: tests/lab/run --fabric up")
        install.install(fabric)
        met = [measures[name](fabric) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
