"""The few kinds of Grafana panel that the dashboards use."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
STATUSES = {"ok": "green", "unknown": "purple", "warn": "orange", "fail": "red"}
"""Each status's colour. Panels show a status by its position here, so the worst is last."""


def limit(selector: str) -> str:
    """Makes +Inf a number that a value mapping can match."""
    return f"clamp_max({selector}, 2^63)"


def status_level(metric: str, match: str, by: str) -> str:
    levels = " or ".join(
        f'{level} * ({metric}{{{match}, status="{status}"}} == 1)'
        for level, status in enumerate(STATUSES)
    )
    return f"max by ({by}) ({levels})"


def words(*meanings: tuple[str, str]) -> Json:
    """Shows 0, 1, ... as these words, in these colours."""
    options = {
        str(value): {"text": text, "color": color, "index": value}
        for value, (text, color) in enumerate(meanings)
    }
    return {
        "mappings": [{"type": "value", "options": options}],
        "color": {"mode": "fixed", "fixedColor": "transparent"},
    }


STATUS = words(*STATUSES.items())
BYTES = {
    "unit": "bytes",
    "mappings": [
        {"type": "range", "options": {"from": 9e18, "to": 1e19, "result": {"text": "unlimited"}}}
    ],
}
COUNT = {"decimals": 0}
SECONDS = {"unit": "s"}


def query(expr: str, legend: str = "", *, instant: bool = False) -> Json:
    return {
        "datasource": SOURCE,
        "expr": expr,
        "instant": instant,
        "range": not instant,
        "legendFormat": legend or "__auto",
    }


def panel(
    kind: str, title: str, about: str, size: tuple[int, int], queries: list[Json], field: Json
) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        "gridPos": {"w": size[0], "h": size[1]},
        "targets": [{"refId": chr(ord("A") + i), **each} for i, each in enumerate(queries)],
        "fieldConfig": {"defaults": field, "overrides": []},
    }


def stat(title: str, about: str, expr: str, field: Json, *, colored: bool = False) -> Json:
    return panel("stat", title, about, (4, 4), [query(expr, instant=True)], field) | {
        "options": {
            "reduceOptions": {"calcs": ["lastNotNull"], "values": False},
            "orientation": "auto",
            "colorMode": "background" if colored else "none",
            "graphMode": "none",
        }
    }


def alarm(color: str) -> Json:
    """A count that takes this colour unless it is zero."""
    steps = [{"value": None, "color": "transparent"}, {"value": 1, "color": color}]
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": steps}}


def graph(
    title: str, about: str, width: int, queries: list[Json], field: Json, *, bars: bool = False
) -> Json:
    style = {"drawStyle": "bars" if bars else "line", "lineInterpolation": "stepAfter"}
    field = field | {"min": 0, "custom": style}
    return panel("timeseries", title, about, (width, 8), queries, field) | {
        "options": {
            "legend": {
                "displayMode": "list",
                "placement": "bottom",
                "showLegend": True,
                "calcs": [],
            },
            "tooltip": {"mode": "multi", "sort": "desc"},
        }
    }


def rise(selector: str) -> str:
    """By how much a counter rose at each step of a graph, where it did."""
    return f"(round(increase({selector}[$__rate_interval])) > 0)"


def timeline(title: str, about: str, width: int, queries: list[Json], field: Json) -> Json:
    return panel("state-timeline", title, about, (width, 8), queries, field) | {
        "options": {"mergeValues": True, "showValue": "auto", "legend": {"showLegend": False}}
    }


def link(kind: str, title: str) -> Json:
    """A link with every key that Grafana's schema requires."""
    flags = dict.fromkeys(["asDropdown", "targetBlank", "includeVars", "keepTime"], False)
    return {"type": kind, "title": title, "icon": "dashboard", "tooltip": "", "tags": [], **flags}


def _table(
    title: str, about: str, size: tuple[int, int], expr: str, first: str, field: Json, step: Json
) -> Json:
    """Note that the unit and mappings of `field` also apply to labels that look like numbers."""
    cells = {"type": "color-background" if "color" in field else "auto"}
    field = field | {
        "noValue": "-",
        "custom": {"align": "auto", "inspect": False, "filterable": True, "cellOptions": cells},
    }
    if first == "instance":
        url = (
            "/d/rdma-health-node?${datasource:queryparam}&${cluster:queryparam}"
            "&var-instance=${__data.fields[0]:percentencode}&${__url_time_range}"
        )
        field["links"] = [link("link", "Show this node") | {"url": url}]
    rows = query(expr, instant=True) | {"format": "table"}
    return panel("table", title, about, size, [rows], field) | {
        "options": {"showHeader": True, "cellHeight": "sm"},
        "transformations": [step],
    }


def table(
    title: str,
    about: str,
    size: tuple[int, int],
    expr: str,
    columns: Sequence[str],
    value: tuple[str, Json] | None = None,
) -> Json:
    """A row for each series: these labels, then its value under the given heading."""
    options = {
        "excludeByName": {"Time": True, "Value": value is None},
        "indexByName": {name: i for i, name in enumerate([*columns, "Value"])},
        "renameByName": {"Value": value[0]} if value else {},
    }
    step = {"id": "organize", "options": options}
    return _table(title, about, size, expr, columns[0], value[1] if value else {}, step)


def matrix(
    title: str, about: str, size: tuple[int, int], expr: str, axes: tuple[str, str], field: Json
) -> Json:
    """A table with one label down the side and another across the top."""
    options = {
        "rowField": axes[0],
        "columnField": axes[1],
        "valueField": "Value",
        "emptyValue": "null",
    }
    step = {"id": "groupingToMatrix", "options": options}
    return _table(title, about, size, expr, axes[0], field, step)


def choice(name: str, label: str, selector: str) -> Json:
    """A drop-down list of one label's values."""
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": SOURCE,
        "query": f"label_values({selector}, {name})",
        "refresh": 2,
        "sort": 1,
    }


def annotation(name: str, expr: str, title: str, *, at_value: bool = False) -> Json:
    """Marks every graph where `expr` has a value, or at the time that is its value, in ms."""
    return {
        "name": name,
        "datasource": SOURCE,
        "enable": True,
        "iconColor": "orange",
        "expr": expr,
        "titleFormat": title,
        "useValueForTime": at_value,
    }


def dashboard(
    uid: str, title: str, variables: list[Json], panels: list[Json], annotations: list[Json]
) -> Json:
    """Lays the panels out from left to right, and gives every dashboard the same frame."""
    x = y = row_height = 0
    for number, each in enumerate(panels, 1):
        place = each["gridPos"]
        if x + place["w"] > GRID_WIDTH:
            x, y, row_height = 0, y + row_height, 0
        place.update(x=x, y=y)
        each["id"] = number
        x, row_height = x + place["w"], max(row_height, place["h"])
    source = {"type": "datasource", "name": "datasource", "label": "Source", "query": "prometheus"}
    cluster = choice("cluster", "Cluster", 'up{job="rdma-health"}')
    siblings = link("dashboards", "RDMA health")
    siblings.update(tags=["rdma-health"], includeVars=True, keepTime=True)
    return {
        "uid": uid,
        "title": title,
        "tags": ["rdma-health"],
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "annotations": {"list": annotations},
        "links": [siblings],
        "templating": {"list": [source, cluster, *variables]},
        "panels": panels,
    }
