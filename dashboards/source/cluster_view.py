"""The cluster dashboard. No panel draws a line for each node, and lists of nodes are cut short."""

import panels as p

ROWS = 200
CLUSTER = 'cluster="$cluster"'
NODES = f'{CLUSTER}, instance=~".*($nodes).*"'


def nodes_with(status: str) -> str:
    return f'sum(rdma_health_status{{{CLUSTER}, status="{status}"}})'


def overview() -> list[p.Json]:
    targets = f'up{{job="rdma-health", {CLUSTER}}}'
    problem = f"instance:rdma_health_problem{{{CLUSTER}}}"
    silent = f"count({targets} unless on (instance) rdma_health_status{{{CLUSTER}}})"
    odd = f"count(group by (instance) (instance_trait:rdma_health_outlier{{{CLUSTER}}}))"
    unknown = (
        f'sum(max by (instance) (rdma_health_status{{{CLUSTER}, status="unknown"}} '
        f"or rdma_health_has_unknown{{{CLUSTER}}}))"
    )
    counts = [
        ("Failing", "Hosts on which, or from which, RDMA jobs fail.", nodes_with("fail"), "red"),
        ("Warning", "Hosts with a problem that may harm jobs.", nodes_with("warn"), "orange"),
        ("Unknown", "Hosts that could not be judged in full.", unknown, "purple"),
        ("Silent", "Targets that do not answer.", f"{silent} or 0 * count({targets})", "purple"),
        (
            "Odd",
            "Hosts that differ from their peers.",
            f"{odd} or 0 * count(instance:rdma_health_peer_group{{{CLUSTER}}})",
            "orange",
        ),
        ("Healthy", "Hosts with nothing to report.", nodes_with("ok"), "green"),
    ]
    return [
        *(
            p.stat(title, about, expr, p.alarm(color), colored=True)
            for title, about, expr, color in counts
        ),
        p.table(
            "Findings",
            "Every finding, with the hosts that have it. findings.md explains each code.",
            (10, 8),
            "sort_desc(count by (severity, code, scope, launcher) (group by (instance, severity, "
            f"code, scope, launcher) (rdma_health_finding{{{CLUSTER}}})))",
            ["severity", "code", "scope", "launcher"],
            ("hosts", p.COUNT),
        ),
        p.graph(
            "Hosts with a problem",
            "The hosts that the alerts count, even before an alert's waiting time is over.",
            8,
            [
                p.query(
                    f"count by (problem) (group by (problem, instance) ({problem}))", "{{problem}}"
                )
            ],
            {"decimals": 0, "noValue": "No problems"},
        ),
        p.table(
            "Versions",
            "The builds of rdma-health that the hosts run. `rdma-health cluster` names the hosts.",
            (6, 8),
            f"sort_desc(topk({ROWS}, count by (version) (rdma_health_info{{{CLUSTER}}})))",
            ["version"],
            ("hosts", p.COUNT),
        ),
    ]


def head_against_compute() -> list[p.Json]:
    compute = f'on (instance) rdma_health_role{{{CLUSTER}, role="compute"}}'
    job = (
        f'rdma_health_job_memlock_bytes{{{CLUSTER}, bound="soft"}} and {compute} '
        f"and on (instance, launcher) rdma_health_launcher_ready{{{CLUSTER}}}"
    )
    takers = f"rdma_health_job_memlock_from_submitter{{{CLUSTER}}} == 1 and {compute}"
    sent = f"min by (instance, launcher) (rdma_health_submit_memlock_bytes{{{CLUSTER}}})"
    return [
        p.table(
            "Submit hosts: memlock sent with a job",
            "Slurm gives a job the limit of the shell that submitted it. Lowest first.",
            (8, 7),
            f"sort(bottomk({ROWS}, {p.limit(sent)}))",
            ["instance", "launcher"],
            ("memlock", p.BYTES),
        ),
        p.table(
            "Compute nodes: lowest job memlock",
            "What a job gets on the worst node, if its submitter has no limit.",
            (8, 7),
            p.limit(f"min by (launcher) ({job})"),
            ["launcher"],
            ("memlock", p.BYTES),
        ),
        p.stat(
            "Memlock needed",
            "The most that any compute node requires. Jobs fail if a limit on the left is lower.",
            f"max(rdma_health_required_memlock_bytes{{{CLUSTER}}} and {compute})",
            p.BYTES,
        )
        | {"gridPos": {"w": 4, "h": 7}},
        p.stat(
            "Nodes using the submitter's limit",
            "Compute nodes on which the submitter's memlock replaces the node's own.",
            f"count({takers}) or 0 * count(rdma_health_status{{{CLUSTER}}})",
            p.COUNT,
        )
        | {"gridPos": {"w": 4, "h": 7}},
    ]


