"""Turns Prometheus's alerting rules into a provisioning file of Grafana-managed alerts."""

import re

from panels import Json

SOURCE_UID = "rdma-health-prometheus"
"""The uid that provisioning/datasource.yml gives to Prometheus."""


def rule(alert: Json) -> Json:
    # Grafana's templates cannot run the query that lists the nodes, and its $value is a sentence.
    annotations = {
        name: re.sub(r"\$value\b", "$values.A.Value", text)
        for name, text in alert["annotations"].items()
        if name != "nodes"
    }
    return {
        "uid": alert["alert"],
        "title": alert["alert"],
        "condition": "B",
        "data": [
            {
                "refId": "A",
                "datasourceUid": SOURCE_UID,
                "relativeTimeRange": {"from": 600, "to": 0},
                "model": {"refId": "A", "expr": alert["expr"], "instant": True, "range": False},
            },
            {
                "refId": "B",
                "datasourceUid": "__expr__",
                "relativeTimeRange": {"from": 0, "to": 0},
                # Whenever one of the queries returns a series, its value is positive.
                "model": {"refId": "B", "type": "math", "expression": "$A > 0"},
            },
        ],
        # A Prometheus rule returns no series when all is well.
        "noDataState": "OK",
        "execErrState": "Error",
        "for": alert.get("for", "0s"),
        "labels": alert["labels"],
        "annotations": annotations,
    }


def build(prometheus_rules: Json) -> Json:
    return {
        "apiVersion": 1,
        "groups": [
            {
                "orgId": 1,
                "name": group["name"],
                "folder": "RDMA health",
                "interval": group["interval"],
                "rules": [rule(alert) for alert in group["rules"]],
            }
            for group in prometheus_rules["groups"]
        ],
    }
