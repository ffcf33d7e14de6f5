"""One guest: running commands in it, changing it, and asking its service."""

import json
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from .paths import LAB, STATE

Json = dict[str, Any]
T = TypeVar("T")

SOCKET = "/run/rdma-health/http.sock"
CONFIG = "/etc/rdma-health/config.toml"
SSH = [
    *("ssh", "-F", "none", "-i", str(STATE / "key")),
    *("-o", "BatchMode=yes", "-o", "LogLevel=ERROR", "-o", "IdentitiesOnly=yes"),
    *("-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"),
    *("-o", "KexAlgorithms=curve25519-sha256", "-o", "ConnectTimeout=30"),
]


class CommandError(Exception):
    """A command in a guest exited with a failure."""


def wait_for(condition: Callable[[], T], what: str, seconds: float = 60, pause: float = 0.5) -> T:
    """Asks after each `pause` until the answer is true, and returns it."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return answer


@dataclass
class Node:
    name: str
    control_port: int
    ssh_port: int
    http_port: int
    """The loopback port of the host that leads to the guest's 10791."""

    def ports(self) -> tuple[int, ...]:
        return self.control_port, self.ssh_port, self.http_port

    def control(self) -> list[str]:
        """The command line of a root shell that depends on neither sshd nor PAM."""
        return [
            *SSH,
            *("-o", "ControlMaster=auto", "-o", "ControlPersist=yes"),
            *("-o", f"ControlPath={STATE}/{self.name}.ssh"),
            *("-p", str(self.control_port), "root@127.0.0.1"),
        ]

    def run(
        self, script: str, *, stdin: bytes = b"", check: bool = True, timeout: float = 180
    ) -> subprocess.CompletedProcess[str]:
        """Runs a script as root, under `set -e`."""
        script = f"export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin; set -e\n{script}"
        return self._finish([*self.control(), script], stdin, check, timeout)

    def out(self, script: str) -> str:
        return self.run(script).stdout.strip()

    def login(
        self,
        script: str,
        *,
        user: str = "alice",
        stdin: bytes = b"",
        check: bool = True,
        timeout: float = 180,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a script in a new login through the real sshd and its PAM stack."""
        argv = [*SSH, "-p", str(self.ssh_port), f"{user}@127.0.0.1", script]
        return self._finish(argv, stdin, check, timeout)

    def _finish(
        self, argv: list[str], stdin: bytes, check: bool, timeout: float
    ) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout, check=False)
        out, err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
        if check and done.returncode:
            raise CommandError(f"{self.name}: exit {done.returncode}: {argv[-1]}\n{out}{err}")
        return subprocess.CompletedProcess(argv[-1], done.returncode, out, err)

    def change(self, script: str, *, undo: str) -> str:
        """Runs a script whose effect lies outside /etc; `undo` runs when the case ends."""
        # Kept in the guest, so that the next run cleans up after one that was killed.
        note = f"printf %s {shlex.quote(undo)} >/var/lib/lab/undo/{time.time_ns()}"
        return self.out(f"{note}\n{script}")

    def write(self, path: str, content: str | bytes | Path, *, mode: int = 0o644) -> None:
        """Writes a file for the length of the case. Outside /etc, it must be a new one."""
        if isinstance(content, Path):
            content = content.read_bytes()
        elif isinstance(content, str):
            content = content.encode()
        quoted = shlex.quote(path)
        if not path.startswith("/etc/"):
            self.change(":", undo=f"rm -f {quoted}")
        self.run(f"install -D -m {mode:o} /dev/stdin {quoted}", stdin=content)

    def drop_in(self, unit: str, *lines: str, restart: bool = True) -> None:
        """Replaces a service's override.conf for the length of the case."""
        path = f"/etc/systemd/system/{unit}.service.d/override.conf"
        self.run(
            f"install -D -m 644 /dev/stdin {path}; systemctl daemon-reload\n"
            + (f"systemctl restart {unit}" if restart else ""),
            stdin="\n".join(["[Service]", *lines, ""]).encode(),
        )

    def configure(self, toml: str) -> None:
        """Restarts the service with this configuration, for the length of the case."""
        self.run(f"cat >{CONFIG}; systemctl restart rdma-health", stdin=toml.encode())

    def get(self, path: str, *, accept: str = "*/*") -> tuple[int, str]:
        """Asks the service as root on its socket. Returns the HTTP status and the body."""
        answer = self.run(
            f"curl -sS -m 120 -w '%{{http_code}}' -H {shlex.quote('Accept: ' + accept)} "
            f"--unix-socket {SOCKET} {shlex.quote('http://localhost' + path)}"
        ).stdout
        return int(answer[-3:]), answer[:-3]

    def report(self, *, fresh: bool = True, **query: str | int | None) -> Json:
        """The service's report, by default from a new cycle with trials."""
        asked = {key: value for key, value in query.items() if value is not None}
        if fresh:
            asked["fresh"] = 1
        status, body = self.get(f"/v1/report?{urlencode(asked)}")
        if status != 200:
            raise CommandError(f"{self.name}: /v1/report gave {status}: {body}")
        report: Json = json.loads(body)
        return report

    def main_pid(self, unit: str = "rdma-health") -> int:
        return int(self.out(f"systemctl show --value --property MainPID {unit}"))

    def cycles(self) -> int:
        """How many cycles the service has finished."""
        metrics = self.get("/metrics")[1]
        return int(re.findall(r"^rdma_health_cycles_total (\d+)", metrics, re.MULTILINE)[0])

    def wait_for_cycles(self, count: int) -> None:
        last = self.cycles() + count
        wait_for(lambda: self.cycles() >= last, f"{count} more cycles", seconds=60 + 10 * count)

    def journal(self, selection: str) -> Callable[[], str]:
        """Gives a function that tells what has been logged from now on, as journalctl selects it."""
        now = self.out("date +%s.%6N")
        return lambda: self.out(f"journalctl -q -o cat {selection} --since=@{now}")

    def restore(self, *, check: bool = True) -> None:
        """Undoes everything since the baseline."""
        self.run((LAB / "guest/restore").read_text(), check=check)
