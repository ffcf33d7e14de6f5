"""No Grafana runs here: its files are checked against its schemas, and their queries are run."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from fleet import GIB, ROOT, Cluster, promtool_test
from prometheus_server import ONLY_IN_TROUBLE, panel_queries

DASHBOARDS = ROOT / "dashboards"
VIEWS = {
    name: json.loads((DASHBOARDS / f"{name}.json").read_text()) for name in ("cluster", "node")
}
RAIL = {"device": "mlx5_0", "port": "1"}
QUERIES = panel_queries(cluster="alpha", instance="n00")


def check(title, samples, wrap="{}", nodes="", at="1m"):
    expr = panel_queries(cluster="alpha", instance="n00", nodes=nodes)[title]
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": wrap.format(expr), "eval_time": at, "exp_samples": expected}


def has_data(title, expected):
    return check(title, {"{}": 1} if expected else {}, "group({})")


def troubled(name="alpha"):
    cluster = Cluster(name, 5)
    cluster.head.sends_low_memlock()
    node = cluster.nodes[0].low_memlock().set("rail_link_downed_total", "3 4", **RAIL)
    node.set("rail_errors_total", "9 12", counter="symbol_error", **RAIL)
    node.set("last_event_timestamp_seconds", 45, kind="counter", device="mlx5_0")
    cluster.nodes[1].drop("").set("up", 0, job="rdma-health")
    return cluster


@pytest.fixture
def validate():
    folder = os.environ.get("GRAFANA_SCHEMAS")
    if not folder:
        pytest.skip("GRAFANA_SCHEMAS does not name grafana-foundation-sdk's jsonschema folder")

    def against(value, name, definition):
        schema = json.loads(Path(folder, f"{name}.jsonschema.json").read_text())
        jsonschema.Draft7Validator(schema | {"$ref": f"#/definitions/{definition}"}).validate(value)

    return against


@pytest.mark.parametrize("name", VIEWS)
def test_a_dashboard_agrees_with_grafanas_schemas(name, validate):
    validate(VIEWS[name], "dashboard", "Dashboard")
    for panel in VIEWS[name]["panels"]:
        for target in panel["targets"]:
            validate(target, "prometheus", "Dataquery")
        custom = panel["fieldConfig"]["defaults"].get("custom")
        if panel["type"] == "timeseries":
            validate(panel["options"], "timeseries", "Options")
            validate(custom, "timeseries", "GraphFieldConfig")
        elif panel["type"] == "table":
            # No cellOptions can pass that schema's oneOf, as several branches accept each.
            validate(custom | {"cellOptions": None}, "common", "TableFieldOptions")
            validate(custom["cellOptions"]["type"], "common", "TableCellDisplayMode")
        elif panel["type"] == "stat":
            validate(panel["options"]["reduceOptions"], "common", "ReduceDataOptions")
            validate(panel["options"]["colorMode"], "common", "BigValueColorMode")


def test_grafanas_alerts_query_the_provisioned_source(validate):
    alerts, sources = (
        yaml.safe_load((DASHBOARDS / f"provisioning/{name}.yml").read_text())
        for name in ("alerts", "datasource")
    )
    for rule in alerts["groups"][0]["rules"]:
        validate(rule["data"][0]["model"], "prometheus", "Dataquery")
        assert rule["data"][0]["datasourceUid"] == sources["datasources"][0]["uid"]
        assert len(rule["uid"]) <= 40


def test_the_generated_files_are_up_to_date():
    subprocess.run([DASHBOARDS / "source/generate.py", "--check"], check=True)


def test_a_healthy_cluster_shows_no_trouble_not_even_anothers(tmp_path):
    checks = [has_data(title, title not in ONLY_IN_TROUBLE) for title in QUERIES]
    counts = {"Failing": 0, "Silent": 0, "Odd": 0, "Healthy": 4}
    checks += [check(f"cluster: {title}", {"{}": count}) for title, count in counts.items()]
    promtool_test(tmp_path, [Cluster(), troubled("beta")], promql_expr_test=checks)


def test_every_panel_has_data_in_a_troubled_cluster(tmp_path):
    counts = {"Failing": 2, "Silent": 1, "Odd": 1, "Healthy": 3}
    checks = [
        *(has_data(title, True) for title in QUERIES),
        *(check(f"cluster: {title}", {"{}": count}) for title, count in counts.items()),
        check("cluster: Compute nodes: lowest job memlock", {'{launcher="slurm"}': 65536}),
        check(
            "cluster: Nodes by launcher",
            {'{instance="n00",launcher="slurm"}': 3, '{instance="n02",launcher="slurm"}': 0},
            nodes="00|02",
        ),
    ]
    promtool_test(tmp_path, [troubled(), Cluster("beta")], promql_expr_test=checks)


def test_a_flap_between_two_scrapes_shows_at_its_time_and_an_old_count_never(tmp_path):
    alpha = Cluster()
    for node in alpha.nodes[:2]:
        node.set("rail_link_downed_total", "3 3 3 3 3 4 4 4 4 4 4 4 4", **RAIL)
    node = alpha.nodes[0].set("rail_active", "1 1 1 1 1 1 1 1 1 1 1 1 0", **RAIL)
    node.finding("rail_down", "fail", value="_x12 1", device="mlx5_0")
    node.set("last_event_timestamp_seconds", "_x5 280x7", kind="counter", device="mlx5_0")
    node.set("last_event_timestamp_seconds", -86400, kind="port", device="mlx5_0")
    rail = '{device="mlx5_0",port="1"}'
    flapped = '{{instance="{}",device="mlx5_0",port="1",what="flaps"}}'
    event = '{instance="n00",device="mlx5_0",kind="counter"}'
    checks = [
        *(
            check("node: Rails", {rail: state}, at=at)
            for at, state in [("4m", 1), ("5m", 2), ("9m", 1), ("12m", 0)]
        ),
        *(
            check("cluster: Rails that are down or flap", samples, at=at)
            for at, samples in [("4m", {}), ("5m", {rail: 2}), ("9m", {}), ("12m", {rail: 1})]
        ),
        check("cluster: Flaps", {'{device="mlx5_0"}': 2}, at="5m"),
        check("cluster: Flaps and link errors", {flapped.format("n01"): 1}, nodes="01", at="9m"),
        check("cluster: Events", {event: 280_000}, at="9m"),
        check("node: Findings over time", {'{code="rail_down",device="mlx5_0"}': 2}, at="12m"),
        check("cluster: Findings over time", {'{code="rail_down"}': 1}, at="12m"),
    ]
    promtool_test(tmp_path, [alpha], minutes=12, promql_expr_test=checks)


def test_no_panel_of_the_cluster_view_grows_with_the_cluster(tmp_path):
    alpha = Cluster(size=260)
    for i, node in enumerate(alpha.nodes):
        node.memlock(GIB + i).launcher("warn").finding("memlock_limited", "warn")
    alpha.nodes[-1].low_memlock()
    for node in alpha.nodes:
        node.drop("device", "port", "trial", "next_start", "daemon", "jobs", "rail_gid")
        node.set("rail_link_downed_total", "3 4", **RAIL)
        node.set("last_event_timestamp_seconds", 45, kind="counter", device="mlx5_0")
    checks = [check(title, {}, "count({}) > 200") for title in QUERIES if "cluster: " in title]
    worst = {'{instance="n259",launcher="slurm"}': 3}
    checks.append(check("cluster: Nodes by launcher", worst, "({}) == 3"))
    promtool_test(tmp_path, [alpha], minutes=1, promql_expr_test=checks)
