"""Jobs of NCCL, UCX, Open MPI and rping on two hosts, launched as a user would, with their logs."""

import functools
import shlex
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

from . import install, nccl
from .fabric import MANAGEMENT, RAILS, Fabric
from .nccl import PAIR
from .node import Node

FIRST, SECOND = PAIR
RAIL = RAILS[0]
MPI_JOB = "/var/lib/lab/mpi-job"
SRUN = f"srun -w {','.join(PAIR)} -n 2"
MPIRUN = f"mpirun --host {','.join(PAIR)}"
# It is below the ports that the kernel hands out to the libraries.
MEETING_PORT = 18700
# Connects the standard input and output of the two ranks, and then runs its arguments.
MEET = f"""perl -MSocket -e '
    $address = sockaddr_in({MEETING_PORT}, inet_aton("{FIRST}"));
    socket(PEER, PF_INET, SOCK_STREAM, 0);
    if ($ENV{{SLURM_PROCID}}) {{
        select(undef, undef, undef, 0.2) until connect(PEER, $address);
    }} else {{
        socket(PORT, PF_INET, SOCK_STREAM, 0); setsockopt(PORT, SOL_SOCKET, SO_REUSEADDR, 1);
        bind(PORT, $address) && listen(PORT, 1) && accept(PEER, PORT) or die $!;
    }}
    open(STDIN, "<&PEER"); open(STDOUT, ">&PEER"); exec @ARGV'"""
# With UCX's own count of 7, soft-RoCE tries for ever. UCX's check of a datagram's destination GID
# rejects all that soft-RoCE receives over IPv4.
UCX_SETTINGS = (
    f"UCX_NET_DEVICES={RAIL.name}:1 UCX_TLS=rc_verbs,ud_verbs,sm,self UCX_RC_RETRY_COUNT=6 "
    "UCX_RC_TIMEOUT=300ms UCX_UD_TIMEOUT=10s UCX_UD_VERBS_ETH_DGID_CHECK=n "
    f"OMPI_MCA_btl_tcp_if_include={MANAGEMENT.netdev}"
)
# Debian turns Open MPI's use of UCX off, and Open MPI leaves it to Mellanox's cards.
OVER_UCX = "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any"
PATIENCE = 90


@dataclass(frozen=True)
class Tool:
    launcher: str
    settings: str
    """The variables of a healthy job."""
    command: Callable[[], str]
    """The script with which a rank ends."""
    success: str
    """What the log of a job that passed has."""
    install_on: Callable[[Node], object] = lambda _: None

    def run(
        self, fabric: Fabric, scripts: dict[str, str], options: str = ""
    ) -> subprocess.CompletedProcess[str]:
        """`scripts` come first in the ranks of their hosts, and `options` go to the launcher.

        The job's standard output and error are both in `stdout`.
        """
        command = self.command()
        fabric.each(lambda node: node.name in PAIR and self.install_on(node))
        cases = "".join(f"{host}) {script}\n;; " for host, script in scripts.items())
        rank = f"export {self.settings}\ncase $HOSTNAME in {cases}esac\n{command}"
        job = f"timeout -k 10 {PATIENCE} {self.launcher} {options} bash -c {shlex.quote(rank)}"
        return fabric.head.login(f"{job} 2>&1", check=False)

    def has_passed(self, job: subprocess.CompletedProcess[str]) -> bool:
        return job.returncode == 0 and self.success in job.stdout


def _nccl(version: str, level: str) -> Tool:
    def command() -> str:
        rank = shlex.quote(nccl.rank_command(version, 30))
        return f"JOB_SOCKET_OFFSET={nccl.socket_offset(version)} exec {MEET} bash -c {rank}"

    settings = f"{nccl.DEFAULTS} NCCL_DEBUG={level}"
    launcher = SRUN + " --label" * (level == "WARN")
    return Tool(launcher, settings, command, "job: passed", nccl.install_on)


@functools.cache
def _mpi_program() -> bytes:
    return install.compile_program(Fabric.ONLY_RELEASE, "mpi-job.c", "-fPIC -l:libmpi.so.40")


def _mpi(settings: str) -> Tool:
    def command() -> str:
        _mpi_program()  # Compiles once, and not in each host's thread.
        return f"exec {MPI_JOB}"

    def install_on(node: Node) -> None:
        node.write(MPI_JOB, _mpi_program(), mode=0o755)

    return Tool(MPIRUN, f"{UCX_SETTINGS} {settings}", command, "job: passed", install_on)


def _server_and_client(server: str, client: str, listeners: str) -> str:
    """Rank 1 starts the client once the command `listeners` prints LISTEN on rank 0's host."""
    wait = f"timeout 20 sh -c 'until {listeners} | grep -q LISTEN; do sleep 0.2; done'"
    return f"""
        [ $SLURM_PROCID = 1 ] || exec {server}
        ssh {FIRST} {shlex.quote(wait)}
        exec {client}
    """


def _rping() -> str:
    rping = "rping -v -C 3 -S ${size:-64} -a " + RAIL.address(FIRST)
    return _server_and_client(f"{rping} -s", f"{rping} -c", "rdma resource show cm_id")


def _ucx_perftest() -> str:
    perftest = f"ucx_perftest -t tag_bw -s 1048576 -n 4 -w 1 -p {MEETING_PORT}"
    return _server_and_client(perftest, f"{perftest} {FIRST}", f"ss -Hlt sport {MEETING_PORT}")


TOOLS = {
    "nccl": _nccl(nccl.NEW, "INFO"),
    "nccl_warn": _nccl(nccl.NEW, "WARN"),
    "nccl227": _nccl(nccl.OLD, "INFO"),
    "nccl227_warn": _nccl(nccl.OLD, "WARN"),
    "ucx": Tool(f"{SRUN} --kill-on-bad-exit", UCX_SETTINGS, _ucx_perftest, "Final:"),
    "ompi": _mpi(OVER_UCX),
    "ompi_tcp": _mpi("OMPI_MCA_pml=ob1"),
    "rping": Tool(f"{SRUN} --kill-on-bad-exit", "LC_ALL=C", _rping, "ping data: rdma-ping-2"),
}
