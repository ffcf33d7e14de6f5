"""The scheduler hooks in a guest, and what they did to its node."""

import io
import tarfile

from .paths import CHECKOUT

HOOKS = "/usr/libexec/rdma-health"


def install_hooks(node):
    """Unless the package has."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(CHECKOUT / "deploy/hooks", ".")
    if node.run(f"test -d {HOOKS}", check=False).returncode:
        node.change(f"mkdir {HOOKS}", undo=f"rm -r {HOOKS}")
        node.run(f"tar -xC {HOOKS}", stdin=archive.getvalue())


def settings(node, *lines):
    # An emulated guest on a busy host can miss the default deadlines.
    lines = ["TIMEOUT=20", "CONFIRM_TIMEOUT=40", *lines, ""]
    node.write("/etc/rdma-health/hooks.conf", "\n".join(lines))


def drain_reason(lab):
    return lab.head.out("sinfo --noheader --states=drain --format=%E")
