"""Holds `preflight` and `check` against the real NCCL, in one set-up of two hosts."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from . import nccl, preflight
from .fabric import Fabric
from .nccl import NEW, PAIR, VERSIONS
from .node import Json

SITE_FILE = "/etc/nccl.conf"
ASSIGNMENT = re.compile(r"\bNCCL_\w+=[^\s`]*[^\s`.,:]")
ForHosts = str | dict[str, str]


@dataclass
class SetUp:
    name: str
    conf: ForHosts = ""
    """The text of /etc/nccl.conf, on both hosts or on some."""
    script: ForHosts = ""
    """What the ranks run first, after they have chosen the management network for sockets."""
    prepare: Callable[[Fabric], object] = lambda _: None
    fails: tuple[str, ...] = ()
    """The versions of NCCL that fail."""
    codes: str = ""
    """The codes with which `preflight` warns or fails, with blanks between them."""
    repair: Callable[[Fabric], object] | None = None
    """What an admin does about a fault whose fix is no setting."""
    in_slice: bool = False

    def as_case(self):
        return pytest.param(self, id=self.name, marks=[pytest.mark.slice] * self.in_slice)


def _by_host(texts: ForHosts) -> dict[str, str]:
    return {host: texts if isinstance(texts, str) else texts.get(host, "") for host in PAIR}


def alarms(result: Json) -> list[Json]:
    return [it for it in result["findings"] if it["severity"] != "info"]


def printed_exports(result: Json) -> dict[str, str]:
    """For each host, a script that exports what the first sentence of each fix sets.

    As in a job's script, every host gets a value unless the sentence says otherwise.
    """
    scripts = dict.fromkeys(PAIR, "")
    for finding in alarms(result):
        sentences = re.split(r"(?<=\.) (?=[A-Z])", finding["fix"]["summary"])
        sentence = next(filter(ASSIGNMENT.search, sentences), "")
        named = [result["ranks"][rank]["host"] for rank in finding["ranks"]]
        for host in named if "on this host" in sentence else PAIR:
            for assignment in ASSIGNMENT.findall(sentence):
                scripts[host] += f"\nexport {shlex.join(shlex.split(assignment))}"
    return scripts


def assert_predicted(fabric: Fabric, jobs: list[nccl.Job]) -> None:
    """The devices, GIDs and MTUs in each host's report are those that the jobs logged."""
    reports = fabric.each(lambda node: node.name in PAIR and node.report())
    choices = {
        host: {it["device"]: it["nccl"] for it in report["rails"] if it["nccl"]["used"]}
        for host, report in zip(PAIR, reports)
    }
    for host, chosen in choices.items():
        for job in jobs:
            rank = job[host]
            assert list(chosen) == rank.devices, (host, job.version)
            assert not job.passed or rank.connections, rank.log
            for device, logged in rank.connections.items():
                choice = chosen[device]
                address = choice["gid"]["address"] if choice["gid"] else "::"
                # NCCL logs the port's own MTU until it has accepted a peer with a smaller one.
                shared = min(it.get(device, choice)["mtu"] for it in choices.values())
                mtus = (choice["mtu"], shared)
                predicted = [nccl.Connection.of(choice["gid_index"], address, it) for it in mtus]
                assert logged in predicted, (host, device, job.version)


def compare(fabric: Fabric, setup: SetUp) -> None:
    """`preflight` fails exactly where the newer NCCL does, and warns where only the older does.

    Whatever stops either version, the printed fix lets both pass.
    """
    for host, text in _by_host(setup.conf).items():
        if text:
            fabric[host].write(SITE_FILE, f"{text}\n")
    setup.prepare(fabric)
    before = {host: f"{nccl.ON_MANAGEMENT}\n{it}" for host, it in _by_host(setup.script).items()}

    jobs = nccl.run(fabric, before)
    assert tuple(job.version for job in jobs if not job.passed) == setup.fails
    result = preflight.run(fabric, hosts=PAIR, before=before)
    status = "fail" if NEW in setup.fails else "warn" if setup.codes else "ok"
    found = {finding["code"] for finding in alarms(result)}
    assert (result["status"], found) == (status, set(setup.codes.split()))
    if not setup.script:
        # The daemon sees no job's variables. A misread value makes the versions choose otherwise.
        is_alike = "setting_misread" not in found
        assert_predicted(fabric, [job for job in jobs if is_alike or job.version == NEW])
    if not setup.fails:
        return

    assert found, "NCCL fails without a warning"
    if setup.repair:
        setup.repair(fabric)
    else:
        exports = printed_exports(result)
        assert any(exports.values()), "no fix names a setting"
        before = {host: before[host] + exports[host] for host in PAIR}
    assert [job.version for job in nccl.run(fabric, before) if job.passed] == list(VERSIONS)
