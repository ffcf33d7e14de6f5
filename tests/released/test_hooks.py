"""The released hooks.conf, with every setting uncommented, through each version's hooks."""

import os
import re
import shutil
import subprocess

import pytest

import hosts
from hosts import KIB
from versions import FORMATS, RELEASED, TODAY, shipped

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may confirm a drain")


def example_settings(commit=FORMATS[-1], **values):
    text = shipped(commit, "deploy/hooks/hooks.conf")
    text = re.sub(r"^#(?=[A-Z_]+=)", "", text, flags=re.MULTILINE)
    for name, value in values.items():
        text, count = re.subn(f"^{name}=.*", f"{name}={value}", text, flags=re.MULTILINE)
        assert count == 1
    return text


class Site:
    """One version's hooks, with its stand-ins for sinfo, scontrol and logger."""

    def __init__(self, version, folder, daemon, settings):
        self.version, self.folder = version, folder
        shutil.copytree(version.source / "tests/monitoring/stand-ins", folder / "bin")
        (folder / "nodes").mkdir()
        self.node = folder / "nodes/n1"
        self.node.write_text("idle|none\n")
        # The example's own socket and programs are those of this machine.
        ours = {"SOCKET": daemon.socket, "SEARCH_PATH": folder / "bin", "TIMEOUT": 30}
        (folder / "hooks.conf").write_text(example_settings(**ours | settings))
        (folder / "slurm.conf").touch()

    @property
    def node_state(self):
        return self.node.read_text().partition("|")[0]

    def run(self, hook, **env):
        job = {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7", "SLURM_JOB_PARTITION": "batch"}
        job |= {"QUEUE": "batch", "JOB_ID": "7", "SLURM_CONF": self.folder / "slurm.conf"}
        return subprocess.run(
            [self.version.source / "deploy/hooks" / hook, self.folder / "hooks.conf"],
            env=job | {"SGE_ROOT": self.folder} | env,
            input="\nquit\n",
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )


@pytest.fixture
def broken(tmp_path):
    return hosts.make("grid", tmp_path).add_slurmd(64 * KIB)


@pytest.fixture(
    params=[(RELEASED, RELEASED), (TODAY, TODAY), (RELEASED, TODAY), (TODAY, RELEASED)],
    ids=lambda pair: f"hooks {pair[0].name}, daemon {pair[1].name}",
)
def site_with(request, broken, tmp_path):
    """Versions are mixed too, since sites copy hooks elsewhere and an old daemon may still run."""
    hooks, binary = request.param
    with binary.serve(broken) as daemon:
        yield lambda settings: Site(hooks, tmp_path / "site", daemon, settings)


@needs_root
@pytest.mark.parametrize(
    ("settings", "slurm_acts", "sge_acts", "sensor_blocks"),
    [
        ({}, False, False, False),
        ({"ENFORCE_CODES": '"all"'}, True, True, True),
        ({"ENFORCE_CODES": '"memlock_low no_active_port"'}, True, True, True),
        ({"ENFORCE_CODES": "no_active_port"}, False, False, False),
        ({"ENFORCE_CODES": "all", "ENFORCE_PARTITIONS": "other,batch"}, True, True, True),
        ({"ENFORCE_CODES": "all", "ENFORCE_PARTITIONS": "other"}, False, False, True),
    ],
    ids=str,
)
def test_enforcement(site_with, settings, slurm_acts, sge_acts, sensor_blocks):
    site = site_with(settings)
    for hook, exit_code in ("slurm-health-check", 0), ("slurm-prolog", int(slurm_acts)):
        site.node.write_text("idle|none\n")
        assert site.run(hook).returncode == exit_code
        assert site.node_state == ("drained" if slurm_acts else "idle")
    assert "enforcement is off" not in (site.folder / "log").read_text()
    assert site.run("sge-prolog").returncode == (99 if sge_acts else 0)
    values = re.findall(r":(\w+:\d)$", site.run("sge-load-sensor").stdout, re.MULTILINE)
    assert values == ["rdma_status:2", f"rdma_blocked:{int(sensor_blocks)}"]


@needs_root
def test_a_cap_of_none_drains_no_slurm_node(site_with):
    site = site_with({"ENFORCE_CODES": "all", "MAX_DRAINED": 0})
    assert [site.run(it).returncode for it in ("slurm-health-check", "slurm-prolog")] == [0, 0]
    assert site.node_state == "idle"


@pytest.mark.parametrize("repair", ["no", "yes"])
def test_the_task_prolog(site_with, repair):
    site = site_with({"REPAIR_SUBMITTER_MEMLOCK": repair})
    printed = site.run("slurm-task-prolog", SLURM_RLIMIT_MEMLOCK="4096").stdout
    assert ("unset SLURM_RLIMIT_MEMLOCK\n" in printed) == (repair == "yes")
    assert "print rdma-health: " in printed


@needs_root
def test_a_node_that_the_released_hook_drained_is_resumed_once_mended(broken, tmp_path):
    enforce = {"ENFORCE_CODES": "all"}
    with RELEASED.serve(broken) as daemon:
        before = Site(RELEASED, tmp_path / "before", daemon, enforce)
        before.run("slurm-health-check")
    for memlock, state in (64 * KIB, "drained"), ("unlimited", "idle"):
        with TODAY.serve(broken.add_slurmd(memlock)) as daemon:
            after = Site(TODAY, tmp_path / state, daemon, enforce)
            shutil.copy(before.node, after.node)
            after.run("slurm-health-check")
        assert after.node_state == state, (after.folder / "log").read_text()


@pytest.mark.parametrize("commit", FORMATS)
def test_check_config_accepts_the_example(broken, commit):
    """check-config reads the hooks.conf beside the configuration, and the paths in it."""
    file = broken.config.with_name("hooks.conf")
    with TODAY.serve(broken) as daemon:
        for enforced in '""', '"all"', '"memlock_low no_active_port"':
            file.write_text(example_settings(commit, SOCKET=daemon.socket, ENFORCE_CODES=enforced))
            done = TODAY.run("check-config", "--config", broken.config)
            assert done.returncode == 0, done.stdout + done.stderr
        file.write_text(example_settings(SOCKET=daemon.socket, MAX_DRAINED="many"))
        refused = TODAY.run("check-config", "--config", broken.config)
    assert refused.returncode == 64, "check-config does not read the file"
