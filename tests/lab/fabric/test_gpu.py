"""`--gpu`, on mocks of the GPUs' drivers. The writes into their memory are soft-RoCE's own."""

import re

import pytest

from harness import faults, mocks, preflight
from harness.fabric import HOSTS, RAILS
from harness.mocks import using
from harness.preflight import PREFLIGHT, blamed

OPTIONS = "--gpu --library nccl"
FIRST, SECOND = "0000:a0:00.0", "0000:a1:00.0"
DMA_BUF = "dma_buf 1"
# Each GPU shares a switch with the Data Direct function of the rail that has the other's number.
TOPOLOGY = f"""<system version="1"><cpu numaid="0">
  <pci busid="ffff:ff:01.0"><pci busid="{FIRST}"/><pci busid="0000:d1:00.0"/></pci>
  <pci busid="ffff:ff:02.0"><pci busid="{SECOND}"/><pci busid="0000:d0:00.0"/></pci>
</cpu></system>"""


def run(fabric, before, options="", **placement):
    return preflight.run(fabric, options=f"{OPTIONS} {options}", before=before, **placement)


def about(result, host):
    """The one finding of a host that is not only information."""
    of_host = (it for it in result["findings"] if it["hosts"]["list"] == host)
    (found,) = (it for it in of_host if it["severity"] != "info" or it["leaves_unknown"])
    return found


def mock(words, only=None):
    return f"export MOCK_GPU='{words}'" + ("" if only is None else f" MOCK_GPU_ONLY={only}")


@pytest.mark.slice
def test_each_gpu_passes_by_the_first_way_that_it_offers_and_is_free_for_the_job(fabric):
    mocks.install(fabric, DMA_BUF)
    before = using("cuda", n001=mock("no-peer-memory"), n002=mock("no-dma-buf"))
    # Without a shell in between, `pgrep -P` would list even a child that has not been waited for.
    job = (
        "sh -c 'for n in 0 1; do flock -n /run/lock/mock-gpu-$n echo free; done; exec pgrep -P $$'"
    )
    done = preflight.launch(fabric, "srun", f"{PREFLIGHT} {OPTIONS} -- {job}", before=before)
    assert done.stdout.split() == ["free"] * 8, done.stderr
    assert not preflight.leftovers(fabric)
    report = preflight.launch(fabric, "srun", f"{PREFLIGHT} {OPTIONS}", before=before).stdout
    assert "8 of 8 GPUs passed: 6 by dma-buf, 2 by peer memory." in " ".join(report.split())


def test_no_driver_is_loaded_without_the_option(fabric):
    mocks.install(fabric)
    placement = {"before": using("cuda", "hip"), "hosts": ["n002"]}
    assert "gpus" not in preflight.run(fabric, **placement)
    assert not fabric["n002"].out("find /run/lock -name mock-gpu-loaded")
    result = run(fabric, **placement)
    assert fabric["n002"].out("find /run/lock -name mock-gpu-loaded")
    # Soft-RoCE takes no dma-buf, and a host that is alone sends to itself.
    assert [(it["result"], it["way"], it["peer"]) for it in result["gpus"]] == [
        ("ok", "peer_memory", "n002")
    ] * 2


def test_each_gpu_that_the_job_may_use_is_tested_once(fabric):
    mocks.install(fabric)
    before = using(
        "cuda",
        n002="export CUDA_VISIBLE_DEVICES=$SLURM_LOCALID",
        n003="export CUDA_VISIBLE_DEVICES=1",
        n004="export CUDA_VISIBLE_DEVICES=1,0; [ $SLURM_LOCALID = 1 ] || CUDA_VISIBLE_DEVICES=",
    )
    result = run(fabric, before, ranks_on_each=2)
    assert result["status"] == "ok"
    assert [(it["rank"], it["pci_address"], it["device"]) for it in result["gpus"]] == [
        (0, FIRST, "rxe0"),
        (0, SECOND, "rxe1"),
        (2, FIRST, "rxe0"),
        (3, SECOND, "rxe1"),
        (4, SECOND, "rxe0"),
        (7, SECOND, "rxe0"),
        (7, FIRST, "rxe1"),
    ]
    assert all(it["peer"] != it["host"] for it in result["gpus"])
    fewer = [it["hosts"]["list"] for it in result["findings"] if it["code"] == "gpu_count_differs"]
    assert fewer == ["n003"]


