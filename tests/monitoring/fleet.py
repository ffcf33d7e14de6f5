"""Made-up clusters, as the series that Prometheus would hold, and promtool to run rules on them."""

import json
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
RULES = [ROOT / "deploy/prometheus" / name for name in ("recording-rules.yml", "alerts.yml")]
CODE_TABLE = (ROOT / "daemon/src/report/code.rs").read_text()
CODES = [
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
    for name in re.findall(r"^    (\w+): +(?:Host|OtherJobs),", CODE_TABLE, re.MULTILINE)
]
"""The codes that a host's daemon can export."""
assert "memlock_low" in CODES
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
INF = "+Inf"
MINUTES = 36
"""How long the series last: past the longest wait of any alert."""


def rules(path: Path) -> list[dict]:
    return [rule for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]]


def steady(value, minutes: int = MINUTES) -> str:
    return " ".join([str(value)] * (minutes + 1))


class Host:
    """A healthy host, until a case changes it. A value with blanks is one sample a minute."""

    def __init__(self, role: str):
        self.series = {}
        self.set("up", 1, job="rdma-health")
        self.set("info", 1, version="1")
        self.set("role", 1, role=role)
        self.set("memory_bytes", 64 * GIB)
        self.set("required_memlock_bytes", 48 * MIB)
        self.set("collection_interval_seconds", 30)
        self.set("last_collection_timestamp_seconds", " ".join(map(str, range(0, 2220, 60))))
        self.set("source_up", 1, source="sysfs")
        self.set("jobs", 0).set("jobs_pinned_bytes", 0)
        self.status("ok")
        for bound in ("soft", "hard"):
            self.set("job_memlock_bytes", 8 * MIB, launcher="systemd", bound=bound)
        if role == "submit":
            self.set("submit_memlock_bytes", INF, launcher="slurm")
            return
        self.launcher("ok").memlock(INF).device("mlx5_0")
        self.set("job_nofile", 131072, launcher="slurm", bound="soft")
        self.set("job_memlock_from_submitter", 1, launcher="slurm")

    def set(self, name: str, value, **labels):
        self.series[name, tuple(sorted(labels.items()))] = value
        return self

    def drop(self, *prefixes: str):
        self.series = {key: v for key, v in self.series.items() if not key[0].startswith(prefixes)}
        return self

    def status(self, status: str, metric: str = "status", **labels):
        for each in ("ok", "warn", "fail", "unknown"):
            self.set(metric, int(each == status), status=each, **labels)
        return self

    def launcher(self, status: str):
        self.drop("launcher_ready").status(status, "launcher_status", launcher="slurm")
        if status != "unknown":
            self.set("launcher_ready", int(status != "fail"), launcher="slurm")
        return self

    def memlock(self, value):
        for name in ("daemon", "next_start", "job"):
            for bound in ("soft", "hard"):
                self.set(f"{name}_memlock_bytes", value, launcher="slurm", bound=bound)
        return self

    def device(self, device: str, model="MT4123", firmware="20.39", max_qp=262144, gbps=200):
        """With one rail."""
        return self.spare(device, model, firmware, max_qp, gbps).rail(device)

    def rail(self, device: str, transport="roce", network="ipv4"):
        port = {"device": device, "port": "1"}
        self.series = {
            (name, labels): value
            for (name, labels), value in self.series.items()
            if not (name.startswith("rail_") and ("device", device) in labels)
        }
        self.set("rail_info", 1, transport=transport, network=network, **port)
        self.set("rails", sum(name == "rail_info" for name, _ in self.series))
        self.set("rail_active", 1, **port).set("rail_mtu_bytes", 4096, **port)
        self.set("rail_link_downed_total", 3, **port)
        self.set("rail_errors_total", 9, counter="symbol_error", **port)
        for library in ("nccl", "ucx"):
            if transport == "roce":
                self.set("rail_routable_gid_index", 3, **port)
                self.set("rail_gid_index", 3, library=library, **port)
            elif transport == "infiniband":
                self.set("rail_pkey", 0xFFFF, library=library, **port)
        return self

    def spare(self, device: str, model="MT4123", firmware="20.39", max_qp=262144, gbps=200):
        """A device that is no rail."""
        self.set("device_info", 1, device=device, model=model, firmware=firmware, driver="mlx5")
        self.set("device_usable", 1, device=device)
        self.set("device_max_objects", max_qp, device=device, object="qp")
        self.set("device_objects", 4, device=device, object="qp")
        self.set("port_active", 1, device=device, port="1")
        self.set("port_rate_bytes_per_second", gbps * 10**9 // 8, device=device, port="1")
        self.set("trial_age_seconds", 10, launcher="slurm", device=device)
        self.set("trial_pinned_bytes", 48 * MIB, launcher="slurm", device=device)
        return self.set("trial_success", 1, launcher="slurm", device=device, step="cq")

    def finding(self, code: str, severity: str, scope="node", value=1, **labels):
        return self.set("finding", value, code=code, severity=severity, scope=scope, **labels)

    def low_memlock(self):
        self.status("fail").launcher("fail").memlock(64 * KIB)
        self.set("trial_success", 0, launcher="slurm", device="mlx5_0", step="cq")
        return self.finding("memlock_low", "fail", launcher="slurm", resource="memlock")

    def sends_low_memlock(self):
        self.status("fail").set("submit_memlock_bytes", 64 * KIB, launcher="slurm")
        return self.finding("slurm_propagates_low_memlock", "fail", "submit", launcher="slurm")

    def lines(self, **target: str):
        for (name, labels), value in self.series.items():
            pairs = ",".join(f"{k}={json.dumps(v)}" for k, v in [*labels, *target.items()])
            yield f"{'' if name == 'up' else 'rdma_health_'}{name}{{{pairs}}}", str(value)


class Cluster:
    def __init__(self, name: str = "alpha", size: int = 3):
        self.name = name
        self.head = Host("submit")
        self.nodes = [Host("compute") for _ in range(size)]

    def series(self, minutes: int) -> list[dict]:
        hosts = {"head": self.head} | {f"n{i:02}": node for i, node in enumerate(self.nodes)}
        return [
            {"series": series, "values": value if " " in value else steady(value, minutes)}
            for name, host in hosts.items()
            for series, value in host.lines(cluster=self.name, instance=name)
        ]


def promtool_test(
    directory: Path, clusters: list[Cluster], minutes: int = MINUTES, **checks: list[dict]
) -> None:
    series = [each for cluster in clusters for each in cluster.series(minutes)]
    test = {
        "rule_files": [str(path) for path in RULES],
        "evaluation_interval": "1m",
        "group_eval_order": [
            f"rdma-health-{group}" for group in ("peers", "problems", "preflight", "alerts")
        ],
        "tests": [{"interval": "1m", "input_series": series, **checks}],
    }
    (directory / "test.yml").write_text(json.dumps(test))
    done = subprocess.run(
        ["promtool", "test", "rules", directory / "test.yml"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
