"""The configuration, seen.json, events.json and reports of the released version mean the same today."""

import json
import os
import re
import shutil

import pytest

import compare
import hosts
from hosts import KIB, MIB, Host
from versions import BOTH, FORMATS, RELEASED, TODAY, shipped


def example_config(commit=FORMATS[-1]):
    """The example configuration with every setting uncommented. Lines with ## stay comments."""
    text = shipped(commit, "deploy/config.toml")
    return re.sub(r"^#(?!#)", "", text, flags=re.MULTILINE)


@pytest.fixture
def gpu_node(tmp_path):
    """A host whose report is changed by the example's settings."""
    host = Host(tmp_path, "g007").add_slurmd(conf="/opt/slurm/etc/slurm.conf")
    host.add_sge_execd(64 * KIB).write({"/opt/sge/default/common/act_qmaster": "head"})
    host.add_service(700, "flux-broker-0", "flux.service", 64 * KIB)
    host.add_service(750, "nomad", "nomad.service", 64 * KIB)
    host.write({"/opt/condor/etc/condor_config": ""})
    host.add_service(800, "containerd", "containerd.service", 64 * KIB)
    host.add_device("mlx5_bond_0", 0x32).add_device("irdma0", 0x33)
    return host.limit_logins(4 * MIB).configure(example_config())


@pytest.mark.parametrize(
    ("commit", "custom_launcher"), zip(FORMATS, ["flux", "nomad"], strict=True)
)
def test_the_example_configuration_means_the_same(gpu_node, commit, custom_launcher):
    gpu_node.configure(example_config(commit))
    released, today = (it.report(gpu_node) for it in BOTH)
    assert compare.meaning(released) >= {
        "cluster is alpha",
        "class is gpu",
        f"required_memlock is {2048 * MIB}",
        "devices are ['mlx5_0']",
        f"{custom_launcher} gives 65536/65536",
        "sge gives unlimited/unlimited",
        "finds too_few_active_ports fail node None None None None",
    }
    compare.assert_kept(compare.meaning(released), compare.meaning(today))
    for report in released, today:
        limited = [it["launcher"] for it in report["findings"] if it["code"] == "memlock_limited"]
        assert "ssh" not in limited, "the example silences this"
    with TODAY.serve(gpu_node) as daemon:
        compare.assert_kept(compare.meaning(released), compare.meaning(daemon.json("/v1/report")))


@pytest.mark.parametrize("commit", FORMATS)
def test_check_config_accepts_the_example(gpu_node, commit):
    # check-config looks at this machine, so the paths must lead to the made-up host's files.
    gpu_node.configure(example_config(commit).replace('"/opt/', f'"{gpu_node.root}/opt/'))
    for version in BOTH:
        done = version.run("check-config", "--config", gpu_node.config)
        assert done.returncode == 0, f"{version.name}: {done.stdout}{done.stderr}"


SETTINGS = {
    "cluster": '"green"',
    "roles": '["compute", "submit"]',
    "required_memlock": '"1GiB"',
    "required_memlock_per_device": '"100MiB"',
    "required_nofile": "1000000",
    "job_launchers": '["containerd", "ssh"]',
    "devices.include": '["mlx5_0", "irdma*"]',
    "devices.exclude": '["mlx5_bond_*", "irdma*"]',
    "slurm.conf": '"/srv/slurm.conf"',
    "sge.execd_params": '"H_MEMORYLOCKED=infinity"',
}


def variable(key, value):
    name = "RDMA_HEALTH_" + key.upper().replace(".", "__")
    return {name: re.sub(r'["\[\] ]', "", value)}


@pytest.mark.parametrize("key", SETTINGS)
def test_a_setting_has_the_same_effect_in_the_file_and_as_a_variable(key, gpu_node):
    gpu_node.add_slurm_client().write({"/srv/slurm.conf": "ClusterName=red"}).configure("")
    without = compare.meaning(RELEASED.report(gpu_node))
    for text, env in (f"{key} = {SETTINGS[key]}", {}), ("", variable(key, SETTINGS[key])):
        released, today = (it.report(gpu_node.configure(text), env=env) for it in BOTH)
        assert compare.meaning(released) - without, "the setting must show on this host"
        compare.assert_kept(compare.meaning(released), compare.meaning(today))


def test_every_key_is_accepted_as_a_variable_which_overrides_the_file(gpu_node):
    env, table = {}, ""
    for line in example_config().partition("[[")[0].splitlines():
        if line.startswith("["):
            table = line.strip("[]") + "."
        elif line and not line.startswith("#"):
            key, value = line.split(" = ")
            env |= variable(table + key, value)
    assert len(env) == 31
    env["RDMA_HEALTH_INTERVAL"] = "7m"
    for version in BOTH:
        with version.serve(gpu_node, env=env) as daemon:
            assert "\nrdma_health_collection_interval_seconds 420\n" in daemon.ask("/metrics").text


