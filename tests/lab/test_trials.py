"""Trials leave nothing behind, and survive a libibverbs that hangs, crashes or refuses."""

import errno
import json

import pytest

from harness.changes import FORGET
from harness.install import FAULTY_VERBS_DIRECTORY
from harness.jobs import VERBS_JOB, Job, next_pd_number
from harness.node import wait_for
from harness.rails import rail
from harness.reports import alarms, finding, findings, named, node_failures

SERVICE_PROCESSES = "cat /sys/fs/cgroup/system.slice/rdma-health.service/cgroup.procs"
STEPS = {
    "get_device_list": "list",
    "open_device": "open",
    "query_device": "open",
    "alloc_pd": "pd",
    "create_cq": "cq",
    "create_qp": "qp",
    "reg_mr": "mr",
    "modify_qp": "rtr",
}


def calls(*always):
    """Every call. One code path serves them all, so most are left to the wide run."""
    return [pytest.param(call, marks=[pytest.mark.wide] * (call not in always)) for call in STEPS]


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.wide)])
def test_trials_leave_no_object_descriptor_or_child(lab, count):
    node = lab.head

    def held():
        return node.out(f"""
            rdma resource show
            for pid in $({SERVICE_PROCESSES}); do echo $pid; ls /proc/$pid/fd | wc -l; done
        """)

    node.report()
    first, before = next_pd_number(node), held()
    asked = f"'http://localhost/v1/check?fresh=1#[1-{count}]'"
    node.run(f"curl -fsS --unix-socket /run/rdma-health/http.sock {asked}", timeout=900)
    assert next_pd_number(node) - first > count
    assert held() == before