def rails() -> list[p.Json]:
    flaps = f"rdma_health_rail_link_downed_total{{{CLUSTER}}}"
    down = f"min_over_time(rdma_health_rail_active{{{CLUSTER}}}[$__rate_interval]) == 0"
    found = f'last_over_time(rdma_health_finding{{{CLUSTER}, severity!="info"}}[$__rate_interval])'
    in_range = " or ".join(
        f"label_replace(sum by (instance, device, port) (increase(rdma_health_rail_{name}_total"
        f'{{{NODES}}}[$__range])), "what", "{what}", "", "")'
        for name, what in [("link_downed", "flaps"), ("errors", "errors")]
    )
    return [
        p.graph(
            "Rails that are down or flap",
            "The number of hosts, for each rail name. If many fail at once, suspect the switch.",
            12,
            [
                p.query(
                    f"count by (device, port) ({down} or {p.rise(flaps)})", "{{device}}:{{port}}"
                )
            ],
            {"decimals": 0, "noValue": "None"},
            bars=True,
        ),
        p.graph(
            "Findings over time",
            "Hosts with each finding that warns or fails.",
            12,
            [p.query(f"count by (code) (group by (code, instance) ({found}))", "{{code}}")],
            {"decimals": 0, "noValue": "No findings"},
        ),
        p.table(
            "Flaps and link errors",
            f"The count for each port within the time range shown. At most {ROWS} rows.",
            (12, 8),
            f"sort_desc(topk by (what) ({ROWS // 2}, round({in_range}) > 0))",
            ["instance", "device", "port", "what"],
            ("count", p.COUNT),
        ),
        p.table(
            "Events",
            "The last event of each kind and device within the time range shown. "
            f"`rdma-health cluster --since` has them all. At most {ROWS} rows.",
            (12, 8),
            f"sort_desc(topk({ROWS}, 1000 * (max by (instance, device, kind) (last_over_time("
            f"rdma_health_last_event_timestamp_seconds{{{NODES}}}[$__range])) "
            "> time() - $__range_s)))",
            ["instance", "device", "kind"],
            ("time", {"unit": "dateTimeAsIso"}),
        ),
    ]


def nodes() -> list[p.Json]:
    level = p.status_level("rdma_health_launcher_status", NODES, "instance, launcher")
    since = f"instance:rdma_health_problem:start_time_seconds{{{NODES}}}"
    odd = "instance, trait, launcher, model, object, device, port, library, value"
    values = f"peers_trait:rdma_health_nodes{{{CLUSTER}}}"
    shared = ["role", "class", *odd.split(", ")[1:]]
    most = f"At most {ROWS} are shown; narrow them with Nodes, above."
    return [
        p.matrix(
            "Nodes by launcher",
            f"Will an RDMA job work? The worst nodes first. {most}",
            (10, 12),
            f"sort_desc({level} and on (instance) topk({ROWS}, max by (instance) ({level})))",
            ("instance", "launcher"),
            p.STATUS,
        ),
        p.table(
            "Problems by node",
            f"The nodes behind the alerts, the newest problem first. {most}",
            (14, 12),
            f"sort(bottomk({ROWS}, min without (cluster) (time() - {since})))",
            ["instance", "problem", "code", "launcher", "step", "trait"],
            ("for", p.SECONDS),
        ),
        p.table(
            "Outliers",
            f"Values that most of a node's peers do not share. {most}",
            (12, 10),
            f"topk({ROWS}, group by ({odd}) (instance_trait:rdma_health_outlier{{{NODES}}}))",
            odd.split(", "),
        ),
        p.table(
            "Where peers disagree",
            "Every value of a trait that has more than one, and how many nodes have it.",
            (12, 10),
            f"topk({ROWS}, max without (cluster) "
            f"({values} and ignoring (value) count without (value) ({values}) > 1))",
            shared,
            ("nodes", p.COUNT),
        ),
    ]


def preflight() -> list[p.Json]:
    newest = f"on (instance) instance:rdma_health_preflight_newest{{{CLUSTER}}}"
    hosts = f'{CLUSTER}, host=~".*($nodes).*"'
    status = p.status_level("rdma_health_preflight_status", CLUSTER, "instance")
    links = f'rdma_health_preflight_links{{{CLUSTER}, result!="ok"}} and {newest}'
    speed = "8 * (rdma_health_preflight_bandwidth_bytes_per_second{{{}}} and {})"
    none = {"noValue": "No run"}
    strip = {"gridPos": {"w": 8, "h": 4}}
    return [
        p.stat(
            "Fabric test",
            "The status of the newest `rdma-health preflight --metrics`.",
            f"max({status} and {newest})",
            p.STATUS | none,
            colored=True,
        )
        | strip,
        p.stat(
            "Fabric test: age",
            "The time since the newest run ended.",
            f"time() - max(cluster:rdma_health_preflight_end:timestamp_seconds{{{CLUSTER}}})",
            p.SECONDS | none,
        )
        | strip,
        p.stat(
            "Fabric test: links failed or unknown",
            "Test connections between two ports, on all rails, that did not pass.",
            f"sum({links})",
            p.alarm("red") | none,
            colored=True,
        )
        | strip,
        p.table(
            "Fabric test: findings",
            f"The hosts and devices that the newest run names. At most {ROWS} rows.",
            (10, 8),
            f"topk({ROWS}, group without (cluster) "
            f'(host:rdma_health_preflight_finding{{{hosts}, severity!="info"}}))',
            ["host", "device", "code", "severity"],
        ),
        p.table(
            "Fabric test: slowest ports",
            "The median bandwidth of each port's links, in a run with `--bandwidth`.",
            (7, 8),
            f"sort(bottomk(20, min by (host, rail) ({speed.format(hosts, newest)})))",
            ["host", "rail"],
            ("bandwidth", {"unit": "bps"}),
        ),
        p.graph(
            "Fabric test: bandwidth",
            "The median bandwidth of each rail's ports, in each run.",
            7,
            [p.query(f"quantile by (rail) (0.5, {speed.format(CLUSTER, newest)})", "{{rail}}")],
            {"unit": "bps", "noValue": "Not measured"},
        ),
    ]


def build() -> p.Json:
    search = {
        "type": "textbox",
        "name": "nodes",
        "label": "Nodes",
        "description": "Part of a name, or a regular expression, for the lists of nodes.",
        "query": "",
    }
    panels = [*overview(), *rails(), *head_against_compute(), *nodes(), *preflight()]
    rise = p.rise(f"rdma_health_rail_link_downed_total{{{CLUSTER}}}")
    flaps = p.annotation("Flaps", f"count by (device) {rise}", "{{device}} lost its link")
    return p.dashboard("rdma-health-cluster", "RDMA health: cluster", [search], panels, [flaps])