@pytest.mark.parametrize("has_rails", [False, True])
@pytest.mark.parametrize("has_state_directory", [False, True])
@pytest.mark.parametrize("loss", ["device_gone", "port_lost"])
def test_seen_json_still_shows_a_loss(loss, has_state_directory, has_rails, tmp_path):
    host = hosts.make("healthy", tmp_path).add_device("mlx5_1", 0x32)
    written = tmp_path / "written"
    written.mkdir()
    with RELEASED.serve(host, env={"RUNTIME_DIRECTORY": written}) as daemon:
        assert daemon.json("/v1/report")["status"] == "ok"
    seen = json.loads((written / "seen.json").read_text())
    assert seen["mlx5_1"]["rails"]
    if not has_rails:
        keys = ("node_guid", "pci_address", "ports")  # All that the earlier format has.
        seen = {name: {key: device[key] for key in keys} for name, device in seen.items()}
        (written / "seen.json").write_text(json.dumps(seen))
    if loss == "device_gone":
        host.remove_device("mlx5_1")
    else:
        host.set_port("mlx5_1", up=False)

    def after_restart(version):
        env = {"RUNTIME_DIRECTORY": shutil.copytree(written, tmp_path / version.name / "run")}
        if has_state_directory:
            env["STATE_DIRECTORY"] = tmp_path / version.name / "state"
            env["STATE_DIRECTORY"].mkdir()
        with version.serve(host, env=env) as daemon:
            report = daemon.json("/v1/report")
        assert (loss, "mlx5_1") in [(it["code"], it["device"]) for it in report["findings"]]
        return compare.meaning(report)

    compare.assert_kept(*map(after_restart, BOTH))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may ask for a fresh cycle")
def test_flaps_and_events_outlast_an_upgrade(tmp_path):
    host, state = hosts.make("healthy", tmp_path), {"STATE_DIRECTORY": tmp_path}
    counter = "/sys/class/infiniband/mlx5_0/ports/1/counters/link_downed"
    with RELEASED.serve(host.write({counter: "0"}), env=state) as daemon:
        host.write({counter: "5"})
        verdict = daemon.ask("/v1/check?fresh=1").text
        events = daemon.json("/v1/history")["events"]
        daemon.process.terminate()
        daemon.process.wait()
    assert verdict.startswith("fail link_flapping")
    assert {it["kind"] for it in events} == {"counter", "finding"}
    with TODAY.serve(host, env=state) as daemon:
        assert daemon.ask("/v1/check").text.startswith("fail link_flapping")
        assert daemon.json("/v1/history")["events"] == events


def explanation(version, reports):
    log = RELEASED.source / "examples/c3/job.log"
    found = version.json("explain", "--json", log, "--cluster", reports)
    conclusion = found["conclusion"]
    blamed = compare.finding(conclusion["finding"]), conclusion["finding"]["hosts"]
    return found["status"], found["unread"], conclusion["cause"], conclusion["certain"], blamed


def test_released_reports_mean_the_same(fleet, tmp_path):
    reports = RELEASED.save_reports(fleet, tmp_path / "reports")
    released, today = (it.json("cluster", "--json", reports) for it in BOTH)
    assert sum(group["hosts"]["count"] for group in released["groups"]) == len(fleet)
    compare.assert_kept(compare.cluster_meaning(released), compare.cluster_meaning(today))


def test_reports_of_real_hosts_mean_the_same():
    """The released examples have the trials and counts that a made-up host lacks."""
    reports = RELEASED.source / "examples/c3"
    compare.assert_kept(
        *(compare.cluster_meaning(it.json("cluster", "--json", reports)) for it in BOTH)
    )
    assert explanation(TODAY, reports) == explanation(RELEASED, reports)


@pytest.mark.parametrize(
    ("writer", "reader"), [BOTH, (TODAY, RELEASED)], ids=["released reports", "today's reports"]
)
def test_explain_blames_the_same_host_from_the_others_reports(writer, reader, tmp_path):
    pair = [hosts.make("head", tmp_path), Host(tmp_path, "n001").add_slurmd()]
    expected = explanation(RELEASED, RELEASED.save_reports(pair, tmp_path / "expected"))
    assert explanation(reader, writer.save_reports(pair, tmp_path / "reports")) == expected


def test_todays_reports_open_in_the_released_cluster(fleet, tmp_path):
    """Each version reads the other's reports, as it must during a rolling upgrade."""
    folders = [it.save_reports(fleet, tmp_path / it.name) for it in BOTH]
    compare.assert_kept(
        *(compare.cluster_meaning(RELEASED.json("cluster", "--json", it)) for it in folders)
    )


def test_todays_reports_of_real_hosts_open_in_the_released_cluster():
    summary = RELEASED.json("cluster", "--json", TODAY.source / "examples/c3")
    assert summary["groups"] and not summary["unread"]
