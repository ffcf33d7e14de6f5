"""A directory with one Debian release's packages, as they come. Cached by the list."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .paths import CACHE

SUITES = {11: "bullseye", 12: "bookworm", 13: "trixie"}
DEFAULT_RELEASE = 12
# Their security archives still list packages that mirrors no longer have.
UNSUPPORTED = {"bullseye"}

PACKAGES = """
    linux-image-amd64 systemd systemd-sysv udev dbus libpam-systemd libnss-myhostname kmod
    klibc-utils cpio xz-utils iproute2 procps openssh-server openssh-client dropbear-bin
    rsync curl jq strace gcc libc6-dev libibverbs-dev libpam0g-dev
    rdma-core ibverbs-utils ibverbs-providers perftest rdmacm-utils ucx-utils
    munge slurmd slurmctld slurm-client gridengine-master gridengine-exec gridengine-client
"""
# The fabric runs on the default release alone, and shares its image.
FABRIC_PACKAGES = "openmpi-bin"
RUNTIME_PACKAGES = (
    " condor containerd docker.io docker-cli podman uidmap busybox-static sudo python3"
)
UNUSED_MODULES = ["sound", "drivers/gpu", "drivers/media", "drivers/net/wireless", "drivers/scsi"]
UNUSED_FILES = [
    *(f"/usr/share/{directory}/*" for directory in ("locale", "info")),
    *(f"*/lib/modules/*/kernel/{directory}/*" for directory in UNUSED_MODULES),
]
OPTIONS = [
    "--variant=minbase",
    # A mirror or a cache may lag behind the archive's expiry dates.
    '--aptopt=Acquire::Check-Valid-Until "false"',
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude={pattern}" for pattern in UNUSED_FILES),
]


def digest(parts: Iterable[bytes]) -> str:
    """A short name for some contents."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def sources(suite: str) -> list[str]:
    """The mirrors that the host has for its own release of Debian, asked for this one."""
    wanted = ["Origin: Debian", "Identifier: Packages", "Component: main"]
    listed = subprocess.check_output(
        ["apt-get", "indextargets", "--format", "$(REPO_URI) $(CODENAME)", *wanted], text=True
    )
    found = set()
    for mirror, codename in map(str.split, listed.splitlines()):
        _, dash, pocket = codename.partition("-")
        if not pocket or (pocket == "security" and suite not in UNSUPPORTED):
            found.add(f"deb {mirror} {suite}{dash}{pocket} main")
    if not found:
        raise SystemExit("apt knows no source for Debian: run apt-get update")
    return sorted(found)


def root(release: int, more_packages: str = "") -> Path:
    """Installs the packages, unless the cache has them."""
    suite = SUITES[release]
    packages = PACKAGES + (FABRIC_PACKAGES if release == DEFAULT_RELEASE else "") + more_packages
    options = [*OPTIONS, f"--include={','.join(packages.split())}"]
    tree = CACHE / f"{suite}-{digest(option.encode() for option in options)}"
    if tree.exists():
        return tree
    if os.geteuid() != 0:
        raise SystemExit("building the lab's image takes root")
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        partial = Path(scratch, "root")
        subprocess.run(
            ["mmdebstrap", *options, suite, partial, *sources(suite)],
            # Keeps the kernel's package from building an initrd; guest/prepare-image makes one.
            env=os.environ | {"INITRD": "No"},
            check=True,
        )
        partial.rename(tree)
    return tree


def chroot(tree: Path, *command: str) -> None:
    subprocess.run(
        ["chroot", tree, *command],
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SYSTEMD_LOG_LEVEL": "err"},
        check=True,
    )