def test_memory_that_is_refused_or_not_reached_fails_its_host(fabric):
    mocks.install(fabric, DMA_BUF)
    fabric["n004"].run("echo dma_buf 2 >/run/faulty-verbs")
    before = using("cuda", n002=mock("no-dma-buf no-peer-memory", 1), n003=mock("lost", 0))
    result = run(fabric, before)
    assert blamed(result) == {
        ("gpu_direct_failed", "n002", "rxe1"),
        ("gpu_direct_failed", "n003", "rxe0"),
        ("gpu_direct_failed", "n004", None),
    }
    assert result["bad_hosts"]["list"] == "n[002-004]"
    assert result["gpu_counts"] == {"ok": 4, "fail": 4, "unknown": 0, "ways": {"dma_buf": 4}}
    refused, lost, unwritable = (about(result, host) for host in HOSTS[1:])
    assert re.match(
        f"GPU {SECOND} through rxe1: .*ibv_reg_mr failed with EFAULT", refused["summary"]
    )
    assert "nvidia-peermem" in refused["fix"]["summary"]
    assert FIRST in lost["summary"]
    assert "turn off ACS" in lost["fix"]["summary"]
    assert "remote access error" in unwritable["summary"]


def test_a_gpu_that_cannot_be_tested_blames_nobody_and_the_job_starts(fabric):
    mocks.install(fabric)
    before = using(
        "cuda",
        n001="exec 9>>/run/lock/mock-gpu-0; flock 9",
        n002=mock("full"),
        n003=mock("hang", 1),
        n004=mock("crash", 0),
    )
    result = run(fabric, before, "--timeout 12s")
    assert (result["status"], result["bad_hosts"]["list"]) == ("unknown", "")
    assert (result["gpu_counts"]["ok"], result["gpu_counts"]["unknown"]) == (3, 5)
    reasons = ("exclusive mode", "CUDA_ERROR_OUT_OF_MEMORY", "no answer in 12s", "SIG")
    for host, reason in zip(HOSTS, reasons, strict=True):
        assert reason in about(result, host)["summary"]
    assert not preflight.leftovers(fabric)

    before = using("cuda", n002="unset LD_LIBRARY_PATH", n003="export CUDA_VISIBLE_DEVICES=")
    done = preflight.launch(fabric, "srun", f"{PREFLIGHT} --gpu -- echo started", before=before)
    assert done.stdout.split() == ["started"] * 4
    text = " ".join(done.stderr.split())
    assert "on n002: no GPU was tested, since neither CUDA's nor ROCm's driver" in text
    assert "on n003: no GPU was tested, since the job sees no GPU" in text


def test_a_dead_link_is_not_laid_to_a_gpu(fabric):
    mocks.install(fabric)
    faults.cut(fabric, RAILS[0], ["n004"], faults.others("n004"))
    result = run(fabric, using("cuda"))
    assert blamed(result) == {("path_dead", "n004", "rxe0")}
    assert result["gpu_counts"]["ok"] == 8


def test_the_way_that_the_library_takes_must_work_and_the_printed_setting_mends_it(fabric):
    mocks.install(fabric, DMA_BUF)
    fabric["n001"].run("echo reg_dmabuf_mr 22 >/run/faulty-verbs")
    # RCCL takes peer memory unless it is told otherwise.
    before = using("cuda") | {
        host: script
        for host, script in using(
            "hip", n002=mock("no-peer-memory"), n003="export ROCR_VISIBLE_DEVICES=1"
        ).items()
        if host in ("n002", "n003")
    }
    result = run(fabric, before)
    assert (result["status"], result["gpu_counts"]["ok"]) == ("warn", 7)
    assert "ibv_reg_dmabuf_mr failed with EINVAL" in about(result, "n001")["summary"]
    for host in ("n001", "n002"):
        before[host] += (
            "; export " + re.search(r"NCCL_\w+=\d", about(result, host)["fix"]["summary"])[0]
        )
    result = run(fabric, before)
    assert result["status"] == "ok"
    assert result["gpu_counts"]["ways"] == {"dma_buf": 4, "peer_memory": 3}


def test_data_direct_goes_through_the_nearest_rail_and_keeps_its_acs(fabric):
    mocks.install(fabric, DMA_BUF)
    fabric.each(lambda node: node.write("/run/topology.xml", TOPOLOGY))
    before = using(
        "cuda",
        "mlx5",
        everywhere=f"export NCCL_TOPO_FILE=/run/topology.xml; {mock('coherent no-peer-memory')}",
        n003=mock("coherent lost"),
        n004=f"export NCCL_NET_GDR_LEVEL=LOC; {mock('coherent lost')}",
    )
    result = run(fabric, before)
    assert {(it["pci_address"], it["device"], it["way"]) for it in result["gpus"]} == {
        (FIRST, "rxe1", "data_direct"),
        (SECOND, "rxe0", "data_direct"),
    }
    assert (result["gpu_counts"]["ok"], result["bad_hosts"]["list"]) == (4, "n003")
    assert "turn off" not in about(result, "n003")["fix"]["summary"]
    assert about(result, "n004")["severity"] == "warn"
