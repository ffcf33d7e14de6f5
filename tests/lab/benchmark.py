#!/usr/bin/python3
"""What only real devices and helpers can show, as ratios on one guest. See docs/performance.md."""

import json
import re
import statistics

from harness import guests, install
from harness.jobs import hold
from harness.machines import Lab
from harness.node import SOCKET, Node

CURL = f"curl -s -o /dev/null --unix-socket {SOCKET}"
CPU_STAT = "cat /sys/fs/cgroup/system.slice/rdma-health.service/cpu.stat"
RUNS = 100


def cycle_milliseconds(node: Node, work: str) -> float:
    """The service's CPU time for each cycle, with that of its children."""

    def sample() -> list[int]:
        text = node.out(f"{CPU_STAT}; curl -s --unix-socket {SOCKET} http://x/metrics")
        names = ("usage_usec", "rdma_health_cycles_total")
        return [int(re.findall(rf"^{name} (\d+)", text, re.MULTILINE)[0]) for name in names]

    before = sample()
    node.run(work)
    microseconds, cycles = (b - a for a, b in zip(before, sample()))
    return microseconds / cycles / 1e3


def helpers(node: Node) -> None:
    node.configure('trials = "off"\ninterval = "1s"\n')
    kept = cycle_milliseconds(node, "sleep 20")
    node.configure('trials = "off"\ninterval = "1h"\n')
    asked = cycle_milliseconds(node, f"for _ in 1 2 3 4 5; do {CURL} 'http://x/?fresh=1'; done")
    print(f"a cycle: {kept:.0f} ms of CPU; one that runs systemctl and qconf: {asked:.0f} ms")


def curl_during_trials(node: Node) -> None:
    node.configure('trials = "always"\ninterval = "1ms"\ntrial_interval = "1ms"\n')
    script = f"""for _ in $(seq {RUNS}); do for path in v1/check?launcher=slurm healthz; do
        start=$EPOCHREALTIME; {CURL} "http://x/$path"; echo $start $EPOCHREALTIME
    done; done"""
    spans = [line.split() for line in node.run("bash", stdin=script.encode()).stdout.splitlines()]
    seconds = [float(end) - float(start) for start, end in spans]
    ratio = statistics.median(seconds[::2]) / statistics.median(seconds[1::2])
    print(f"curl /v1/check over curl /healthz, during back-to-back trials: {ratio:.2f}")


def many_qps(node: Node) -> None:
    def sample() -> tuple[float, int, int]:
        seconds = []
        for _ in range(10):
            report = json.loads(node.out(f"sleep 1; curl -s --unix-socket {SOCKET} x/v1/report"))
            seconds.append(sum(source["seconds"] for source in report["sources"]))
        status = node.out("cat /proc/$(systemctl show --value -p MainPID rdma-health)/status")
        kib = int(re.findall(r"RssAnon:\s+(\d+)", status)[0])
        return statistics.median(seconds), kib, report["devices"][0]["in_use"]["qp"]

    samples = []
    for qps in (1, 25_000):
        node.restore()
        for _ in range(4):
            hold(node, f"--pin 4096 --qps {qps}")
        node.configure('interval = "1s"\n')
        node.run("sleep 45")  # The first listing of their owners shares the guest's one core.
        samples.append(sample())
    for seconds, kib, qps in samples:
        print(f"{qps} QPs in four processes: a cycle takes {seconds * 1e3:.0f} ms, in {kib} KiB")


def main() -> None:
    with guests.locked():
        lab = Lab.running()
        if not lab:
            raise SystemExit("the lab is not up: tests/lab/run up")
        install.install(lab)
        for measure in (helpers, curl_during_trials, many_qps):
            try:
                measure(lab.node)
            finally:
                lab.node.restore()


if __name__ == "__main__":
    main()
