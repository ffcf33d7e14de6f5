"""Each case gives `promtool test rules` a state, and names every alert that may fire in it."""

import re
import subprocess

import pytest

from fleet import (
    CODES,
    GIB,
    INF,
    KIB,
    MIB,
    MINUTES,
    ROOT,
    RULES,
    Cluster,
    Host,
    promtool_test,
    rules,
    steady,
)

ALERTS = {rule["alert"]: rule for rule in rules(RULES[1])}


@pytest.fixture
def alpha():
    return Cluster()


@pytest.fixture
def fires(tmp_path, alpha):
    """Alerts are given as `Name label=value ...`, less "Rdma"; the cluster is alpha unless named."""

    def labels(alert):
        name, *pairs = alert.split()
        given = {"alertname": f"Rdma{name}", "cluster": "alpha"} | dict(p.split("=") for p in pairs)
        return "{" + ",".join(f'{key}="{value}"' for key, value in given.items() if value) + "}"

    def check(*alerts, clusters=(alpha,)):
        firing = 'group without (alertstate, problem, severity) (ALERTS{alertstate="firing"})'
        ever = firing.replace("(ALERTS", "(last_over_time(ALERTS").replace("})", "}[1h]))")
        samples = [{"labels": labels(alert), "value": 1} for alert in alerts]
        checks = [
            {"expr": ever, "eval_time": "1m", "exp_samples": []},
            {"expr": ever, "eval_time": f"{MINUTES}m", "exp_samples": samples},
            {"expr": firing, "eval_time": f"{MINUTES}m", "exp_samples": samples},
        ]
        promtool_test(tmp_path, clusters, promql_expr_test=checks)

    return check


RAIL = {"device": "mlx5_0", "port": "1"}
C1 = ("LauncherNotReady launcher=slurm code=memlock_low", "TrialFailing step=cq")
C3 = "SubmitLimitDrift launcher=slurm code=slurm_propagates_low_memlock"


def test_a_healthy_cluster_fires_nothing(fires):
    fires()


def test_a_low_daemon_limit(alpha, fires):
    alpha.nodes[0].low_memlock()
    fires(*C1)


def test_a_launcher_that_no_finding_explains(alpha, fires):
    alpha.nodes[0].launcher("fail")
    fires("LauncherNotReady launcher=slurm")


def test_one_cause_on_many_nodes_is_one_alert_that_names_ten(tmp_path):
    alpha, beta = Cluster(size=13), Cluster("beta")
    for node in [*alpha.nodes[1:], beta.nodes[0]]:
        node.low_memlock()
    expected = [
        {
            "exp_labels": {
                "cluster": cluster,
                "launcher": "slurm",
                "code": "memlock_low",
                "problem": "launcher_not_ready",
                "severity": "critical",
            },
            "exp_annotations": {
                "summary": f"RDMA jobs started by slurm fail on {count} node(s) of {cluster}: "
                "memlock_low",
                "nodes": nodes,
                "runbook_url": ALERTS["RdmaLauncherNotReady"]["annotations"]["runbook_url"],
            },
        }
        for cluster, count, nodes in [
            ("alpha", 12, ", ".join(f"n{i:02}" for i in range(1, 11)) + " and more"),
            ("beta", 1, "n00"),
        ]
    ]
    check = {"alertname": "RdmaLauncherNotReady", "eval_time": "3m", "exp_alerts": expected}
    promtool_test(tmp_path, [alpha, beta], alert_rule_test=[check])


def test_a_fault_of_the_whole_node_does_not_also_fire_for_each_launcher(alpha, fires):
    node = alpha.nodes[0].launcher("fail").set("launcher_ready", 0, launcher="sge")
    node.finding("no_active_port", "fail").set("port_active", 0, **RAIL)
    node.set("rail_active", 0, **RAIL)
    fires("NodeFailing code=no_active_port")


def test_a_users_own_failure_pages_nobody(alpha, fires):
    alpha.nodes[0].set("launcher_ready", 0, launcher="mpd")
    alpha.nodes[0].finding("memlock_low", "fail", "job", launcher="mpd")
    fires("JobsAtRisk code=memlock_low")


def test_a_low_limit_on_the_head_concerns_only_its_cluster(alpha, fires):
    alpha.head.sends_low_memlock()
    fires(C3, clusters=[alpha, Cluster("beta")])


def test_drift_that_only_the_compute_nodes_need_reveals(alpha, fires):
    beta = Cluster("beta")
    for cluster in (alpha, beta):
        cluster.head.set("submit_memlock_bytes", 64 * MIB, launcher="slurm")
    for node in alpha.nodes:
        node.set("required_memlock_bytes", 192 * MIB)
    fires(C3, clusters=[alpha, beta])


