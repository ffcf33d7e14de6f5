"""The alerts and panels of a standing fabric test, on the files that preflight's own tests keep."""

import re
import subprocess

import pytest

from fleet import ROOT, RULES, promtool_test, rules
from prometheus_server import panel_queries

GOLDEN = ROOT / "daemon/src/preflight/view/tests/golden"
ALERTS = {rule["alert"]: rule for rule in rules(RULES[1])}
END = "rdma_health_preflight_end_timestamp_seconds"
FAULTS = [
    "Failed code=path_mtu device=mlx5_0 host=n002",
    "Failed code=path_dead device=mlx5_1 host=n001",
    "Failed code=path_dead device=mlx5_1 host=n004",
    "Failed code=memlock_low host=n003",
    "Warning code=link_slow device=mlx5_1 host=n004",
]
HOUR = 60


class File:
    """A run's file, as one node_exporter serves it until the minute `until`."""

    def __init__(self, name, ended=0, instance="n001:9100", cluster="alpha", until=None):
        lines = (GOLDEN / f"{name}.prom").read_text().splitlines()
        self.samples = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        self.samples[END] = ended
        self.target = f'cluster="{cluster}",instance="{instance}",job="node"'
        self.until = until

    def finding(self, labels):
        self.samples[f"rdma_health_preflight_finding{{{labels}}}"] = 1
        return self

    def series(self, minutes):
        for sample, value in self.samples.items():
            name, _, labels = sample.rstrip("}").partition("{")
            # A scrape drops the labels that are empty.
            kept = [self.target, *re.findall(r'\w+="[^"]+"', labels)]
            last = f"{self.until} stale" if self.until else minutes
            yield {"series": f"{name}{{{','.join(kept)}}}", "values": f"{value}+0x{last}"}


def firing(minute, *alerts):
    """Alerts are given as `Name label=value ...`, less "RdmaPreflight"."""

    def labels(alert):
        name, *pairs = alert.split()
        given = {"alertname": f"RdmaPreflight{name}", "cluster": "alpha"}
        given |= dict(pair.split("=") for pair in pairs)
        return "{" + ",".join(f'{key}="{value}"' for key, value in given.items()) + "}"

    selector = 'ALERTS{alertstate="firing", alertname=~"RdmaPreflight.*"}'
    return {
        "expr": f"group without (alertstate, severity) ({selector})",
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": labels(alert), "value": 1} for alert in alerts],
    }


@pytest.mark.parametrize("name", ["healthy", "faulty", "alone"])
def test_promtool_finds_nothing_wrong_with_the_file(name):
    with (GOLDEN / f"{name}.prom").open() as file:
        subprocess.run(["promtool", "check", "metrics"], stdin=file, check=True)


def test_a_failed_run_names_each_host_and_device_and_only_in_its_cluster(tmp_path):
    files = [File("faulty"), File("healthy", ended=30, cluster="beta")]
    promtool_test(tmp_path, files, 5, promql_expr_test=[firing(1), firing(5, *FAULTS)])


def test_a_file_that_two_exporters_serve_counts_once(tmp_path):
    files = [File("faulty"), File("faulty", instance="n002:9100")]
    promtool_test(tmp_path, files, 5, promql_expr_test=[firing(5, *FAULTS)])


def test_an_old_failure_on_another_host_stays_over_even_while_the_newest_run_is_away(tmp_path):
    files = [File("faulty"), File("healthy", ended=30, instance="n002:9100", until=5)]
    promtool_test(tmp_path, files, 15, promql_expr_test=[firing(5), firing(15)])


def test_a_cause_on_many_hosts_is_one_alert_that_names_ten(tmp_path):
    file = File("healthy").finding('host="n20",device="mlx5_1",code="path_mtu",severity="fail"')
    for host in range(12):
        file.finding(f'host="n{host:02}",device="mlx5_0",code="path_dead",severity="fail"')
    file.finding('host="",device="",code="rank_missing",severity="fail"')
    ten = ", ".join(f"n{host:02}" for host in range(10)) + " and more"
    expected = [
        {
            "exp_labels": {"cluster": "alpha", "severity": "critical"} | labels,
            "exp_annotations": {
                "summary": f"The fabric test of alpha failed: {summary}",
                "nodes": nodes,
                "runbook_url": ALERTS["RdmaPreflightFailed"]["annotations"]["runbook_url"],
            },
        }
        for labels, summary, nodes in [
            ({"code": "path_dead", "device": "mlx5_0"}, "path_dead on 12 node(s), mlx5_0", ten),
            (
                {"code": "path_mtu", "device": "mlx5_1", "host": "n20"},
                "path_mtu on n20, mlx5_1",
                "n20",
            ),
            ({"code": "rank_missing"}, "rank_missing on 1 node(s)", ""),
        ]
    ]
    check = {"alertname": "RdmaPreflightFailed", "eval_time": "3m", "exp_alerts": expected}
    promtool_test(tmp_path, [file], 3, alert_rule_test=[check])


def test_a_test_that_stops_running_or_stays_unknown_alerts_after_a_day(tmp_path):
    recently = 24 * 3600
    unknown = File("healthy", recently, cluster="unknown")
    unknown.samples['rdma_health_preflight_status{status="unknown"}'] = 1
    outranked = File("healthy", recently, cluster="outranked")
    files = [
        File("healthy", recently),
        File("alone", instance="n002:9100"),
        File("healthy", cluster="old"),
        File("healthy", cluster="gone", until=5),
        File("alone", recently, cluster="alone"),
        unknown,
        outranked.finding('host="n001",code="traffic_untested",severity="unknown"'),
    ]
    alerts = [f"Stale cluster={name}" for name in ("old", "gone")]
    alerts += [f"Unknown cluster={name}" for name in ("alone", "unknown", "outranked")]
    late = 26 * HOUR + 15
    checks = [firing(25 * HOUR), firing(late, *alerts)]
    promtool_test(tmp_path, files, late, promql_expr_test=checks)


def test_the_panels_show_the_newest_run_of_their_cluster(tmp_path):
    files = [
        File("faulty", ended=20),
        File("healthy", instance="n002:9100"),
        File("healthy", ended=40, cluster="beta"),
    ]
    finding = '{{host="n004",device="mlx5_1",code="{}",severity="{}"}}'
    expected = {
        "": ("{}", {"{}": 3}),
        ": age": ("{}", {"{}": 40}),
        ": links failed or unknown": ("{}", {"{}": 9}),
        ": findings": (
            "{}",
            {finding.format("path_dead", "fail"): 1, finding.format("link_slow", "warn"): 1},
        ),
        ": slowest ports": ("bottomk(1, {})", {'{host="n004",rail="mlx5_1"}': 98.5e9}),
        ": bandwidth": (
            "round(({}) / 1e11)",
            {'{rail="mlx5_0"}': 4, '{rail="mlx5_1"}': 4},
        ),
    }
    queries = panel_queries(of_preflight=True, cluster="alpha", nodes="004")
    checks = [
        {
            "expr": wrap.format(queries.pop(f"cluster: Fabric test{title}")),
            "eval_time": "1m",
            "exp_samples": [{"labels": key, "value": value} for key, value in samples.items()],
        }
        for title, (wrap, samples) in expected.items()
    ]
    assert not queries
    promtool_test(tmp_path, files, 1, promql_expr_test=checks)
