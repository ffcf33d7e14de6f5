"""Each comparison notices a break, made by editing what the released version prints."""

import json

import pytest

import compare
import hosts
from versions import RELEASED


def assert_noticed(read, text, old, new):
    assert old in text
    with pytest.raises(AssertionError, match="No longer true"):
        compare.assert_kept(read(text), read(text.replace(old, new)))


@pytest.mark.parametrize(
    ("command", "old", "new"),
    [
        ("check", "--json", "--as-json"),
        ("check", "--json", "--json <WHEN>"),
        ("check", "--user <NAME>", "--user"),
        ("check", "-h, ", "    "),
        ("serve", "[default: :10791]", "[default: :9100]"),
        ("cluster", "[TARGET]...", "[TARGET]"),
        ("explain", "--cluster <TARGET>...", "--cluster <TARGET>"),
        ("explain", "[FILE]", "<FILE>"),
    ],
)
def test_flags(command, old, new):
    assert_noticed(compare.flags, RELEASED.run(command, "--help").stdout, old, new)


def schema_of(text):
    return compare.schema(json.loads(text))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"board_id"', '"board"'),
        ('"pid": {"type": "integer"', '"pid": {"type": "string"'),
        ('"pid": {"type": "integer"', '"pid": {"type": ["integer", "null"]'),
        ('"additionalProperties": {"type": "integer"', '"additionalProperties": {"type": "number"'),
        ('"controller", ', ""),
        ('"const": "absent"', '"const": "missing"'),
        ('"required": ["pid", ', '"required": ['),
    ],
)
def test_schema(old, new):
    assert_noticed(schema_of, json.dumps(RELEASED.json("schema")), old, new)


def test_a_schema_may_gain_fields_and_values_and_rename_its_definitions():
    released = today = json.dumps(RELEASED.json("schema"))
    for old, new in [
        ('"controller", ', '"controller", "switch", '),
        ('"properties": {', '"properties": {"more": {"type": "string"}, '),
        ("ChainStep", "Step"),
    ]:
        assert old in today
        today = today.replace(old, new)
    compare.assert_kept(schema_of(released), schema_of(today))


@pytest.mark.parametrize(
    ("read", "old", "new"),
    [
        (compare.shape, '"restart"', '"restarts"'),
        (compare.shape, '"port": null', '"ports": null'),
        (compare.shape, '"uid": 0', '"uid": "0"'),
        (compare.shape, '"cluster": "blue"', '"cluster": null'),
        (compare.meaning, '"memlock_low"', '"memlock_small"'),
        (compare.meaning, '"scope": "node"', '"scope": "job"'),
        (compare.meaning, '"hard": 65536', '"hard": 64'),
    ],
)
def test_reports(read, old, new, tmp_path):
    text = json.dumps(RELEASED.report(hosts.make("low", tmp_path)))
    assert_noticed(lambda text: read(json.loads(text)), text, old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rdma_health_port_active", "rdma_health_port_up"),
        ("cycles_total counter", "cycles_total gauge"),
        ("bound=", "kind="),
        ("role{", 'role{more="1",'),
    ],
)
def test_metrics(old, new, tmp_path):
    with RELEASED.serve(hosts.make("low", tmp_path)) as daemon:
        assert_noticed(compare.metrics, daemon.ask("/metrics").text, old, new)
