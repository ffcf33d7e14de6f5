"""Trials leave nothing behind, and survive a libibverbs that hangs, crashes or refuses."""

import errno

import pytest

from harness.install import FAULTY_VERBS_DIRECTORY
from harness.jobs import VERBS_JOB, Job, next_pd_number
from harness.reports import alarms, finding, named, node_failures

SERVICE_PROCESSES = "cat /sys/fs/cgroup/system.slice/rdma-health.service/cgroup.procs"
STEPS = {
    "get_device_list": "list",
    "open_device": "open",
    "query_device": "open",
    "alloc_pd": "pd",
    "create_cq": "cq",
    "create_qp": "qp",
    "reg_mr": "mr",
}


def test_200_trials_leave_no_object_descriptor_or_child(lab):
    node = lab.head

    def held():
        return node.out(f"""
            rdma resource show
            for pid in $({SERVICE_PROCESSES}); do echo $pid; ls /proc/$pid/fd | wc -l; done
        """)

    node.report()
    first, before = next_pd_number(node), held()
    asked = "'http://localhost/v1/check?fresh=1#[1-200]'"
    node.run(f"curl -fsS --unix-socket /run/rdma-health/http.sock {asked}", timeout=900)
    assert next_pd_number(node) - first > 200
    assert held() == before


class TestFaultyLibrary:
    @pytest.fixture(scope="class")
    def node(self, cluster):
        node = cluster.head
        node.change(":", undo="rm -f /run/faulty-verbs")
        node.write("/etc/rdma-health/config.toml", 'trial_timeout = "4s"\ninterval = "1h"\n')
        node.drop_in("rdma-health", f"Environment=LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY}")
        yield node
        node.restore()

    @pytest.fixture(autouse=True)
    def recovers(self, node):
        yield
        node.run("rm -f /run/faulty-verbs")
        assert not alarms(node.report())

    @staticmethod
    def trial(report):
        (trial,) = named(report["launchers"], "ssh")["trials"]
        return trial["result"], trial["step"], trial["errno"]

    @pytest.mark.parametrize("call", STEPS)
    def test_a_hang_is_ended_while_metrics_answer(self, node, call):
        seen = node.out(f"""
            echo {call} hang >/run/faulty-verbs
            ask() {{ curl -fsS --unix-socket /run/rdma-health/http.sock "$@"; }}
            ask 'http://localhost/v1/check?fresh=1' >/dev/null &
            until [ "$({SERVICE_PROCESSES} | xargs ps -o args= -p | grep -c try-verbs)" = 1 ]; do :; done
            hung=$(pgrep -f '^rdma-health try-verbs')
            ask http://localhost/metrics | grep -c ^rdma_health_last_collection_timestamp_seconds
            test -e /proc/$hung
            wait
            {SERVICE_PROCESSES} | wc -l
        """)
        assert seen.split() == ["1", "1"], "one timestamp in the metrics, and no child left"
        report = node.report(fresh=False)
        assert self.trial(report) == ("timeout", STEPS[call], None)
        finding(report, "trial_stuck")
        assert not node_failures(report)

    @pytest.mark.parametrize("call", STEPS)
    def test_a_crash_is_reported(self, node, call):
        node.run(f"echo {call} crash >/run/faulty-verbs")
        report = node.report()
        assert self.trial(report) == ("crashed", STEPS[call], None)
        finding(report, "trial_crashed")
        assert not node_failures(report)
        assert node.get("/metrics")[0] == 200
        assert len(node.out(SERVICE_PROCESSES).split()) == 1

    @pytest.mark.parametrize(
        ("call", "error", "code"),
        [
            ("create_cq", "ENOMEM", "device_exhausted"),
            ("reg_mr", "ENOMEM", "device_exhausted"),
            ("create_cq", "EINVAL", "trial_failed"),
            ("create_qp", "EIO", "trial_failed"),
        ],
    )
    def test_a_refusal_under_no_limit_fails_the_node_once_it_repeats(self, node, call, error, code):
        node.run(f"echo {call} {getattr(errno, error)} >/run/faulty-verbs")
        assert not node_failures(node.report())
        report = node.report()
        assert self.trial(report) == ("fail", STEPS[call], error)
        finding(report, code, severity="fail", scope="node", step=STEPS[call])
        assert not [f for f in report["findings"] if "memlock" in f["code"]]

    def test_a_device_with_few_memory_regions_passes(self, node):
        def job(regions):
            command = f"LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY} {VERBS_JOB} --mrs {regions}"
            return Job.parse(node.login(command, check=False))

        node.run("echo max_mr 8 >/run/faulty-verbs")
        assert job(8).passed
        one_too_many = job(9)
        assert (one_too_many.step, one_too_many.errno) == ("mr", "ENOMEM")

        report = node.report()
        assert named(report["devices"], "rxe0")["caps"]["max_mr"] == 8
        assert self.trial(report) == ("ok", None, None)
        (trial,) = named(report["launchers"], "ssh")["trials"]
        assert trial["pinned_bytes"] >= report["required_memlock"]
        assert not alarms(report)
