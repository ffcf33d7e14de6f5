"""Asks perftest, which shares no code with the product, what passes between two nodes of the fabric."""

import itertools
import re
from dataclasses import dataclass
from typing import Literal

from .fabric import Fabric, Network
from .node import CommandError, Node

PORTS = itertools.count(18515)
# How long after the handshake a transfer of a few packets counts as hung.
HUNG_SECONDS = 3


@dataclass
class Transfer:
    fate: Literal["passed", "failed", "hung"]
    output: str

    @property
    def bytes_per_second(self) -> float:
        """The average of a bandwidth test, whose "MB" is 2^20 bytes."""
        row = re.search(r"^ *\d+ +\d+ +[\d.]+ +([\d.]+)\s+[\d.]+\s*$", self.output, re.MULTILINE)
        if self.fate != "passed" or not row:
            raise CommandError(f"perftest {self.fate}: {self.output}")
        return float(row[1]) * (1 << 20)


def serve(node: Node, command: str, port: int) -> int:
    """Returns the server's pid once it listens, or has given up."""
    started = node.out(f"""
        timeout -s KILL 120 {command} >/dev/null 2>&1 </dev/null &
        until ss -Hlt sport {port} | grep -q . || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
        echo $!
    """)
    return int(started)


def transfer(
    fabric: Fabric,
    client: str,
    server: str,
    rail: Network,
    options: str = "-s 4096 -n 5",
    *,
    patience: int = 60,
) -> Transfer:
    """ib_write_bw, at GID index 1 unless `options` say otherwise. It meets over management."""
    port = next(PORTS)
    command = f"ib_write_bw -d {rail.name} -x 1 -F -p {port} {options}"
    pid = serve(fabric[server], command, port)
    done = fabric[client].run(
        f"""
        log=$(mktemp)
        stdbuf -oL {command} {server} >$log 2>&1 </dev/null &
        until grep -q 'remote address' $log || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
        timeout {patience} tail --pid $! -s 0.1 -f /dev/null || kill -KILL $!
        status=0; wait $! || status=$?
        cat $log; rm $log; exit $status
        """,
        check=False,
    )
    fabric[server].run(f"kill -KILL -{pid} 2>/dev/null || true")
    print(f"{client} to {server} on {rail.name}: exit {done.returncode}\n{done.stdout[-300:]}")
    fates = {0: "passed", 128 + 9: "hung"}
    return Transfer(fates.get(done.returncode, "failed"), done.stdout)


def passes(fabric: Fabric, client: str, server: str, rail: Network, size: int = 4096) -> bool:
    return transfer(fabric, client, server, rail, f"-s {size} -n 5").fate == "passed"


def hangs(fabric: Fabric, client: str, server: str, rail: Network) -> bool:
    return transfer(fabric, client, server, rail, patience=HUNG_SECONDS).fate == "hung"


def bandwidth(
    fabric: Fabric, client: str, server: str, rail: Network, messages: int, qps: int = 1
) -> float:
    """In bytes a second, with perftest's own size of message. Each QP sends `messages`."""
    return transfer(fabric, client, server, rail, f"-n {messages} -q {qps}").bytes_per_second
