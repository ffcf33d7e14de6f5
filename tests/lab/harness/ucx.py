"""Runs the release's own UCX as a job between the head and the compute node, and `preflight` too."""

import json
import shlex

from .machines import Lab
from .node import Json, Node

AS_ALICE = "setpriv --reuid alice --regid alice --init-groups --reset-env"
PORT = 13337
# With UCX's own count of 7, soft-RoCE tries for ever. Loading fewer modules saves seconds.
# UCX's check of a datagram's destination GID rejects all that soft-RoCE receives over IPv4.
DEFAULTS = (
    "UCX_RC_RETRY_COUNT=6 UCX_RC_TIMEOUT=300ms UCX_MODULES=ib UCX_LOG_LEVEL=info "
    "UCX_UD_VERBS_ETH_DGID_CHECK=n"
)
# Debian's ucx_perftest starts MPI unless its input is a terminal.
PERFTEST = f"ucx_perftest -t tag_bw -s 65536 -n 4 -w 1 -p {PORT} </dev/ptmx"
PATIENCE = 15
STOP_SERVER = """
    if [ -e /run/ucx.pid ] && kill $(cat /run/ucx.pid) 2>/dev/null; then sleep 0.3; fi
    rm -f /run/ucx.pid /run/ucx.log
"""

Settings = str | dict[str, str]
"""Variables for both ranks, or for each by its host's name."""


def _as_job(node: Node, settings: Settings, command: str) -> str:
    own = settings if isinstance(settings, str) else settings[node.name]
    script = shlex.quote(f"cd; exec env {own} {command}")
    return f"ulimit -l unlimited; exec {AS_ALICE} bash -c {script} 2>&1"


def passes(lab: Lab, settings: Settings) -> bool:
    """Whether tagged messages arrive, and over RDMA. UCX may fall back to TCP without a word."""
    job = f"{DEFAULTS} timeout -k 1 {PATIENCE} {PERFTEST}"
    lab.head.change(
        f"""({_as_job(lab.head, settings, job)}) >/run/ucx.log </dev/null & echo $! >/run/ucx.pid
        for _ in $(seq 100); do
            ss -Hlt sport {PORT} | grep -q . && break; kill -0 $! || break; sleep 0.1
        done""",
        undo=STOP_SERVER,
    )
    client = lab.node.run(_as_job(lab.node, settings, f"{job} head"), check=False)
    server = lab.head.out(f"cat /run/ucx.log; {STOP_SERVER}")
    print("UCX's server:", server[-600:], "UCX's client:", client.stdout[-900:], sep="\n")
    return client.returncode == 0 and "Final:" in client.stdout and "rc_verbs/" in client.stdout


def preflight(lab: Lab, settings: Settings) -> Json:
    def rank(node: Node) -> str:
        place = f"--rank {lab.nodes.index(node)} --ranks 2 --rendezvous head"
        command = f"rdma-health preflight --json {place}"
        return node.run(_as_job(node, settings, command), check=False).stdout

    printed = lab.each(rank)[0]
    print(printed.split('"ranks": [\n')[0])
    return json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
