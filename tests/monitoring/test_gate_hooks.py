"""htcondor-cron and node-check, and the manual's lines that call node-check, on a mock daemon."""

import re
import subprocess
import sys

import pytest

from hook_site import HANG, HOOKS, site_fixture  # noqa: F401

ENFORCE = "ENFORCE_CODES=memlock_low"
WHY = "memlock_low: Jobs can pin 8 MiB"
BROKEN = (503, f"fail {WHY}")
HEALTHY = (200, "ok: all is well")
OTHER_FAULT = (503, "fail no_active_port: mlx5_0 is down")
UNSURE = [(200, "unknown: a"), (429, ""), (400, "no such launcher")]


def class_ad(site):
    status, output = site.run("htcondor-cron", site.root / "state")
    assert status == 0
    lines = [re.fullmatch(r'(\w+) = ("[^"\\]*"|true|false)', it) for it in output.splitlines()]
    assert all(lines), output
    return {line[1]: line[2].strip('"') for line in lines}


def by_class_ad(site):
    return class_ad(site)["RdmaBlocked"] == "true"


def by_status(site):
    status, output = site.run("node-check", "htcondor", site.root / "state")
    assert (status, output[:19]) in [(0, ""), (1, "ERROR rdma-health: ")]
    return status == 1


@pytest.fixture(params=[by_class_ad, by_status])
def blocks(request, site):
    def run(answer):
        site.answer = answer
        return request.param(site)

    return run


def test_it_only_reports_until_the_finding_and_the_launcher_are_enforced(site, blocks):
    for lines in [], ["ENFORCE_CODES=rail_down"], [ENFORCE, "ENFORCE_PARTITIONS=debug"]:
        site.configure(*lines)
        assert not blocks(BROKEN)
        assert re.search(f"not enforced.*{WHY}", site.warnings()[-1])
    site.configure(ENFORCE, "ENFORCE_PARTITIONS=debug,htcondor")
    assert blocks(BROKEN)
    assert site.queries[-1] == {"launcher": "htcondor"}


def test_unknown_neither_closes_a_node_nor_opens_one(site, blocks):
    site.configure(ENFORCE, "TIMEOUT=1")
    assert not any(blocks(answer) for answer in [*UNSURE, HANG, (200, f"fail {WHY}")])
    site.configure(ENFORCE)
    assert blocks(BROKEN)
    assert all(blocks(answer) for answer in [*UNSURE, OTHER_FAULT, (200, f"warn {WHY}")])
    assert site.queries[-1]["drained_for"] == WHY
    assert not blocks(HEALTHY)
    assert not blocks(UNSURE[0])


def test_a_node_stays_closed_without_the_daemon_until_enforcement_ends(site, blocks):
    site.configure(ENFORCE)
    assert blocks(BROKEN)
    site.stop_daemon()
    assert blocks(None)
    site.configure()
    assert not blocks(None)
    assert not (site.root / "state").exists()


def test_a_state_file_that_cannot_be_written_is_logged_and_still_blocks(site):
    site.configure(ENFORCE)
    site.answer = BROKEN
    assert site.run("node-check", "pbs", site.root / "none/state")[0] == 1
    assert "cannot change" in site.warnings()[-1]


def test_text_stays_text_in_the_class_ad(site):
    site.configure(ENFORCE)
    text = 'memlock_low: a\\" || $(b) `c`\nRdmaBlocked = false'
    site.answer = (503, f"fail {text}")
    reason = "memlock_low: a?' ?? ?(b) 'c'"
    assert class_ad(site) == {
        "RdmaStatus": "fail",
        "RdmaBlocked": "true",
        "RdmaClaim": "false",
        "RdmaReason": reason,
    }
    (site.root / "state").write_text(text)
    site.answer = UNSURE[0]
    assert class_ad(site)["RdmaBlocked"] == "true"


def from_manual(site, launcher):
    """The manual's script for a scheduler, with the hook and its files in this site."""
    manual = (HOOKS.parents[1] / "docs/other-schedulers.md").read_text()
    blocks = re.findall(r"^```\w*\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    (text,) = [it for it in blocks if re.search(rf'(node-check |"){launcher}\b', it)]
    hook = site.root / "node-check"
    hook.write_text(f'#!/bin/sh\nexec {HOOKS}/node-check "$@" {site.settings}\n')
    hook.chmod(0o755)
    return re.sub("/usr/libexec/rdma-health|/var/lib", str(site.root), text)


# Stands in for OpenPBS's module.
PBS = """
import sys, types
vnode = types.SimpleNamespace(resources_available={})
event = types.SimpleNamespace(vnode_list={"n1": vnode})
sys.modules["pbs"] = types.SimpleNamespace(event=lambda: event)
"""


@pytest.mark.parametrize(
    ("launcher", "open_node", "closed_node"),
    [
        ("pbs", (0, "{'rdma_blocked': False}"), (0, "{'rdma_blocked': True}")),
        ("torque", (0, ""), (0, f"ERROR rdma-health: {WHY}")),
        ("lsf", (0, "1 rdma_blocked 0"), (0, "1 rdma_blocked 1")),
        ("flux", (0, ""), (1, f"ERROR rdma-health: {WHY}")),
    ],
)
def test_the_manuals_lines_speak_each_schedulers_convention(site, launcher, open_node, closed_node):
    site.configure(ENFORCE)
    script = from_manual(site, launcher)
    command = [*site.shell, "-c", script.replace("sleep 30", "break")]
    if launcher == "pbs":
        command = [sys.executable, "-c", f"{PBS}{script}print(vnode.resources_available)"]
    for site.answer, expected in (HEALTHY, open_node), (BROKEN, closed_node), (HEALTHY, open_node):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert (done.returncode, done.stdout.strip().split("\n")[-1]) == expected
        assert site.queries[-1]["launcher"] == launcher
