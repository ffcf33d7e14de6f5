"""Changes to the lab that several cases make."""

from .jobs import FROM_PROFILE
from .machines import Lab
from .node import Json, Node

# The service remembers devices, addresses, flaps and events across stops and reboots. The restore
# starts it again.
FORGET = "systemctl stop rdma-health; rm -f /run/rdma-health/*.json /var/lib/rdma-health/*"


def limits_conf(node: Node, *lines: str) -> None:
    """Makes these lines all that pam_limits reads."""
    node.run(
        "rm /etc/security/limits.d/lab.conf; cat >/etc/security/limits.conf",
        stdin="".join(f"{line}\n" for line in lines).encode(),
    )


def add_devices(node: Node, count: int) -> None:
    """Adds rxe1 and so on, each on a dummy interface: dummy1 and so on."""
    numbers = " ".join(str(n + 1) for n in range(count))
    node.change(
        f"""for n in {numbers}; do
            ip link add dummy$n type dummy
            ip address add 10.0.1.$n/32 dev dummy$n
            ip link set dummy$n up
            rdma link add rxe$n type rxe netdev dummy$n
        done
        udevadm settle""",
        undo=f"{FORGET}; for n in {numbers}; do ip link delete dummy$n; done",
    )


def execd_params(node: Node, *, cluster_wide: str, this_host: str | None = None) -> None:
    """Sets Grid Engine's execd_params. sge_execd takes them at its next start."""
    script = f"""
        mkdir -p /var/lib/lab/sge && cd /var/lib/lab/sge
        [ -e global ] || qconf -sconf | grep -v '^#' >global
        {{ grep -v ^execd_params global; echo 'execd_params {cluster_wide}'; }} >/tmp/global
        qconf -Mconf /tmp/global
    """
    if this_host:
        script += f"echo 'execd_params {this_host}' >{node.name}; qconf -Aconf {node.name}"
    node.change(
        script,
        undo=f"qconf -dconf {node.name}; systemctl stop gridengine-exec; "
        "qconf -Mconf /var/lib/lab/sge/global",
    )


def apply_fix(lab: Lab, here: Node, finding: Json) -> None:
    """Runs a finding's fix as an admin would."""
    fix = finding["fix"]
    commands = fix["commands"] + fix["restart"]
    assert commands, f"{finding['code']} has no commands: {fix['summary']}"
    host = lab.head if fix["where"] == "controller" else here
    for command in commands:
        host.run(f"{FROM_PROFILE}{command}")
