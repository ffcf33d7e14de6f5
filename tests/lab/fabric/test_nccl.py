"""`preflight` fails where the real NCCL does, and `check` predicts what NCCL logs.

test_sockets.py has the set-ups that concern NCCL's own sockets.
"""

import pytest

from harness import faults, nccl, preflight
from harness.changes import FORGET
from harness.fabric import HOSTS, RAILS
from harness.nccl import NEW, OLD, PAIR, VERSIONS
from harness.nccl_setups import SITE_FILE, SetUp, compare

RXE0, RXE1 = RAILS
FIRST, SECOND = PAIR
BOTH = VERSIONS


def on_ports(script, hosts=PAIR, rails=(RXE1,)):
    """Changes ports. The script has the variables dev, address, and n for the host's number."""

    def change(node):
        for rail in rails if node.name in hosts else ():
            values = f"dev={rail.netdev} address={rail.address(node.name)}/24"
            number = f"n={HOSTS.index(node.name) + 1} rail={rail.number}"
            faults.change_port(node, rail, f"{values} {number}\n{script}")

    return lambda fabric: fabric.each(change)


def drop(match, rail=RXE1):
    """Both hosts drop the frames that arrive on a rail and match."""

    def change(node):
        if node.name in PAIR:
            node.change(
                f"""tc qdisc replace dev {rail.netdev} ingress
                tc filter add dev {rail.netdev} ingress {match} action drop""",
                undo=f"tc qdisc delete dev {rail.netdev} ingress 2>/dev/null || true",
            )

    return lambda fabric: fabric.each(change)


def drop_class(value):
    return drop(f"{faults.ROCE} ip_tos {value:#x}/0xfc")


def together(*steps):
    return lambda fabric: [step(fabric) for step in steps]


def own_file(path, text):
    return lambda fabric: [fabric[host].write(path, f"{text}\n") for host in PAIR]


def forget(fabric):
    """Makes the present addresses the only ones that the hosts have ever had."""
    fabric.each(
        lambda node: node.name in PAIR and node.run(f"{FORGET}; systemctl start rdma-health")
    )


def move_gid(fabric):
    faults.move_gid_index(fabric[SECOND], RXE1)


ADD_IPV6 = "ip address add 2001:db8:$rail::$n/64 dev $dev nodad"
ADD_IPV4 = "ip address add 10.9$rail.0.$n/24 dev $dev"
LOSE_IPV4 = "ip address delete $address dev $dev"
ONLY_IPV6 = on_ports(f"{LOSE_IPV4}; {ADD_IPV6}", rails=RAILS)
TWO_NETWORKS = on_ports(ADD_IPV4, rails=RAILS)
JUMBO_FRAMES = "protocol ip basic match 'meta(pkt_len gt 1514)'"
REMOVE_FILTER = on_ports("tc qdisc delete dev $dev ingress")
USER_FILE = "/home/alice/.nccl.conf"
EMPTY_ENTRY = "NCCL_IB_GID_INDEX=7"

