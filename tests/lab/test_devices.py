"""Failures that memlock does not explain, or not alone: access, capacity, ports and running jobs."""

import json

import pytest

from harness.changes import FORGET, add_devices, apply_fix, limits_conf
from harness.jobs import MIB, VERBS_JOB, Job, hold, hold_in_slurm, run_job
from harness.rails import change_rail
from harness.reports import alarms, bounds, finding, findings, named, node_failures

SERVICES = "/sys/fs/cgroup/system.slice"


def repeated_report(node, **query):
    """The service fails a node for an unexplained trial only when that repeats."""
    node.report()
    return node.report(**query)


def trial_of(report, launcher):
    (trial,) = named(report["launchers"], launcher)["trials"]
    return trial["result"], trial["step"], trial["errno"]


def assert_memlock_is_not_blamed(report):
    assert not [f for f in report["findings"] if "memlock" in f["code"]], alarms(report)


def test_root_passes_a_low_limit_but_a_check_by_root_does_not(lab):
    limits_conf(lab.node, "* - memlock 64", "root - memlock 64")
    assert run_job(lab, "ssh", user="root").passed
    done = lab.node.run("rdma-health check --json --launcher ssh", check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, trial_of(report, "ssh")) == (2, ("fail", "mr", "ENOMEM"))
    finding(report, "memlock_low", launcher="ssh")


def test_root_of_a_user_namespace_is_held_to_the_limit(lab):
    inside = "ulimit -l 64; unshare --map-root-user"
    job = Job.parse(lab.node.login(f"{inside} {VERBS_JOB}", check=False))
    assert (job.step, job.errno) == ("mr", "ENOMEM")
    done = lab.node.login(f"{inside} rdma-health check --json --launcher current", check=False)
    report = json.loads(done.stdout)
    assert done.returncode == 2
    assert trial_of(report, "current")[0] != "ok"
    finding(report, "memlock_low", launcher="current")


def test_a_limit_of_zero_gives_eperm(lab):
    limits_conf(lab.node, "* - memlock 0")
    job, report = run_job(lab, "ssh"), lab.node.report(launcher="ssh")
    assert ("fail", job.step, job.errno) == trial_of(report, "ssh") == ("fail", "mr", "EPERM")
    finding(report, "memlock_low", launcher="ssh", severity="fail")


def test_a_low_address_space_limit_fails_the_buffer(lab):
    limits_conf(lab.node, "* - memlock unlimited", "* soft as 20480")
    job, report = run_job(lab, "ssh"), lab.node.report(launcher="ssh")
    assert (job.step, job.errno) == ("buffer", "ENOMEM")
    assert bounds(named(report["launchers"], "ssh")["job"]["as"]) == bounds(job.limits["as"])
    assert report["status"] == "fail"
    assert_memlock_is_not_blamed(report)
    apply_fix(lab, lab.node, finding(report, "address_space_low", launcher="ssh"))
    assert run_job(lab, "ssh").passed


def limit_cgroup(node, cgroup, limit):
    node.change(
        f"""echo +rdma >/sys/fs/cgroup/cgroup.subtree_control
        echo +rdma >{SERVICES}/cgroup.subtree_control
        echo rxe0 {limit} >{cgroup}/rdma.max""",
        undo=f"echo rxe0 hca_handle=max hca_object=max >{cgroup}/rdma.max",
    )


@pytest.mark.parametrize(
    ("limit", "step"), [("hca_handle=0", "open"), ("hca_object=1", "cq"), ("hca_object=3", "mr")]
)
def test_C5b_the_rdma_cgroup_of_one_launcher(lab, limit, step):
    limit_cgroup(lab.node, f"{SERVICES}/slurmd.service", limit)
    job, report = run_job(lab, "slurm"), lab.node.report()
    assert (job.step, job.errno) == (step, "EAGAIN")
    found = finding(report, "device_exhausted", launcher="slurm", severity="fail", scope="node")
    assert found["step"] == step
    assert "rdma.max" in json.dumps(found)
    assert_memlock_is_not_blamed(report)
    assert named(report["launchers"], "sge")["status"] == "ok"


