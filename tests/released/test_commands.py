"""Commands, flags and exit codes."""

import subprocess

import pytest

import compare
import hosts
from versions import BOTH, RELEASED, TODAY

EXIT_CODES = {"ok": 0, "warn": 1, "fail": 2, "unknown": 3}
JOB_LOG = RELEASED.source / "examples/c3/job.log"
# The help leaves out `reader`, which the released systemd unit starts.
COMMANDS = [*compare.commands(RELEASED.run("--help").stdout), "reader"]
PASSWORD = "made-up"
PASSWORD_HASH = "$2b$04$RIx86kKVPe9mjScZ3/lc0eTnCGhoNES1gzLW3n/4EA9ZE36qBQX1S"


def test_commands_stay():
    compare.assert_kept(*(set(compare.commands(it.run("--help").stdout)) for it in BOTH))


@pytest.mark.parametrize("command", ["", *(it for it in COMMANDS if it != "help")])
def test_flags_keep_their_value_forms_and_defaults(command):
    compare.assert_kept(*(compare.flags(it.run(*command.split(), "--help").stdout) for it in BOTH))


def test_check_exits_with_the_hosts_status(host):
    expected = EXIT_CODES[hosts.KINDS[host.name][0]]
    assert [it.run("check", *host.options).returncode for it in BOTH] == [expected] * 2


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("--version", 0),
        ("-V", 0),
        ("help check", 0),
        ("schema", 0),
        ("manual {folder}/share", 0),
        ("--config {config} check-config", 0),
        ("check {host} --launcher slurm --user user1", 0),
        ("check {host} --launcher slurm --submitter-memlock unlimited", 0),
        ("check {host} --launcher slurm --submitter-memlock 65536", 2),
        ("check {host} --launcher slurm --submitter-memlock 64KiB", 2),
        ("cluster {reports}/healthy.json --timeout 2s --parallel 4", 0),
        ("cluster {reports}/limited.json", 1),
        ("cluster {reports}/healthy.json {reports}/low.json", 2),
        ("cluster {reports}/", 2),
        ("cluster {reports}/unasked.json", 3),
        ("explain {config}", 0),
        ("explain {log}", 2),
        ("explain -", 2),
        ("explain", 2),
        ("explain {log} --cluster {reports}/head.json {reports}/healthy.json --parallel 1", 2),
        ("", 64),
        ("no-such-command", 64),
        ("check {host} --no-such-flag", 64),
        ("check {host} --launcher no-such-launcher", 64),
        ("check {host} --user no-such-user", 64),
        ("check {host} --submitter-memlock 64K", 64),
        ("check-config --config {log}", 64),
        ("check-config --config {folder}/missing.toml", 64),
        ("check-config --config {config} --web.config.file {log}", 64),
        ("cluster", 64),
        ("explain {folder}/missing.log", 64),
    ],
)
def test_exit_codes(line, code, saved):
    folder, host, reports = saved
    words = {"host": " ".join(host.options), "config": host.config, "reports": reports}
    arguments = line.format(folder=folder, log=JOB_LOG, **words).split()
    for version in BOTH:
        done = version.run(*arguments, stdin=JOB_LOG.read_text())
        assert done.returncode == code, f"{version.name}: {done.stdout}{done.stderr}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    fleet = {kind: hosts.make(kind, folder) for kind in hosts.KINDS}
    return folder, fleet["healthy"], RELEASED.save_reports(fleet.values(), folder / "reports")


def test_launchers_keep_their_names(saved):
    schedulers = ["slurm", "sge", "pbs", "lsf"]
    for name in [*schedulers, "ssh", "mpd", "containerd", "docker", "systemd", "current"]:
        for version in BOTH:
            done = version.run("check", *saved[1].options, "--launcher", name)
            assert done.returncode in EXIT_CODES.values(), f"{version.name}: {done.stderr}"


def test_manual_writes_the_same_files(tmp_path):
    def written(version):
        folder = tmp_path / version.name
        version.run("manual", folder)
        return {str(path.relative_to(folder)) for path in folder.rglob("*")}

    compare.assert_kept(*map(written, BOTH))


def test_serve_listens_on_several_addresses_and_stops_with_0(saved):
    for version in BOTH:
        with version.serve(saved[1], "--web.listen-address", "127.0.0.1:0") as daemon:
            assert len(set(daemon.addresses)) == 2
            daemon.process.terminate()
            assert daemon.process.wait(60) == 0


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """A web configuration that requires a client certificate and a password, with files for both."""
    folder = tmp_path_factory.mktemp("secrets")
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in ("ca", ""), ("node", f"{leaf} -addext subjectAltName=DNS:node.test"):
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        subprocess.run(command.split(), cwd=folder, capture_output=True, check=True)
    (folder / "password").write_text(PASSWORD + "\n")
    (folder / "web.yml").write_text(
        "tls_server_config:\n"
        "  cert_file: node.crt\n"
        "  key_file: node.key\n"
        "  client_auth_type: RequireAndVerifyClientCert\n"
        "  client_ca_file: ca.crt\n"
        "  client_allowed_sans: [node.test]\n"
        f"basic_auth_users:\n  prometheus: {PASSWORD_HASH}\n"
    )
    return folder


@pytest.mark.parametrize(
    ("client", "server"), [BOTH, (TODAY, RELEASED)], ids=["released client", "released daemon"]
)
def test_either_version_reaches_the_other_with_tls_and_a_password(client, server, secrets, saved):
    host, web = saved[1], ["--web.config.file", secrets / "web.yml"]
    assert server.run("check-config", "--config", host.config, *web).returncode == 0
    options = f"""--json --tls --tls.ca-file {secrets}/ca.crt --tls.server-name node.test
        --tls.cert-file {secrets}/node.crt --tls.key-file {secrets}/node.key --timeout 1m
        --auth.user prometheus --auth.password-file {secrets}/password""".split()
    with server.serve(host, *web) as daemon:
        for target in daemon.addresses[0], f"https://{daemon.addresses[0]}":
            summary = client.json("cluster", target, *options)
            assert (summary["status"], summary["unread"]) == ("ok", [])
            assert client.json("explain", JOB_LOG, "--cluster", target, *options)["unread"] == []
