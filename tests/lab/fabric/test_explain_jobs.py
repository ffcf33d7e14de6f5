"""`explain`, given only the log of a real job, names the fault that was planted or suspects it first.

If EXPLAIN_LOGS names a directory, each log is saved there, with a README that lists the faults.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import faults
from harness.fabric import Fabric
from harness.launched_jobs import FIRST, RAIL, SECOND, TOOLS
from harness.nccl import PAIR
from harness.node import wait_for

pytestmark = pytest.mark.wide

TRIGGER = "/run/midway"
# NCCL's ranks hear of each other's end on their standard input.
OUTLIVE = "export JOB_MIDWAY='cat >/dev/null'"


def on_hosts(hosts, script, undo=":"):
    return lambda fabric: fabric.each(lambda it: it.name in hosts and it.change(script, undo=undo))


def confine_slurms_jobs(fabric):
    settings = """
        sed -i 's,proctrack/linuxproc,proctrack/cgroup,; s,task/none,task/cgroup,
            s/=CR_CPU$/=CR_CPU_Memory/; s/CPUs=4/& RealMemory=1500/' /etc/slurm/slurm.conf
        printf '%s=yes\\n' ConstrainRAMSpace ConstrainSwapSpace >/etc/slurm/cgroup.conf
    """
    fabric.each(lambda node: node.run(settings))
    fabric.head.run("systemctl restart slurmctld")
    fabric.each(lambda node: node.run("systemctl restart slurmd"))
    wait_for(lambda: fabric.head.out("sinfo -h -o %t") == "idle", "each slurmd to register")


def limit_alices_memory(fabric):
    limit = "systemctl set-property --runtime user-1000.slice MemoryMax"
    fabric[SECOND].change(f"{limit}=200M", undo=f"{limit}=infinity")


def take_port_down_midway(fabric):
    faults.change_port(fabric[SECOND], RAIL, ":")
    fabric[SECOND].change(
        f"""mkfifo -m 666 {TRIGGER}
        (cat {TRIGGER}; ip link set {RAIL.netdev} down) </dev/null >/dev/null 2>&1 &""",
        undo=f": <>{TRIGGER}; sleep 1; rm {TRIGGER}",
    )


def filter_roce(fabric):
    faults.cut(fabric, RAIL, [FIRST], [SECOND])


def isolate_port(fabric):
    faults.drop_all_frames(fabric[SECOND], RAIL)
    on_hosts(PAIR, f"ip neighbour flush dev {RAIL.netdev}")(fabric)


def change_port(script):
    return lambda fabric: faults.change_port(fabric[SECOND], RAIL, script)


@dataclass
class Fault:
    cause: str
    planted: str
    tools: str
    """The names of the tools that meet it, with blanks between them."""
    script: str | dict[str, str] = ":"
    """What each rank runs first, or those of some hosts."""
    prepare: Callable[[Fabric], object] = lambda _: None
    options: str = ""
    """For the launcher."""


# Some pairs are left out, since their logs show nothing of the fault. UCX says of a wrong GID index
# just what it says of a device that it may not open, and says nothing of a port that goes down.
# Behind a filter, rping hangs without a word.
FAULTS = {
    "oom": Fault(
        "application",
        f"the rank on {SECOND} leaks memory until Slurm's cgroup has it killed",
        "nccl nccl227_warn",
        {FIRST: OUTLIVE, SECOND: "export JOB_MIDWAY=leak"},
        confine_slurms_jobs,
        "--mem=150M",
    ),
    "oom_kill": Fault(
        "application",
        f"the rank on {SECOND} leaks memory until the kernel kills it at its user's limit",
        "ompi",
        {SECOND: "export JOB_MIDWAY=leak"},
        limit_alices_memory,
    ),
    "crash": Fault(
        "application",
        f"the rank on {SECOND} writes through a null pointer, and its peer then sends to it",
        "nccl_warn nccl227",
        {FIRST: OUTLIVE, SECOND: "export JOB_MIDWAY=crash"},
    ),
    "segfault": Fault(
        "application",
        f"the rank on {SECOND} writes through a null pointer",
        "ompi ompi_tcp",
        {SECOND: "export JOB_MIDWAY=crash"},
    ),
    "shm_full": Fault(
        "shared_memory",
        f"/dev/shm is full on {SECOND}",
        "ucx ompi",
        prepare=on_hosts(
            [SECOND],
            "mount -o remount,size=4M /dev/shm; cat /dev/zero >/dev/shm/full 2>&- || true",
            "rm /dev/shm/full; mount -o remount,size=50% /dev/shm",
        ),
    ),
    "socket_missing": Fault(
        "socket",
        "the interface that is named for sockets does not exist",
        "nccl nccl227_warn ompi_tcp",
        "export NCCL_SOCKET_IFNAME=bond0 OMPI_MCA_btl_tcp_if_include=bond0",
    ),
    "socket_unreachable": Fault(
        "socket",
        "sockets use eth0, which has the same address on each host and reaches no peer",
        "nccl nccl227_warn",
        "export NCCL_SOCKET_IFNAME=eth0",
    ),
    "socket_no_route": Fault(
        "socket",
        f"sockets use {RAIL.netdev}, over which {SECOND} has no route to its peer",
        "nccl227 ompi_tcp",
        f"export NCCL_SOCKET_IFNAME={RAIL.netdev} OMPI_MCA_btl_tcp_if_include={RAIL.netdev}",
        change_port(f"ip route delete 10.{RAIL.number}.0.0/24"),
    ),
    "no_rdma_ucm": Fault(
        "provider",
        f"the module rdma_ucm is not loaded on {SECOND}",
        "rping",
        prepare=on_hosts(
            [SECOND],
            "echo 'blacklist rdma_ucm' >/etc/modprobe.d/ucm.conf; rmmod rdma_ucm",
            "modprobe rdma_ucm",
        ),
    ),
    "no_provider": Fault(
        "provider",
        "the providers of libibverbs are not installed",
        "nccl ucx rping",
        prepare=on_hosts(PAIR, "rm -r /etc/libibverbs.d"),
    ),
    "no_access": Fault(
        "access",
        "only root may open /dev/infiniband/uverbs*",
        "nccl227 ucx",
        prepare=on_hosts(
            PAIR, "chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*"
        ),
    ),
    "memlock": Fault(
        "memlock",
        f"the memlock limit is 64 KiB on {SECOND}",
        "nccl nccl227_warn ompi rping",
        {FIRST: "size=60000", SECOND: "size=60000; ulimit -l 64"},
    ),
    "gid_index": Fault(
        "gid",
        "the GID index is that of an empty entry",
        "nccl nccl227_warn",
        "export NCCL_IB_GID_INDEX=7 UCX_IB_GID_INDEX=7",
    ),
    "wrong_device": Fault(
        "device_selection",
        "the job selects mlx5_0, which does not exist; NCCL falls back to TCP",
        "nccl nccl227 ucx ompi",
        "export NCCL_IB_HCA=mlx5_0 UCX_NET_DEVICES=mlx5_0:1",
    ),
    "roce_filtered": Fault(
        "network",
        "a filter drops UDP port 4791 between the hosts",
        "nccl nccl227_warn ompi",
        prepare=filter_roce,
    ),
    "wrong_vlan": Fault(
        "network",
        f"no frame reaches {SECOND}'s port, not even one of ARP",
        "nccl nccl227_warn rping",
        prepare=isolate_port,
    ),
    "no_route": Fault(
        "network",
        f"{SECOND}'s port has an address in another subnet, and no route to its peer",
        "rping",
        prepare=change_port(
            f"ip -4 address flush dev {RAIL.netdev}; ip address add 10.7.0.2/24 dev {RAIL.netdev}"
        ),
    ),
    "port_down": Fault(
        "link",
        f"{SECOND}'s port goes down while the job runs",
        "nccl nccl227_warn",
        {
            FIRST: "export JOB_MIDWAY='sleep 3'",
            SECOND: f"export JOB_MIDWAY=': >{TRIGGER}; sleep 3'",
        },
        take_port_down_midway,
    ),
    "mtu": Fault(
        "mtu",
        f"{SECOND}'s port has an MTU of 1500, and its peer's 9000",
        "nccl227",
        prepare=change_port(f"ip link set {RAIL.netdev} mtu 1500"),
    ),
}


def save(name, log, planted, cause):
    if not (directory := os.environ.get("EXPLAIN_LOGS")):
        return
    readme, file_name = Path(directory, "README"), f"{name}.log"
    readme.parent.mkdir(parents=True, exist_ok=True)
    readme.with_name(file_name).write_text(log)
    lines = readme.read_text().splitlines(keepends=True) if readme.exists() else []
    lines = [line for line in lines if not line.startswith(f"{file_name}:")]
    readme.write_text("".join(sorted([*lines, f"{file_name}: {planted}. Cause: {cause}\n"])))


def explain(fabric, log):
    done = fabric.head.run("rdma-health explain --json", stdin=log.encode(), check=False)
    return json.loads(done.stdout)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_healthy_log_gets_nothing(fabric, tool):
    job = TOOLS[tool].run(fabric, {})
    save(f"{tool}-healthy", job.stdout, "nothing is planted", "none")
    assert TOOLS[tool].has_passed(job), job.stdout
    answer = explain(fabric, job.stdout)
    assert (answer["status"], answer["matches"]) == ("ok", []), job.stdout


@pytest.mark.parametrize(
    ("tool", "name"), [(tool, name) for name, it in FAULTS.items() for tool in it.tools.split()]
)
def test_a_fault_is_named_or_suspected_first(fabric, tool, name):
    fault = FAULTS[name]
    fault.prepare(fabric)
    scripts = dict.fromkeys(PAIR, fault.script) if isinstance(fault.script, str) else fault.script
    job = TOOLS[tool].run(fabric, scripts, fault.options)
    save(f"{tool}-{name}", job.stdout, fault.planted, fault.cause)
    assert not TOOLS[tool].has_passed(job), f"the fault did not harm the job:\n{job.stdout}"

    conclusion = explain(fabric, job.stdout)["conclusion"]
    assert conclusion, f"nothing was recognised:\n{job.stdout}"
    is_open = conclusion["cause"] == "undetermined"
    first = conclusion["suspects"][0] if is_open else conclusion
    # A dead path is one of the faults for which `network` stands.
    assert first["cause"] in {fault.cause, "path" if fault.cause == "network" else None}, job.stdout
