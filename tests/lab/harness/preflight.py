"""Starts jobs on the fabric, and reads what `preflight` says of them."""

import json
import shlex
import subprocess
from collections.abc import Sequence

from .fabric import HOSTS, Fabric
from .node import CommandError, Json

PREFLIGHT = "rdma-health preflight"
LAUNCHERS = ("srun", "mpirun")
EXIT_STATUSES = {"ok": 0, "warn": 1, "fail": 2, "unknown": 3}


def launch(
    fabric: Fabric,
    launcher: str,
    command: str,
    *,
    before: dict[str, str] | None = None,
    hosts: Sequence[str] = HOSTS,
    ranks_on_each: int = 1,
) -> subprocess.CompletedProcess[str]:
    """As alice, from a new login. `before` has a script for the ranks of some hosts."""
    cases = "".join(f"{host}) {script}\n;; " for host, script in (before or {}).items())
    rank = f"read -r host </proc/sys/kernel/hostname; case $host in {cases}esac; exec {command}"
    start = {
        "srun": f"srun --overcommit -w {','.join(hosts)} -n {len(hosts) * ranks_on_each}",
        "mpirun": f"mpirun --host {','.join(f'{host}:{ranks_on_each}' for host in hosts)}",
    }[launcher]
    return fabric.head.login(f"{start} bash -c {shlex.quote(rank)}", check=False)


def run(fabric: Fabric, launcher: str = "srun", options: str = "", **placement) -> Json:
    done = launch(fabric, launcher, f"{PREFLIGHT} --json {options}", **placement)
    print(done.stdout.split('"ranks": [')[0], done.stderr)
    try:
        result: Json = json.JSONDecoder().raw_decode(done.stdout[done.stdout.index("{") :])[0]
    except ValueError as error:
        raise CommandError(f"no result: {done.stdout}{done.stderr}") from error
    if not any(finding["code"] == "rank_missing" for finding in result["findings"]):
        assert done.returncode == EXIT_STATUSES[result["status"]]
    return result


def blamed(result: Json) -> set[tuple[str, str, str | None]]:
    """The code, hosts and device of each finding that warns or fails."""
    alarms = [it for it in result["findings"] if it["severity"] != "info"]
    return {(it["code"], it["hosts"]["list"], it["device"]) for it in alarms}


def leftovers(fabric: Fabric) -> list[str]:
    """Processes and RDMA objects of jobs, but not those of the daemon's trials."""
    script = """
        pgrep -a -u alice rdma-health || true
        for kind in pd cq qp mr ctx; do rdma resource show $kind; done |
            grep -E " pid ($(pgrep -d '|' -u alice || echo none)) " || true
    """
    return [line for lines in fabric.each(lambda it: it.out(script)) for line in lines.splitlines()]
