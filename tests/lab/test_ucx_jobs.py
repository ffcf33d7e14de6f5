"""`preflight` must fail exactly where a job of the real UCX does, and its advice must cure that."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness import ucx
from harness.changes import FORGET
from harness.machines import Lab
from harness.rails import change_rail

# Connecting over TCP, a job on a dead fabric fails within seconds, where over UD it would hang.
BASE = "UCX_TLS=rc_verbs,tcp UCX_NET_DEVICES=rxe0:1,eth1"
CONF = "/etc/ucx/ucx.conf"
NO_FILTER = "tc qdisc delete dev eth1 ingress 2>/dev/null || true"


def drop_roce(match=""):
    rule = f"protocol ip flower ip_proto udp dst_port 4791 {match} action drop"
    script = f"tc qdisc replace dev eth1 ingress; tc filter add dev eth1 ingress {rule}"
    return lambda lab: lab.each(lambda node: node.change(script, undo=NO_FILTER))


def drop_class(traffic_class):
    return drop_roce(f"ip_tos {traffic_class & 0xFC:#x}/0xfc")


def conf(text):
    return lambda lab: lab.each(lambda node: node.write(CONF, text))


def add_isolated_rail(lab):
    def add(node):
        node.change(
            f"""
            sysctl -q net.ipv4.conf.all.arp_ignore=1
            ip link add link eth1 name rail1 up type macvlan
            ip address add 10.0.7.{lab.nodes.index(node) + 1}/24 dev rail1
            rdma link add rxe1 type rxe netdev rail1; udevadm settle
            """,
            undo=f"{FORGET}; sysctl -q net.ipv4.conf.all.arp_ignore=0; ip link delete rail1",
        )

    lab.each(add)
    # Both rails are on one wire, where they would reach each other.
    for subnets in itertools.permutations(["10.0.0.0/24", "10.0.7.0/24"]):
        drop_roce("src_ip {} dst_ip {}".format(*subnets))(lab)


@dataclass
class SetUp:
    settings: ucx.Settings = ""
    change: Callable[[Lab], object] = lambda _: None
    code: str | None = None
    """The code with which `preflight` fails. Without one, the job passes."""
    advice: str = r"Export (UCX_\S+=\S+?)[.,]?(?: |$)"
    """What the fix must say. Its group is the setting to apply, unless there is a `cure`."""
    cure: str | Callable[[Lab], object] | None = None


BOTH_RAILS = "UCX_NET_DEVICES=rxe0:1,rxe1:1,eth1"
SET_UPS = {
    "all-transports": SetUp("env -u UCX_TLS"),
    "a-missing-device-beside-a-good-one": SetUp("UCX_NET_DEVICES=rxe9:1,rxe0:1,eth1"),
    "link-local-gids": SetUp("UCX_IB_GID_INDEX=0"),
    "mtus-differ": SetUp(change=lambda lab: change_rail(lab, "ip link set eth1 mtu 9000")),
    "another-class-is-dropped": SetUp(change=drop_class(0)),
    "the-environment-overrides-the-file": SetUp("UCX_IB_GID_INDEX=1", conf("UCX_IB_GID_INDEX=7\n")),
    "isolated-rails": SetUp(BOTH_RAILS, add_isolated_rail),
    "other-rails-found-by-subnet": SetUp(
        {
            "head": f"{BOTH_RAILS} UCX_IB_ROCE_LOCAL_SUBNET=y",
            "n001": "UCX_NET_DEVICES=rxe1:1,eth1 UCX_IB_ROCE_LOCAL_SUBNET=y",
        },
        add_isolated_rail,
    ),
    "other-rails": SetUp(
        {"head": BOTH_RAILS, "n001": "UCX_NET_DEVICES=rxe1:1,eth1"},
        add_isolated_rail,
        "rails_isolated",
        "export UCX_NET_DEVICES=rxe1:1 on all. Add any TCP interfaces that it lists now",
        "UCX_NET_DEVICES=rxe1:1,eth1",
    ),
    "a-device-without-its-port": SetUp("UCX_NET_DEVICES=rxe0,eth1", code="no_active_port"),
    "no-rdma-transport": SetUp(
        "UCX_TLS=shm,self", code="no_active_port", advice="or unset UCX_TLS", cure="env -u UCX_TLS"
    ),
    "no-transport-to-connect-with": SetUp("UCX_TLS=rc_verbs,self", code="no_active_port"),
    "an-empty-gid-in-the-file": SetUp(change=conf("UCX_IB_GID_INDEX=7\n"), code="gid_index_wrong"),
    "a-value-that-is-no-number": SetUp(
        "UCX_IB_GID_INDEX=three",
        code="no_active_port",
        advice="or unset UCX_IB_GID_INDEX",
        cure="env -u UCX_IB_GID_INDEX",
    ),
    "gids-of-two-families": SetUp(
        {"head": "", "n001": "UCX_IB_GID_INDEX=0"},
        code="gid_index_wrong",
        advice=r"Set (UCX_\S+) on this host",
    ),
    "a-path-mtu-above-the-ports": SetUp("UCX_IB_PATH_MTU=4096", code="no_active_port"),
    "no-gid-in-the-subnets": SetUp("UCX_IB_ROCE_SUBNETS=192.0.2.0/24", code="gid_index_wrong"),
    "confined-to-its-own-address": SetUp(
        "UCX_IB_ROCE_LOCAL_SUBNET=y UCX_IB_ROCE_SUBNET_PREFIX_LEN=32", code="path_dead"
    ),
    "its-class-is-dropped": SetUp("UCX_IB_TRAFFIC_CLASS=160", drop_class(160), "path_dead"),
    "roce-is-filtered": SetUp(
        change=drop_roce(),
        code="path_dead",
        advice="a filter on UDP port 4791",
        cure=lambda lab: lab.each(lambda node: node.run(NO_FILTER)),
    ),
}
SLICE = ["an-empty-gid-in-the-file", "confined-to-its-own-address"]


@pytest.fixture(autouse=True)
def _needs_debian_13(release):
    if release != 13:
        pytest.skip("the set-ups are those of UCX 1.18, which Debian 13 has")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slice] * (name in SLICE)) for name in SET_UPS]
)
def test_preflight_fails_exactly_where_ucx_does(lab, name):
    set_up = SET_UPS[name]

    def settings(cure=""):
        own = set_up.settings
        by_host = dict.fromkeys(lab.NAMES, own) if isinstance(own, str) else own
        return {host: f"{BASE} {by_host[host]} {cure}" for host in lab.NAMES}

    set_up.change(lab)
    has_passed, result = ucx.passes(lab, settings()), ucx.preflight(lab, settings())
    failures = [it for it in result["findings"] if it["severity"] == "fail"]
    codes = {it["code"] for it in failures} or {None}
    assert (has_passed, codes) == (set_up.code is None, {set_up.code})
    if has_passed:
        assert result["status"] in ("ok", "warn")
        return

    advice = re.search(set_up.advice, failures[0]["fix"]["summary"])
    assert advice
    cure = set_up.cure or advice[1]
    if callable(cure):
        cure(lab)
        cure = ""
    assert ucx.passes(lab, settings(cure))
    assert ucx.preflight(lab, settings(cure))["status"] == "ok"
