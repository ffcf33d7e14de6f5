"""The Helm chart, at a site whose pods are not root. Both nodes start with too low a limit."""

import json
import re

import pytest

from harness import kubernetes_chart as chart
from harness.changes import apply_fix
from harness.kubernetes import CONTAINERD
from harness.kubernetes_control import dry_patch, kubectl
from harness.kubernetes_pods import PATIENCE, get, log, run_job
from harness.node import wait_for
from harness.reports import finding, named

FOREIGN_TAINT = {"key": "lab", "value": "another", "effect": "PreferNoSchedule"}
ENFORCING = (chart.NOT_ROOT, "condition.enforceCodes={memlock_low}", "condition.maxTainted=1")
# When and how fast something was read, and events, which each daemon has from its own start.
PASSING = {"collected_at", "age_seconds", "seconds", "events", "events_since", "counters"}


def everything(lab):
    """The cluster's objects, what is set on its nodes, and the hosts' files with our name."""
    kinds = kubectl("api-resources", "--verbs=list", "--output=name").split()
    kinds = set(kinds) - {"events", "events.events.k8s.io", "componentstatuses"}
    objects = kubectl("get", ",".join(kinds), "--all-namespaces", "--output=name").split()
    nodes = [
        (
            node["metadata"]["labels"],
            node["spec"],
            sorted(condition["type"] for condition in node["status"]["conditions"]),
        )
        for node in get("nodes")["items"]
    ]
    # The image and the pods' logs are the kubelet's to remove, in its own time. What systemd
    # keeps for a running service is the package's, whose reader starts when it is first needed.
    files = """
        find /etc /dev /run /tmp /var -path /var/lib/containerd -prune -o -path /var/log -prune \\
            -o -path /run/systemd -prune -o -name 'systemd-private-*' -prune \\
            -o -path '*rdma-health*' -print -o -name '*.at-start' -print 2>/dev/null | sort
        ls /var/lib/kubelet/pods; stat -c '%F %a %u' /dev/infiniband /dev/infiniband/*
    """
    return sorted(objects), nodes, lab.each(lambda node: node.out(files))


@pytest.fixture(scope="module")
def before(kubernetes_as_it_is):
    """Installs the chart, and gives the cluster as it was without it."""
    lab = kubernetes_as_it_is
    chart.uninstall()
    taints = json.dumps({"spec": {"taints": [FOREIGN_TAINT]}})
    for name in lab.NAMES:
        kubectl("patch", "node", name, f"--patch={taints}")
    found = everything(lab)
    chart.deploy(chart.NOT_ROOT)
    yield found
    chart.uninstall()


@pytest.fixture
def cluster(before, kubernetes):
    return kubernetes


def lasting(value):
    if isinstance(value, dict):
        return {key: lasting(it) for key, it in value.items() if key not in PASSING}
    return list(map(lasting, value)) if isinstance(value, list) else value


def cure(lab, node):
    report = chart.report(node)
    apply_fix(lab, node, finding(report, "memlock_low", launcher="kubernetes", scope="node"))
    chart.report(node)  # Sooner than the next cycle.


def await_log(node, words):
    def has_them():
        return words in log(node, chart.pod_on(node), "condition")

    wait_for(has_them, f"{node.name} to log {words!r}", PATIENCE, pause=3)


def await_tainted(node):
    wait_for(lambda: chart.tainted() == [node.name], f"{node.name}'s taint", PATIENCE, pause=3)


def test_the_pod_gives_the_packages_report(cluster):
    node = cluster.node
    # Only the reader can read this file, and only a trial with a lifted limit can prove ssh's.
    node.run("chmod 600 /etc/ssh/sshd_config")

    def undisturbed():
        """Each daemon takes the other's trial for a job."""
        both = chart.report(node), node.report()
        return None if any(report["jobs"] for report in both) else both

    of_pod, of_package = wait_for(undisturbed, "a moment with one trial at a time", PATIENCE)
    assert named(of_pod["launchers"], "ssh")["trials"][0]["result"] == "ok"
    assert named(of_pod["launchers"], "kubernetes")["trials"][0]["errno"] == "ENOMEM"
    assert lasting(of_pod) == lasting(of_package)


