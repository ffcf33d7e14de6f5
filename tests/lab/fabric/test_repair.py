"""From a job's blame to the node's return, by the recipe of docs/repair.md."""

import json
import re
import sys

import pytest

from harness import faults, hooks, preflight, switches
from harness.changes import FORGET
from harness.fabric import RAILS
from harness.node import SOCKET, wait_for
from harness.paths import CHECKOUT, STATE

sys.path.append(str(CHECKOUT / "tests/monitoring"))
from prometheus_server import hurry, prometheus

RXE0, RXE1 = RAILS
ALL = "'n[001-004]'"
# Slurm holds a requeued job until its credential has expired, by default for two minutes.
HURRIED = """
AuthInfo=cred_expire=20
HealthCheckInterval=30
HealthCheckNodeState=ANY
SchedulerParameters=batch_sched_delay=0,sched_interval=2,nohold_on_prolog_fail
"""
FLOOD = """
for code in path_dead path_mtu link_slow; do
    port='{"device":"rxe0","port":1,"is_conclusive":true,"passed":["reach"],"faults":["'$code'"]}'
    other='{"device":"rxe1","port":1,"is_conclusive":true,"passed":["reach"]}'
    curl -s -o /dev/null -w '%{http_code}\\n' --unix-socket $0 \\
        -d '{"run":{"is_private":true,"ports":['$port,$other']}}' 'http://l/v1/notice?[1-1000]' \\
        2>/dev/null
done | grep -oE '(200|429)$' | sort | uniq -c
"""


def recipe(start):
    """The block of the manual that has a line with this start."""
    blocks = re.findall(r"```\w*\n(.*?)```", (CHECKOUT / "docs/repair.md").read_text(), re.DOTALL)
    blocks = [re.sub(r"(?m)^   ", "", block) for block in blocks]
    return next(block for block in blocks if re.search(f"(?m)^{re.escape(start)}", block))


@pytest.fixture
def site(fabric):
    """The head's root may log in everywhere, and no blame passes from one case to the next."""
    fabric.head.write("/root/.ssh/id_ed25519", STATE / "key", mode=0o600)
    fabric.each(lambda node: node.change("rdma-health forget --blame", undo=FORGET))
    return fabric


def kill_port(fabric, host, rail=RXE1):
    faults.cut(fabric, rail, [host], faults.others(host))


def repair(fabric, rail=RXE1):
    fabric.each(lambda node: node.run(f"tc qdisc delete dev {rail.netdev} ingress"))


def blames(node):
    found = node.report(fresh=False).get("blames", [])
    return {(it["code"], it["device"], it["confirmed"]) for it in found}


def retest(fabric, hosts=ALL):
    done = fabric.head.run(f"rdma-health retest --json {hosts}", check=False)
    print(done.stdout, done.stderr)
    result = json.loads(done.stdout)
    assert done.returncode == preflight.EXIT_STATUSES[result["status"]]
    return {it["host"]: it["outcome"] for it in result["tested"]}


def follow_the_recipe(fabric):
    def configure(node):
        hooks.install_hooks(node)
        hooks.settings(node, recipe("ENFORCE_CODES"))
        lines = recipe("HealthCheckProgram") + HURRIED
        lines = {line.split("=")[0]: line for line in lines.split()}
        node.run(
            "sed -i /^SchedulerParameters/d /etc/slurm/slurm.conf; cat >>/etc/slurm/slurm.conf",
            stdin="\n".join([*lines.values(), ""]).encode(),
        )

    fabric.head.change(
        ":", undo="scancel -u alice; scontrol update NodeName=n003 State=UNDRAIN || true"
    )
    fabric.each(configure)
    fabric.head.run("systemctl restart slurmctld")
    fabric.each(lambda node: node.run("systemctl restart slurmd"))
    wait_for(lambda: fabric.head.out("sinfo -h -o %t") == "idle", "each slurmd to register")
    timer = "/etc/systemd/system/rdma-health-retest.timer.d/lab.conf"
    fabric.head.write(timer, "[Timer]\nOnUnitInactiveSec=25s\n")
    fabric.head.change(
        f"systemctl daemon-reload; {recipe('systemctl enable')}",
        undo="systemctl stop rdma-health-retest.timer rdma-health-retest.service",
    )