def test_no_drift_where_the_nodes_ignore_the_submitter(alpha, fires):
    alpha.head.sends_low_memlock()
    for node in alpha.nodes:
        node.set("job_memlock_from_submitter", 0, launcher="slurm")
    fires("SubmitHostWarning code=slurm_propagates_low_memlock")


def test_no_drift_in_a_cluster_without_rdma(alpha, fires):
    alpha.head.set("submit_memlock_bytes", 64 * KIB, launcher="slurm")
    for node in alpha.nodes:
        node.drop("device", "port", "trial", "rail").set("rails", 0)
    fires()


def test_a_restart_that_would_lower_a_limit(alpha, fires):
    alpha.nodes[0].finding("restart_lowers_limit", "warn", launcher="slurm")
    fires("RestartLowersLimit launcher=slurm")


@pytest.mark.parametrize("code", ["trial_stuck", "trial_crashed"])
def test_a_stuck_trial_is_not_also_unknown(alpha, fires, code):
    alpha.nodes[0].status("unknown").launcher("unknown").finding(code, "info")
    fires(f"TrialStuck code={code}")


@pytest.mark.parametrize("status", ["unknown", "warn"])
def test_a_lasting_unknown(alpha, fires, status):
    alpha.nodes[0].status(status).launcher("unknown")
    fires("StatusUnknown")


def test_an_unknown_beside_a_warning(alpha, fires):
    alpha.nodes[0].status("warn").launcher("warn").set("has_unknown", 1)
    fires("StatusUnknown")


def test_a_stuck_cycle(alpha, fires):
    alpha.nodes[0].status("unknown").drop("launcher").set("last_collection_timestamp_seconds", 0)
    fires("CollectionStale")


def test_a_wrong_clock_or_a_long_interval_is_not_stale(alpha, fires):
    behind = " ".join(str(60 * minute - 86400) for minute in range(MINUTES + 1))
    alpha.nodes[0].set("last_collection_timestamp_seconds", behind)
    alpha.nodes[1].set("last_collection_timestamp_seconds", 0)
    alpha.nodes[1].set("collection_interval_seconds", 3600)
    fires()


@pytest.mark.parametrize("up", [0, 1])
def test_a_target_that_is_down_or_something_else(alpha, fires, up):
    alpha.nodes[0].drop("").set("up", up, job="rdma-health")
    fires("ExporterDown")


def test_nodes_that_reboot_in_turn_fire_nothing(alpha, fires):
    for turn, node in enumerate(alpha.nodes):
        for key, value in node.series.items():
            samples = (value if " " in str(value) else steady(value)).split()
            samples[12 * turn : 12 * turn + 13] = ["0" if key[0] == "up" else "stale"] * 13
            node.series[key] = " ".join(samples)
    fires()


def test_an_alert_ends_with_its_cause(alpha, tmp_path):
    alpha.nodes[0].finding("port_lost", "fail", value=steady(1, 5) + " stale")
    checks = [
        {"expr": "count(ALERTS) or vector(0)", "eval_time": time, "exp_samples": [{"value": count}]}
        for time, count in [("5m", 1), ("6m", 0)]
    ]
    promtool_test(tmp_path, [alpha], promql_expr_test=checks)


def test_no_targets_at_all(fires):
    fires("ExporterAbsent cluster=", clusters=[])


def test_a_cluster_whose_targets_vanish(alpha, fires):
    beta = Cluster("beta", 0)
    beta.head.drop("").set("up", "1 1 stale", job="rdma-health")
    fires("ExporterAbsent cluster=beta", clusters=[alpha, beta])


DIFFERENCES = {
    "job_memlock": lambda node: node.memlock(GIB),
    "job_nofile": lambda node: node.set("job_nofile", 4096, launcher="slurm", bound="soft"),
    "memlock_propagated": lambda node: node.set("job_memlock_from_submitter", 0, launcher="slurm"),
    "firmware": lambda node: node.drop("device_info").device("mlx5_0", firmware="20.31"),
    "max_objects": lambda node: node.device("mlx5_0", max_qp=131072),
    "port_gbps": lambda node: node.device("mlx5_0", gbps=100),
    "usable_devices": lambda node: node.drop("device", "port", "trial", "rail_").set("rails", 0),
    "active_ports": lambda node: node.set("rail_active", 0, **RAIL),
}


@pytest.mark.parametrize("traits", DIFFERENCES)
def test_a_node_that_differs_from_its_peers(alpha, fires, traits):
    DIFFERENCES[traits](alpha.nodes[0])
    fires(*(f"NodeDiffersFromPeers trait={trait}" for trait in traits.split()))


