"""The service under its sandbox, behind TLS, and while what it depends on stops answering."""

import contextlib
import json
import os
import re
import subprocess
import urllib.request

import pytest

from harness.install import FAULTY_VERBS_DIRECTORY
from harness.node import SOCKET, wait_for
from harness.reports import named, node_failures

PROLOG = "/v1/check?launcher=slurm"
MAIN_PID = "$(systemctl show --value -p MainPID rdma-health)"


def test_the_sandbox_is_rated_2_or_lower_and_trials_pass_in_it(lab):
    rating = lab.node.out("systemd-analyze security rdma-health.service | tail -n 1")
    print(rating)
    assert float(re.search(r": (\d+\.\d)", rating)[1]) <= 2.0
    trials = named(lab.node.report()["launchers"], "slurm")["trials"]
    assert [trial["result"] for trial in trials] == ["ok"]


def issue(directory, name, authority="ca"):
    """Writes NAME.crt and NAME.key. The authority's own certificate signs itself."""
    signed = ["-CA", f"{authority}.crt", "-CAkey", f"{authority}.key"]
    signed += ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=DNS:{name}"]
    request = ["openssl", "req", "-x509", "-noenc", "-newkey", "rsa:2048", "-subj", f"/CN={name}"]
    request += ["-keyout", f"{name}.key", "-out", f"{name}.crt", *signed * (name != authority)]
    subprocess.run(request, cwd=directory, check=True, capture_output=True)


