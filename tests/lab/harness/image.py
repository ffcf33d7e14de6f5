"""Builds the guests' disk: a release's packages with the lab's settings. Cached by its recipe."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from . import debian
from .paths import CACHE, LAB


def build(release: int, more_packages: str = "") -> Path:
    """Returns a directory with `disk`, `vmlinuz`, `initrd.img` and the ssh `key`."""
    packages, recipe = debian.root(release, more_packages), LAB / "guest/prepare-image"
    version = debian.digest([Path(__file__).read_bytes(), recipe.read_bytes()])
    image = CACHE / f"image-{packages.name}-{version}"
    if image.exists():
        return image
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        root, out = Path(scratch, "root"), Path(scratch, "out")
        out.mkdir(mode=0o700)
        subprocess.run(["cp", "--archive", packages, root], check=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", out / "key"],
            check=True,
        )
        shutil.copy(recipe, root / "tmp")
        debian.chroot(root, "sh", f"/tmp/{recipe.name}", (out / "key.pub").read_text())
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(max(root.glob(f"boot/{name}-*")), out / name)
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, out / "disk", "6G"], check=True)
        out.rename(image)
    return image