DEVICES = [
    SetUp("nothing is set"),
    SetUp("a prefix", conf="NCCL_IB_HCA=rxe"),
    SetUp("an exact name and a port", conf="NCCL_IB_HCA==rxe1:1"),
    SetUp("a list in another order with rail numbers", conf="NCCL_IB_HCA=rxe1:1:1,rxe0:1:0"),
    SetUp("a dead rail is left out", conf="NCCL_IB_HCA=^=rxe1", prepare=drop(faults.ROCE)),
    SetUp("one absent device", conf="NCCL_IB_HCA=mlx5_0,rxe0", codes="selected_device_missing"),
    SetUp("only absent devices", conf="NCCL_IB_HCA=mlx5", fails=BOTH, codes="no_active_port"),
    SetUp("an absent port", conf="NCCL_IB_HCA=rxe0:2", fails=BOTH, codes="no_active_port"),
    SetUp("an exact prefix", script="export NCCL_IB_HCA==rxe", fails=BOTH, codes="no_active_port"),
    SetUp("a list in quotes", conf='NCCL_IB_HCA="rxe0"', fails=BOTH, codes="no_active_port"),
    SetUp("RDMA is disabled", conf="NCCL_IB_DISABLE=1", fails=BOTH, codes="no_active_port"),
    SetUp("RDMA is disabled by a word", conf="NCCL_IB_DISABLE=true", codes="setting_misread"),
    SetUp(
        "a dead rail",
        prepare=drop(faults.ROCE),
        fails=BOTH,
        codes="path_dead",
        repair=REMOVE_FILTER,
    ),
    SetUp(
        "each host takes another rail",
        conf={FIRST: "NCCL_IB_HCA=rxe0", SECOND: "NCCL_IB_HCA=rxe1"},
        fails=BOTH,
        codes="path_dead",
    ),
    SetUp(
        "one host leaves out the first rail",
        conf={SECOND: "NCCL_IB_HCA=rxe1"},
        fails=BOTH,
        codes="rails_isolated",
    ),
]
GIDS = [
    SetUp("the right index", conf="NCCL_IB_GID_INDEX=1"),
    SetUp("the link-local index", conf="NCCL_IB_GID_INDEX=0", codes="gid_index_wrong"),
    SetUp("an empty index", conf=EMPTY_ENTRY, fails=BOTH, codes="gid_index_wrong", in_slice=True),
    SetUp(
        "an index beyond a byte", conf="NCCL_IB_GID_INDEX=257", fails=BOTH, codes="gid_index_wrong"
    ),
    SetUp("a moved GID", prepare=move_gid),
    SetUp(
        "an index with GIDs of two families",
        conf="NCCL_IB_GID_INDEX=1",
        prepare=move_gid,
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp(
        "an index that only one host has",
        conf="NCCL_IB_GID_INDEX=2",
        prepare=on_ports(ADD_IPV4, [FIRST], RAILS),
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp(
        "a link-local index on one host",
        conf={SECOND: "NCCL_IB_GID_INDEX=0"},
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp("a version of RoCE that the port lacks", conf="NCCL_IB_ROCE_VERSION_NUM=1"),
    SetUp(
        "a second address by its range",
        conf="NCCL_IB_ADDR_RANGE=10.88.0.0/13",
        prepare=TWO_NETWORKS,
        in_slice=True,
    ),
    SetUp(
        "a range that holds no address",
        conf="NCCL_IB_ADDR_RANGE=192.0.2.0/24",
        codes="gid_index_wrong",
    ),
    SetUp(
        "a range that holds one host",
        conf="NCCL_IB_ADDR_RANGE=10.1.0.1/32\nNCCL_IB_HCA=rxe0",
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp(
        "IPv6 beside IPv4",
        conf="NCCL_IB_ADDR_FAMILY=AF_INET6",
        prepare=on_ports(ADD_IPV6, rails=RAILS),
    ),
    SetUp("only IPv6", conf="NCCL_IB_ADDR_FAMILY=AF_INET6", prepare=together(ONLY_IPV6, forget)),
    SetUp("only IPv6 and no family", prepare=together(ONLY_IPV6, forget), codes="gid_index_wrong"),
    SetUp(
        "IPv6 is asked for on one host",
        conf={SECOND: "NCCL_IB_ADDR_FAMILY=AF_INET6"},
        prepare=on_ports(ADD_IPV6, rails=RAILS),
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp("both hosts lose an address", prepare=on_ports(LOSE_IPV4), codes="roce_gid_missing"),
    SetUp(
        "one host loses an address",
        prepare=on_ports(LOSE_IPV4, [SECOND]),
        fails=BOTH,
        codes="roce_gid_missing",
        repair=on_ports("ip address add $address dev $dev", [SECOND]),
    ),
]
FILES = [
    SetUp(
        "the first of two lines",
        conf=f"NCCL_IB_GID_INDEX=1\n{EMPTY_ENTRY}",
        codes="setting_has_no_effect",
    ),
    SetUp("a line for a shell", conf=f"export {EMPTY_ENTRY}", codes="setting_has_no_effect"),
    SetUp("a variable beats the file", conf=EMPTY_ENTRY, script="export NCCL_IB_GID_INDEX=1"),
    SetUp("an empty variable beats the file", conf=EMPTY_ENTRY, script="export NCCL_IB_GID_INDEX="),
    SetUp(
        "the user's file beats the site's",
        conf="NCCL_IB_GID_INDEX=1",
        script=":",
        prepare=own_file(USER_FILE, EMPTY_ENTRY),
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp(
        "a named file replaces the user's",
        script="export NCCL_CONF_FILE=/nonexistent",
        prepare=own_file(USER_FILE, EMPTY_ENTRY),
    ),
    SetUp(
        "a named file leaves the site's",
        conf=EMPTY_ENTRY,
        script="export NCCL_CONF_FILE=/etc/job.conf",
        prepare=own_file("/etc/job.conf", "NCCL_IB_HCA=rxe1"),
        fails=BOTH,
        codes="gid_index_wrong",
    ),
    SetUp(
        "a carriage return",
        conf="NCCL_IB_HCA=rxe0\r",
        fails=(OLD,),
        codes="setting_misread",
        repair=own_file(SITE_FILE, "NCCL_IB_HCA=rxe0"),
    ),
]
NUMBERS = [
    SetUp("a harmless comment", conf="NCCL_IB_GID_INDEX=1 # IPv4"),
    SetUp(
        "an index in hex",
        conf="NCCL_IB_GID_INDEX=0x2",
        prepare=on_ports(ADD_IPV4, rails=RAILS),
        codes="setting_misread",
    ),
    SetUp(
        "the word auto on one host",
        conf={SECOND: "NCCL_IB_GID_INDEX=auto"},
        fails=(OLD,),
        codes="setting_misread",
    ),
    SetUp("a P_Key index on RoCE", conf="NCCL_IB_PKEY=1"),
    SetUp("the default P_Key", conf="NCCL_IB_PKEY_VALUE=0xffff"),
    SetUp("another P_Key", conf="NCCL_IB_PKEY_VALUE=0x8001", fails=(NEW,), codes="setting_refused"),
    SetUp("a popular recipe", script="export NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=13 NCCL_IB_SL=5"),
    SetUp(
        "an endless timeout",
        script="export NCCL_IB_TIMEOUT=32",
        fails=BOTH,
        codes="setting_refused",
    ),
    SetUp("four QPs", conf="NCCL_IB_QPS_PER_CONNECTION=4"),
    SetUp("no QP", conf="NCCL_IB_QPS_PER_CONNECTION=0", fails=(OLD,), codes="setting_misread"),
    SetUp(
        "more QPs than a CQ serves",
        conf="NCCL_IB_QPS_PER_CONNECTION=64",
        fails=BOTH,
        codes="setting_refused",
    ),
    SetUp(
        "a prefix length for IPv6",
        conf="NCCL_IB_SUBNET_AWARE_ROUTING=1\nNCCL_IB_SUBNET_PREFIX_LEN=64",
        fails=(NEW,),
        codes="setting_refused",
    ),
]
MTUS = [
    SetUp(
        "MTUs differ",
        prepare=on_ports("ip link set $dev mtu 1500", [SECOND]),
        fails=(OLD,),
        codes="mtu_differs",
        repair=on_ports("ip link set $dev mtu 9000", [SECOND]),
    ),
    SetUp(
        "a small MTU on a path without jumbo frames",
        prepare=together(on_ports("ip link set $dev mtu 1500", [SECOND]), drop(JUMBO_FRAMES)),
        fails=(OLD,),
        codes="mtu_differs",
        repair=on_ports("ip link set $dev mtu 1500", [FIRST]),
    ),
    SetUp(
        "a path without jumbo frames",
        prepare=drop(JUMBO_FRAMES),
        fails=BOTH,
        codes="path_mtu",
        repair=on_ports("ip link set $dev mtu 1500"),
    ),
]
CLASSES = [
    SetUp("a dropped class is not used", conf="NCCL_IB_TC=160", prepare=drop_class(104)),
    SetUp("only the default class is dropped", conf="NCCL_IB_TC=106", prepare=drop_class(0)),
    SetUp("two classes", conf="NCCL_IB_TC=106\nNCCL_IB_FIFO_TC=192"),
    SetUp(
        "the class of data is dropped",
        conf="NCCL_IB_TC=106",
        prepare=drop_class(104),
        fails=BOTH,
        codes="path_dead",
    ),
    SetUp(
        "the class of control messages is dropped",
        conf="NCCL_IB_TC=106\nNCCL_IB_FIFO_TC=192",
        prepare=drop_class(192),
        fails=BOTH,
        codes="path_dead",
        in_slice=True,
    ),
    SetUp(
        "control messages are in a dropped default class",
        conf="NCCL_IB_TC=106\nNCCL_IB_FIFO_TC=0",
        prepare=drop_class(0),
        fails=BOTH,
        codes="path_dead",
    ),
    SetUp(
        "one host sends control messages in a dropped class",
        conf={SECOND: "NCCL_IB_FIFO_TC=192"},
        prepare=drop_class(192),
        fails=BOTH,
        codes="path_dead",
    ),
    SetUp(
        "a comment loses the only class that passes",
        conf="NCCL_IB_TC=106 # lossless",
        prepare=drop_class(0),
        fails=(NEW,),
        codes="setting_misread path_dead",
    ),
]


@pytest.fixture
def two_hosts(fabric_as_it_is):
    """The fabric, of which only the hosts that a set-up changes are restored. That saves time."""
    yield fabric_as_it_is
    fabric_as_it_is.each(lambda node: node.name in PAIR and node.restore())


@pytest.mark.parametrize(
    "setup", [it.as_case() for it in DEVICES + GIDS + FILES + NUMBERS + MTUS + CLASSES]
)
def test_preflight_fails_where_nccl_does(two_hosts, setup):
    compare(two_hosts, setup)


def test_all_hosts_pass_in_a_ring(fabric):
    assert nccl.passes(fabric, hosts=HOSTS)
    assert preflight.run(fabric, before=dict.fromkeys(HOSTS, nccl.ON_MANAGEMENT))["status"] == "ok"
