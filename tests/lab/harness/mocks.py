"""Mocks of the libraries of GPUs and of EFA, whose traffic is real. Each source lists its switches."""

import functools
import shlex

from .fabric import HOSTS, Fabric
from .install import FAULTY_VERBS_DIRECTORY, archive, compile_program

DIRECTORY = "/usr/local/lib/mocks"
LIBRARIES = {
    "cuda": ("libcuda.so.1", ""),
    "hip": ("libamdhip64.so.6", ""),
    "mlx5": ("libmlx5.so.1", "-ldl"),
    "efa": ("libefa.so.1", "-libverbs -pthread"),
}


@functools.cache
def _archive(release: int) -> bytes:
    return archive(
        {
            f"{DIRECTORY}/{name}/{file}": compile_program(
                release, f"mock-{name}.c", f"-shared -fPIC {flags}"
            )
            for name, (file, flags) in LIBRARIES.items()
        }
    )


def install(fabric: Fabric, *faulty_verbs: str) -> None:
    """For the length of a case. `faulty_verbs` are the lines of /run/faulty-verbs on every host."""
    payload = _archive(fabric.release)

    def install_on(node):
        script = f"printf '%s\\n' {shlex.join(faulty_verbs)} >/run/faulty-verbs"
        node.change(script, undo=f"rm -rf {DIRECTORY} /run/faulty-verbs /run/lock/mock-gpu-*")
        node.run("tar --extract --touch --directory /", stdin=payload)

    fabric.each(install_on)


def using(*names: str, everywhere: str = ":", **on_hosts: str) -> dict[str, str]:
    """The scripts that give each host's ranks these mocks, and then run the other scripts."""
    path = ":".join([FAULTY_VERBS_DIRECTORY, *(f"{DIRECTORY}/{name}" for name in names)])
    start = f"export LD_LIBRARY_PATH={path}; {everywhere}"
    return {host: f"{start}; {on_hosts.get(host, ':')}" for host in HOSTS}
