"""The recipes of docs/preflight.md, as they are written there."""

import re
import subprocess

from harness import faults
from harness.fabric import RAILS
from harness.paths import CHECKOUT

METRICS = "/var/lib/prometheus/node-exporter"


def recipe(heading):
    section = (CHECKOUT / "docs/preflight.md").read_text().split(f"### {heading}\n")[1]
    return re.search(r"```\w*\n(.*?)```", section, re.DOTALL)[1]


def at_home(node, *names):
    node.change(":", undo=f"cd /home/alice; rm -f {' '.join(names)}")


def test_guard_a_training_job(fabric):
    fabric.each(lambda it: it.write("/home/alice/train", "#!/bin/sh\necho trained", mode=0o755))
    at_home(fabric.head, "job.log", "bad-hosts")

    def submit():
        script = recipe("Guard a training job").encode()
        done = fabric.head.login("sbatch --wait -o job.log", stdin=script, check=False)
        log, bad = (fabric.head.out(f"cat /home/alice/{it}") for it in ("job.log", "bad-hosts"))
        return done.returncode, log.count("trained"), bad

    assert submit() == (0, 4, "")
    faults.drop_jumbo_frames(fabric, "n003", RAILS[0])
    assert submit() == (2, 0, "n003")


def test_accept_new_nodes(fabric):
    at_home(fabric.head, "accept.html")
    done = fabric.head.login(recipe("Accept new nodes").replace("360", "0.01"), check=False)
    assert re.match(r"4 ranks, 2 rails, 12 links in .*: OK\n", done.stdout), done.stdout
    page = fabric.head.out("cat /home/alice/accept.html")
    assert all(rail.name in page for rail in RAILS)


def test_test_the_fabric_every_night(fabric):
    fabric.head.change(f"install -d -o alice {METRICS}", undo=f"rm -r {METRICS}")
    faults.cut(fabric, RAILS[1], ["n002"], faults.others("n002"))
    entry = recipe("Test the fabric every night").splitlines()[-1]
    fabric.head.login(entry.split(maxsplit=5)[5], check=False)
    metrics = fabric.head.out(f"cat {METRICS}/preflight.prom") + "\n"
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    (found,) = re.findall(r'^rdma_health_preflight_finding\{.*"fail".*', metrics, re.MULTILINE)
    assert all(label in found for label in ('"path_dead"', '"n002"', '"rxe1"'))
