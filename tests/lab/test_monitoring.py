"""A real Prometheus scrapes both guests, with the shipped rules and their waits cut short."""

import json
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from harness.install import FAULTY_VERBS_DIRECTORY
from harness.jobs import MIB, hold
from harness.node import wait_for
from harness.paths import CHECKOUT
from harness.rails import change_rail

sys.path.append(str(CHECKOUT / "tests/monitoring"))
from prometheus_server import (
    ONLY_IN_TROUBLE,
    ONLY_WITH_A_BAD_LINK,
    hurry,
    panel_queries,
    prometheus,
)

PANELS = panel_queries(cluster="lab", instance="n001")


GRAFANA_ALERTS = {
    rule["title"]: hurry(rule["data"][0]["model"]["expr"])
    for group in yaml.safe_load((CHECKOUT / "dashboards/provisioning/alerts.yml").read_text())[
        "groups"
    ]
    for rule in group["rules"]
}


class Recording(BaseHTTPRequestHandler):
    """What the healthy compute node once served: a peer for it, whose cycle has stopped."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write(self.server.metrics.encode())

    def log_message(self, *_):
        pass


class Monitor:
    def __init__(self, server, lab, targets_file, recording_port):
        self.server, self.lab, self.targets_file = server, lab, targets_file
        self.ports = {"head": lab.head.http_port, "n001": lab.node.http_port}
        self.ports["recording"] = recording_port

    def scrape(self, *names):
        groups = [
            {
                "targets": [f"127.0.0.1:{self.ports[name]}"],
                "labels": {"cluster": "lab", "instance": name},
            }
            for name in names
        ]
        self.targets_file.write_text(json.dumps(groups))

    def firing(self):
        alerts = [a for a in self.server.api("alerts")["alerts"] if a["state"] == "firing"]
        return {
            " ".join([a["labels"]["alertname"], a["labels"].get("code", "")]).strip(): a
            for a in alerts
        }

    def expect(self, *expected, seconds=40):
        """Waits until these alerts, as `NAME [CODE]`, are all that fire, in Grafana's terms too."""
        with suppress(TimeoutError):
            wait_for(lambda: set(self.firing()) == set(expected), "alerts", seconds)
        firing = self.firing()
        assert set(firing) == set(expected)
        grafana = {name for name, expr in GRAFANA_ALERTS.items() if self.server.query(expr)}
        assert grafana == {alert.split()[0] for alert in expected}
        groups = self.server.api("rules")["groups"]
        assert not [rule for group in groups for rule in group["rules"] if rule.get("lastError")]
        return {name: alert["annotations"] for name, alert in firing.items()}

    def empty_panels(self):
        return {title for title, expr in PANELS.items() if not self.server.query(expr)}

    def values(self, title, label):
        rows = self.server.query(PANELS[title])
        return {row["metric"].get(label): float(row["value"][1]) for row in rows}


