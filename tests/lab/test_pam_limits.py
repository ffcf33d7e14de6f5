"""The ssh prediction against the real pam_limits, on generated limits.conf and limits.d.

Runs on the host, which is far quicker than a guest: in a chroot of the release's packages, with
an /etc, a PID 1 and an sshd of its own.
"""

import json
import random
import shutil
import subprocess

import pytest

from harness import debian, install
from harness.reports import RESOURCES, bounds, named

SETS = 400
SEED = 20260131

ETC = {
    "passwd": "root:x:0:0::/:/bin/sh\nalice:x:1000:1000::/:/bin/sh\nbob:x:1500:2000::/:/bin/sh\n"
    "nobody:x:65534:65534::/:/bin/sh\n",
    "group": "root:x:0:\nalice:x:1000:\nhpc:x:2000:alice\nstaff:x:50:bob,root\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\n",
    "ssh/sshd_config": "UsePAM yes\n",
    "pam.d/sshd": "session required pam_limits.so\n",
}
USERS = ["alice", "bob", "root"]
DOMAINS = [
    *["*"] * 8,
    *["alice", "bob", "root"] * 2,
    *["Alice", "carol", "@alice", "@hpc", "@hpc", "@staff", "@root", "@HPC", "@none", "%", "%hpc"],
    *[":1000", ":0", "1000:", "0:", "1000:1499", "1200:1600", "0:999", "1600:1000", "1000"],
    *["@:2000", "@:50", "@1000:", "@0:100", "@1001:2000", "@2001:"],
]
TYPES = ["soft", "hard", "-"] * 6 + ["SOFT", "Hard", "both"]
ITEMS = [*RESOURCES, *RESOURCES, *["memlock"] * 6, "MEMLOCK", "NoFile", "core", "memlok"]
WORDS = [
    "unlimited",
    "unlimited",
    "Unlimited",
    "infinity",
    "INFINITY",
    "-1",
    "-",
    "unlimted",
    "k64",
]
ODD_NUMBERS = ["0", "010", "0x40", "+64", "64.5", "2000000", "18014398509481984", "9" * 25]
DROP_INS = ["10-a.conf", "9-b.conf", "Z.conf", "a.conf", "ignored.conf.bak", ".hidden.conf"]

# Each step lowers limits, so that PID 1's, sshd's and a file's values are all told apart.
PID_1 = "--memlock=49152:65536 --nofile=2000:4000 --stack=8388608:16777216 --nproc=3000:4000"
SSHD = "--memlock=16384:32768 --nofile=1500:3000 --stack=4194304:12582912 --nproc=2500:3500"
ENTER = """
mount --bind . "$1/mnt"
mount --bind etc "$1/etc"
mount --rbind /dev "$1/dev"
mount --rbind /sys "$1/sys"
mount -t proc proc "$1/proc"
exec chroot "$@"
"""
DRIVER = f"""
cd /mnt
prlimit {SSHD} ./sshd infinity &
for set in sets/*; do
    ln -sfn "$PWD/$set/security" /etc/security
    read -r user <$set/user
    prlimit {SSHD} ./pam-session $user >$set/real
    ./rdma-health check --json --launcher ssh --user $user >$set/report || [ $? -le 3 ]
done
"""


def value(rng):
    number = str(rng.choice([64, 128, 1024, 65536, rng.randrange(1, 1_000_000)]))
    suffixed = number + rng.choice(["k", "K", "M", "G", "kb"])
    return rng.choice([number] * 4 + [rng.choice(WORDS)] * 3 + [suffixed, rng.choice(ODD_NUMBERS)])


def line(rng):
    fields = [rng.choice(DOMAINS), rng.choice(TYPES), rng.choice(ITEMS), value(rng)]
    shapes = {
        "{}": 70,
        "  {}": 4,
        "{}  ": 4,
        "{} # why": 5,
        "{}#why": 2,
        "#{}": 5,
        "{} extra": 3,
        "": 3,
        f"{fields[0]} -": 2,
        " ".join(fields[:3]): 2,
    }
    (shape,) = rng.choices(list(shapes), list(shapes.values()))
    return shape.format(rng.choice([" ", "\t", " \t  "]).join(fields))


def limits_file(rng):
    end = rng.choice(["\n"] * 4 + ["\r\n"])
    return end.join(line(rng) for _ in range(rng.randrange(14))) + rng.choice([end, end, ""])


def limits_files(rng):
    names = ["limits.conf", *(f"limits.d/{n}" for n in rng.sample(DROP_INS, rng.randrange(4)))]
    return {name: limits_file(rng) for name in names}


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.slice
def test_predictions_equal_what_pam_limits_sets(tmp_path, release):
    root = debian.root(release)
    rng = random.Random(SEED)
    sets = [(rng.choice(USERS), limits_files(rng)) for _ in range(SETS)]
    for number, (user, files) in enumerate(sets):
        write_tree(tmp_path / f"sets/{number}/security", files)
        write_tree(tmp_path / f"sets/{number}", {"user": f"{user}\n"})
    write_tree(tmp_path / "etc", ETC)
    for name in ("os-release", "debian_version"):
        shutil.copy(root / "etc" / name, tmp_path / "etc")
    programs = {
        "sshd": (root / "bin/sleep").read_bytes(),
        "pam-session": install.compile_program(release, "pam-session.c", "-rdynamic -lpam"),
        "rdma-health": install.binary(),
    }
    for name, program in programs.items():
        (tmp_path / name).write_bytes(program)
        (tmp_path / name).chmod(0o755)

    namespaces = ["unshare", "--mount", "--pid", "--fork", "sh", "-ec", ENTER, "sh", root]
    driver = ["prlimit", *PID_1.split(), "sh", "-ec", DRIVER]
    subprocess.run([*namespaces, *driver], cwd=tmp_path, check=True, timeout=600)

    wrong, outcomes = [], set()
    for number, (user, files) in enumerate(sets):
        real = json.loads((tmp_path / f"sets/{number}/real").read_text())
        report = json.loads((tmp_path / f"sets/{number}/report").read_text())
        predicted = named(report["launchers"], "ssh")["job"]
        outcomes.add(str(real))
        wrong += [
            f"set {number}, {user}'s {resource}: predicted {bounds(predicted[resource])}, "
            f"got {bounds(real[resource])}, from {files}"
            for resource in RESOURCES
            if bounds(predicted[resource]) != bounds(real[resource])
        ]
    assert len(outcomes) > SETS / 2, "the generated files hardly change the limits"
    assert not wrong, f"{len(wrong)} differ; the shortest:\n" + "\n".join(
        sorted(wrong, key=len)[:5]
    )
