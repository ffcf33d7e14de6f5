"""Runs the shipped playbook, from the host."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .node import SSH, Json, Node
from .paths import CHECKOUT

ANSIBLE = CHECKOUT / "deploy/ansible"
ROLE = ANSIBLE / "roles/rdma_health"
ENVIRONMENT = {"ANSIBLE_PIPELINING": "1", "ANSIBLE_TIMEOUT": "300", "LC_ALL": "C.UTF-8"}


@dataclass
class Run:
    output: str
    changed: set[str]
    """The hosts on which a task changed something."""


def through_sshd(node: Node) -> Json:
    """A guest's line of the inventory."""
    return {
        "ansible_host": "127.0.0.1",
        "ansible_port": node.ssh_port,
        "ansible_user": "root",
        "ansible_ssh_common_args": shlex.join(SSH[1:]),
        "ansible_python_interpreter": "/usr/bin/python3",
    }


def play(
    folder: Path, hosts: dict[str, Json], variables: Json, *options: str, failing: str = ""
) -> Run:
    """`failing` names the hosts that must fail. No other may."""
    inventory = folder / "inventory.json"
    inventory.write_text(json.dumps({"all": {"hosts": hosts, "vars": variables}}))
    done = subprocess.run(
        ["ansible-playbook", "--inventory", inventory, *options, ANSIBLE / "rdma-health.yml"],
        env=os.environ | ENVIRONMENT | {"ANSIBLE_HOME": str(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
        check=False,
    )
    print(done.stdout)
    recap = re.findall(
        r"(?m)^(\S+) +: ok=.* changed=(\d+) +unreachable=0 +failed=(\d+)", done.stdout
    )
    changed, failed = ({row[0] for row in recap if row[column] != "0"} for column in (1, 2))
    assert recap and failed == set(failing.split()) and bool(done.returncode) == bool(failing)
    return Run(done.stdout, changed)
