"""The packages that deploy/packaging/build made. LAB_DEB names the .deb; the .rpm lies beside it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.install import PACKAGE
from harness.node import CONFIG
from harness.paths import CHECKOUT

pytestmark = pytest.mark.skipif("LAB_DEB" not in os.environ, reason="LAB_DEB names no package")

HOOKS_CONFIG = "/etc/rdma-health/hooks.conf"
# /var/lib/lab holds the lab's own copies.
OUR_FILES = "find / /run -xdev -path /var/lib/lab -prune -o -name '*rdma-health*' -print"
REINSTALL = f"""
dpkg --force-confold --install {PACKAGE} >/dev/null
systemctl --quiet enable rdma-health && systemctl restart rdma-health
"""


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def deb():
    return Path(os.environ["LAB_DEB"])


@pytest.fixture(scope="module")
def rpm(deb):
    (rpm,) = deb.parent.glob("*.rpm")
    return rpm


@pytest.fixture(scope="module")
def rpm_payload(rpm):
    """As a compressed tar archive."""
    return subprocess.check_output(["rpm2archive", "-"], input=rpm.read_bytes())


@pytest.fixture(scope="module", params=["deb", "rpm"])
def unpacked(request, deb, rpm_payload, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    if request.param == "deb":
        output("dpkg-deb", "--extract", deb, root)
    else:
        subprocess.run(["tar", "-xzpC", root], input=rpm_payload, check=True)
    return root


def test_everything_is_in_the_package_and_anyone_can_read_it(unpacked):
    hooks = ["slurm-prolog", "slurm-task-prolog", "slurm-health-check", "sge-prolog"]
    programs = ["usr/bin/rdma-health", *(f"usr/libexec/rdma-health/{hook}" for hook in hooks)]
    others = [
        *(f"usr/lib/systemd/system/{unit.name}" for unit in CHECKOUT.glob("deploy/systemd/*")),
        *(f"usr/share/doc/rdma-health/{page.name}" for page in CHECKOUT.glob("docs/*.md")),
        "etc/rdma-health/config.toml",
        "etc/rdma-health/hooks.conf",
        "usr/lib/sysusers.d/rdma-health.conf",
        "usr/libexec/rdma-health/common.sh",
        "usr/share/rdma-health/prometheus/alerts.yml",
        "usr/share/rdma-health/dashboards/cluster.json",
        "usr/share/rdma-health/dashboards/provisioning/alerts.yml",
        "usr/share/doc/rdma-health/copyright",
        "usr/share/man/man1/rdma-health.1.gz",
        "usr/share/man/man1/rdma-health-serve.1.gz",
        "usr/share/bash-completion/completions/rdma-health",
        "usr/share/fish/vendor_completions.d/rdma-health.fish",
    ]
    modes = {name: (unpacked / name).stat().st_mode & 0o7777 for name in programs + others}
    assert modes == dict.fromkeys(programs, 0o755) | dict.fromkeys(others, 0o644)
    assert list(unpacked.glob("usr/share/zsh/*/_rdma-health"))


def test_the_binary_needs_only_the_glibc_of_rhel_8(unpacked):
    headers = output("objdump", "--private-headers", unpacked / "usr/bin/rdma-health")
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28
    needed = {name.partition(".")[0] for name in re.findall(r"NEEDED\s+(\S+)", headers)}
    assert "libc" in needed and needed <= {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"}


def test_the_man_page_and_the_completions_know_the_options(unpacked):
    page = output("man", "--local-file", unpacked / "usr/share/man/man1/rdma-health-serve.1.gz")
    assert "--web.config.file" in page
    complete = """source "$1"; COMP_WORDS=(rdma-health serve --web.s) COMP_CWORD=2
        $(complete -p rdma-health | grep -o '_rdma[^ ]*') rdma-health --web.s serve
        echo "${COMPREPLY[@]}" """
    script = unpacked / "usr/share/bash-completion/completions/rdma-health"
    assert output("bash", "-c", complete, "-", script) == "--web.socket\n"


def test_libibverbs_is_only_recommended_and_settings_are_kept(deb, rpm):
    assert "libibverbs" in output("dpkg-deb", "--field", deb, "Recommends")
    assert "libibverbs" not in output("dpkg-deb", "--field", deb, "Depends")
    assert "libibverbs" in output("rpm", "-qp", "--recommends", rpm)
    assert "libibverbs" not in output("rpm", "-qp", "--requires", rpm)
    assert output("dpkg-deb", "--info", deb, "conffiles").split() == [CONFIG, HOOKS_CONFIG]
    flags = output("rpm", "-qp", "--queryformat", "[%{FILEFLAGS:fflags} %{FILENAMES}\n]", rpm)
    assert re.findall(r"^cn (.*)", flags, re.MULTILINE) == [CONFIG, HOOKS_CONFIG]


def test_an_upgrade_keeps_the_edits_and_a_purge_leaves_nothing(lab, deb, tmp_path):
    tree, node = tmp_path / "tree", lab.node
    output("dpkg-deb", "--raw-extract", deb, tree)
    control = tree / "DEBIAN/control"
    control.write_text(re.sub(r"Version: .*", r"\g<0>+next", control.read_text()))
    with (tree / HOOKS_CONFIG[1:]).open("a") as untouched_by_the_admin:
        untouched_by_the_admin.write("# new in this version\n")
    output("dpkg-deb", "-Znone", "--root-owner-group", "--build", tree, tmp_path / "next.deb")
    node.write("/tmp/next.deb", tmp_path / "next.deb")
    node.change(f"echo 'cluster = \"edited\"' >{CONFIG}", undo=REINSTALL)

    before = node.main_pid()
    node.run("dpkg --install /tmp/next.deb")
    assert node.main_pid() not in (before, 0)
    assert node.report(fresh=False)["cluster"] == "edited"
    assert node.out(f"tail -n 1 {HOOKS_CONFIG}") == "# new in this version"
    assert "/run/rdma-health" in node.out(OUR_FILES).split()

    node.run("dpkg --purge rdma-health")
    assert node.out(OUR_FILES) == ""
    assert node.run("pgrep -x rdma-health", check=False).stdout == ""

    node.run(f"dpkg --install {PACKAGE}; systemctl is-enabled rdma-health")
    assert node.report(fresh=False)["status"] == "ok"


def test_the_rpms_files_and_scriptlets_make_a_working_service(lab, rpm, rpm_payload):
    """The guests have no rpm, so this takes its steps, with the arguments that it gives."""

    def scriptlet(tag, versions_left):
        script = output("rpm", "-qp", "--queryformat", f"%{{{tag}}}", rpm)
        node.run(f"sh -s {versions_left}", stdin=script.encode())

    node = lab.head
    node.change("dpkg --purge rdma-health; userdel rdma-health", undo=REINSTALL)
    node.run("tar -xz --keep-directory-symlink --no-overwrite-dir -C /", stdin=rpm_payload)
    scriptlet("POSTIN", 1)
    node.run("systemctl enable --now rdma-health")
    assert node.report(fresh=False)["status"] == "ok"

    before = node.main_pid()
    for tag, versions_left in (("POSTIN", 2), ("PREUN", 1), ("POSTUN", 1)):
        scriptlet(tag, versions_left)
    assert node.main_pid() not in (before, 0)

    scriptlet("PREUN", 0)
    files = output("rpm", "-qpl", rpm).split()
    node.run(f"rm --dir {' '.join(reversed(files))}")
    scriptlet("POSTUN", 0)
    assert node.out(OUR_FILES) == ""
    assert node.run("pgrep -x rdma-health", check=False).stdout == ""
