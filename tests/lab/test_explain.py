"""`explain` on the logs of real failures of UCX and perftest."""

import json

import pytest

AS_ALICE = "setpriv --reuid alice --regid alice --init-groups"
# Under a low limit it retries for ever, and prints as it goes.
UCX = (
    "sh -c 'timeout 30 ucx_perftest -l -t am_lat -n 10 -w 1 -d rxe0:1 -x rc_verbs 2>&1"
    " | head -n 30'"
)
PERFTEST = "ib_write_bw -F -n 5 -s 1M -p 18600"
CGROUP = "/sys/fs/cgroup/explain"


def memlock(limit):
    return f"prlimit --memlock={limit}"


def after(script):
    """Runs the script first, in a mount namespace that only the job shares."""
    return f"unshare --mount sh -ec '{script}; exec \"$@\"' sh {memlock('unlimited')}"


def rdma_max(limits):
    return after(f"echo rxe0 {limits} >{CGROUP}/rdma.max; echo $$ >{CGROUP}/cgroup.procs")


NO_PROVIDER = after("mount -t tmpfs none /etc/libibverbs.d")
CLOSED_DEVICE = after(
    "mount -t tmpfs none /mnt; cp -a /dev/infiniband/. /mnt; chmod 600 /mnt/uverbs*; "
    "mount --bind /mnt /dev/infiniband"
)


@pytest.fixture(scope="module")
def node(cluster):
    cluster.node.change(
        f"echo +rdma >/sys/fs/cgroup/cgroup.subtree_control; mkdir {CGROUP}",
        undo=f"echo rxe0 hca_handle=max hca_object=max >{CGROUP}/rdma.max; rmdir {CGROUP}",
    )
    yield cluster.node
    cluster.node.restore()


def log_of(node, tool, wrapper):
    script = {
        "ucx": f"{wrapper} {AS_ALICE} {UCX}",
        "perftest": f"""
            timeout 60 {PERFTEST} >/dev/null 2>&1 & server=$!
            timeout 30 sh -c 'until ss -ltn | grep -q :18600; do sleep 0.2; done'
            trap 'kill $server 2>/dev/null || true; wait' EXIT
            {wrapper} {AS_ALICE} timeout 60 {PERFTEST} 127.0.0.1
        """,
    }[tool]
    return node.run(f"exec 2>&1\n{script}", check=False).stdout


def explain(node, log, options=""):
    return node.run(f"rdma-health explain {options}", stdin=log.encode(), check=False)


@pytest.mark.parametrize(("tool", "result"), [("ucx", "Final:"), ("perftest", "BW average")])
def test_a_healthy_run_has_nothing_to_explain(node, tool, result):
    log = log_of(node, tool, memlock("unlimited"))
    assert result in log
    done = explain(node, log, "--json")
    assert (done.returncode, json.loads(done.stdout)["matches"]) == (0, [])


# The last column is the true cause. perftest gives neither an errno nor a limit: its log proves
# nothing, and the true cause must be among the suspects.
FAILURES = {
    "ucx-64k": ("ucx", memlock(65536), "mr", "memlock", "memlock"),
    "ucx-8m": ("ucx", memlock(8 << 20), "mr", "memlock", "memlock"),
    "ucx-0": ("ucx", memlock(0), "mr", "memlock", "memlock"),
    "ucx-cgroup": ("ucx", rdma_max("hca_handle=max hca_object=1"), "cq", *["device_capacity"] * 2),
    "perftest-64k": ("perftest", memlock(65536), "mr", "undetermined", "memlock"),
    "perftest-0": ("perftest", memlock(0), "mr", "memlock", "memlock"),
    "perftest-cgroup": (
        *("perftest", rdma_max("hca_handle=max hca_object=1")),
        *("mr", "undetermined", "device_capacity"),
    ),
    "perftest-provider": ("perftest", NO_PROVIDER, "list", "undetermined", "provider"),
    "perftest-access": ("perftest", CLOSED_DEVICE, "open", "undetermined", "access"),
}


WIDE = ["ucx-8m", "ucx-0", "perftest-0"]


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.wide] * (name in WIDE)) for name in FAILURES]
)
def test_a_failure_gets_its_step_and_no_wrong_cause(node, case):
    tool, wrapper, step, concluded, truth = FAILURES[case]
    log = log_of(node, tool, wrapper)
    done = explain(node, log, "--json")
    assert done.returncode == 2, log
    answer = json.loads(done.stdout)
    first = next(match for match in answer["matches"] if match["level"] == "error")
    assert (first["stack"], first["step"], answer["conclusion"]["cause"]) == (tool, step, concluded)
    assert truth in first["suspects"]
    assert first["hosts"]["list"] == (node.name if tool == "ucx" else "")


def test_c3_ends_in_the_heads_limit(lab):
    lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 64\n")
    lab.head.report()
    log = lab.head.login(f"srun --immediate=60 --label {UCX} 2>&1", check=False).stdout
    done = explain(lab.head, log, f"--cluster {lab.head.name},{lab.node.name}")
    assert done.stdout.endswith("\nCause: head's 64 KiB was propagated.\n"), log + done.stdout
