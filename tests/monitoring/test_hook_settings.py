"""hooks.conf as people write it: what the hooks take or refuse, and what check-config explains.

BINARY names the rdma-health to compare with; by default it is the debug build.
"""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from hook_site import HOOKS, site_fixture  # noqa: F401

BINARY = Path(os.environ.get("BINARY", HOOKS.parents[1] / "target/debug/rdma-health")).resolve()
ENFORCE = "ENFORCE_CODES=all\n"
CLEAN = '# Ours.\nENFORCE_CODES="memlock_low port_lost"\n\nENFORCE_PARTITIONS=batch\n'


def check_config(site, *arguments, config=""):
    """The exit status, the remarks and the problems, with config.toml beside hooks.conf."""
    (site.root / "config.toml").write_text(config)
    command = [BINARY, "check-config", "--config", site.root / "config.toml", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=25)
    return done.returncode, done.stdout, done.stderr.removeprefix("rdma-health: ").splitlines()


def try_settings(site, text, encoding="utf-8"):
    """Whether a node with memlock_low stops a job, and the problems that check-config reports.

    It also checks that the hook logs one line at most, that check-config explains that line, and
    that both refuse the same first line.
    """
    ours = f"\nSOCKET={site.root}/sock\nSEARCH_PATH={site.root}/bin\n"
    site.settings.write_bytes((text + ours).encode(encoding, "surrogateescape"))
    site.answer = (503, "fail memlock_low: too little")
    site.set_node("idle|none")
    (site.root / "log").write_text("")
    stopped = site.run("slurm-prolog")[0] == 1
    logged = [line for line in site.warnings() if line.startswith(str(site.settings))]
    status, _, problems = check_config(site)
    assert status == (64 if problems else 0), text
    assert len(logged) <= 1 and all("rdma-health check-config" in line for line in logged), text
    assert refused_lines(logged) == refused_lines(problems)[:1], text
    assert set(map(line_number, logged)) <= set(map(line_number, problems)), text
    return stopped, [line.removeprefix(f"{site.settings}: ") for line in problems]


def line_number(message):
    return int(re.search(r": line (\d+)", message)[1])


def refused_lines(messages):
    return [line_number(message) for message in messages if "; enforcement is off" in message]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        ("\ufeff" + CLEAN, "utf-16-be"),
        (CLEAN.replace("Ours", "Geändert"), "cp1252"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace("\n", "\r\r\n"), "utf-8"),
        (CLEAN.replace("=", " =\t"), "utf-8"),
        (CLEAN.lower(), "utf-8"),
        (CLEAN + CLEAN, "utf-8"),
        (CLEAN + "MAX_DRAINED=Unlimited", "utf-8"),
        ("\u00a0\tENFORCE_CODES=Memlock_Low\t # “and” a comment", "utf-8"),
        ("\ufeff  export \tENFORCE_CODES='ALL'", "utf-8"),
        ("ENFORCE_CODES=port_lost, memlock_low,", "utf-8"),
    ],
)
def test_forms_that_mean_what_they_say(site, text, encoding):
    assert try_settings(site, text, encoding) == (True, [])


@pytest.mark.parametrize("value", ["", '""', "none", "No", "off"])
def test_ways_to_ask_for_no_enforcement(site, value):
    assert try_settings(site, f"ENFORCE_CODES={value}") == (False, [])


def test_the_shipped_settings_are_valid_with_every_line_uncommented(site):
    shipped = (HOOKS / "hooks.conf").read_text()
    uncommented = re.sub(r"(?m)^#(?=[A-Z_]+=)(?!SOCKET|SEARCH_PATH)", "", shipped)
    assert try_settings(site, uncommented) == (False, [])


@pytest.mark.parametrize(
    ("text", "enforces", "problem"),
    [
        ("ENFORCE_CODES=memlock-low", False, "`memlock-low` enforces nothing; write memlock_low"),
        ("ENFORCE_CODES=yes", False, "`yes` enforces nothing; write all"),
        ("ENFORCE_CODES=all;", False, "`all;` enforces nothing"),
        ("ENFORCE_CODES=“all”", False, "has a curly quote"),
        ("ENFORCE_CODES=\udc93all\udc94", False, "not plain ASCII"),
        ("ENFORCE_CODES=all\u00a0", False, "has a non-breaking space"),
        ("ENFORCE_CODES='port_lots memlock_low'", True, "`port_lots` enforces nothing"),
        ("ENFORCE_PARTITIONS=ALL\n" + ENFORCE, False, "`ALL` is taken as the exact name"),
        ("ENFORCE_PARTITIONS=batch*\n" + ENFORCE, False, "`batch*` is taken as the exact name"),
        ("ENFORCE_PARTITIONS=‘batch’\n" + ENFORCE, False, "has a curly quote"),
        ("ENFORCE_PARTITIONS=\n" + ENFORCE, False, "enforces nowhere"),
        ("ENFORCE_PARTITIONS=ALL,batch\n" + ENFORCE, True, "`ALL` is taken as the exact name"),
    ],
)
def test_a_doubtful_word_is_named_and_the_rest_holds(site, text, enforces, problem):
    stopped, (reported,) = try_settings(site, "# Ours.\r\n\r" + text)
    assert stopped == enforces
    assert reported.startswith("line 3: ") and problem in reported
    # If the word lets a job onto a broken node, the hook names the line too.
    assert stopped or "line 3" in site.log()


def test_a_broken_node_names_the_partition_that_the_settings_lack(site):
    assert try_settings(site, ENFORCE + "ENFORCE_PARTITIONS=Batch") == (False, [])
    assert "PARTITIONS on line 2, which lacks the exact name batch)" in site.warnings()[0]