def test_C5b_a_device_that_refuses_the_trial_too(lab):
    limit_cgroup(lab.node, SERVICES, "hca_object=3")
    report = repeated_report(lab.node)
    assert trial_of(report, "slurm") == ("fail", "mr", "EAGAIN")
    found = finding(report, "device_exhausted", severity="fail", scope="node")
    assert "memlock" in json.dumps(found).lower(), "it should say that memlock is not the cause"
    assert_memlock_is_not_blamed(report)


def test_the_largest_cq_is_the_one_reported(lab):
    report = lab.node.report()
    largest = named(report["devices"], "rxe0")["caps"]["max_cqe"]
    assert run_job(lab, "ssh", f"--cqe {largest}").passed
    job = run_job(lab, "ssh", f"--cqe {largest + 1}")
    assert (job.step, job.errno) == ("cq", "EINVAL")
    log = f"UCX ERROR ibv_create_cq(cqe={largest + 1}) failed: Invalid argument\n"
    done = lab.node.run("rdma-health explain --json", stdin=log.encode(), check=False)
    (match,) = json.loads(done.stdout)["matches"]
    assert (match["step"], match["cause"]) == ("cq", "device_capacity")


def close_device_node(node, mode, group="root"):
    path = "/dev/infiniband/uverbs0"
    node.change(
        f"chgrp {group} {path}; chmod {mode} {path}", undo=f"chgrp root {path}; chmod 666 {path}"
    )


def test_a_device_node_that_only_root_can_open(lab):
    close_device_node(lab.node, 600)
    assert run_job(lab, "ssh", user="root").passed
    job = run_job(lab, "ssh")
    assert job.step == "open"
    report = repeated_report(lab.node)
    found = finding(report, "device_node_closed", device="rxe0", severity="fail", scope="node")
    assert_memlock_is_not_blamed(report)
    apply_fix(lab, lab.node, found)
    assert run_job(lab, "ssh").passed
    assert not alarms(lab.node.report())


def test_a_device_node_for_the_users_group_is_unknown(lab):
    close_device_node(lab.node, 660, "alice")
    assert run_job(lab, "ssh").passed
    report = repeated_report(lab.node)
    finding(report, "device_node_restricted", device="rxe0")
    assert not node_failures(report)
    assert report["status"] == "unknown"


@pytest.mark.parametrize(
    ("setting", "step"), [("DevicePolicy=closed", "open"), ("PrivateDevices=yes", "list")]
)
def test_a_unit_that_keeps_its_jobs_from_the_devices_is_not_ok(lab, setting, step):
    lab.node.drop_in("slurmd", setting)
    assert run_job(lab, "slurm").step == step
    report = lab.node.report()
    assert (report["status"], named(report["launchers"], "sge")["status"]) == ("unknown", "ok")
    found = finding(report, "device_node_restricted", launcher="slurm")
    assert "override.conf:2" in found["summary"]
    apply_fix(lab, lab.node, found)
    assert run_job(lab, "slurm").passed
    assert lab.node.report()["status"] == "ok"


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/etc/libibverbs.d/rxe.driver", "provider_missing"),
        ("/dev/infiniband/uverbs0", "device_node_missing"),
    ],
)
def test_a_device_in_sysfs_that_libibverbs_does_not_list(lab, path, code):
    hidden = "/dev/hidden" if path.startswith("/dev") else "/var/lib/lab/hidden"
    lab.node.change(f"mv {path} {hidden}", undo=f"mv {hidden} {path}")
    job = run_job(lab, "ssh")
    assert (job.step, job.errno) == ("list", "ENOENT")
    report = repeated_report(lab.node)
    finding(report, code, device="rxe0", severity="fail", scope="node")
    assert_memlock_is_not_blamed(report)


def test_without_libibverbs_the_rest_of_the_report_stands(lab):
    library = "$(realpath /usr/lib/x86_64-linux-gnu/libibverbs.so.1)"
    lab.node.change(f"mv {library} /var/lib/lab/hidden", undo=f"mv /var/lib/lab/hidden {library}")
    report = repeated_report(lab.node)
    finding(report, "libibverbs_missing")
    assert named(report["launchers"], "slurm")["job"]["memlock"]["soft"] == "unlimited"
    assert named(report["devices"], "rxe0")["ports"][0]["state"] == "active"


