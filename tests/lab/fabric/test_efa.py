"""SRD, on a mock of libefa that sends over soft-RoCE."""

import pytest

from harness import faults, mocks, preflight
from harness.fabric import RAILS
from harness.mocks import using
from harness.preflight import PREFLIGHT, blamed

EFA = "efa 1"


def offering(words, **on_hosts):
    return using("efa", "cuda", everywhere=f"export MOCK_EFA='{words}'", **on_hosts)


def summary(result):
    (found,) = (it for it in result["findings"] if it["severity"] != "info")
    return found["summary"] + " " + found["fix"]["summary"]


@pytest.mark.parametrize(
    ("words", "proved"),
    [
        pytest.param("read write", ", and wrote and read remote memory,", marks=pytest.mark.slice),
        ("read", ", and read remote memory,"),
        ("", ", with every byte"),
    ],
)
def test_links_and_gpus_are_tested_with_what_the_device_offers(fabric, words, proved):
    mocks.install(fabric, EFA)
    before = offering(words, n003="export MOCK_GPU=lost MOCK_GPU_ONLY=1")
    done = preflight.launch(fabric, "srun", f"{PREFLIGHT} --gpu", before=before)
    text = " ".join(done.stdout.split())
    assert f"full-MTU messages over SRD{proved}" in text
    assert "FAIL gpu_direct_failed on n003: GPU 0000:a1:00.0 through rxe1" in text
    assert "7 of 8 GPUs passed" in text


def test_efas_errors_are_put_into_words(fabric):
    mocks.install(fabric, EFA)
    # The devices of a link need not offer the same.
    result = preflight.run(fabric, before=offering("read write", n002="MOCK_EFA=read"))
    assert result["status"] == "ok"

    result = preflight.run(fabric, before=offering("read", n002="MOCK_EFA='read unknown-peer'"))
    assert blamed(result) == {("transfer_failed", "n002", None)}
    assert "vendor error 14" in summary(result)

    fabric["n003"].run("echo create_ah 22 >>/run/faulty-verbs")
    result = preflight.run(fabric, before=offering("read"))
    assert blamed(result) == {("path_dead", "n003", None)}
    assert "availability zone" in summary(result)


def test_a_port_that_never_answers_is_blamed(fabric):
    mocks.install(fabric, EFA)
    faults.cut(fabric, RAILS[0], ["n004"], faults.others("n004"))
    result = preflight.run(fabric, before=offering("read write"))
    assert blamed(result) == {("path_dead", "n004", "rxe0")}
    assert "vendor error 15" in summary(result)
    assert "security group" in summary(result)


def test_a_host_without_libefa_is_not_blamed_by_those_that_have_it(fabric):
    mocks.install(fabric, EFA)
    before = offering("read") | {"n002": using("cuda")["n002"]}
    result = preflight.run(fabric, options="--gpu", before=before)
    assert (result["status"], result["bad_hosts"]["list"]) == ("unknown", "")
    without = [it["hosts"]["list"] for it in result["findings"] if it["code"] == "srd_unavailable"]
    assert (without, result["gpu_counts"]["unknown"]) == (["n002"], 2)
