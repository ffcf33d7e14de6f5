"""MAX_DRAINED under each scheduler, with many nodes that fail together. Its commands are stand-ins."""

import random
import time

import pytest

from hook_site import site_fixture  # noqa: F401

WHY = "memlock_low: Jobs can pin 64 KiB."
BROKEN = (503, f"fail {WHY}")
IDLE = "idle|none"
OURS = f"drained|rdma-health: {WHY}"
ENFORCE = "ENFORCE_CODES=all"
# The cases that run dozens of hooks are slow, so they use one shell only.
in_one_shell = pytest.mark.parametrize("site", ["dash"], indirect=True)


def cap(site, most):
    site.configure(ENFORCE, f"MAX_DRAINED={most}", "TIMEOUT=20")
    site.answer = BROKEN


def stand_in(site, name, script):
    (site.root / "bin" / name).write_text(f"#!/bin/sh\ncd '{site.root}'\n{script}\n")
    (site.root / "bin" / name).chmod(0o755)


# Slurm


def health_checks(site, names):
    for process in [site.start("slurm-health-check", SLURMD_NODENAME=name) for name in names]:
        process.communicate(timeout=100)


def drained(site, names):
    return [name for name in names if site.node(name) != IDLE]


@in_one_shell
@pytest.mark.parametrize("has_comments", [True, False], ids=["with claims", "before 20.11"])
def test_slurm_nodes_that_fail_at_once_stay_within_the_cap(site, has_comments):
    cap(site, 3)
    if not has_comments:
        (site.root / "comments").rmdir()
    names = [f"n{i:02}" for i in range(12)]
    for name in names:
        site.set_node(IDLE, name)
    health_checks(site, names)
    assert len(drained(site, names)) <= 3
    for name in names:
        health_checks(site, [name])
    assert len(drained(site, names)) == 3
    if has_comments:
        assert len((site.root / "drains").read_text().split()) == 3
        assert not any(it.read_text().strip() for it in (site.root / "comments").iterdir())


@pytest.mark.parametrize(("age", "drains"), [(0, False), (1000, True), (-1000, True)])
def test_a_claim_holds_a_place_until_it_is_old_and_the_sites_comment_stays(site, age, drains):
    cap(site, 1)
    (site.root / "comments/a1").write_text(f"rdma-health-claim-{int(time.time()) - age} rack 3\n")
    (site.root / "comments/n1").write_text('rack  "4"\nrow *\n')
    health_checks(site, ["n1"])
    assert site.node() == (OURS if drains else IDLE)
    assert (site.root / "comments/n1").read_text() == 'rack  "4"\nrow *\n'


@pytest.mark.parametrize("answer", [BROKEN, (200, "unknown: stale")])
def test_slurm_regains_the_cap_whatever_the_verdict(site, answer):
    cap(site, 2)
    site.answer = answer
    names = [f"n{i}" for i in range(5)]
    for name in names:
        site.set_node(OURS, name)
    (site.root / "count-fails").touch()
    health_checks(site, names)
    assert drained(site, names) == names
    (site.root / "count-fails").unlink()
    health_checks(site, names[3:])
    # The node whose name sorts last runs no health check, so another node takes its drain back.
    health_checks(site, ["n0"])
    health_checks(site, ["n1"])
    assert drained(site, names) == ["n1", "n2"]


@pytest.mark.parametrize(
    ("most", "state"), [("fifty", OURS), ("unlimited", OURS), (0, OURS.replace("ed|", "ed@|"))]
)
def test_no_drain_is_taken_back_after_a_slip_or_against_an_admins_plan(site, most, state):
    cap(site, most)
    for number in range(12):
        site.set_node(OURS, f"a{number}")
    site.set_node(state)
    health_checks(site, ["n1"])
    assert site.node() == state


# The other schedulers. Each function makes the listing that the scheduler's command would print.


def qhost(values):
    host = (
        " <host name='{}.example.org'>\n   <hostvalue name='num_proc'>1</hostvalue>\n"
        "   <resourcevalue name='rdma_blocked' dominance='hl'>{:f}</resourcevalue>\n </host>\n"
    )
    hosts = "".join(host.format(*it) for it in values.items())
    return f"<?xml version='1.0'?>\n<qhost>\n <host name='global'>\n </host>\n{hosts}</qhost>\n"


def condor_status(values):
    slots = (f"{name}.example.org {str(it > 0).lower()}\n" for name, it in values.items() if it)
    return "".join(slot * 2 for slot in slots)


