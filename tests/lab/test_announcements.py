"""What the kernel announces is acted on at once, and what concerns no rail costs no cycle."""

import time

import pytest

from harness.changes import FORGET
from harness.jobs import next_pd_number
from harness.node import CONFIG, SOCKET, wait_for
from harness.rails import rail
from harness.reports import finding

# Longer than the service waits for its second look.
SETTLED = 2.5


@pytest.fixture(scope="module")
def quiet_node(cluster):
    """Its next regular cycle is hours away, so that only an announcement can change an answer."""
    node = cluster.node
    try:
        node.change(
            "ip link add dummy1 up type dummy; rdma link add rxe1 type rxe netdev dummy1",
            undo=f"{FORGET}; ip link delete dummy1",
        )
        node.write(CONFIG, 'boot_grace = "0s"\ninterval = "24h"\ntrial_interval = "24h"\n')
        yield node
    finally:
        node.restore()


@pytest.fixture
def node(quiet_node):
    """With a new process, whose allowance of cycles is whole."""
    quiet_node.run(f"""{FORGET}
        ip link set dummy1 up carrier on; ip address flush dummy1 scope global
        ip address add 10.0.1.1/24 dev dummy1; systemctl start rdma-health""")
    return quiet_node


def seconds_until(node, change, word):
    """By the guest's clock, until the answer of /v1/check holds the word. Perl spares it forks."""
    ask = f"""
        sub now {{ open my $f, "/proc/uptime"; 0 + <$f> }}
        sub ask {{
            my $s = IO::Socket::UNIX->new("{SOCKET}") or die;
            print $s "GET /v1/check HTTP/1.0\\r\\n\\r\\n"; local $/; (split /\\r\\n\\r\\n/, <$s>)[1]
        }}
        ask() !~ /{word}/ or die "already: ", ask();
        system("{change}") == 0 or die;
        my $start = now();
        until (ask() =~ /{word}/) {{ now() < $start + 20 or die ask(); select undef, undef, undef, 0.2 }}
        print now() - $start;
    """
    seconds = float(node.run("perl -MIO::Socket::UNIX", stdin=ask.encode()).stdout)
    print(f"{change}: {seconds:.2f} s")
    return seconds


@pytest.mark.slice
def test_a_port_that_goes_down_changes_the_check_within_2_seconds(node):
    for down, up in (("down", "up"), ("carrier off", "carrier on")):
        trials = next_pd_number(node)
        assert seconds_until(node, f"ip link set dummy1 {down}", "^fail") < 2
        assert next_pd_number(node) == trials + 1
        assert not rail(node.report(fresh=False), "rxe1")["active"]
        seconds_until(node, f"ip link set dummy1 {up}", "^ok")


def test_an_address_and_a_device_are_announced_too(node):
    address = "10.0.1.1/24 dev dummy1"
    assert seconds_until(node, f"ip address delete {address}", "roce_gid_missing") < 2
    seconds_until(node, f"ip address add {address}", "^ok")
    time.sleep(SETTLED)
    assert seconds_until(node, "rdma link delete rxe1", "device_gone") < 2
    seconds_until(node, "rdma link add rxe1 type rxe netdev dummy1", "^ok")


def test_nothing_wakes_it_while_nothing_changes(node):
    """It starts with a ping of the watchdog, and the next is further off than this takes."""
    switches = f"cat /proc/{node.main_pid()}/task/*/status | grep ctxt_switches"
    before, after = node.out(f"sleep 2; {switches}; echo; sleep 5; {switches}").split("\n\n")
    assert before == after


def batch(node, lines):
    node.run("ip -batch -", stdin="\n".join([*lines, ""]).encode())

    def is_at_rest():
        before = node.cycles()
        time.sleep(SETTLED)
        return node.cycles() == before

    wait_for(is_at_rest, "the extra cycles to end")


def test_pods_and_renewed_addresses_start_no_cycle(node):
    renew = "address replace 2001:db8::1/64 dev dummy1 valid_lft 900 preferred_lft 900"
    batch(node, [renew, "link set dummy1 promisc on"])
    before = node.cycles()
    pod = "link add pod{0} up type veth;address add 10.9.0.{0}/32 dev pod{0};link delete pod{0}"
    pods = [line for number in range(1, 11) for line in pod.format(number).split(";")]
    batch(node, [*pods, *[renew] * 20, "link set dummy1 promisc off"])
    assert node.cycles() == before
    node.run("ip address delete 2001:db8::1/64 dev dummy1")
    wait_for(lambda: node.cycles() > before, "a real change to start one", seconds=20)


def test_a_storm_on_a_rail_is_paced_and_starts_no_trial_or_command(node):
    # This field counts the page faults of the children that it has waited for.
    children = f"cut -d ' ' -f 11 /proc/{node.main_pid()}/stat"
    before = node.cycles(), next_pd_number(node), node.out(children)
    changes = [f"address {it} 10.0.1.2/32 dev dummy1" for it in ("add", "delete")] * 150
    batch(node, [*changes, "address add 10.0.1.3/32 dev dummy1"])
    assert 0 < node.cycles() - before[0] <= 25
    assert (next_pd_number(node), node.out(children)) == (before[1] + 1, before[2])
    gids = rail(node.report(fresh=False), "rxe1")["gids"]
    assert "::ffff:10.0.1.3" in [gid["address"] for gid in gids]


def test_a_change_whose_announcement_was_lost_is_seen(node):
    pid = node.main_pid()
    flood = [f"address {it} 10.9.0.1/32 dev lo" for it in ("add", "delete")] * 1500
    node.change(f"kill -STOP {pid}", undo=f"kill -CONT {pid} 2>/dev/null || true")
    node.run("ip -batch -", stdin="\n".join([*flood, "link set dummy1 down", ""]).encode())
    drops = node.out(f"awk '$2 == 0 && $3 == {pid} {{ print $9 }}' /proc/net/netlink")
    node.run(f"kill -CONT {pid}")
    assert int(drops) > 0
    wait_for(lambda: node.get("/v1/check")[0] == 503, "the port to be missed", seconds=10)
    finding(node.report(fresh=False), "port_lost", device="rxe1")
