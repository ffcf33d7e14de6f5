#!/usr/bin/python3
"""`preflight` beside perftest on the fabric, in interleaved runs. See docs/performance.md."""

import contextlib
import io
import itertools
import sys
import time
from collections.abc import Callable
from statistics import median

from harness import faults, guests, install, perftest, preflight
from harness.fabric import HOSTS, RAILS, Fabric

PAIR = ["n002", "n003"]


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
        return perftest.bandwidth(fabric, *PAIR, RAILS[0], 500) * 8 / 1e9

    own, reference = interleaved(7, ours, theirs)
    print(f"bandwidth: {own:.3f} Gb/s, ib_write_bw {reference:.3f}: {own / reference:.2f} (>= 0.9)")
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


def main() -> int:
    with guests.locked():
        fabric = Fabric.running() or sys.exit("the lab is not up: tests/lab/run --fabric up")
        install.install(fabric)
        met = [measure(fabric) for measure in (bandwidth, all_pairs, dead_path)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
