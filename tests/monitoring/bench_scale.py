#!/usr/bin/python3
"""Times the rules and the cluster view in a real Prometheus, on made-up clusters of these sizes.

usage: bench_scale.py NODES...
"""

import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from fleet import Cluster
from prometheus_server import panel_queries, prometheus


def exposition(size):
    """Each node has eight rails, and one in ten has a low limit."""
    cluster = Cluster(size=size)
    for node in cluster.nodes:
        for unit in range(1, 8):
            node.device(f"mlx5_{unit}")
    for node in cluster.nodes[::10]:
        node.low_memlock()
    for host in [cluster.head, *cluster.nodes]:
        host.set("last_collection_timestamp_seconds", int(time.time()) + 600)
    return "".join(f"{each['series']} {each['values']}\n" for each in cluster.series(0)).encode()


def measure(size):
    body = exposition(size)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    exporter = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=exporter.serve_forever, daemon=True).start()
    job = {
        "honor_labels": True,
        "scrape_timeout": "30s",
        "static_configs": [{"targets": [f"127.0.0.1:{exporter.server_port}"]}],
    }
    with tempfile.TemporaryDirectory() as directory, prometheus(Path(directory), job) as server:
        for _ in range(60):
            if server.query("instance_trait:rdma_health_outlier and on () ALERTS"):
                break
            time.sleep(5)
        else:
            sys.exit("no alert fired")
        rules = sum(group["evaluationTime"] for group in server.api("rules")["groups"])
        alerts = len(server.query('ALERTS{cluster="alpha"}'))
        start, rows = time.monotonic(), 0
        for title, expr in panel_queries(cluster="alpha", instance="n00").items():
            if title.startswith("cluster: "):
                rows = max(rows, len(server.query(expr)))
        view = time.monotonic() - start
    exporter.shutdown()
    series = body.count(b"\n")
    print(f"{size:6} {series:8} {rules:8.2f} {view:8.2f} {rows:9} {alerts:7}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(" nodes   series  rules/s   view/s most rows  alerts")
    for argument in sys.argv[1:]:
        measure(int(argument))
