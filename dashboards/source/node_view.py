"""The node dashboard."""

import panels as p

NODE = 'cluster="$cluster", instance="$instance"'


def metric(name: str, match: str = "") -> str:
    return f"rdma_health_{name}{{{NODE}{', ' if match else ''}{match}}}"


def overview() -> list[p.Json]:
    findings = ["severity", "code", "scope", "launcher", "resource", "device", "port"]
    odd = ["trait", "launcher", "model", "object", "device", "port", "library", "value"]
    return [
        p.stat(
            "Status",
            "The worst of this host's findings. `rdma-health check` there prints the fixes.",
            p.status_level("rdma_health_status", NODE, "instance"),
            p.STATUS | {"noValue": "no answer"},
            colored=True,
        ),
        p.stat(
            "Age of the report",
            "The time since the last cycle, assuming that the node's clock is right.",
            f"time() - {metric('last_collection_timestamp_seconds')}",
            p.SECONDS,
        ),
        p.stat(
            "Memlock needed",
            "What a job must be able to pin here.",
            metric("required_memlock_bytes"),
            p.BYTES,
        ),
        p.stat(
            "Usable devices",
            "Devices that jobs are expected to use.",
            f"sum({metric('device_usable')})",
            {"noValue": "none"},
        ),
        p.stat("RDMA processes", "Processes that hold RDMA resources.", metric("jobs"), p.COUNT),
        p.stat("Pinned", "Memory pinned by RDMA processes.", metric("jobs_pinned_bytes"), p.BYTES),
        p.table(
            "Findings",
            "findings.md explains each code.",
            (15, 7),
            f"sum by ({', '.join(findings)}) ({metric('finding')})",
            findings,
        ),
        p.table(
            "Unlike its peers",
            "Values that most nodes of this cluster, role and class do not share.",
            (9, 7),
            f"group by ({', '.join(odd)}) (instance_trait:rdma_health_outlier{{{NODE}}})",
            odd,
        ),
    ]


def rails() -> list[p.Json]:
    values = {
        "MTU": metric("rail_mtu_bytes"),
        "routable GID index": metric("rail_routable_gid_index"),
        **{
            f"{library.upper()}'s {what}": metric(name, f'library="{library}"')
            for what, name in [("GID index", "rail_gid_index"), ("P_Key", "rail_pkey")]
            for library in ("nccl", "ucx")
        },
    }
    columns = " or ".join(
        f'label_replace(max by (device, port) ({selector}), "of", "{heading}", "", "")'
        for heading, selector in values.items()
    )
    rail = "{{device}}:{{port}}"
    flaps = p.rise(metric("rail_link_downed_total"))
    active = f"min by (device, port) (min_over_time({metric('rail_active')}[$__rate_interval]))"
    graded = " or ".join(
        f"{level} * group by (code, device) "
        f"(last_over_time({metric('finding', match)}[$__rate_interval]))"
        for level, match in [(2, 'severity="fail"'), (1, 'severity="warn"'), (0, "")]
    )
    return [
        p.timeline(
            "Rails",
            "The ports that jobs are meant to use. A flap is a loss of the link between scrapes.",
            12,
            [
                p.query(
                    f"{active} == 0 or 2 * group by (device, port) {flaps} or {active}",
                    rail,
                )
            ],
            p.words(("down", "red"), ("active", "green"), ("flap", "orange")),
        ),
        p.timeline(
            "Findings over time",
            "`rdma-health history` on the node has each change, to the second.",
            12,
            [p.query(graded, "{{code}} {{device}}")],
            p.words(("info", "blue"), ("warn", "orange"), ("fail", "red")),
        ),
        p.matrix(
            "What the libraries would use",
            "With the site's nccl.conf and ucx.conf. A P_Key of 32768 or more has full membership.",
            (12, 8),
            f'max by (rail, of) (label_join({columns}, "rail", ":", "device", "port"))',
            ("rail", "of"),
            {"unit": "none"},
        ),
        p.graph(
            "Link errors",
            "How far each watched counter rose.",
            12,
            [p.query(p.rise(metric("rail_errors_total")), rail + " {{counter}}")],
            {"decimals": 0, "noValue": "No errors"},
            bars=True,
        ),
    ]


