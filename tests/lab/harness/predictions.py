"""Holds what the service predicts against what a real job gets."""

import json

from .jobs import VERBS_JOB, Job, run_job
from .reports import RESOURCES, bounds, named


def assert_predicted(launcher, job):
    """All five limits. The service is told only of a submitter's memlock, not of its other limits."""
    predicted, real = {}, {}
    for resource in RESOURCES:
        hard_only = resource != "memlock" and launcher["job"][resource]["from_submitter"]
        predicted[resource] = bounds(launcher["job"][resource])[hard_only:]
        real[resource] = bounds(job.limits[resource])[hard_only:]
    if launcher["name"] == "sge":  # Each queue and job sets these two, so they must be unknown.
        real |= {"stack": (None, None), "as": (None, None)}
    assert predicted == real


def assert_verdict_is_the_jobs_fate(launcher, job):
    assert launcher["status"] in (("ok", "warn") if job.passed else ("fail",)), job.output


def assert_trial_is_the_jobs_fate(launcher, job):
    failed = [(t["step"], t["errno"]) for t in launcher["trials"] if t["result"] != "ok"]
    assert launcher["trials"]
    assert failed[:1] == ([] if job.passed else [(job.step, job.errno)])


def job_and_report(lab, launcher, user=None, **query):
    """Runs a job, and returns it with a report that agrees with it."""
    job = run_job(lab, launcher, user=user or "alice")
    report = lab.node.report(launcher=launcher, user=user, **query)
    assert_predicted(named(report["launchers"], launcher), job)
    assert_verdict_is_the_jobs_fate(named(report["launchers"], launcher), job)
    tried = report
    if user or query:  # The service starts no trial for one user's or submitter's limit.
        given = {"launcher": launcher, "user": user, **query}
        options = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in given.items() if v)
        tried = json.loads(lab.node.run(f"rdma-health check --json {options}", check=False).stdout)
    unprivileged = job
    if user == "root":  # A trial never has the capability that frees root's job of the limit.
        command = f"setpriv --bounding-set=-ipc_lock {VERBS_JOB}"
        unprivileged = Job.parse(lab.node.login(command, user=user, check=False))
    assert_trial_is_the_jobs_fate(named(tried["launchers"], launcher), unprivileged)
    return job, report
