"""A node with containerd's stock limit, under a chart that enforces `memlock_low`."""

import pytest

from harness import guests
from harness import kubernetes_chart as chart
from harness.changes import apply_fix
from harness.jobs import MIB
from harness.kubernetes import Kubernetes, LoneNode
from harness.kubernetes_pods import PATIENCE, WITH_DEVICE, base_spec, run_job
from harness.node import wait_for
from harness.predictions import assert_predicted, assert_trial_is_the_jobs_fate
from harness.reports import finding, named, node_failures

ENFORCING = (
    "condition.enforceCodes={memlock_low}",
    "condition.interval=5s",
    r"nodeSelector.kubernetes\.io/hostname=n001",
)
# As in the examples of NVIDIA's network operator.
ROOT = {"capabilities": {"add": ["IPC_LOCK"]}}
NOT_ROOT = ROOT | {"runAsUser": 1000}


@pytest.fixture
def cluster(request, release):
    """Run alone, as in the slice, the case boots one node, and drops it without tidying up."""
    if len(request.session.items) > 1 or Kubernetes.running():
        yield request.getfixturevalue("kubernetes")
        chart.uninstall()
        return
    with guests.locked():
        try:
            lab = LoneNode.up(release)
            chart.load_image(lab)
            yield lab
        finally:
            guests.down(keep_logs=True)


@pytest.mark.slice
def test_it_is_tainted_only_while_the_sites_pods_are_not_root_and_would_fail(cluster):
    node = cluster.node
    base_spec(node, f"del(.process.rlimits) | {WITH_DEVICE}")
    chart.deploy(*ENFORCING)
    job = run_job(node, context=ROOT)
    assert (job.passed, job.limits["memlock"]["soft"]) == (True, 8 * MIB)
    assert chart.await_condition(node, "False")["message"].startswith("memlock_low: ")
    report = chart.report(node, "")
    finding(report, "memlock_low", launcher="kubernetes", severity="warn")
    assert not node_failures(report) and not chart.tainted()

    chart.deploy(*ENFORCING, chart.NOT_ROOT)
    job = run_job(node, context=NOT_ROOT)
    assert not job.passed
    wait_for(lambda: chart.tainted() == [node.name], "the taint", PATIENCE, pause=2)
    assert chart.condition(node.name)["status"] == "True"
    report = chart.report(node, "")
    assert_predicted(named(report["launchers"], "kubernetes"), job)
    assert_trial_is_the_jobs_fate(named(report["launchers"], "kubernetes"), job)

    apply_fix(cluster, node, finding(report, "memlock_low", severity="fail", scope="node"))
    assert run_job(node, context=NOT_ROOT).passed
    chart.report(node)  # Sooner than the next cycle.
    chart.await_condition(node, "False")
    assert not chart.tainted()
