"""The GID that the service predicts for UCX, beside the one that the release's own UCX picks."""

import json
import re

import pytest

from harness.changes import FORGET
from harness.node import SOCKET
from harness.rails import rail

V4, OTHER_V4, V6, OTHER_V6 = "10.0.1.1/24", "10.0.3.1/24", "2001:db8::1/64", "fd00::1/64"
THREE = [V4, OTHER_V4, V6]
# The addresses in the order in which they are added, and ucx.conf. A minus deletes an address.
LAYOUTS = {
    "none": ([], ""),
    "ipv4": ([V4], ""),
    "ipv6": ([V6], ""),
    "two-ipv6": ([OTHER_V6, V6], ""),
    "second-link-local": (["fe80::99/64"], ""),
    "ipv6-first": ([V6, V4], ""),
    "two-ipv4": ([OTHER_V4, V4], ""),
    "ipv4-link-local-first": (["169.254.3.1/16", V4], ""),
    "gap": ([V4, OTHER_V4, f"-{V4}"], ""),
    "ipv6-took-the-index": ([V4, f"-{V4}", V6, V4], ""),
    "gap-filled-later": ([V6, V4, f"-{V6}", OTHER_V4], ""),
    "on-a-vlan": ([V6, f"{V4} dev vlan7"], ""),
    "pinned": (THREE, "UCX_IB_GID_INDEX=2\n"),
    "pinned-to-link-local": (THREE, "UCX_IB_GID_INDEX=0"),
    "blanks-bom-and-crlf": (THREE, "\ufeffUCX_IB_GID_INDEX \t=  3 \r\n"),
    "colon-section-and-comment": (THREE, "# site\n[site]\nUCX_IB_GID_INDEX: 2 ; storage\n"),
    "last-wins": (THREE, "UCX_IB_GID_INDEX=2\nUCX_IB_GID_INDEX=3\n"),
    "back-to-auto": (THREE, "UCX_IB_GID_INDEX=2\nUCX_IB_GID_INDEX=AUTO\n"),
    "export": (THREE, "export UCX_IB_GID_INDEX=2\n"),
    "lower-case": (THREE, "ucx_ib_gid_index=2\n"),
    "indented-first-line": (THREE, "  UCX_IB_GID_INDEX=2\n"),
    "indented-later-line": (THREE, "SITE=a\n  UCX_IB_GID_INDEX=2\n"),
    "after-a-bad-line": (THREE, "nonsense\nUCX_IB_GID_INDEX=3\n"),
    "hash-after-the-value": (THREE, "UCX_IB_GID_INDEX=2 # storage\n"),
    "subnets": (THREE, "UCX_IB_ROCE_SUBNETS=10.0.3.0/24\n"),
}
WIDE = [
    "two-ipv6",
    "second-link-local",
    "gap-filled-later",
    "pinned-to-link-local",
    "colon-section-and-comment",
    "export",
    "indented-later-line",
    "back-to-auto",
    "lower-case",
    "indented-first-line",
    "after-a-bad-line",
    "hash-after-the-value",
]
SET_UP = """
    ip link add dummy1 up type dummy; ip link add link dummy1 name vlan7 type vlan id 7
    rdma link add rxe1 type rxe netdev dummy1; mkdir -p /etc/ucx
"""


@pytest.fixture(scope="module")
def node(cluster):
    if cluster.release == 11:
        pytest.skip("the UCX of Debian 11 reads no ucx.conf, and is too old to be predicted")
    cluster.head.change(SET_UP, undo=f"{FORGET}; ip link delete dummy1")
    yield cluster.head
    cluster.head.restore()


def commands(addresses):
    """For `ip -batch`."""
    yield from ("link set vlan7 down", "address flush vlan7", "address flush dummy1 scope global")
    yield "address flush dummy1 to fe80::99"
    for address in addresses:
        device = "" if " dev " in address else " dev dummy1"
        yield f"address {'delete' if address[0] == '-' else 'add'} {address.lstrip('-')}{device}"
        if not device:
            yield "link set vlan7 up"


@pytest.mark.slice
@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.wide] * (name in WIDE)) for name in LAYOUTS]
)
def test_the_predicted_gid_is_the_one_that_ucx_picks(node, layout):
    addresses, conf = LAYOUTS[layout]
    script = "\n".join(commands(addresses))
    done = node.run(
        f"""cat >/etc/ucx/ucx.conf; echo '{script}' | ip -batch -
        UCX_LOG_LEVEL=debug UCX_MODULES=ib ucx_info -c -d -t rc_verbs >&2
        curl -sS --unix-socket {SOCKET} 'http://localhost/v1/report?fresh=1'""",
        stdin=conf.encode(),
    )
    picked = set(re.findall(r"rxe1:1 using gid_index (\d+)", done.stderr))
    # It logs only a choice of its own. An index that it has read, it shows among its settings.
    picked = picked or set(re.findall(r"^UCX_IB_GID_INDEX=(\d+)$", done.stderr, re.MULTILINE))
    predicted = rail(json.loads(done.stdout), "rxe1")
    assert picked == {str(predicted["ucx"]["gid_index"])}, (predicted, done.stderr[-2000:])
