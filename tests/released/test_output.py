"""JSON fields, routes, finding codes and metrics."""

import os
import re

import jsonschema
import pytest

import compare
import hosts
from versions import BOTH, RELEASED, TODAY

QUERIES = [
    "",
    "launcher=slurm",
    "launcher=sge",
    "launcher=ssh",
    "launcher=slurm&submitter_memlock=65536",
    "launcher=slurm&submitter_memlock=64KiB",
    "launcher=slurm&submitter_memlock=unlimited",
    "launcher=&user=&submitter_memlock=&fresh=",
    "launcher=ssh&user=user1",
    "fresh=0",
    "launcher=no-such-launcher",
    "submitter_memlock=64K",
    "user=no-such-user",
    "no_such_parameter=1",
]


def test_the_schema_keeps_its_fields_types_and_values():
    compare.assert_kept(*(compare.schema(it.json("schema")) for it in BOTH))


def test_check_keeps_its_fields_and_its_verdict(host):
    released, today = (it.report(host) for it in BOTH)
    compare.assert_kept(compare.shape(released), compare.shape(today))
    compare.assert_kept(compare.meaning(released), compare.meaning(today))
    # The schema vouches for fields that these hosts leave empty only if real reports match it.
    jsonschema.validate(today, TODAY.json("schema"))


def answer(daemon, target, **options):
    response = daemon.ask(target, **options)
    found = {f"{response.status} {response.headers.get_content_type()}"}
    if "Age" in response.headers:
        found.add("has an Age")
    if response.status in (200, 503) and "method" not in options:
        if target.startswith("/v1/check"):
            # The hooks parse "STATUS CODE,CODE: summary".
            found.update(f"says {it}" for it in re.split("[ ,]", response.text.partition(":")[0]))
        if target.startswith("/v1/"):
            found |= compare.shape(daemon.json(target, **options))
        if target.startswith("/v1/report"):
            found |= compare.meaning(daemon.json(target, **options))
    return {f"{target} {options}: {it}" for it in found}


def answers(version, host):
    with version.serve(host) as daemon:
        found = set()
        for tcp in False, True:
            for route in "/", "/v1/check", "/v1/report":
                found.update(*(answer(daemon, f"{route}?{it}", tcp=tcp) for it in QUERIES))
            for route in "/", "/healthz", "/metrics", "/v1/check", "/v1/report", "/no-such-route":
                found |= answer(daemon, route, tcp=tcp)
                found |= answer(daemon, route, tcp=tcp, method="HEAD")
            found |= answer(daemon, "/v1/history", tcp=tcp)
            found |= compare.schema(daemon.json("/v1/schema", tcp=tcp))
        found |= answer(daemon, "/v1/check?fresh=1", tcp=True)
        return found


def test_routes_take_their_parameters_and_keep_their_answers(host):
    compare.assert_kept(*(answers(it, host) for it in BOTH))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may ask for a fresh cycle")
def test_fresh_looks_again(tmp_path):
    for version in BOTH:
        host = hosts.make("healthy", tmp_path / version.name)
        with version.serve(host) as daemon:
            host.set_port("mlx5_0", up=False)
            assert [daemon.ask(f"/v1/check?fresh={it}").status for it in (0, 1)] == [200, 503]


def test_cluster_and_explain_keep_their_fields(fleet, tmp_path):
    samples = (RELEASED.source / "daemon/src/commands/explain/samples.txt").read_text().splitlines()
    every_message = "\n".join(line.partition(" | ")[2] for line in samples)
    job_log = RELEASED.source / "examples/c3/job.log"

    def fields(version):
        reports = version.save_reports(fleet, tmp_path / version.name)
        (reports / "cut-short.json").write_text("{")
        outputs = {
            "cluster": version.json("cluster", "--json", reports),
            "explain": version.json("explain", "--json", stdin=every_message),
            "explain, no match": version.json("explain", "--json", stdin="all is well\n"),
            "explain --cluster": version.json("explain", "--json", job_log, "--cluster", reports),
        }
        return compare.shape(outputs)

    released, today = map(fields, BOTH)
    assert released >= {
        ".cluster.groups[].differences[].usual is string",
        ".cluster.unread[].reason is string",
        ".explain.matches[].cause is string",
    }
    compare.assert_kept(released, today)


def test_finding_codes_are_still_known(tmp_path):
    """A `[[silence]]` takes only the code of a finding that exists."""
    source = (RELEASED.source / "daemon/src/model/report/code.rs").read_text()
    codes = re.findall(r'^    \w+ = "(\w+)",$', source, re.MULTILINE)
    assert {"memlock_low", "link_flapping"} < set(codes)
    host = hosts.make("healthy", tmp_path)
    for listed, exit_code in (codes, 0), (["no_such_code"], 64):
        host.configure("".join(f'[[silence]]\ncode = "{code}"\n' for code in listed))
        done = TODAY.run("check", *host.options)
        assert done.returncode == exit_code, done.stderr


def served_metrics(version, host):
    with version.serve(host) as daemon:
        return compare.metrics(daemon.ask("/metrics").text)


def test_metrics_keep_their_names_types_and_labels(host):
    compare.assert_kept(*(served_metrics(it, host) for it in BOTH))


@pytest.mark.parametrize("kind", ["healthy", "down"])
def test_preflight_keeps_its_fields_its_metrics_and_its_status(kind, tmp_path):
    host = hosts.make(kind, tmp_path)
    # A rank reads its own limits from this machine's /proc.
    options = [it for it in host.options if it.startswith(("--config", "--path.sysfs"))]

    def output(version):
        file = tmp_path / f"{version.name}.prom"
        run = version.json("preflight", "--json", f"--metrics={file}", *options)
        return compare.shape(run) | compare.metrics(file.read_text()) | {run["status"]}

    compare.assert_kept(*map(output, BOTH))


def documented_metrics(version):
    page = (version.source / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", page, re.MULTILINE)
    return {name: sorted(re.findall(r"`(\w+)`", labels)) for name, labels in rows}


def test_metrics_that_need_a_real_device_stay_in_the_manual_and_the_binary(fleet):
    """A made-up host has no trials, no netlink and no traffic, so these have no series here."""
    served = set().union(*(served_metrics(RELEASED, host) for host in fleet))
    served = {line.split()[0].removeprefix("rdma_health_") for line in served}
    released, today = map(documented_metrics, BOTH)
    unserved = released.keys() - served
    assert {"trial_success", "device_objects"} < unserved and "status" not in unserved
    binary = TODAY.binary.read_bytes()
    for name in unserved:
        assert today.get(name) == released[name], name
        assert binary.count(name.encode()), name