@pytest.mark.slice
def test_a_trial_gets_to_rtr_and_sends_nothing(lab):
    """The interface is silent by itself: it asks for no router. Its MAC gives it a GID but no address."""
    node = lab.head
    node.change(
        """ip link add quiet type veth peer name sink; ip link set quiet addrgenmode none
        sysctl -qw net.ipv6.conf.quiet.mldv2_unsolicited_report_interval=1 net.ipv6.conf.quiet.accept_ra=0
        ip link set sink up; ip link set quiet up; ip address add fe80::99/64 dev quiet nodad
        ip address add 10.0.1.1/24 dev quiet; ip address add 2001:db8::1/64 dev quiet nodad
        rdma link add rxe1 type rxe netdev quiet; mkdir -p /etc/ucx""",
        undo=f"{FORGET}; ip link delete quiet",
    )

    def sent():
        return int(node.out("cat /sys/class/net/quiet/statistics/tx_packets"))

    def connected(*paths):
        load = {"memlock": "unlimited", "bytes_per_device": 4096}
        order = {"devices": [{"name": "rxe1"}], "load": load, "paths": {"rxe1": paths}}
        lines = node.out(f"rdma-health try-verbs '{json.dumps(order)}'").split()
        events = {kind: event for line in lines for kind, event in json.loads(line).items()}
        return [refusal for _, refusal in events["Connected"]["paths"]]

    def path(gid):
        return {"port": 1, "gid_index": gid["index"], "gid": gid["address"], "pkey_index": 0}

    gids = {gid["address"]: gid for gid in rail(node.report(), "rxe1")["gids"]}
    (link_local,) = (gid for gid in gids.values() if gid["prefix_length"] is None)
    ipv4, ipv6 = gids["::ffff:10.0.1.1"], gids["2001:db8::1"]
    before = sent()
    assert connected(path(ipv4), path(ipv6), path(gids["fe80::99"])) == [None] * 3
    for gid in (link_local, ipv6):
        node.run(f"echo UCX_IB_GID_INDEX={gid['index']} >/etc/ucx/ucx.conf")
        report = node.report()
        assert named(report["devices"], "rxe1")["trial"]["result"] == "ok"
        assert not findings(report, code="trial_failed")
    assert sent() == before

    # This is why the service leaves out a GID whose address the interface does not have.
    assert connected(path(link_local)) != [None]
    assert sent() > before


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

    @pytest.mark.parametrize("call", calls("get_device_list", "modify_qp"))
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

    @pytest.mark.parametrize("call", calls("open_device", "reg_mr", "modify_qp"))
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
            pytest.param("reg_mr", "ENOMEM", "device_exhausted", marks=pytest.mark.wide),
            ("create_cq", "EINVAL", "trial_failed"),
            pytest.param("create_qp", "EIO", "trial_failed", marks=pytest.mark.wide),
        ],
    )
    def test_a_refusal_under_no_limit_fails_the_node_once_it_repeats(self, node, call, error, code):
        node.run(f"echo {call} {getattr(errno, error)} >/run/faulty-verbs")
        assert not node_failures(node.report())
        report = node.report()
        assert self.trial(report) == ("fail", STEPS[call], error)
        finding(report, code, severity="fail", scope="node", step=STEPS[call])
        assert not [f for f in report["findings"] if "memlock" in f["code"]]

    def test_only_efa_may_refuse_reliable_connections(self, node):
        node.run(f"echo create_rc_qp {errno.EOPNOTSUPP} >/run/faulty-verbs")
        assert self.trial(node.report()) == ("fail", "qp", "EOPNOTSUPP")
        node.run("echo efa 1 >/run/faulty-verbs")
        assert self.trial(node.report()) == ("ok", None, None)

    def test_a_card_that_demands_relaxed_ordering_passes(self, node):
        node.run("echo relaxed_only 1 >/run/faulty-verbs")
        faulty = f"LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY}"
        ordered = Job.parse(node.login(f"{faulty} {VERBS_JOB}", check=False))
        assert (ordered.step, ordered.passed) == ("mr", False)

        report = node.report()
        (trial,) = named(report["launchers"], "ssh")["trials"]
        assert trial["result"] == "ok" and trial["pinned_bytes"] >= report["required_memlock"]
        alone = node.login(f"{faulty} rdma-health preflight --json", check=False)
        assert json.loads(alone.stdout)["status"] == "ok", alone.stdout

    def test_a_refusal_at_rtr_is_named_and_ends_with_its_gid(self, node):
        node.run(f"echo modify_qp {errno.ENOMEM} >/run/faulty-verbs")
        assert not node_failures(node.report())
        report = node.report()
        assert self.trial(report) == ("fail", "rtr", "ENOMEM")
        found = finding(report, "trial_failed", severity="fail", scope="node", step="rtr")
        assert "GID 1 (10.0.0.1)" in found["summary"] and "ENOMEM" in found["summary"]
        assert len(alarms(report)) == 1

        renumber = "ip -4 address flush dev eth1; ip address add {}/24 dev eth1"
        node.run(renumber.format("10.0.0.3"))
        try:
            wait_for(
                lambda: not findings(node.report(fresh=False), code="trial_failed"), "its end", 9
            )
        finally:
            node.run(f"{FORGET}; {renumber.format('10.0.0.1')}; systemctl start rdma-health")

    def test_what_a_route_lookup_can_answer_raises_no_alarm(self, node):
        node.run(f"echo modify_qp {errno.ETIMEDOUT} >/run/faulty-verbs")
        node.report()
        report = node.report()
        assert "ETIMEDOUT" in finding(report, "trial_failed", severity="info")["summary"]
        assert report["status"] == "ok"

    def test_dma_buf_stands_in_for_a_peer_memory_module(self, node):
        def status():
            driver = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  555.58.02"
            made_up = f"mount -t tmpfs none /proc/driver; cd /proc/driver; mkdir nvidia; echo {driver} >nvidia/version"
            gpu = "[[class]]\nname = 'gpu'\nhosts = 'head'\ngpu_peer_memory = true\n"
            check = f"LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY} rdma-health check --json --config /run/gpu.toml"
            node.write("/run/gpu.toml", f'boot_grace = "0s"\n{gpu}')
            done = node.run(f"unshare --mount sh -ec '{made_up}; {check}'", check=False)
            return [found["code"] for found in json.loads(done.stdout)["findings"]]

        # Soft-RoCE takes no dma-buf.
        assert "gpu_peer_memory_missing" in status()
        node.run(f"echo reg_dmabuf_mr {errno.EBADF} >/run/faulty-verbs")
        assert not {"gpu_peer_memory_missing", "source_unreadable"} & set(status())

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
