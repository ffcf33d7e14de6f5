#!/usr/bin/python3
"""Writes examples/c3 anew, from a lab that is up: a head whose logins get 64 KiB."""

import json

from harness import guests, install
from harness.machines import Lab
from harness.paths import CHECKOUT
from test_explain import UCX


def main() -> None:
    folder = CHECKOUT / "examples/c3"
    with guests.locked():
        lab = Lab.running()
        if not lab:
            raise SystemExit("the lab is not up: tests/lab/run up")
        install.install(lab)
        lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 64\n")
        job = lab.head.login(f"srun --immediate=60 --label {UCX} 2>&1", check=False)
        (folder / "job.log").write_text(job.stdout)
        for node in (lab.head, lab.node):
            (folder / f"{node.name}.json").write_text(json.dumps(node.report(), indent=1) + "\n")
        lab.each(lambda node: node.restore())


if __name__ == "__main__":
    main()
