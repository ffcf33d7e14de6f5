"""During an upgrade, the ranks of one `preflight` run have both versions."""

import json
import random
import subprocess

import pytest

import hosts
from versions import PATIENCE_SECONDS, RELEASED, TODAY

MIXES = {
    "new-rank-0": (TODAY, RELEASED, TODAY),
    "old-rank-0": (RELEASED, TODAY, RELEASED),
}
# Any account that runs the tests meets these limits.
MODEST = "required_memlock = '64KiB'\nrequired_nofile = 16\n"


def run(versions, folder, arguments, prepare=lambda host: None):
    """Starts a rank of each version as torchrun would, each on a made-up host of its own."""
    # The released version derives its port from the key, and so from this id.
    job = {"TORCHELASTIC_RUN_ID": f"{random.getrandbits(64)}", "MASTER_ADDR": "127.0.0.1"}
    job |= {"MASTER_PORT": "29500", "WORLD_SIZE": str(len(versions))}
    ranks = []
    for rank, version in enumerate(versions):
        host = hosts.Host(folder, f"n{rank}")
        host.config.write_text(MODEST)
        prepare(host)
        command = [version.binary, "preflight", "--json", "--timeout=30", *host.options, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        ranks.append(subprocess.Popen(command, env=job | {"RANK": str(rank)}, **pipes))
    return [(*rank.communicate(timeout=PATIENCE_SECONDS), rank.returncode) for rank in ranks]


@pytest.mark.parametrize("mix", MIXES)
def test_the_other_version_is_named_and_every_rank_starts(mix, tmp_path):
    bad_hosts = tmp_path / "bad-hosts"
    arguments = [f"--bad-hosts={bad_hosts}", "--", "/bin/echo", "started"]
    outputs = run(MIXES[mix], tmp_path, arguments)
    assert [(out, status) for out, _, status in outputs] == [("started\n", 0)] * 3, outputs
    errors = outputs[0][1]
    result = json.JSONDecoder().raw_decode(errors[errors.index("{") :])[0]
    of_rank_1 = [it for it in result["findings"] if it["hosts"]["list"] == "n1"]
    assert [it["code"] for it in of_rank_1] == ["version_differs"]
    assert result["ranks"][1]["status"] == "unknown"
    assert bad_hosts.read_text().strip() == ""


@pytest.mark.parametrize("mix", MIXES)
def test_a_real_failure_stops_the_ranks_of_both_versions(mix, tmp_path):
    def take_a_port_down(host):
        host.set_port("mlx5_0", up=host.name != "n2")

    outputs = run(MIXES[mix], tmp_path, ["--", "/bin/echo", "started"], take_a_port_down)
    assert [(out, status) for out, _, status in outputs] == [("", 2)] * 3, outputs
