"""What the role writes and which package it picks. These cases need no guest."""

import json
import os
import runpy
import subprocess
import sys
import tomllib

import pytest

from harness.hooks import HOOKS
from harness.playbook import ENVIRONMENT, ROLE, play

pytest.importorskip("ansible", reason="this Python has no Ansible")
from ansible.errors import AnsibleFilterError

FILTERS = runpy.run_path(ROLE / "filter_plugins/rdma_health_files.py")
LOCAL = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}


@pytest.mark.parametrize(
    "text", ['a"\ntrials = "off', "\\n \\", "'''", "# [x]", "007", "true", "é😀\x7f\x00\r\t", ""]
)
def test_text_comes_back_from_config_toml_as_it_was(text):
    settings = {
        "class": [{"name": text, "rate_gbps": 2.5}, {"rails": [text], "gpu_peer_memory": True}],
        "links": {"warn_errors": {text: 1}, "warn_flaps": 0},
        "cluster": text,
        "roles": [],
    }
    assert tomllib.loads(FILTERS["config_toml"](settings)) == settings


def test_hooks_conf_takes_yamls_lists_and_truths():
    settings = {"ENFORCE_CODES": ["a", "b"], "SEARCH_PATH": ["/a", "/b"], "REPAIR": True, "N": 0}
    lines = FILTERS["hooks_conf"](settings).splitlines()[1:]
    assert lines == ['ENFORCE_CODES="a b"', 'SEARCH_PATH="/a:/b"', 'REPAIR="yes"', 'N="0"']


@pytest.mark.parametrize(
    "settings",
    [{"SOCKET": '/a"\nENFORCE_CODES="all'}, {"SOCKET": None}, {"TIMEOUT=1\nMAX_DRAINED": 1}],
)
def test_no_value_becomes_a_second_setting_of_the_hooks(settings):
    with pytest.raises(AnsibleFilterError):
        FILTERS["hooks_conf"](settings)


def test_each_host_gets_the_file_of_its_format_and_architecture(tmp_path):
    files = {
        ("apt", "x86_64"): "rdma-health_9.0.0-1_amd64.deb",
        ("apt", "aarch64"): "rdma-health_9.0.0-1_arm64.deb",
        ("dnf", "x86_64"): "rdma-health-9.0.0-1.x86_64.rpm",
        ("dnf5", "aarch64"): "rdma-health-9.0.0-1.aarch64.rpm",
        ("apt", "ppc64le"): None,
        ("zypper", "x86_64"): None,
    }
    hosts = {}
    for (manager, machine), name in files.items():
        facts = {"pkg_mgr": manager, "architecture": machine}
        hosts[f"{manager}-{machine}"] = LOCAL | {"facts": facts, "ansible_become": False}
        if name:
            (tmp_path / name).touch()
    variables = {"rdma_health_package_dirs": [str(tmp_path)]}
    options = ["--check", "--extra-vars", json.dumps({"ansible_facts": "{{ facts }}"})]
    run = play(tmp_path, hosts, variables, *options, failing="apt-ppc64le zypper-x86_64")
    output = " ".join(run.output.split())
    for (manager, machine), name in files.items():
        assert not name or f'[{manager}-{machine}] => {{ "msg": "{tmp_path}/{name}"' in output


def add_to_slurm(folder, *hooks):
    arguments = json.dumps({"conf": str(folder / "slurm.conf"), "hooks": hooks})
    paths = {"LIBRARY": ROLE / "library", "MODULE_UTILS": ROLE / "module_utils", "HOME": folder}
    return subprocess.run(
        [
            "ansible",
            "localhost",
            "-e",
            json.dumps(LOCAL),
            "-m",
            "rdma_health_slurm",
            "-a",
            arguments,
        ],
        env=os.environ | ENVIRONMENT | {f"ANSIBLE_{name}": str(it) for name, it in paths.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    ).stdout


def test_slurm_conf_keeps_what_the_site_has(tmp_path):
    conf, included = tmp_path / "slurm.conf", tmp_path / "site.conf"
    before = b"# caf\xe9\n#Prolog=/old\nTaskProlog=/site\nInclude site.conf\nHealthCheckInterval=60"
    conf.write_bytes(before)
    conf.chmod(0o640)
    included.write_text("schedulerparameters=defer # why\n")

    assert "TaskProlog is /site already" in add_to_slurm(
        tmp_path, "slurm-prolog", "slurm-task-prolog"
    )
    assert conf.read_bytes() == before

    assert "CHANGED" in add_to_slurm(tmp_path, "slurm-prolog", "slurm-health-check")
    assert conf.read_bytes().removeprefix(before).decode().splitlines() == [
        "",
        f"Prolog={HOOKS}/slurm-prolog",
        f"HealthCheckProgram={HOOKS}/slurm-health-check",
        "HealthCheckNodeState=ANY,CYCLE",
    ]
    assert conf.stat().st_mode & 0o777 == 0o640
    assert included.read_text() == "schedulerparameters=defer,nohold_on_prolog_fail # why\n"