def openpbs_nodes(values):
    host = "{}\n     state = free\n     resources_available.rdma_blocked = {}\n\n"
    down = host.format("a0", True).replace("free", "state-unknown,down")
    return down + "".join(host.format(name, bool(it)) for name, it in values.items())


def torque_nodes(values):
    host = "{}\n     state = free\n     status = rectime=1,{}loadave=0.04\n\n"
    error = f"message=ERROR rdma-health: {WHY},"
    return "".join(host.format(name, error * it) for name, it in values.items())


def lsload(values):
    hosts = "".join(f"{name}   ok   {it:.1f}\n" for name, it in values.items())
    return f"HOST_NAME status rdma_blocked\n{hosts}a0   unavail\n"


def flux_drains(values):
    return "7 new DIMM\n" + "1 prolog failed for job f2\n" * sum(values.values())


COMMANDS = {
    "sge": ("qhost", qhost),
    "htcondor": ("condor_status", condor_status),
    "pbs": ("pbsnodes", openpbs_nodes),
    "torque": ("pbsnodes", torque_nodes),
    "lsf": ("lsload", lsload),
    "flux": ("flux", flux_drains),
}
CLAIMING = ["sge", "htcondor"]
DRAWING = ["pbs", "torque", "lsf", "flux"]


class Cluster:
    """Hosts whose hooks report 1 for blocked, -1 for a claim, or 0."""

    def __init__(self, site, scheduler, size):
        self.site, self.scheduler = site, scheduler
        self.values = {f"n{i:02}": 0 for i in range(size)}
        self.sensors = {}
        self.lots = random.Random(1)
        self.command, self.listing = COMMANDS[scheduler]
        script = f'[ "$1" = getattr ] && exec echo {size}\necho >>asked\necho a warning >&2'
        stand_in(site, self.command, f"{script}\nexec cat shown")
        stand_in(site, "uname", 'echo "$NODE"')
        stand_in(site, "condor_config_val", 'echo "$NODE.example.org"')
        (site.root / "utilbin/lx").mkdir(parents=True)
        (site.root / "utilbin/lx/gethostname").symlink_to(site.root / "bin/condor_config_val")
        stand_in(site, "od", 'echo " $LOT"')
        # Each call of `date` is an hour later than the last, so no host waits before it counts
        # again.
        stand_in(site, "date", "echo >>hours; echo $(($(wc -l <hours) * 3600))")
        self.show()

    def show(self):
        (self.site.root / "shown").write_text(self.listing(self.values))

    def report(self, name, lot=None):
        state = self.site.root / f"{name}.state"
        if self.scheduler == "sge":
            if name not in self.sensors:
                env = {"NODE": name, "SGE_ROOT": str(self.site.root)}
                self.sensors[name] = self.site.start("sge-load-sensor", **env)
            sensor = self.sensors[name]
            print(file=sensor.stdin, flush=True)
            return int([sensor.stdout.readline() for _ in range(4)][2].split(":")[2])
        if self.scheduler == "htcondor":
            ad = self.site.run("htcondor-cron", state, NODE=name)[1]
            return ("RdmaBlocked = true" in ad) - ("RdmaClaim = true" in ad)
        lot = str(self.lots.randrange(65536) if lot is None else lot)
        return self.site.run("node-check", self.scheduler, state, NODE=name, LOT=lot)[0]

    def round(self, names=None, **options):
        """Runs every host's hook on the same old listing, and returns the blocked hosts."""
        self.values |= {name: self.report(name, **options) for name in names or self.values}
        self.show()
        return [name for name, value in self.values.items() if value == 1]


@pytest.fixture
def cluster(site):
    made = []

    def make(scheduler, size, most):
        cap(site, most)
        made.append(Cluster(site, scheduler, size))
        return made[-1]

    yield make
    for sensor in (sensor for it in made for sensor in it.sensors.values()):
        sensor.communicate("quit\n", timeout=25)


@pytest.mark.parametrize("scheduler", CLAIMING)
def test_claims_fill_the_cap_and_a_lower_one_is_regained(site, cluster, scheduler):
    hosts = cluster(scheduler, 6, 3)
    assert [hosts.round() for _ in range(4)] == [[], [], *[["n00", "n01", "n02"]] * 2]
    cap(site, 1)
    assert hosts.round() == ["n00"]
    site.answer = (200, "ok: mended")
    assert hosts.round(["n00"]) == []
    site.answer = BROKEN
    assert [hosts.round(["n05"]) for _ in range(2)] == [[], ["n05"]]


