"""The hooks' decisions, and the faults that a real cluster does not produce on demand."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from hook_site import HANG, HOOKS, site_fixture  # noqa: F401

WHY = "memlock_low: Slurm jobs can pin 64 KiB; 1 device needs 48 MiB."
BROKEN = (503, f"fail {WHY}")
DOOMED = (200, f"fail {WHY}")
IDLE = "idle|none"
OURS = f"drained|rdma-health: {WHY}"
ENFORCE = "ENFORCE_CODES=all"


def had(ports):
    """The sentence of a drain's reason, with the opening that the daemon's source has."""
    source = (HOOKS.parents[1] / "daemon/src/report/drain_reason.rs").read_text()
    opening = re.search(r'const PORT_COUNT: &str = "(.*)";', source)[1]
    return f"{opening}{ports} active InfiniBand ports."


def acts(site, hook, **env):
    """Whether the hook keeps jobs off the node, having checked that it does nothing else."""
    site.set_node(IDLE)
    status, output = site.run(hook, stdin="\n", **env)
    if hook == "sge-load-sensor":
        assert status == 0
        return ":rdma_blocked:0\n" not in output
    acted = status != 0 or site.node() != IDLE
    effect = {"slurm-prolog": (1, OURS), "slurm-health-check": (0, OURS), "sge-prolog": (99, IDLE)}
    if acted:
        assert (status, site.node()[:20]) == (effect[hook][0], effect[hook][1][:20])
    return acted


ENFORCERS = ["slurm-prolog", "slurm-health-check", "sge-prolog", "sge-load-sensor"]
SLURM = ENFORCERS[:2]


@pytest.mark.parametrize("hook", ENFORCERS)
def test_acts_only_when_enforced_and_names_its_launcher(site, hook):
    site.answer = BROKEN
    site.configure(start=(HOOKS / "hooks.conf").read_text())
    assert not acts(site, hook)
    assert hook == "sge-load-sensor" or WHY in site.log()
    site.configure(ENFORCE)
    assert acts(site, hook)
    assert {query["launcher"] for query in site.queries} == {hook.split("-")[0]}


@pytest.mark.parametrize("hook", ENFORCERS)
def test_nothing_but_a_503_fail_keeps_a_job_from_running(site, hook):
    site.configure(ENFORCE, "TIMEOUT=1")
    for site.answer in [
        DOOMED,
        (200, "unknown: the report is stale"),
        (200, "warn memlock_limited: 1 GiB"),
        (429, "too many requests"),
        (500, f"fail {WHY}"),
        (503, "Service Unavailable"),
        (503, "failure of a proxy"),
        (503, f"ok\nfail {WHY}"),
        (503, ""),
        (503, "fail memlock_low: " + "x" * 100_000),
        HANG,
    ]:
        assert not acts(site, hook), site.answer
    site.stop_daemon()
    assert not acts(site, hook)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["ENFORCE_CODES=memlock_low"], True),
        (['ENFORCE_CODES="port_lost, no_devices"'], True),
        (["ENFORCE_CODES=memlock"], False),
        (["ENFORCE_CODES=*"], False),
        ([ENFORCE, "ENFORCE_PARTITIONS='debug batch all.q'"], True),
        ([ENFORCE, "ENFORCE_PARTITIONS=debug"], False),
        ([ENFORCE, "ENFORCE_PARTITIONS="], False),
    ],
)
def test_enforcement_by_code_and_partition(site, settings, expected):
    site.answer = (503, "fail no_devices,memlock_low: two things")
    site.configure(*settings)
    assert [acts(site, hook) for hook in ENFORCERS[:3]] == [expected] * 3


def test_the_prolog_goes_by_the_jobs_partition_and_the_health_check_by_the_nodes(site):
    site.answer = BROKEN
    site.configure(ENFORCE, "ENFORCE_PARTITIONS=gpu")
    assert [acts(site, hook) for hook in SLURM] == [False, True]


@pytest.mark.parametrize("hook", [*ENFORCERS, "slurm-task-prolog"])
def test_every_hook_warns_of_a_mistake_in_the_settings(site, hook):
    site.configure("ENFORCE_CODES=yes")
    site.run(hook, stdin="\n")
    (warning,) = site.warnings()
    assert "line 4 " in warning and "rdma-health check-config" in warning


@pytest.mark.parametrize("hook", ENFORCERS)
def test_a_broken_node_points_to_the_line_that_may_have_a_misspelt_code(site, hook):
    site.answer = BROKEN
    site.configure("ENFORCE_CODES=memlock_lwo")
    assert not acts(site, hook)
    (warning,) = site.warnings()
    assert "ENFORCE_CODES on line 4" in warning and "rdma-health check-config" in warning


@pytest.mark.parametrize("hook", [*ENFORCERS[:3], "slurm-task-prolog"])
def test_a_hook_works_through_a_link_and_a_lone_copy_stops_no_job(site, hook):
    (site.root / "link").symlink_to(HOOKS / hook)
    site.run(site.root / "link")
    assert len(site.queries) == 1
    assert site.run(Path(shutil.copy(HOOKS / hook, site.root))) == (0, "")


def test_proxies_and_a_users_curlrc_are_ignored(site):
    site.answer = BROKEN
    site.configure(ENFORCE)
    (site.root / ".curlrc").write_text("fail\ninclude\n")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        assert acts(site, "sge-prolog", http_proxy=url, ALL_PROXY=url, HOME=str(site.root))


@pytest.mark.parametrize("hook", SLURM)
def test_the_reason_is_the_finding_as_harmless_text(site, hook):
    site.configure(ENFORCE)
    site.answer = BROKEN
    site.run(hook)
    assert site.node() == OURS
    site.set_node(IDLE)
    site.answer = (503, 'fail no_devices: "`touch ran`" $(x) \\ | \x1b[2J\r\udcff' + "x" * 999)
    site.run(hook)
    assert site.node().startswith("drained|rdma-health: no_devices: ''touch ran'' ?(x) ? ? ??2J??x")
    assert len(site.node()) < 330


@pytest.mark.parametrize("hook", SLURM)
@pytest.mark.parametrize("fresh", [(200, "ok: mended"), (429, "busy"), HANG])
def test_a_drain_needs_a_new_check_to_confirm_it(site, hook, fresh):
    site.configure(ENFORCE, "CONFIRM_TIMEOUT=1")
    site.answer = lambda query: fresh if "fresh" in query else BROKEN
    assert not acts(site, hook)


@pytest.mark.parametrize("hook", SLURM)
@pytest.mark.parametrize("fault", ["count-fails", "update-fails"])
def test_the_job_runs_when_the_controller_does_not_answer(site, hook, fault):
    site.configure(ENFORCE)
    site.answer = BROKEN
    (site.root / fault).touch()
    assert not acts(site, hook)


@pytest.mark.parametrize("hook", SLURM)
def test_the_cap_counts_only_our_drains(site, hook):
    site.configure(ENFORCE, "MAX_DRAINED=2")
    site.answer = BROKEN
    site.set_node(OURS, "n2")
    site.set_node("drained|disk; not rdma-health: memlock_low", "n3")
    assert acts(site, hook)
    site.set_node(OURS, "n4")
    assert not acts(site, hook)
    assert "MAX_DRAINED=2" in site.log()


@pytest.mark.parametrize(
    ("before", "answer", "after"),
    [
        (OURS, (200, "ok: fine"), IDLE),
        (OURS.replace("drained", "draining"), (200, "warn memlock_limited: 1 GiB"), IDLE),
        (OURS, (200, "warn trial_failed: once so far"), OURS),
        (OURS, (200, "warn nofile_low,memlock_low: once so far"), OURS),
        (OURS, (200, "unknown: stale"), OURS),
        (OURS, (200, "unknown memlock_low: the limits cannot be read"), OURS),
        (OURS, (400, "unknown field `drained_for`"), OURS),
        (OURS, DOOMED, OURS),
        (OURS, (429, "ok"), OURS),
        (OURS, (503, "fail memlock_low: other words"), OURS),
        (OURS, (503, "fail port_lost: port 1"), "drained|rdma-health: port_lost: port 1"),
        (OURS.replace("drained", "drained@"), (200, "ok: fine"), None),
        (OURS.replace("drained", "down"), (200, "ok: fine"), None),
        ("drained|new DIMM, was rdma-health: port_lost", (200, "ok: fine"), None),
        ("drained|new DIMM", BROKEN, None),
        ("down|Not responding", BROKEN, None),
    ],
)
def test_the_health_check_touches_only_its_own_drains(site, before, answer, after):
    site.configure(ENFORCE)
    site.set_node(before)
    site.answer = answer
    assert site.run("slurm-health-check") == (0, "")
    assert site.node() == (after or before)


def test_only_our_own_drain_is_put_to_the_daemon_with_one_new_check(site):
    for other in [IDLE, "drained|new DIMM", OURS.replace("drained", "down")]:
        site.set_node(other)
        site.run("slurm-health-check")
    assert site.queries == [{"launcher": "slurm"}] * 3
    site.queries.clear()
    reason = "port_lost,trial_failed: The node had 8 active ports. a&b=c+d%20 @e|f " + "x" * 400
    site.set_node(f"drained|rdma-health: {reason}")
    site.run("slurm-health-check")
    assert site.queries == [{"launcher": "slurm", "drained_for": reason[:300], "fresh": "1"}]


@pytest.mark.parametrize(
    ("old", "new", "replaced"),
    [
        ("port_lost: A.", f"port_lost: A. {had(8)}", True),
        (f"port_lost: A. {had(4)}", f"port_lost: A. {had(8)}", True),
        (f"port_lost: A. {had(8)}", f"port_lost: B. {had(8)}", False),
        # The daemon puts the number of ports before a long summary, so that it is not cut off.
        (f"port_lost: A. {had(8)}", f"port_lost: {had(8)} B: C.", False),
        (f"port_lost: {had(4)} A.", f"port_lost: {had(8)} A.", True),
        (f"port_lost: A. {had(8)}", f"nofile_low,port_lost: B. {had(8)}", True),
    ],
)
def test_the_reason_keeps_what_the_node_had(site, old, new, replaced):
    site.configure(ENFORCE)
    site.answer = (503, f"fail {old}")
    site.run("slurm-prolog")
    site.answer = (503, f"fail {new}")
    site.run("slurm-health-check")
    assert site.node() == f"drained|rdma-health: {new if replaced else old}"


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ((200, "unknown memlock_low: no trial has run"), "no trial has run"),
        ((400, "unknown field"), "HTTP status 400"),
        (HANG, "no verdict"),
        (BROKEN, "still broken"),
        ((503, "fail port_lost: port 1"), "not enforced by ENFORCE_CODES"),
    ],
)
def test_the_log_says_why_a_node_stays_drained(site, answer, why):
    site.configure("ENFORCE_CODES=memlock_low", "CONFIRM_TIMEOUT=1" * (answer == HANG))
    site.set_node(OURS)
    site.answer = answer
    site.run("slurm-health-check")
    (warning,) = site.warnings()
    assert site.node() == OURS
    assert warning.startswith("n1 stays drained") and why in warning


@pytest.mark.parametrize("state", ["idle", "idle*", "mixed", "down", "down*", "fail", "drained"])
def test_resumed_is_logged_only_of_a_node_that_is_back(site, state):
    site.set_node(OURS)
    (site.root / "undrained").write_text(f"{state}|none\n")
    site.run("slurm-health-check")
    back = state in ("idle", "idle*", "mixed")
    assert ("resumed" in site.log()) == back
    warning = f"n1 is mended and was undrained, but its state is {state}"
    assert site.warnings() == ([] if back else [warning])


def test_a_failed_undrain_is_logged_as_that(site):
    site.set_node(OURS)
    (site.root / "update-fails").touch()
    site.run("slurm-health-check")
    assert "resumed" not in site.log()
    assert site.warnings() == ["n1 stays drained, as scontrol failed to undrain it"]


@pytest.mark.parametrize("verdict", [(200, "ok: fine"), (503, "fail port_lost: port 1")])
def test_a_node_that_an_admin_takes_over_during_its_review_stays_theirs(site, verdict):
    def answer(_):
        site.set_node("drained|new DIMM")
        return verdict

    site.configure(ENFORCE)
    site.set_node(OURS)
    site.answer = answer
    site.run("slurm-health-check")
    assert site.node() == "drained|new DIMM"


def test_a_reason_given_during_the_new_check_is_kept(site):
    def answer(query):
        if "fresh" in query:
            site.set_node("drained|new DIMM")
        return BROKEN

    site.configure(ENFORCE)
    site.answer = answer
    site.run("slurm-health-check")
    assert site.node() == "drained|new DIMM"


def test_a_node_is_resumed_after_enforcement_is_turned_off(site):
    site.set_node(OURS)
    site.run("slurm-health-check")
    assert site.node() == IDLE


def test_the_prolog_stops_a_job_on_a_drained_node_and_keeps_its_reason(site):
    site.configure(ENFORCE)
    site.answer = BROKEN
    site.set_node("draining|new DIMM")
    assert site.run("slurm-prolog") == (1, "")
    assert site.node() == "draining|new DIMM"


def test_one_task_tells_a_doomed_job(site):
    site.answer = DOOMED
    status, output = site.run("slurm-task-prolog", SLURM_PROCID="0", SLURM_STEP_ID="0")
    printed, exported = output.splitlines()
    assert status == 0
    assert re.fullmatch(f"print rdma-health: .*: {WHY}", printed)
    name, value = exported.removeprefix("export ").split("=")
    for env in ({"SLURM_PROCID": "1"}, {"SLURM_STEP_ID": "1"}, {name: value}):
        assert site.run("slurm-task-prolog", **env) == (0, "")
    assert len(site.queries) == 1
    assert printed in site.run("slurm-task-prolog", SLURM_JOB_ID="8", **{name: value})[1]


def test_a_job_that_may_work_is_told_nothing(site):
    site.configure("TIMEOUT=1")
    for site.answer in [(200, "ok: fine"), (200, "warn nofile_low: 1024"), (429, "busy"), HANG]:
        assert site.run("slurm-task-prolog") == (0, "")


def test_the_task_prolog_asks_again_without_a_user_that_is_refused(site):
    site.answer = lambda query: (403, "no") if "user" in query else DOOMED
    assert WHY in site.run("slurm-task-prolog", SLURM_JOB_USER="a&fresh=1")[1]
    assert [query.get("user") for query in site.queries] == ["a&fresh=1", None]


@pytest.mark.parametrize(
    ("repair", "sent", "unsets", "asked"),
    [
        ("no", "4096", False, "4096"),
        ("yes", "4096", True, "65536"),
        ("yes", "0", True, "65536"),
        ("yes", "65536", False, "65536"),
        # slurmd at 64K:infinity, where the submitter's limit is what saves the job.
        ("yes", "8388608", False, "8388608"),
        ("yes", "18446744073709551615", False, "unlimited"),
        ("yes", "U4096", False, "4096"),
        ("yes", "1&fresh=1", False, "65536"),
        ("yes", None, False, "65536"),
    ],
)
def test_the_repair_only_ever_raises_a_limit(site, repair, sent, unsets, asked):
    site.configure(f"REPAIR_SUBMITTER_MEMLOCK={repair}")
    env = {} if sent is None else {"SLURM_RLIMIT_MEMLOCK": sent}
    for task in "01":
        done = site.run("slurm-task-prolog", memlock=65536, SLURM_PROCID=task, **env)
        assert done == (0, "unset SLURM_RLIMIT_MEMLOCK\n" * unsets)
    assert site.queries == [{"launcher": "slurm", "submitter_memlock": asked}]


def test_the_load_sensor_answers_each_request_until_told_to_quit(site):
    site.configure(ENFORCE)
    answers = [(200, "ok: a"), (200, "warn x: a"), DOOMED, (429, ""), BROKEN]
    site.answer = lambda _: answers.pop(0)
    host = os.uname().nodename
    expected = "".join(
        f"begin\n{host}:rdma_status:{status}\n{host}:rdma_blocked:{blocked}\nend\n"
        for status, blocked in [(0, 0), (1, 0), (2, 0), (3, 0), (2, 1)]
    )
    assert site.run("sge-load-sensor", stdin="\n" * 5 + "quit\n\n") == (0, expected)


def test_the_load_sensor_blocks_until_the_finding_is_proved_mended(site):
    site.configure(ENFORCE)
    unproved = [(429, ""), (200, "unknown memlock_low: a"), (200, "warn memlock_low: a")]
    answers = [BROKEN, *unproved, (200, "ok: a"), (429, "")]
    site.answer = lambda _: answers.pop(0)
    _, output = site.run("sge-load-sensor", stdin="\n" * 6)
    assert re.findall(r"rdma_blocked:(.)", output) == list("111100")
    assert [query.get("drained_for") for query in site.queries] == [None, *[WHY] * 4, None]
    assert not any("fresh" in query for query in site.queries)


def test_the_load_sensor_lets_go_when_enforcement_is_turned_off(site):
    def answer(_):
        site.configure()
        return answers.pop(0)

    site.configure(ENFORCE)
    answers, site.answer = [BROKEN, (429, "")], answer
    _, output = site.run("sge-load-sensor", stdin="\n" * 2)
    assert re.findall(r"rdma_blocked:(.)", output) == list("10")


@pytest.mark.parametrize("hook", ["slurm-health-check", "htcondor-cron"])
def test_the_daemon_is_told_of_a_drain_while_it_lasts_and_of_its_end(site, hook):
    site.configure("ENFORCE_CODES=path_dead", "MAX_DRAINED=unlimited")
    arguments = [site.root / "state"] * (hook == "htcondor-cron")
    told = []
    broken = (503, 'fail path_dead,port_lost: "mlx5_0", \\ passed no traffic')
    for site.answer in (broken, (200, "unknown path_dead: not proved"), (200, "ok: well")):
        site.run(hook, *arguments)
        told.append(site.drains.pop())
    assert told == [["path_dead", "port_lost"], ["path_dead", "port_lost"], []]