def test_no_process_is_root_and_only_the_reader_has_capabilities(cluster):
    def status(command):
        script = f"""
            pid=$(pgrep --full '^(/usr/bin/)?rdma-health {command}')
            cat /proc/$pid/status
            echo "Interfaces: $(tail -n +3 /proc/$pid/net/dev | wc -l)"
            echo "Tokens: $(find /proc/$pid/root/run/ -name token -type f | wc -l)"
        """
        return dict(re.findall(r"^(\w+):\s*(\S+)", cluster.node.out(script), re.MULTILINE))

    daemon, reader = status("serve --path"), status("reader --listen")
    condition = status("node-condition")
    all_three = (daemon, reader, condition)
    assert len({it["Uid"] for it in all_three} - {"0"}) == 3
    assert [it["NoNewPrivs"] for it in all_three] == ["1", "1", "1"]
    assert [it["Tokens"] for it in all_three] == ["0", "0", "1"]
    four = sum(1 << bit for bit in (2, 19, 21, 34))
    for kind in ("CapEff", "CapPrm", "CapBnd"):
        assert [int(it[kind], 16) for it in all_three] == [0, four, 0]
    assert reader["Interfaces"] == "1"


def test_cluster_takes_its_targets_from_the_nodes(cluster):
    def compare(option):
        node = cluster.node
        done = node.run(
            f"""ctr --namespace k8s.io tasks exec --exec-id $$ \\
                {chart.container_id(node, "condition")} rdma-health cluster --json --timeout 2m {option}""",
            check=False,
            timeout=PATIENCE,
        )
        assert done.returncode == 2, done.stderr
        summary = json.loads(done.stdout)
        assert not summary["unread"]
        return [it["hosts"]["list"] for it in summary["findings"] if it["code"] == "memlock_low"]

    assert compare("--kubernetes-nodes") == ["n[001-002]"]
    assert compare("--kubernetes-nodes=kubernetes.io/hostname=n002") == ["n002"]


def test_a_low_limit_sets_the_condition_and_the_fix_clears_it(cluster):
    node = cluster.node
    assert chart.await_condition(node, "True")["message"].startswith("memlock_low: ")
    await_log(node, "not enforced")
    assert not chart.tainted()
    assert not run_job(node).passed

    cure(cluster, node)
    chart.await_condition(node, "False")
    assert run_job(node).passed
    assert chart.condition("n002")["status"] == "True"


def test_a_pods_account_can_change_only_what_is_ours_on_its_own_node(cluster):
    pod = chart.pod_on(cluster.node)["metadata"]["name"]
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod}"]
    token = kubectl("create", "token", "rdma-health", chart.namespace(), *bound).strip()

    def refusal(path, change):
        return dry_patch(token, f"/api/v1/nodes/{path}", change).get("message")

    ours = {"metadata": {"labels": {"rdma-health/tainted": "true"}}}
    assert refusal("n001", ours) is None
    ready = {"type": "Ready", "status": "False"}
    for words, arguments in {
        "only the node that it runs on": ("n002", ours),
        "no other taint": ("n001", {"spec": {"taints": []}}),
        "no other condition": ("n001/status", {"status": {"conditions": [ready]}}),
        "a node's labels": ("n001", {"metadata": {"labels": {"kubernetes.io/os": None}}}),
        "a node's metadata": ("n001", {"metadata": {"annotations": {"a": "b"}}}),
        "a node's spec": ("n001", {"spec": {"unschedulable": True}}),
        "a node's status": ("n001/status", {"status": {"capacity": {"pods": 1}}}),
    }.items():
        assert words in refusal(*arguments)


def test_enforcement_is_capped_and_only_a_passed_check_ends_it(cluster):
    first, second = cluster.nodes
    since = chart.await_condition(second, "True")["lastTransitionTime"]
    # The new pod there remembers nothing, and cannot tell the limit.
    second.write("/etc/containerd/config.toml", "[unfinished")
    chart.deploy(*ENFORCING)
    await_tainted(first)
    await_log(second, "memlock_low is not proved mended")
    kept = chart.condition(second.name)
    assert (kept["status"], kept["lastTransitionTime"]) == ("True", since)

    second.write("/etc/containerd/config.toml", CONTAINERD)
    second.run("systemctl restart containerd")  # Until then, it may have read something else.
    chart.report(second)
    await_log(second, "would exceed the cap of 1")
    assert chart.tainted() == [first.name]

    cure(cluster, first)
    chart.await_condition(first, "False")
    assert first.name not in chart.tainted()
    assert FOREIGN_TAINT in get("node", first.name)["spec"]["taints"]
    await_tainted(second)


def test_uninstalling_leaves_nothing(cluster, before):
    chart.deploy(*ENFORCING)
    wait_for(chart.tainted, "a taint", PATIENCE, pause=3)
    assert everything(cluster) != before
    chart.uninstall()
    try:  # Kubernetes removes what depended on an object a little after it.
        wait_for(lambda: everything(cluster) == before, "the rest to go", 300, pause=10)
    except TimeoutError:
        assert everything(cluster) == before