@contextlib.contextmanager
def prometheus(directory, jobs):
    """Gives a function that lists each job's last scrape."""
    config = {"global": {"scrape_interval": "3s"}, "scrape_configs": jobs}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    log = directory / "log"

    def targets():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]
        with direct.open(f"http://{address}/api/v1/targets") as answer:
            return {t["labels"]["job"]: t for t in json.load(answer)["data"]["activeTargets"]}

    with log.open("w") as errors:
        command = ["prometheus", "--web.listen-address=127.0.0.1:0"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        server = subprocess.Popen(command, cwd=directory, stderr=errors)
    try:
        wait_for(lambda: "ready to receive" in log.read_text(), "Prometheus to start")
        yield targets
    finally:
        server.kill()
        server.wait()


def test_prometheus_and_cluster_get_in_over_tls_and_wrong_credentials_do_not(lab, tmp_path):
    node = lab.node
    for name in ("ca", "n001", "scraper", "intruder"):
        issue(tmp_path, name)
    user = subprocess.check_output(["htpasswd", "-nbB", "prom", "secret"], text=True)
    web = {
        "tls_server_config": {
            "cert_file": "n001.crt",
            "key_file": "n001.key",
            "client_ca_file": "ca.crt",
            "client_auth_type": "RequireAndVerifyClientCert",
            "client_allowed_sans": ["scraper"],
        },
        "basic_auth_users": dict([user.strip().split(":")]),
    }
    files = ["ca.crt", "n001.crt", "n001.key", "scraper.crt", "scraper.key"]
    archive = subprocess.check_output(["tar", "-cC", tmp_path, *files])
    node.run(
        "tar -xmC /etc/rdma-health; chown rdma-health /etc/rdma-health/n001.key", stdin=archive
    )
    node.write("/etc/rdma-health/web.yml", json.dumps(web))
    node.write("/etc/default/rdma-health", "ARGS=--web.config.file=/etc/rdma-health/web.yml\n")
    node.run("systemctl restart rdma-health")

    def job(name, client, password):
        own = {"cert_file": f"{client}.crt", "key_file": f"{client}.key"} if client else {}
        return {
            "job_name": name,
            "scheme": "https",
            "tls_config": {"ca_file": "ca.crt", "server_name": "n001", **own},
            "basic_auth": {"username": "prom", "password": password},
            "static_configs": [{"targets": [f"127.0.0.1:{node.http_port}"]}],
        }

    jobs = [job("right", "scraper", "secret"), job("password", "scraper", "guess")]
    jobs += [job("name", "intruder", "secret"), job("anonymous", None, "secret")]
    with prometheus(tmp_path, jobs) as targets:
        expected = {"right": "up", "password": "down", "name": "down", "anonymous": "down"}
        wait_for(lambda: {j: t["health"] for j, t in targets().items()} == expected, expected)
        wait_for(lambda: "401" in targets()["password"]["lastError"], "a 401")

    def cluster(password):
        return node.run(
            f"""cd /etc/rdma-health; echo {password} >password
            rdma-health cluster --json --tls --tls.ca-file ca.crt --tls.cert-file scraper.crt \\
                --tls.key-file scraper.key --auth.user prom --auth.password-file password n001""",
            check=False,
        )

    assert cluster("secret").returncode == 0
    refused = cluster("guess")
    assert refused.returncode == 3 and "401" in refused.stdout
    assert node.get(PROLOG)[0] == 200


@pytest.mark.wide
def test_the_watchdog_restarts_a_stuck_cycle(lab):
    node = lab.node
    node.drop_in("rdma-health", "WatchdogSec=12", "RestartSec=0", restart=False)
    node.configure('interval = "2s"\nsource_timeout = "3s"\ntrial_timeout = "3s"\n')
    pid = node.out(f"echo {MAIN_PID}")
    thread = node.out(f"grep -lx cycle /proc/{pid}/task/*/comm").split("/")[4]
    # strace holds this one thread at its next wait.
    node.change(
        f"strace -qq -p {thread} -e inject=futex:delay_enter=60s >/dev/null 2>&1 & echo $! >/run/held",
        undo="kill $(cat /run/held) 2>/dev/null; rm /run/held",
    )
    wait_for(lambda: node.get("/healthz")[0] == 503, "/healthz to fail")
    status, line = node.get(PROLOG)
    assert status == 200 and line.startswith("unknown")

    killed = f"journalctl -u rdma-health -n 20 | grep -A 1 'Watchdog timeout' | grep -w {pid}"
    wait_for(lambda: node.run(killed, check=False).returncode == 0, "the watchdog")
    node.run("kill $(cat /run/held)", check=False)
    wait_for(lambda: node.out(f"echo {MAIN_PID}") not in (pid, "0"), "a new process")
    node.run("systemctl start rdma-health")
    assert node.get("/healthz")[0] == 200


def hang_and_recover(node, source, hang, release):
    """The source times out alone, nothing piles up behind it, and it comes back."""

    def tasks():
        return int(node.out("cat /sys/fs/cgroup/system.slice/rdma-health.service/pids.current"))

    before = tasks()
    hang()
    for _ in range(2):
        report = node.report()
        assert named(report["sources"], source)["state"] == "timeout"
        assert [trial["result"] for trial in named(report["launchers"], "slurm")["trials"]] == [
            "ok"
        ]
        assert node_failures(report) == []
    assert tasks() <= before + 1
    release()
    assert named(node.report()["sources"], source)["state"] == "ok"


PATIENT = 'interval = "1h"\nsource_timeout = "6s"\n'


@pytest.mark.wide
def test_a_qmaster_that_never_answers(lab):
    lab.node.configure(PATIENT)
    release = "kill -CONT $(pidof sge_qmaster)"
    hang_and_recover(
        lab.node,
        "qconf",
        lambda: lab.head.change("kill -STOP $(pidof sge_qmaster)", undo=release),
        lambda: lab.head.run(release),
    )


def test_a_systemd_that_never_answers(lab):
    """The service reaches systemd through the bus."""
    lab.node.configure(PATIENT)
    release = "kill -CONT $(pidof dbus-daemon)"
    hang_and_recover(
        lab.node,
        "systemd",
        lambda: lab.node.change("kill -STOP $(pidof dbus-daemon)", undo=release),
        lambda: lab.node.run(release),
    )


@pytest.mark.wide
def test_a_name_lookup_that_never_answers(lab):
    node = lab.node
    node.configure(PATIENT)
    inside = f"nsenter --mount --target {MAIN_PID}"
    node.change(
        f"mkfifo -m 644 /run/silent; {inside} mount --bind /run/silent /etc/group",
        undo="rm /run/silent",
    )
    waiting = f"curl -s --unix-socket {SOCKET} 'http://x{PROLOG}&user=alice'"
    meanwhile = f"sleep 1; curl -s --unix-socket {SOCKET} 'http://x{PROLOG}'"
    answers = node.out(f"{waiting} & {meanwhile}; wait").splitlines()
    assert [answer.split()[0].rstrip(":") for answer in answers] == ["ok", "unknown"]
    assert node.out("pgrep -cf '^rdma-health look-up' || true") == "0"
    node.run(f"{inside} umount /etc/group")
    wait_for(lambda: node.get(f"{PROLOG}&user=alice")[1].startswith("ok"), "the recovery")


@pytest.mark.parametrize("days", [pytest.param(400, marks=pytest.mark.wide), -400])
def test_a_step_of_the_wall_clock_changes_no_verdict(lab, days):
    node = lab.node
    node.configure('interval = "2s"\n')
    before = node.get("/v1/check")
    step = "date -s @$(date -d '{} seconds' +%s.%N)"
    node.change(step.format(days * 86400), undo=step.format(-days * 86400))
    assert node.get("/v1/check") == before and before[1].startswith("ok")
    node.wait_for_cycles(2)
    assert node.get("/v1/check") == before and node.get("/healthz")[0] == 200
    trial = named(node.report(fresh=False)["launchers"], "slurm")["trials"][0]
    assert trial["result"] == "ok" and trial["age_seconds"] < 300


def test_during_a_trial_that_hangs_the_prolog_is_answered_and_sigterm_is_prompt(lab):
    node = lab.node
    environment = f"Environment=LD_LIBRARY_PATH={FAULTY_VERBS_DIRECTORY}"
    node.drop_in("rdma-health", environment, "TimeoutStopSec=20", restart=False)
    node.configure('trial_timeout = "50s"\n')
    node.write("/run/faulty-verbs", "reg_mr hang\n")
    node.run(f"curl -s --unix-socket {SOCKET} 'http://x/v1/check?fresh=1' >/dev/null 2>&1 &")
    wait_for(lambda: json.loads(node.out("rdma -j resource show rxe0"))[0]["ctx"], "the trial")
    assert node.get(PROLOG)[1].startswith("ok")
    node.run("systemctl stop rdma-health")
    assert node.out("systemctl show --value -p Result rdma-health") == "success"
    assert node.out(f"set +e; pgrep -u rdma-health; ls {SOCKET} 2>/dev/null; true") == ""


def peak_kib(node, command):
    """The largest resident set among a command and its children, from getrusage(2)."""
    perl = '`@ARGV`; $u = "\\0" x 144; syscall(98, -1, $u); print((unpack "q5", $u)[4])'
    return int(node.out(f"perl -e '{perl}' {command}"))


def test_a_trial_stays_small_whatever_the_limit_being_proved(lab):
    node, peaks = lab.node, {}
    for pinned in (48 << 20, 1 << 30):
        load = {"memlock": "unlimited", "bytes_per_device": pinned}
        node.write("/run/request", json.dumps({"devices": [{"name": "rxe0"}], "load": load}))
        trial = 'exec rdma-health try-verbs "$(cat /run/request)" >/run/tried'
        peaks[pinned] = peak_kib(node, f"'{trial}'")
        last = json.loads(node.out("tail -n 1 /run/tried; rm /run/tried"))["Finished"]
        assert (last["failure"], last["pinned_bytes"]) == (None, pinned)
    provider = peak_kib(node, "ibv_devinfo")
    print(f"peak KiB of a trial, by the bytes pinned: {peaks}; of ibv_devinfo: {provider}")
    assert peaks[1 << 30] - peaks[48 << 20] < 1536
    if "LAB_DEB" not in os.environ:
        pytest.skip("the absolute size is that of the release build, which LAB_DEB names")
    assert max(peaks.values()) < 8 * 1024 + provider
