"""Periodic trials keep off a device that a job holds, but no other holder stops them for good."""

import pytest

from harness.jobs import hold, hold_in_slurm, next_pd_number
from harness.node import wait_for
from harness.reports import alarms, named

# With equal intervals, cycles count trial intervals, and a slow host changes no outcome.
EACH_SECOND = 'interval = "1s"\ntrial_interval = "1s"\n'
# 12 intervals that may each be a fifth longer, and the cycles that notice.
PAST_THE_LONGEST_POSTPONEMENT = 18


def listed_pids(node):
    return {job["pid"] for job in node.report(fresh=False)["jobs"]}


def trial_age(node):
    (trial,) = named(node.report(fresh=False)["launchers"], "slurm")["trials"]
    return trial["age_seconds"]


def trials_within(node, cycles):
    before = next_pd_number(node)
    node.wait_for_cycles(cycles)
    return next_pd_number(node) - before - 1


def test_a_slurm_job_is_seen_and_postpones_trials_for_as_long_as_it_runs(lab):
    """Linux before 5.14, as in Debian 11, cannot list a device's contexts."""
    node = lab.node
    job_id, job = hold_in_slurm(lab)
    report = node.report()
    assert named(report["sources"], "netlink")["state"] == "ok"
    assert [(seen["pid"], seen["job_id"]) for seen in report["jobs"]] == [(job.pid, job_id)]
    assert not alarms(report)

    node.configure(EACH_SECOND)
    node.wait_for_cycles(1)
    assert trials_within(node, PAST_THE_LONGEST_POSTPONEMENT) == 0

    lab.head.run(f"scancel {job_id}")
    wait_for(lambda: not listed_pids(node), "the job to end")
    assert trials_within(node, 4) > 0


@pytest.mark.wide
def test_holders_outside_any_service_or_job_postpone_trials_only_for_a_while(lab):
    node = lab.node
    node.configure(EACH_SECOND)
    scope = "systemd-run --quiet --scope"
    pids = {hold(node, "--pin 4096", user=user, wrapper=scope).pid for user in ("root", "alice")}
    for pid in pids:
        assert node.out(f"cat /proc/{pid}/cgroup").endswith(".scope")
    wait_for(lambda: listed_pids(node) == pids, "the service to see both holders")

    wait_for(lambda: trial_age(node) > 4, "trials to be postponed")
    assert trials_within(node, PAST_THE_LONGEST_POSTPONEMENT - 3) > 0
