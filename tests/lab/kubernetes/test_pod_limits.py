"""The launchers `kubernetes` and `containerd` against real pods, under several configurations of containerd."""

import pytest

from harness.changes import apply_fix
from harness.jobs import MIB
from harness.kubernetes_pods import base_spec, run_job
from harness.predictions import (
    assert_predicted,
    assert_trial_is_the_jobs_fate,
    assert_verdict_is_the_jobs_fate,
)
from harness.reports import UNLIMITED, bounds, finding, findings, named

BASE_WITH_MEMLOCK = '.process.rlimits = [{{type: "RLIMIT_MEMLOCK", soft: {0}, hard: {0}}}]'


def job_and_report(node):
    job, report = run_job(node), node.report(launcher="kubernetes")
    # A pod's container is one of containerd's CRI.
    for name in ("containerd", "kubernetes"):
        assert_predicted(named(report["launchers"], name), job)
        assert_verdict_is_the_jobs_fate(named(report["launchers"], name), job)
    assert_trial_is_the_jobs_fate(named(report["launchers"], "kubernetes"), job)
    return job, report


@pytest.mark.parametrize(
    ("unit", "spec", "memlock"),
    [
        pytest.param(None, None, 8 * MIB, id="stock"),
        pytest.param("16M", None, 16 * MIB, id="a low limit in the unit"),
        pytest.param("infinity", BASE_WITH_MEMLOCK.format(MIB), MIB, id="a low one in the spec"),
        pytest.param(None, ".", 8 * MIB, id="a generated spec"),
    ],
)
def test_a_pod_that_fails_is_predicted_and_cured(kubernetes, unit, spec, memlock):
    node = kubernetes.node
    if unit:
        node.drop_in("containerd", f"LimitMEMLOCK={unit}", restart=not spec)
    if spec:
        base_spec(node, spec)
    job, report = job_and_report(node)
    assert (job.passed, job.limits["memlock"]["soft"]) == (False, memlock)
    assert "compute" in report["roles"]

    apply_fix(kubernetes, node, finding(report, "memlock_low", launcher="kubernetes", scope="node"))
    job, report = job_and_report(node)
    assert job.passed
    assert not findings(report, code="memlock_low")


def test_a_limit_in_the_base_spec_wins_over_the_units(kubernetes):
    base_spec(kubernetes.node, BASE_WITH_MEMLOCK.format(1024 * MIB))
    job, _ = job_and_report(kubernetes.node)
    assert (job.passed, job.limits["memlock"]["soft"]) == (True, 1024 * MIB)


def test_the_1024_files_of_a_generated_spec_are_named_and_cured(kubernetes):
    node = kubernetes.node
    node.configure('boot_grace = "0s"\nrequired_nofile = 4096\n')
    node.drop_in("containerd", "LimitMEMLOCK=infinity", restart=False)
    base_spec(node)
    job, report = run_job(node, "--fds 2000"), node.report(launcher="kubernetes")
    assert_predicted(named(report["launchers"], "kubernetes"), job)
    assert (job.errno, bounds(job.limits["nofile"])) == ("EMFILE", (1024, 1024))
    assert bounds(job.limits["memlock"]) == (UNLIMITED, UNLIMITED)

    apply_fix(kubernetes, node, finding(report, "nofile_low", launcher="kubernetes"))
    job, report = run_job(node, "--fds 2000"), node.report(launcher="kubernetes")
    assert_predicted(named(report["launchers"], "kubernetes"), job)
    assert job.passed
    assert not findings(report, code="nofile_low", launcher="kubernetes")
