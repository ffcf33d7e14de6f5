"""Turns variables into config.toml and hooks.conf. No value can inject another setting."""

import json
import re
from collections.abc import Mapping

from ansible.errors import AnsibleFilterError

HEADER = "# Written by Ansible, which will replace any edit.\n"


def toml_string(text: str) -> str:
    # TOML accepts JSON's escapes, but also needs DEL to be escaped, which JSON does not do.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", str(name)) else toml_string(str(name))


def toml_pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{toml_key(name)} = {toml_value(name, value)}" for name, value in table.items()]


def toml_value(name: str, value: object) -> str:
    if isinstance(value, str):
        return toml_string(value)
    if isinstance(value, (bool, int, float)):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ", ".join(toml_pairs(value)) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(toml_value(name, item) for item in value) + "]"
    raise AnsibleFilterError(f"{name} is {value!r}: give text, a number, a list or a mapping")


def config_toml(settings: Mapping[str, object]) -> str:
    plain, tables = {}, []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            tables += ["", f"[{toml_key(name)}]", *toml_pairs(value)]
        elif isinstance(value, list) and value and all(isinstance(it, Mapping) for it in value):
            for entry in value:
                tables += ["", f"[[{toml_key(name)}]]", *toml_pairs(entry)]
        else:
            plain[name] = value
    return HEADER + "".join(f"{line}\n" for line in toml_pairs(plain) + tables)


def hook_value(name: str, value: object) -> str:
    if isinstance(value, bool):  # YAML parses an unquoted yes or no as a boolean.
        return "yes" if value else "no"
    if isinstance(value, (list, tuple)):
        separator = ":" if name.upper() == "SEARCH_PATH" else " "
        return separator.join(hook_value(name, item) for item in value)
    # hooks.conf has no escape syntax, so a value with one of these characters is refused.
    if not isinstance(value, (str, int)) or re.search(r"[\x00-\x1f\"#]", str(value)):
        raise AnsibleFilterError(f"{name} is {value!r}, which hooks.conf cannot hold")
    return str(value)


def hooks_conf(settings: Mapping[str, object]) -> str:
    for name in settings:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]+", name):
            raise AnsibleFilterError(f"{name!r} names no setting of hooks.conf")
    lines = [f'{name}="{hook_value(name, value)}"\n' for name, value in settings.items()]
    return HEADER + "".join(lines)


class FilterModule:
    def filters(self) -> dict[str, object]:
        return {"rdma_health_config_toml": config_toml, "rdma_health_hooks_conf": hooks_conf}