@pytest.mark.slice
def test_the_job_goes_on_and_the_node_is_drained_retested_and_resumed(site, tmp_path):
    head, n003 = site.head, site["n003"]
    site.each(lambda it: it.write("/home/alice/train", "#!/bin/sh\necho trained", mode=0o755))
    head.change(":", undo="rm -f /home/alice/job.log")
    follow_the_recipe(site)
    target = {"targets": [f"127.0.0.1:{n003.http_port}"], "labels": {"cluster": "lab"}}
    with prometheus(
        tmp_path, {"scrape_interval": "3s", "static_configs": [target]}, hurry
    ) as server:

        def alerts():
            firing = [
                it["labels"] for it in server.api("alerts")["alerts"] if it["state"] == "firing"
            ]
            return {(it["alertname"], it.get("code")) for it in firing}

        def reason():
            return head.out("sinfo --noheader --states=drain --format='%N %E'")

        kill_port(site, "n003")
        job = recipe("#SBATCH").encode()
        head.login("sbatch --nodes=3 -o job.log", stdin=job)
        wait_for(
            lambda: head.out("grep -c trained /home/alice/job.log || true") == "3",
            "the job",
            240,
            3,
        )
        log = head.out("cat /home/alice/job.log")
        print(log)
        assert "Requeued without n003; this was try 1 of 3." in log
        assert re.search(
            r"^preflight: 3 ranks, 2 rails, .*: OK.*\n(trained\n?){3}", log, re.MULTILINE
        )

        assert wait_for(reason, "the drain", 300, 3).startswith("n003 rdma-health: path_dead: rxe1")
        wait_for(lambda: alerts() == {("RdmaNodeFailing", "path_dead")}, "the alert")
        n003.run("systemctl stop rdma-health; systemctl start rdma-health")
        n003.run(f"SLURMD_NODENAME=n003 {hooks.HOOKS}/slurm-health-check")
        assert reason().startswith("n003 ") and blames(n003) == {("path_dead", "rxe1", True)}

        repair(site)
        wait_for(lambda: not reason(), "the node to return", 300, 3)
        wait_for(lambda: not alerts(), "the alert to clear")

    def story():
        events = json.loads(n003.out("rdma-health history --json"))["events"]
        told = [it for it in events if it["kind"] in ("preflight", "drain") and it["what"] != "run"]
        return [it["after"] for it in told][-5:]

    expected = ["suspected", "confirmed", "path_dead", "cleared", None]
    wait_for(lambda: story() == expected, f"the history {expected}")
    assert not any(blames(node) for node in site.nodes)


def test_a_suspicion_shows_everywhere_and_drains_nothing(site):
    kill_port(site, "n003")
    assert preflight.run(site)["bad_hosts"]["list"] == "n003"
    wait_for(lambda: blames(site["n003"]) == {("path_dead", "rxe1", False)}, "the suspicion")
    assert site["n003"].get("/v1/check?launcher=slurm")[0] == 200
    assert "INFO path_dead (job): rxe1 port 1 is suspected" in site["n003"].out("rdma-health check")
    assert (
        "INFO path_dead on n003" in site.head.run(f"rdma-health cluster {ALL}", check=False).stdout
    )

    assert retest(site, "n003") == {"n003": "no_peer"}
    assert retest(site, "'n[002-003]'") == {"n003": "undecided"}
    repair(site)
    assert preflight.run(site)["status"] == "ok"
    as_user = site.head.login(f"rdma-health retest {ALL}", check=False)
    assert as_user.returncode == 3 and "trusted_users" in as_user.stdout, as_user
    assert blames(site["n003"])

    site["n003"].configure('boot_grace = "0s"\n[preflight]\ntrusted_users = ["alice"]\n')
    assert "n003: CLEARED" in site.head.login(f"rdma-health retest {ALL}").stdout
    assert not blames(site["n003"])


def test_roots_run_under_srun_confirms_and_one_that_others_could_join_does_not(site):
    kill_port(site, "n002", RXE0)
    by_hand = "--rank=$SLURM_PROCID --ranks=4 --rendezvous=n001"
    site.head.run(f"srun -N 4 sh -c 'exec rdma-health preflight {by_hand}'", check=False)
    wait_for(lambda: blames(site["n002"]) == {("path_dead", "rxe0", False)}, "the suspicion")
    site.head.run("srun -N 4 rdma-health preflight", check=False)
    assert blames(site["n002"]) == {("path_dead", "rxe0", True)}
    assert site["n002"].run("rdma-health check", check=False).returncode == 2


