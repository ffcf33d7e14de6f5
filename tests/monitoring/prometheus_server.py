"""A real Prometheus on a loopback port, with the shipped rules, and the queries to put to it."""

import json
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from string import Template
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "deploy/prometheus"
ONLY_WITH_A_BAD_LINK = {
    "cluster: Rails that are down or flap",
    "cluster: Flaps and link errors",
    "cluster: Flaps",
    "node: Link errors",
}
ONLY_IN_TROUBLE = ONLY_WITH_A_BAD_LINK | {
    "cluster: Findings",
    "cluster: Hosts with a problem",
    "cluster: Problems by node",
    "cluster: Outliers",
    "cluster: Where peers disagree",
    "cluster: Findings over time",
    "cluster: Events",
    "node: Findings over time",
    "node: Events",
    "node: Findings",
    "node: Unlike its peers",
    "node: Failed steps",
}
"""The panels and annotations that a healthy cluster leaves empty."""


def panel_queries(*, of_preflight: bool = False, **variables: str) -> dict[str, str]:
    """By "view: title", with the dashboards' variables filled in.

    They are the panels that daemons feed, or else those that a run of preflight does.
    """
    queries = {}
    preset = {"nodes": "", "__rate_interval": "2m", "__range": "1h", "__range_s": "3600"}
    for view in ("cluster", "node"):
        dashboard = json.loads((ROOT / f"dashboards/{view}.json").read_text())
        panels = [(panel["title"], *panel["targets"]) for panel in dashboard["panels"]]
        marks = [(mark["name"], mark) for mark in dashboard["annotations"]["list"]]
        for name, target in panels + marks:
            if ("rdma_health_preflight" in target["expr"]) != of_preflight:
                continue
            title = f"{view}: {name}"
            assert title not in queries
            queries[title] = Template(target["expr"]).substitute(preset | variables)
    return queries


def hurry(rules: str) -> str:
    """Cuts the waits of the shipped rules short."""
    rules = re.sub(r"\b(interval|for): \w+", r"\1: 1s", rules)
    return re.sub(r">= \d+ \* 60", ">= 2", rules).replace("[3m]", "[10s]")


class Prometheus:
    def __init__(self, address: str):
        self.address = address

    def api(self, path: str, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(url, timeout=120) as answer:
            return json.load(answer)["data"]

    def query(self, expr: str) -> list[dict]:
        return self.api("query", query=expr)["result"]


@contextmanager
def prometheus(directory: Path, job: dict, edit_rules=lambda text: text):
    """Runs scrape.yml with these keys of its job replaced."""
    config = yaml.safe_load((SHIPPED / "scrape.yml").read_text())
    config["scrape_configs"][0].update(job)
    (directory / "scrape.yml").write_text(yaml.safe_dump(config))
    for name in config["rule_files"]:
        (directory / name).write_text(edit_rules((SHIPPED / name).read_text()))
    log = directory / "log"
    command = ["prometheus", "--config.file=scrape.yml", "--storage.tsdb.path=data"]
    with log.open("w") as errors:
        server = subprocess.Popen(
            [*command, "--web.listen-address=127.0.0.1:0"], cwd=directory, stderr=errors
        )
    try:
        deadline = time.monotonic() + 60
        while "ready to receive" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield Prometheus(re.search(r'"Listening on" address=(\S+)', log.read_text())[1])
    finally:
        server.kill()
        server.wait()