@pytest.mark.parametrize("scheduler", CLAIMING)
def test_a_claim_counts_only_once_the_scheduler_shows_it(site, cluster, scheduler):
    hosts = cluster(scheduler, 2, 1)
    assert [hosts.report("n01") for _ in range(3)] == [-1] * 3
    site.answer = (200, "unknown: stale")
    assert hosts.report("n01") == 0


@in_one_shell
def test_draws_let_nodes_that_fail_together_arrive_a_few_at_a_time(cluster):
    hosts = cluster("pbs", 24, 4)
    counts = [len(hosts.round()) for _ in range(6)]
    assert max(counts) <= 6 and counts[-1] == 4, counts


@pytest.mark.parametrize("scheduler", DRAWING)
def test_a_lone_node_wins_the_worst_draws_in_the_end_but_none_above_the_cap(cluster, scheduler):
    hosts = cluster(scheduler, 3, 1)
    assert [hosts.round(["n01"], lot=65535) for _ in range(5)] == [[]] * 4 + [["n01"]]
    assert hosts.round(["n00", "n02"], lot=0) == ["n01"]


@pytest.mark.parametrize("scheduler", ["pbs", "torque", "lsf"])
def test_nodes_that_were_blocked_without_a_cap_come_back_under_it(site, cluster, scheduler):
    hosts = cluster(scheduler, 4, "unlimited")
    assert len(hosts.round()) == 4 and not (site.root / "asked").exists()
    cap(site, 2)
    assert [hosts.round() for _ in range(2)] == [["n00", "n01"]] * 2


@pytest.mark.parametrize("scheduler", COMMANDS)
def test_an_outage_neither_blocks_a_node_nor_opens_one(site, cluster, scheduler):
    hosts = cluster(scheduler, 2, "unlimited")
    hosts.round(["n00"])
    cap(site, 5)
    stand_in(site, hosts.command, "echo denied >&2; exit 1")
    assert [hosts.round(lot=0) for _ in range(2)] == [["n00"]] * 2
    assert f"cannot be counted ({hosts.command}: denied)" in site.warnings()[-1]


def test_without_the_command_a_node_is_blocked_and_the_log_says_that_there_is_no_cap(site, cluster):
    hosts = cluster("lsf", 2, 1)
    (site.root / "bin/lsload").unlink()
    assert hosts.round(["n00"]) == ["n00"]
    assert "MAX_DRAINED has no effect, as lsload is not in SEARCH_PATH" in site.warnings()
    cap(site, 0)
    assert hosts.round() == []


def test_a_host_that_grid_engine_never_answers_is_blocked_without_a_cap(site, cluster):
    hosts = cluster("sge", 2, 1)
    denial = 'error: denied: host "n00" is neither submit nor admin host'
    stand_in(site, "qhost", f"echo '{denial}' >&2; exit 1")
    assert hosts.round(["n00"]) == ["n00"]
    assert "MAX_DRAINED has no effect" in site.warnings()[-1]


def test_a_large_cluster_at_its_cap_is_seldom_asked(site, cluster):
    hosts = cluster("lsf", 1000, 1)
    stand_in(site, "date", "cat now")
    hosts.values["n00"] = 1
    hosts.show()
    for now, asked in (5000, 1), (5099, 1), (5100, 2), (0, 3):
        (site.root / "now").write_text(f"{now}\n")
        assert hosts.report("n01") == 0
        assert len((site.root / "asked").read_text()) == asked


@pytest.mark.parametrize(
    ("values", "status"),
    [((0, 0, 0), 99), ((0, 1, 1), 99), ((0, -1, -1), 99), ((0, 0, 1), 0), ((-1, 0, 0), 0)],
)
def test_grid_engines_prolog_reschedules_only_from_a_host_with_a_place(
    site, cluster, values, status
):
    hosts = cluster("sge", 3, 1)
    hosts.values = dict(zip(hosts.values, values, strict=True))
    hosts.show()
    assert site.run("sge-prolog", NODE="n01")[0] == status


def test_grid_engines_own_qhost_is_found(site, cluster):
    hosts = cluster("sge", 2, 1)
    hosts.values["n00"] = 1
    hosts.show()
    for architecture in "lx-a", "lx-b":
        (site.root / "sge/bin" / architecture).mkdir(parents=True)
    (site.root / "sge/bin/lx-a/qhost").symlink_to("/bin/false")
    (site.root / "bin/qhost").rename(site.root / "sge/bin/lx-b/qhost")
    assert site.run("sge-prolog", NODE="n01", SGE_ROOT=str(site.root / "sge"))[0] == 0
    assert "no place under MAX_DRAINED=1" in site.warnings()[-1]
