#!/usr/bin/python3
"""Times `rdma-health cluster` on simulated nodes, beside curl. See docs/performance.md."""

import argparse
import json
import multiprocessing
import re
import resource
import select
import socket
import sys
import tempfile

from measure import BINARY, CHECKOUT, Run, judge, median, run

FEW, MANY = 1_000, 10_000
PER_SUBNET = 250
ROUNDS = 5
SINCE = "2026-01-01T03:00:00Z"


def address(number: int) -> str:
    return f"127.77.{number // PER_SUBNET}.{number % PER_SUBNET + 1}"


def rail(unit: int) -> dict:
    """RoCE with a subnet for each node, and routes between them."""
    addresses = ["fe80::1", f"::ffff:10.{unit}.@subnet@"]
    gids = [
        {
            "index": index,
            "address": addresses[index // 2],
            "roce_version": 1 + index % 2,
            "netdev": f"eth{unit}",
            "prefix_length": [64, 32][index // 2],
        }
        for index in range(4)
    ]
    choice = {"used": True, "gid_index": 3, "gid": gids[3], "mtu": 4096, "chain": []}
    return {
        "device": f"mlx5_{unit}",
        "port": 1,
        "transport": "roce",
        "active": True,
        "netdev": f"eth{unit}",
        "netdev_mtu": 9000,
        "mtu": 4096,
        "gids": gids,
        "routes": [f"10.{unit}.@subnet@/32", f"10.{unit}.@routed@", "fe80::/64"],
        "nccl": choice,
        "ucx": choice,
        "counters": {"link_downed": 1, "rx_crc_errors": 0},
    }


def template(devices: int) -> bytes:
    """A real node's report with its device repeated as rails, and marks where nodes differ."""
    report = json.loads((CHECKOUT / "examples/c3/n001.json").read_text())
    device = report["devices"][0] | {"firmware": "@firmware@"}
    report["devices"] = [device | {"name": f"mlx5_{unit}"} for unit in range(devices)]
    report["rails"] = [rail(unit) for unit in range(devices)]
    flap = {"time": SINCE, "kind": "counter", "what": "link_downed", "before": "0", "after": "1"}
    report["events"] = [flap | {"device": f"mlx5_{unit}", "port": 1} for unit in range(devices)]
    for launcher in report["launchers"]:
        launcher["trials"] *= devices
    return json.dumps(report | {"host": "@host@"}, separators=(",", ":")).encode()


def serve(listeners: list[socket.socket], report: bytes) -> None:
    """One node in 100 has other firmware; under /distinct/, each has its own.

    Under /islands/, a node has routes only to the others of its 250.
    """
    numbers = {listener.fileno(): number for number, listener in enumerate(listeners)}
    form = re.sub(rb"@(\w+)@", rb"%(\1)s", report.replace(b"%", b"%%"))
    poller = select.epoll()
    for listener in listeners:
        poller.register(listener, select.EPOLLIN)
    while True:
        for descriptor, _ in poller.poll():
            number = numbers[descriptor]
            with listeners[number].accept()[0] as connection:
                request = connection.recv(4096)
                leaf, place = divmod(number, PER_SUBNET)
                body = form % {
                    b"host": b"n%05d" % number,
                    b"firmware": b"28.%d"
                    % (number if b"/distinct/" in request else number % 100 == 0),
                    b"subnet": b"%d.%d" % (leaf, place + 1),
                    b"routed": b"%d.0/24" % leaf if b"/islands/" in request else b"0.0/16",
                }
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body)
                connection.sendall(head + body)


def listen() -> tuple[list[socket.socket], int]:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    first = socket.create_server((address(0), 0))
    port = first.getsockname()[1]
    listeners = [first, *(socket.create_server((address(n), port)) for n in range(1, MANY))]
    for listener in listeners:
        # Accept only once the request is there, so that no client holds the others up.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 5)
    return listeners, port


def cluster(targets: list[str], nodes: int, groups: int, unreachable: int = 0) -> Run:
    done = run([BINARY, "cluster", "--json", *targets])
    summary = json.loads(done.output)
    counts = [group["hosts"]["count"] for group in summary["groups"]]
    if (sum(counts), len(counts)) != (nodes, groups):
        sys.exit(f"{sum(counts)} nodes in {len(counts)} groups; unread: {summary['unread']}")
    named = sum(
        it["hosts"]["count"] for it in summary["findings"] if it["code"] == "rails_unreachable"
    )
    if named != unreachable or summary["libraries"][0]["hosts"]["count"] != nodes:
        sys.exit(f"{named} nodes are unreachable; libraries: {summary['libraries']}")
    if any(change["hosts"]["count"] != nodes for change in summary.get("events", [])):
        sys.exit("a change was not folded")
    return done


def curl(urls: list[str]) -> Run:
    with tempfile.NamedTemporaryFile("w") as listed:
        print(*urls, sep="\n", file=listed, flush=True)
        fetch = ["curl", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}\n"]
        done = run(["xargs", "-a", listed.name, "-P64", "-n1", *fetch])
    if done.output.split() != [b"200"] * len(urls):
        sys.exit("curl did not get every report")
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="rails per node (default: 8)")
    report = template(parser.parse_args().devices)
    listeners, port = listen()
    multiprocessing.Process(target=serve, args=(listeners, report), daemon=True).start()

    def urls(nodes: int, path: str) -> list[str]:
        return [f"http://{address(number)}:{port}{path}" for number in range(nodes)]

    print(f"A report is {len(report) / 1024:.1f} KiB.")
    rounds: dict[int, list[Run]] = {FEW: [], MANY: []}
    for _ in range(ROUNDS):
        for nodes, runs in rounds.items():
            hostlist = f"127.77.[0-{nodes // PER_SUBNET - 1}].[1-{PER_SUBNET}]:{port}"
            runs.append(cluster([hostlist], nodes, 2))
    ours = {nodes: median(runs) for nodes, runs in rounds.items()}
    theirs = {nodes: curl(urls(nodes, "/v1/report")) for nodes in ours}
    for nodes, done in ours.items():
        figures = f"{done.seconds:.2f} s, {done.peak_mib:.1f} MiB"
        print(f"{nodes} nodes in 2 groups: {figures}; curl: {theirs[nodes].seconds:.1f} s")
    distinct = cluster(urls(FEW, "/distinct/"), FEW, FEW)
    print(f"{FEW} nodes in {FEW} groups: {distinct.seconds:.2f} s, {distinct.peak_mib:.1f} MiB")
    troubled = {
        nodes: median(
            [
                cluster(["--since", SINCE, *urls(nodes, "/islands/")], nodes, 2, nodes)
                for _ in range(3)
            ]
        )
        for nodes in ours
    }
    for nodes, done in troubled.items():
        print(f"{nodes} nodes in islands, --since: {done.seconds:.2f} s, {done.peak_mib:.1f} MiB")

    growth = (ours[MANY].peak_mib - ours[FEW].peak_mib) * 2**20 / (MANY - FEW)
    met = [
        judge("time for 10 times the nodes", ours[MANY].seconds / ours[FEW].seconds, at_most=12),
        judge("the same in islands", troubled[MANY].seconds / troubled[FEW].seconds, at_most=12),
        judge("memory per added node, in % of its report", 100 * growth / len(report), at_most=5),
        *(
            judge(f"speed over curl's, {n} nodes", theirs[n].seconds / ours[n].seconds, at_least=10)
            for n in ours
        ),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
