"""Puts the product and the lab's own programs into the guests."""

import functools
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from . import debian
from .guests import Cluster
from .node import CONFIG, Node
from .paths import CHECKOUT, LAB

FAULTY_VERBS_DIRECTORY = "/usr/local/lib/faulty-verbs"
PACKAGE = "/var/lib/lab/rdma-health.deb"

PRODUCT_UNIT = "rdma-health.service rdma-health/\n"

REMOVE = """
systemctl disable --quiet --now rdma-health.service rdma-health-reader.socket 2>/dev/null || true
systemctl stop rdma-health-reader.service 2>/dev/null || true
dpkg --purge rdma-health >/dev/null 2>&1 || true
rm -rf /usr/bin/rdma-health /usr/lib/systemd/system/rdma-health* /etc/rdma-health
rm -rf /run/rdma-health /var/lib/rdma-health
"""
START = f"""
install -D -m 644 /var/lib/lab/config.toml {CONFIG}
systemctl daemon-reload
systemctl --quiet enable rdma-health.service
systemctl restart rdma-health.service || {{ journalctl -n 30 -u rdma-health >&2; exit 1; }}
"""


def compile_program(release: int, source: str, flags: str, more_packages: str = "") -> bytes:
    """With the release's own compiler and libraries, since the host's glibc may be newer."""
    root = debian.root(release, more_packages)
    with tempfile.TemporaryDirectory(dir=root / "tmp") as scratch:
        shutil.copytree(LAB / "programs", scratch, dirs_exist_ok=True)
        command = f"gcc -O2 -D_GNU_SOURCE -Wall -Wextra -Werror -o built {source} {flags}"
        debian.chroot(root, "sh", "-c", f"cd /tmp/{Path(scratch).name} && {command}")
        return Path(scratch, "built").read_bytes()


def binary() -> bytes:
    """The product's program: from LAB_DEB, or LAB_BINARY, or else a build of this checkout."""
    if package := os.environ.get("LAB_DEB"):
        payload = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
        return subprocess.check_output(["tar", "-xO", "./usr/bin/rdma-health"], input=payload)
    if not (path := os.environ.get("LAB_BINARY")):
        build = ["cargo", "build", "--quiet", "--bin", "rdma-health"]
        subprocess.run(build, cwd=CHECKOUT, check=True)
        path = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/rdma-health"
    with tempfile.NamedTemporaryFile() as stripped:
        subprocess.run(["strip", "-o", stripped.name, path], check=True)
        return Path(stripped.name).read_bytes()


@functools.cache
def product() -> tuple[dict[str, bytes], str]:
    """The product's files by their path in a guest, and the script that installs them."""
    if package := os.environ.get("LAB_DEB"):
        return {PACKAGE: Path(package).read_bytes()}, f"dpkg --install {PACKAGE} >/dev/null"
    files = {"/usr/bin/rdma-health": binary()}
    for source, target in (("systemd", "systemd/system"), ("sysusers", "sysusers.d")):
        for path in sorted((CHECKOUT / "deploy" / source).iterdir()):
            files[f"/usr/lib/{target}/{path.name}"] = path.read_bytes()
    return files, "systemd-sysusers rdma-health.conf"


def archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, content in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.size = len(content)
            entry.mode = 0o755 if "/bin/" in path else 0o644
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def install(lab: Cluster, *, force: bool = False) -> None:
    """Brings all guests to the baseline with this checkout's files, unless they have them."""
    files, script = product()
    files = files | lab.SITE_FILES
    compiled = functools.partial(compile_program, lab.release, more_packages=lab.MORE_PACKAGES)
    files["/var/lib/lab/config.toml"] = (LAB / "guest/config.toml").read_bytes()
    files["/usr/local/bin/verbs-job"] = compiled("verbs-job.c", "-libverbs")
    files[f"{FAULTY_VERBS_DIRECTORY}/libibverbs.so.1"] = compiled(
        "faulty-verbs.c", "-shared -fPIC -Wl,--version-script=faulty-verbs.map -ldl"
    )
    payload = archive(files)
    stamp = debian.digest([payload, Path(__file__).read_bytes()])

    def install_on(node: Node) -> None:
        installed = node.out("cat /var/lib/lab/installed 2>/dev/null || true")
        if installed and not force:
            node.restore(check=installed == stamp)
            if installed == stamp:
                return
        units = lab.units(node) + PRODUCT_UNIT
        node.run(
            f"""
            echo partly >/var/lib/lab/installed
            {REMOVE}
            tar --extract --touch --directory /
            {script}{START}
            printf %s '{units}' >/var/lib/lab/units
            rsync --archive --delete /etc/ /var/lib/lab/etc/
            echo {stamp} >/var/lib/lab/installed
            """,
            stdin=payload,
        )

    lab.each(install_on)
