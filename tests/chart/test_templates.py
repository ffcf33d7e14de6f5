"""What the Helm chart renders. Needs helm, on the PATH or in HELM, and no cluster."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/rdma-health"
OPTIONAL = [f"--set={part}.enabled=true" for part in ("podMonitor", "prometheusRule", "dashboards")]


def helm(*arguments, check=True):
    command = [os.environ.get("HELM", "helm"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def render(*options, chart=CHART):
    """The objects, by `Kind/name`."""
    text = helm("template", "rdma-health", chart, "--kube-version=1.30.0", *options).stdout
    return {f"{it['kind']}/{it['metadata']['name']}": it for it in yaml.safe_load_all(text) if it}


def containers(objects):
    pod = objects["DaemonSet/rdma-health"]["spec"]["template"]["spec"]
    return {it["name"]: it for it in pod["containers"]}


@pytest.mark.parametrize("options", [[], OPTIONAL], ids=["as it is", "with everything"])
def test_lint_finds_nothing(options):
    helm("lint", "--strict", "--kube-version=1.30.0", CHART, *options)


def test_the_chart_and_the_manifests_have_the_programs_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for name in ("job", "init"):
        manifest = (ROOT / f"deploy/kubernetes/preflight-{name}.yaml").read_text()
        assert f"/rdma-health:{version}\n" in manifest


def test_a_packaged_chart_has_the_shipped_rules_and_dashboards(tmp_path):
    helm("package", CHART, "--destination", tmp_path)
    objects = render(*OPTIONAL, chart=next(tmp_path.glob("*.tgz")))
    assert objects.keys() - render().keys() == {
        "PodMonitor/rdma-health",
        "PrometheusRule/rdma-health",
        "ConfigMap/rdma-health-grafana",
    }
    rules = ROOT / "deploy/prometheus"
    names = yaml.safe_load((rules / "scrape.yml").read_text())["rule_files"]
    groups = [it for name in names for it in yaml.safe_load((rules / name).read_text())["groups"]]
    assert objects["PrometheusRule/rdma-health"]["spec"]["groups"] == groups
    dashboards = objects["ConfigMap/rdma-health-grafana"]["data"]
    assert {name: json.loads(text) for name, text in dashboards.items()} == {
        f"rdma-health-{it.name}": json.loads(it.read_text())
        for it in ROOT.glob("dashboards/*.json")
    }


def test_the_pod_monitor_finds_the_pods_and_their_port():
    objects = render(*OPTIONAL, "--set=podMonitor.endpoint.scheme=https", "--set=port=9000")
    monitor = objects["PodMonitor/rdma-health"]["spec"]
    labels = objects["DaemonSet/rdma-health"]["spec"]["template"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    (endpoint,), daemon = monitor["podMetricsEndpoints"], containers(objects)["daemon"]
    assert daemon["ports"] == [{"name": endpoint["port"], "containerPort": 9000}]
    assert "--web.listen-address=:9000" in daemon["args"]
    assert endpoint["scheme"] == "https"


def test_without_the_condition_the_pods_have_no_account():
    objects = render("--no-hooks", "--set=condition.enabled=false", "--set=reader.enabled=false")
    assert objects.keys() == {"DaemonSet/rdma-health", "ConfigMap/rdma-health"}
    assert containers(objects).keys() == {"daemon"}


def test_only_a_site_that_says_so_has_pods_that_are_not_root():
    setting = {"name": "RDMA_HEALTH_KUBERNETES__NON_ROOT_PODS", "value": "true"}
    assert setting in containers(render("--set=nonRootPods=true"))["daemon"]["env"]
    # Even as false, the variable would override the text of `config`.
    assert setting["name"] not in json.dumps(render())


def test_the_configuration_stays_text_and_a_change_restarts_the_pods(tmp_path):
    text = "cluster = '{{ .Release.Name }}'\n---\n  \"a\": b\n"
    (tmp_path / "config.toml").write_text(text)
    changed = render(f"--set-file=config={tmp_path}/config.toml")
    assert changed["ConfigMap/rdma-health"]["data"] == {"config.toml": text}
    assert changed["DaemonSet/rdma-health"] != render()["DaemonSet/rdma-health"]


@pytest.mark.parametrize(
    "setting", ["condition.enforce=true", "condition.enforceCodes=all", "condition.maxTainted=-1"]
)
def test_a_mistaken_value_is_refused(setting):
    done = helm("template", CHART, "--kube-version=1.30.0", f"--set={setting}", check=False)
    assert done.returncode and "schema" in done.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("condition.enforceCodes={memlock_low,memlok_low}", "no finding is named memlok_low"),
        ("condition.enabled=false,condition.enforceCodes={all}", "needs condition.enabled"),
        ("nodeSelector.rdma=true", "string"),
    ],
)
def test_values_that_cannot_work_are_refused(setting, message):
    done = helm("template", CHART, "--kube-version=1.30.0", f"--set={setting}", check=False)
    assert done.returncode and message in done.stderr