def test_a_further_rail(alpha, fires):
    alpha.nodes[0].device("mlx5_1")
    totals = ["usable_devices", "active_ports", "port_gbps"]
    fires(
        "RailDiffersFromPeers trait=rail_name",
        *(f"NodeDiffersFromPeers trait={trait}" for trait in totals),
    )


def test_daemons_without_rails_are_compared_by_all_their_ports(alpha, fires):
    alpha.nodes[0].spare("mlx5_1")
    for node in alpha.nodes:
        node.drop("rail")
    totals = ["usable_devices", "active_ports", "port_gbps"]
    fires(*(f"NodeDiffersFromPeers trait={trait}" for trait in totals))


def test_a_management_nic_raises_nothing_even_during_an_upgrade(alpha, fires):
    alpha.nodes[0].spare("mlx5_1", firmware="1.0", max_qp=8, gbps=25)
    alpha.nodes[1].spare("mlx5_2").set("port_active", 0, device="mlx5_2", port="1")
    alpha.nodes.append(Host("compute").spare("mlx5_1").drop("rail"))
    fires()


def test_firmware_is_no_drift_where_the_class_states_its_least(alpha, fires):
    DIFFERENCES["firmware"](alpha.nodes[0])
    for node in alpha.nodes:
        node.set("class_min_firmware_info", 1, firmware="20.1")
    fires()


FE80 = "0xfe80000000000000"


@pytest.mark.parametrize(
    ("transport", "trait", "change"),
    [
        ("roce", "mtu", lambda node: node.set("rail_mtu_bytes", 1024, **RAIL)),
        ("roce", "gid_index", lambda node: node.set("rail_routable_gid_index", 5, **RAIL)),
        ("roce", "network", lambda node: node.rail("mlx5_0", network="ipv6")),
        ("roce", "network", lambda node: node.rail("mlx5_0", "infiniband", FE80)),
        ("roce", "name", lambda node: node.drop("device", "port", "rail").device("rocep4s0")),
        ("roce", None, lambda node: node.drop("rail_mtu", "rail_rout")),
        ("roce", None, lambda node: node.rail("mlx5_0", network="")),
        ("infiniband", "network", lambda node: node.rail("mlx5_0", "infiniband", "0xfec0")),
        ("infiniband", "partition", lambda node: node.set("rail_pkey", 1, library="nccl", **RAIL)),
        ("infiniband", None, lambda node: node.set("rail_pkey", 0x7FFF, library="ucx", **RAIL)),
        ("efa", None, lambda node: node.drop("device", "port", "rail").spare("b").rail("b", "efa")),
    ],
)
def test_a_rail_that_differs_from_its_peers(alpha, fires, transport, trait, change):
    for node in alpha.nodes:
        node.rail("mlx5_0", transport, FE80 if transport == "infiniband" else "ipv4")
    change(alpha.nodes[0])
    fires(*([f"RailDiffersFromPeers trait=rail_{trait}"] if trait else []))


def test_a_rail_is_compared_only_with_its_like_and_only_while_it_is_active(alpha, fires):
    for node in alpha.nodes:
        node.device("mlx5_1").set("rail_routable_gid_index", 5, **RAIL)
    alpha.nodes[0].set("rail_active", 0, **RAIL).set("rail_mtu_bytes", 1024, **RAIL)
    alpha.head.device("ib0")
    fires(*(f"NodeDiffersFromPeers trait={trait}" for trait in ("active_ports", "port_gbps")))


def test_a_submit_host_that_differs_from_the_others(alpha, fires):
    alpha.nodes += [Host("submit"), Host("submit").device("mlx5_0")]
    alpha.head.set("submit_memlock_bytes", GIB, launcher="slurm")
    fires("NodeDiffersFromPeers trait=submit_memlock")


@pytest.mark.parametrize(
    ("limits", "odd"),
    [([INF, GIB, GIB], ["n00"]), ([INF, INF, GIB], ["n02"]), ([INF, GIB], ["n00", "n01"])],
)
def test_the_outliers_are_those_outside_the_majority(tmp_path, limits, odd):
    alpha = Cluster(size=len(limits))
    for node, limit in zip(alpha.nodes, limits, strict=True):
        node.memlock(limit)
    check = {
        "expr": "group by (instance) (instance_trait:rdma_health_outlier)",
        "eval_time": "1m",
        "exp_samples": [{"labels": f'{{instance="{name}"}}', "value": 1} for name in odd],
    }
    promtool_test(tmp_path, [alpha], promql_expr_test=[check])