def test_a_port_goes_down_and_comes_back_and_its_device_is_removed(lab):
    node = lab.node
    add_devices(node, 1)
    assert not alarms(node.report())

    node.run("ip link set dummy1 down")
    report = node.report()
    finding(report, "port_lost", device="rxe1", port=1)
    assert named(report["devices"], "rxe1")["ports"][0]["state"] == "down"
    node.run("ip link set dummy1 up")
    assert not alarms(node.report())

    node.run("rdma link delete rxe1")
    finding(node.report(), "device_gone", device="rxe1")
    node.run("systemctl restart rdma-health")
    report = node.report()
    finding(report, "device_gone", device="rxe1")
    assert trial_of(report, "slurm")[0] == "ok"


def test_a_port_that_was_never_up_is_no_fault(lab):
    lab.node.change(
        "ip link add unused type dummy; rdma link add rxe9 type rxe netdev unused",
        undo=f"{FORGET}; ip link delete unused",
    )
    report = lab.node.report()
    assert not named(report["devices"], "rxe9")["usable"]
    assert (report["status"], report["required_memlock"]) == ("ok", 48 * MIB), alarms(report)


def test_the_only_port_goes_down(lab):
    lab.node.report()
    change_rail(lab, "ip link set eth1 down")
    finding(lab.node.report(), "no_active_port", severity="fail", scope="node")
    assert lab.node.get("/v1/check?launcher=slurm")[0] == 503


@pytest.mark.parametrize(
    ("resource", "options", "limits"),
    [
        ("memlock", "", f"--memlock={50 * MIB}"),
        ("nofile", "--pin 4096 --fds 1000", "--nofile=1024"),
        ("max_map_count", "--pin 4096 --maps 64000", ""),
    ],
    ids=["memlock", "nofile", "mappings"],
)
def test_a_job_close_to_its_limit(lab, resource, options, limits):
    job = hold(lab.node, options, limits=limits)
    report = lab.node.report()
    found = json.dumps(finding(report, "job_near_limit", severity="warn", scope="job"))
    assert resource in found and str(job.pid) in found
    assert report["status"] == "ok"


def test_a_running_slurm_job_is_described(lab):
    job_id, job = hold_in_slurm(lab)
    report = lab.node.report()
    (seen,) = report["jobs"]
    assert (seen["pid"], seen["user"]) == (job.pid, "alice")
    assert (seen["launcher"], seen["job_id"]) == ("slurm", job_id)
    assert (seen["limits"], seen["pinned_bytes"]) == (job.limits, 48 * MIB)
    assert not alarms(report)


def peak_private_kib(node):
    """The daemon's peak memory without its code, of which a first job makes it load more."""
    pid = "$(systemctl show --value -p MainPID rdma-health)"
    peak, code = node.out(f"awk '/^(VmHWM|RssFile)/ {{ print $2 }}' /proc/{pid}/status").split()
    return int(peak) - int(code)


@pytest.mark.wide
def test_a_process_that_leaks_qps_is_named_and_does_not_swell_the_service(lab):
    count = 30_000  # Two mappings each: about what one process can hold.
    lab.node.run("systemctl restart rdma-health")
    lab.node.report()
    before = peak_private_kib(lab.node)
    job = hold(lab.node, f"--pin 4096 --qps {count}")

    report = lab.node.report()
    device = named(report["devices"], "rxe0")
    assert device["in_use"]["qp"] == count + 1  # The kernel has one of its own.
    assert (device["holders"][0]["pid"], device["holders"][0]["objects"]["qp"]) == (job.pid, count)
    assert str(job.pid) in json.dumps(finding(report, "job_holds_many_objects", scope="job"))
    assert not findings(report, scope="node", severity="fail")
    assert not [source for source in report["sources"] if source["state"] == "timeout"]
    # The kernel's list of these QPs alone is over 3 MiB.
    assert peak_private_kib(lab.node) - before < 1024
    print({source["name"]: source["seconds"] for source in report["sources"]})