@pytest.fixture(scope="module")
def session(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    targets = directory / "targets.json"
    targets.write_text("[]")
    job = {
        "scrape_interval": "2s",
        "static_configs": [],
        "file_sd_configs": [{"files": [str(targets)]}],
    }
    with HTTPServer(("127.0.0.1", 0), Recording) as recording:
        cluster.node.report()
        recording.metrics = cluster.node.get("/metrics")[1]
        threading.Thread(target=recording.serve_forever, daemon=True).start()
        with prometheus(directory, job, hurry) as server:
            yield Monitor(server, cluster, targets, recording.server_port)
        recording.shutdown()


@pytest.fixture
def monitor(session, lab):
    session.scrape("head", "n001")
    lab.each(lambda node: node.report())
    return session


def test_a_healthy_lab_fires_nothing(monitor):
    server = monitor.server
    wait_for(lambda: len(server.query("instance:rdma_health_peer_group")) == 2, "both guests")
    monitor.expect()
    assert server.query("instance:rdma_health_problem") == []
    (limit,) = server.query('rdma_health_job_memlock_bytes{launcher="slurm",bound="soft"}')
    assert limit["value"][1] == "+Inf"
    assert monitor.empty_panels() <= ONLY_IN_TROUBLE
    assert monitor.values("cluster: Healthy", None) == {None: 2}


def test_C3_fires_the_drift_alert_and_blames_no_compute_node(lab, monitor):
    lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 64\n")
    lab.head.report()
    drift = "RdmaSubmitLimitDrift slurm_propagates_low_memlock"
    # The head has an HCA, on which a login's own RDMA program fails too.
    firing = monitor.expect(drift, "RdmaNodeWarning memlock_low", "RdmaTrialFailing")
    assert {annotations["nodes"] for annotations in firing.values()} == {"head"}
    sent = monitor.values("cluster: Submit hosts: memlock sent with a job", "instance")
    assert sent == {"head": 65536}
    assert monitor.values("node: Status", "instance") == {"n001": 0}


def test_C1_fires_its_alert_until_it_is_fixed(lab, monitor):
    lab.node.drop_in("slurmd", "LimitMEMLOCK=64K")
    lab.node.report()
    alert = "RdmaLauncherNotReady memlock_low"
    annotations = monitor.expect(alert, "RdmaTrialFailing")[alert]
    assert annotations["nodes"] == "n001"
    assert "by slurm fail on 1 node(s) of lab" in annotations["summary"]
    assert monitor.values("node: Launchers", "launcher")["slurm"] == 3
    assert (
        monitor.values("cluster: Compute nodes: lowest job memlock", "launcher")["slurm"] == 65536
    )
    assert set(monitor.values("node: Failed steps", "step")) == {"mr"}

    lab.node.drop_in("slurmd", "LimitMEMLOCK=infinity")
    lab.node.report()
    monitor.expect()


def test_a_port_that_is_down(lab, monitor):
    change_rail(lab, "ip link set eth1 down")
    lab.node.report()
    monitor.expect("RdmaNodeFailing no_active_port")


def test_a_trial_that_crashes(lab, monitor):
    lab.node.write("/run/faulty-verbs", "create_cq crash\n")
    lab.node.drop_in("rdma-health", f"Environment=LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY}")
    lab.node.report()
    monitor.expect("RdmaTrialStuck trial_crashed")


def test_an_unreadable_slurm_conf_and_a_stopped_service(lab, monitor):
    lab.node.run("chmod 600 /etc/slurm/slurm.conf")
    lab.node.report()
    lab.head.run("systemctl stop rdma-health")
    annotations = monitor.expect("RdmaStatusUnknown", "RdmaExporterDown")
    assert annotations["RdmaExporterDown"]["nodes"] == "head"
    assert monitor.values("cluster: Silent", None) == {None: 1}


@pytest.mark.wide
def test_warnings_and_a_peer_that_differs_and_is_stale(lab, monitor):
    monitor.scrape("head", "n001", "recording")
    lab.head.write("/etc/security/limits.d/lab.conf", "* - memlock 1048576\n")
    lab.node.drop_in("gridengine-exec", "LimitMEMLOCK=64M")
    lab.node.drop_in("slurmd", "LimitMEMLOCK=64K", restart=False)
    hold(lab.node, limits=f"--memlock={50 * MIB}")
    lab.each(lambda node: node.report())
    monitor.expect(
        "RdmaSubmitHostWarning slurm_propagates_limited_memlock",
        "RdmaNodeWarning memlock_limited",
        "RdmaRestartLowersLimit",
        "RdmaJobsAtRisk job_near_limit",
        "RdmaNodeDiffersFromPeers",
        "RdmaCollectionStale",
        seconds=120,
    )
    assert monitor.empty_panels() - ONLY_WITH_A_BAD_LINK == {"node: Failed steps"}


def test_a_cluster_that_loses_its_targets(session):
    session.scrape("head")
    wait_for(lambda: session.server.query("up"), "a target")
    session.scrape()
    session.expect("RdmaExporterAbsent")