def test_what_rightly_differs_is_not_drift(alpha, fires):
    for node, memory in zip(alpha.nodes, [64 * GIB - 4096, 64 * GIB, 512 * GIB], strict=True):
        node.set("memory_bytes", memory).memlock(memory // 8 // 4096 * 4096)
    alpha.nodes[0].set("job_memlock_bytes", 64 * KIB, launcher="systemd", bound="soft")
    alpha.nodes[1].drop("device_info").device("mlx5_0", "MT4129", firmware="28.1", max_qp=1 << 17)
    alpha.nodes[2].set("role", 1, role="submit")
    alpha.nodes.append(Host("compute").set("class", 1, **{"class": "gpu"}).device("mlx5_1"))
    beta = Cluster("beta", 1)
    beta.nodes[0].memlock(GIB)
    fires(clusters=[alpha, beta])


def test_rules_work_without_a_cluster_label(fires):
    nameless = Cluster("")
    nameless.head.sends_low_memlock()
    fires(f"{C3} cluster=", clusters=[nameless])


@pytest.mark.parametrize(
    ("severity", "scope", "alert"),
    [
        ("fail", "node", "NodeFailing"),
        ("warn", "node", "NodeWarning"),
        ("fail", "submit", "SubmitHostWarning"),
        ("warn", "submit", "SubmitHostWarning"),
        ("fail", "job", "JobsAtRisk"),
        ("warn", "job", "JobsAtRisk"),
        ("info", "node", None),
    ],
)
def test_every_finding_has_its_alert(alpha, fires, severity, scope, alert):
    del alpha.nodes[1:]
    codes = set(CODES) - {"restart_lowers_limit", "trial_stuck", "trial_crashed"}
    assert "device_exhausted" in codes
    for code in codes:
        alpha.nodes[0].finding(code, severity, scope)
    fires(*(f"{alert} code={code}" for code in codes if alert))


def test_a_suspicion_is_only_noted_and_a_confirmed_blame_pages(alpha, fires):
    for node, state in zip(alpha.nodes, ["suspected", "confirmed"]):
        node.set("blame_timestamp_seconds", 1, code="path_dead", state=state, **RAIL)
    alpha.nodes[0].finding("path_dead", "info", "job")
    alpha.nodes[1].finding("path_dead", "fail")
    fires("NodeSuspected code=path_dead", "NodeFailing code=path_dead")


@pytest.mark.parametrize(("end", "alerts"), [(MINUTES * 120, ()), (600, C1)])
def test_a_muted_node_fires_nothing_until_the_mute_ends(alpha, fires, end, alerts):
    alpha.nodes[0].low_memlock().set("mute_end_timestamp_seconds", end, host="n00", reason="cable")
    fires(*alerts)


@pytest.mark.parametrize("returns_unmuted", [False, True])
def test_a_mute_outlasts_a_node_that_is_off_but_not_one_that_has_ended_it(
    alpha, fires, returns_unmuted
):
    node = alpha.nodes[0]
    node.set("mute_end_timestamp_seconds", f"{MINUTES * 120}x2 stale", host="n00", reason="cable")
    if returns_unmuted:
        node.low_memlock()
    else:
        for key, value in node.series.items():
            node.series[key] = f"{str(value).split()[0].split('x')[0]} " * 3 + "stale"
        node.set("up", "1 1 1 " + steady(0, MINUTES - 3), job="rdma-health")
    fires(*C1 * returns_unmuted)


def test_the_codes_that_rules_name_exist():
    named = re.findall(r'\bcode(?:!=|=~|=|: )"?([\w|]+)', RULES[0].read_text())
    assert set() < {code for pattern in named for code in pattern.split("|")} <= set(CODES)


def test_the_metrics_that_rules_and_dashboards_name_are_exported():
    views = ["server/metrics/mod.rs", "preflight/view/metrics.rs"]
    source = "".join((ROOT / "daemon/src" / view).read_text() for view in views)
    exported = set(re.findall(r'^    \("(\w+)", "', source, re.MULTILINE))
    for path in [*RULES, *ROOT.glob("dashboards/*.json")]:
        named = set(re.findall(r"(?<![:\w])rdma_health_(\w+)", path.read_text()))
        assert set() < named <= exported, named - exported


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_points_to_its_section_of_the_manual(name):
    page, anchor = ALERTS[name]["annotations"]["runbook_url"].rsplit("/", 1)[1].split("#")
    assert anchor == name.lower()
    assert f"\n### {name}\n" in (ROOT / "docs" / page).read_text()


def test_the_configuration_is_valid():
    config = ROOT / "deploy/prometheus/scrape.yml"
    subprocess.run(["promtool", "check", "config", "--lint-fatal", config], check=True)