def test_a_partition_can_be_named_ALL(site):
    site.answer = (503, "fail memlock_low: too little")
    site.configure(ENFORCE, "ENFORCE_PARTITIONS=ALL")
    assert site.run("slurm-prolog", SLURM_JOB_PARTITION="ALL")[0] == 1


@pytest.mark.parametrize(("first", "last"), [("port_lost", "all"), ("all", "port_lost")])
def test_the_last_of_two_values_holds_and_check_config_says_so(site, first, last):
    found = try_settings(site, f"ENFORCE_CODES={first}\nENFORCE_CODES={last}")
    assert found == (last == "all", ["line 2: ENFORCE_CODES replaces the value from line 1"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ENFORCE_PARTITION=debug", "names no setting"),
        ('ENFORCE_PARTITIONS="batch', "has a quote that is not one of a pair"),
        ("ENFORCE_PARTITIONS=$(touch ran)", "nothing is expanded"),
        ("ENFORCE_PARTITIONS\u00a0=debug", "has a non-breaking space"),
        ("MAX_DRAINED=ten", "needs a whole number"),
        ("TIMEOUT=0", "needs whole seconds"),
        ("REPAIR_SUBMITTER_MEMLOCK=maybe", "needs yes or no"),
        ("SOCKET=http.sock", "needs an absolute path"),
        ("exit 1", "is not NAME=value"),
    ],
)
def test_a_line_that_cannot_be_used_is_named_and_turns_enforcement_off(site, line, cause):
    stopped, (reported,) = try_settings(site, f"{line}\n{ENFORCE}")
    assert not stopped and not (site.root / "ran").exists()
    assert re.fullmatch(f"line 1: `.*` .*{cause}.*; enforcement is off", reported)


def test_a_flood_of_problems_is_cut_short_but_still_says_that_enforcement_is_off(site):
    stopped, problems = try_settings(site, "ENFORCE_CODES=all" + " x" * 50 + "\noops" * 50)
    assert (stopped, len(problems)) == (False, 11)
    assert problems[-1] == "line 2: `oops` is not NAME=value; enforcement is off"


def test_the_hooks_and_check_config_refuse_the_same_random_lines(site):
    names = ["ENFORCE_CODES", "enforce_partitions", "export MAX_DRAINED", "CONFIRM_TIMEOUT"]
    names += ["REPAIR_SUBMITTER_MEMLOCK", "SOCKET", "SEARCH_PATH", "EXPORT", ""]
    pieces = ["all", "ALL", "no", "port_lost", "port-lost", "0", "5", "/x", "-n", "%s", "\ufeff"]
    pieces += [*" \t\r\0\v\f,:=#\"'$\\*?[]“’\u00a0é\udc81\udc88\x01\x7f"]
    chance = random.Random(1)

    def some(most):
        return "".join(chance.choices(pieces, k=chance.randint(0, most)))

    def line():
        name, quote = chance.choice(names), chance.choice(["", "", '"'])
        before, between = (some(1) if chance.random() < 0.2 else "" for _ in range(2))
        return f"{before}{name}{between}={quote}{some(3)}{quote}"

    for _ in range(int(os.environ.get("HOOKS_TEST_ROUNDS", "80"))):
        # The hook names only the first line that it refuses, so the files are short.
        try_settings(site, "\n".join(line() for _ in range(2)))


@pytest.mark.parametrize("kind", ["missing", "directory", "huge", "long"])
def test_a_file_that_cannot_be_used_is_named(site, kind):
    site.settings.unlink()
    if kind == "directory":
        site.settings.mkdir()
    elif kind == "huge":
        site.settings.write_text(ENFORCE + "#" * (1 << 20))
    elif kind == "long":
        site.settings.write_text(ENFORCE * 1001)
    # No SEARCH_PATH leads to the stand-ins here, so only the reader is run.
    script = (
        'hook=$1/x; . "$1/common.sh"; load_settings "$2"; echo "$ENFORCE_CODES|$settings_problem"'
    )
    told = subprocess.check_output(
        [*site.shell, "-c", script, "-", HOOKS, site.settings], text=True
    )
    assert re.fullmatch(r"\|.+; enforcement is off\s*", told)
    status, _, (problem,) = check_config(site, "--hooks", site.settings)
    assert status == 64 and problem.startswith(f"{site.settings}: ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("SEARCH_PATH=/usr/bin:{}/gone", "gone: No such file"),
        ("SEARCH_PATH={}/log", "log: not a directory"),
        ("SLURM_CONF={}/gone", "gone: No such file"),
        ("SLURM_CONF={}/bin", "bin: not a file"),
        ("SOCKET={}/gone/sock", "gone/sock: No such file"),
        ("SOCKET={}/log", "log: not a socket"),
    ],
)
def test_check_config_checks_the_paths(site, line, cause):
    site.settings.write_text("\n" + line.format(site.root))
    status, _, (problem,) = check_config(site)
    assert status == 64 and problem.startswith(f"{site.settings}: line 2: {site.root}/{cause}")


def test_check_config_only_remarks_on_a_stopped_daemon_and_a_private_file(site):
    site.settings.write_text(f"SOCKET={site.root}/later")
    site.settings.chmod(0o600)
    status, remarks, _ = check_config(site)
    assert status == 0 and "nothing listens" in remarks and "not readable by all" in remarks


def test_check_config_reports_both_files_and_can_leave_the_hooks_out(site):
    site.settings.write_text("oops")
    status, _, problems = check_config(site, config="oops = 1")
    assert status == 64 and "config.toml" in problems[0] and "hooks.conf" in problems[-1]
    assert check_config(site, "--no-hooks")[0] == 0
    site.settings.unlink()
    assert check_config(site) == (0, f"{site.root}/config.toml is valid.\n", [])