def test_a_diskless_node_that_reboots_stays_out_and_is_retested(site):
    node = site["n003"]
    hooks.install_hooks(node)
    hooks.settings(node, "ENFORCE_CODES=path_dead")
    site.head.change(":", undo="scontrol update NodeName=n003 State=UNDRAIN || true")

    def state_after_the_hook():
        node.run(f"SLURMD_NODENAME=n003 {hooks.HOOKS}/slurm-health-check")
        return site.head.out("sinfo --noheader --nodes=n003 --format=%t")

    kill_port(site, "n003")
    site.head.run(f"rdma-health preflight --hosts {ALL}", check=False)
    assert state_after_the_hook() == "drain"
    node.run(f"{FORGET}; systemctl start rdma-health")
    assert state_after_the_hook() == "drain"
    assert retest(site) == {"n003": "confirmed"}
    assert blames(node) == {("path_dead", "rxe1", True)}
    repair(site)
    assert retest(site) == {"n003": "cleared"}
    assert state_after_the_hook() == "idle"


def test_a_dead_uplink_blames_no_node(site):
    switches.tell_slurm(site)
    faults.cut(site, RXE1, *switches.LEAVES.values())
    done = site.head.run(f"rdma-health preflight --json --hosts {ALL}", check=False)
    assert {
        it["blame"] for it in json.loads(done.stdout)["findings"] if it["severity"] == "fail"
    } == {"switch"}
    assert not any(blames(node) for node in site.nodes)


def test_a_users_flood_neither_clears_nor_confirms_and_leaves_the_prolog_its_time(site):
    node = site["n003"]
    kill_port(site, "n003")
    site.head.run(f"rdma-health preflight --hosts {ALL}", check=False)
    node.write("/tmp/flood", FLOOD.replace("$0", SOCKET))
    node.run("runuser -u alice -- sh /tmp/flood </dev/null >/tmp/flooded 2>&1 &")
    node.change(":", undo="rm -f /tmp/flooded")
    wait_for(lambda: ("path_dead", "rxe0", False) in blames(node), "the flood")
    # The hooks give the daemon two seconds.
    ask = f"curl -s -o /dev/null -m 2 -w '%{{http_code}}' --unix-socket {SOCKET} http://l/v1/check"
    assert [node.out(ask) for _ in range(5)] == ["503"] * 5
    counts = wait_for(lambda: node.out("cat /tmp/flooded"), "the flood's end", 120).split()
    answers = dict(zip(counts[1::2], map(int, counts[::2])))
    assert sum(answers.values()) == 3000 and answers["200"] < 200, answers
    assert {it for it in blames(node) if it[2]} == {("path_dead", "rxe1", True)}


def test_an_interrupted_run_over_ssh_leaves_nothing_on_any_host(site):
    kill_port(site, "n003")
    for signal in ("INT", "KILL"):
        site.head.login(
            f"""
            set -m; rdma-health preflight --hosts {ALL} >/dev/null 2>&1 &
            for _ in $(seq 200); do pgrep -f 'pass-[t]raffic' >/dev/null && break; sleep 0.1; done
            kill -{signal} $!; wait
            """
        )
        wait_for(lambda: not preflight.leftovers(site), "the ranks to end", 15)
        assert not site.head.out("pgrep -u alice -x ssh || true")


def test_a_job_with_a_spare_runs_on_the_good_hosts(site):
    site.each(lambda it: it.write("/home/alice/train", "#!/bin/sh\nhostname", mode=0o755))
    site.head.change(":", undo="cd /home/alice; rm -f job.log good")
    kill_port(site, "n002")
    site.head.login(
        "sbatch --wait -o job.log", stdin=recipe("srun rdma-health preflight --good").encode()
    )
    log = site.head.out("cat /home/alice/job.log")
    assert sorted(re.findall(r"^n\d+$", log, re.MULTILINE)) == ["n001", "n003", "n004"], log


def test_a_port_that_was_set_down_is_cured_by_the_printed_command(site):
    node = site["n002"]
    faults.change_port(node, RXE1, f"ip link set {RXE1.netdev} down")
    (finding,) = [it for it in node.report()["findings"] if it["code"] == "port_lost"]
    assert "down since" in node.get("/")[1]
    node.run("\n".join(finding["fix"]["commands"]))
    wait_for(lambda: node.report()["status"] == "ok", "the port")