def launchers() -> list[p.Json]:
    soft = 'bound="soft"'
    limits = {
        "daemon": metric("daemon_memlock_bytes", soft),
        "next start": metric("next_start_memlock_bytes", soft),
        "job, soft": metric("job_memlock_bytes", soft),
        "job, hard": metric("job_memlock_bytes", 'bound="hard"'),
        "sent with a job": metric("submit_memlock_bytes"),
    }
    columns = " or ".join(
        f'label_replace(min by (launcher) ({selector}), "of", "{heading}", "", "")'
        for heading, selector in limits.items()
    )
    return [
        p.timeline(
            "Launchers",
            "Will an RDMA job work? Only launchers that count towards the verdict are shown.",
            12,
            [
                p.query(
                    p.status_level("rdma_health_launcher_status", NODE, "launcher"), "{{launcher}}"
                )
            ],
            p.STATUS,
        ),
        p.matrix(
            "Memlock",
            "8 MiB is normal for systemd, container engines and sshd itself.",
            (12, 8),
            p.limit(columns),
            ("launcher", "of"),
            p.BYTES,
        ),
        p.timeline(
            "Trials",
            "A PD, CQ, QP and MRs, allocated under each launcher's limits.",
            12,
            [
                p.query(
                    f"min by (launcher, device) ({metric('trial_success')})",
                    "{{launcher}} {{device}}",
                )
            ],
            p.words(("fail", "red"), ("ok", "green")),
        ),
        p.table(
            "Failed steps",
            "Where the last trial stopped, and how much it had pinned.",
            (7, 8),
            f"group by (launcher, device, step) ({metric('trial_success')} == 0) "
            "* on (launcher, device) group_left () "
            f"max by (launcher, device) ({metric('trial_pinned_bytes')} "
            f"or 0 * {metric('trial_age_seconds')})",
            ["launcher", "device", "step"],
            ("pinned", p.BYTES),
        ),
        p.table(
            "Age of the trials",
            "Trials wait while jobs hold a device.",
            (5, 8),
            f"max by (launcher) ({metric('trial_age_seconds')})",
            ["launcher"],
            ("age", p.SECONDS),
        ),
    ]


def devices() -> list[p.Json]:
    identity = ["device", "model", "driver", "firmware"]
    objects = "{{device}} {{object}}"
    return [
        p.table(
            "Devices",
            "Usable means that jobs are expected to use it.",
            (12, 7),
            f"group by ({', '.join(identity)}) ({metric('device_info')}) "
            f"* on (device) group_left () max by (device) ({metric('device_usable')})",
            identity,
            ("usable", p.words(("no", "transparent"), ("yes", "green"))),
        ),
        p.table(
            "Active ports",
            "The rate of each active port. For traffic counters, see node_exporter.",
            (6, 7),
            f"8 * max by (port) (label_join({metric('port_rate_bytes_per_second')} "
            f"and {metric('port_active')} == 1, 'port', ':', 'device', 'port'))",
            ["port"],
            ("rate", {"unit": "bps"}),
        ),
        p.table(
            "Sources",
            "What rdma-health reads. An unreadable source makes a verdict unknown, never failed.",
            (6, 7),
            f"sort(min by (source) ({metric('source_up')}))",
            ["source"],
            ("state", p.words(("failed", "purple"), ("ok", "green"))),
        ),
        p.graph(
            "Objects in use",
            "A count that only ever rises is a leak. Objects made through DEVX may be missing.",
            8,
            [p.query(metric("device_objects"), objects)],
            {"decimals": 0},
        ),
        p.graph(
            "Share of the device's maximum",
            "Firmware can refuse objects well below 100%: trust the trials.",
            8,
            [
                p.query(
                    f"{metric('device_objects')} / ({metric('device_max_objects')} > 0)", objects
                )
            ],
            {"unit": "percentunit"},
        ),
        p.graph(
            "Pinned memory",
            "Memory pinned by all processes that hold RDMA resources.",
            8,
            [p.query(metric("jobs_pinned_bytes"), "pinned")],
            {"unit": "bytes"},
        ),
    ]


def build() -> p.Json:
    instance = p.choice("instance", "Node", 'up{job="rdma-health", cluster="$cluster"}')
    panels = [*overview(), *rails(), *launchers(), *devices()]
    last = f"1000 * {metric('last_event_timestamp_seconds')}"
    events = p.annotation("Events", last, "{{kind}} event {{device}}", at_value=True)
    return p.dashboard("rdma-health-node", "RDMA health: node", [instance], panels, [events])
