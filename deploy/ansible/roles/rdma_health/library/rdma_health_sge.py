"""Adds hooks to Grid Engine as docs/schedulers.md says, and keeps what the site has there."""

import os
import re
from collections.abc import Iterator

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.rdma_health_hooks import (
    ARGUMENTS,
    HOOKS,
    refuse_to_replace,
    require_reached,
)

SENSOR = f"{HOOKS}/sge-load-sensor"
PROLOG = f"{HOOKS}/sge-prolog"


def qconf(module: AnsibleModule, *arguments: str) -> str:
    command = [module.get_bin_path("qconf", required=True), *arguments]
    environment = {"SGE_SINGLE_LINE": "1"}
    return str(module.run_command(command, check_rc=True, environ_update=environment)[1])


def value(listing: str, key: str) -> str:
    """A key's value in qconf's listing. Grid Engine's `none` becomes the empty string."""
    found = re.search(rf"(?m)^{key}[ \t]+(.*\S)", listing)
    return found.group(1) if found and found.group(1).lower() != "none" else ""


def saved(module: AnsibleModule, name: str, text: str) -> str:
    path = os.path.join(module.tmpdir, name)
    with open(path, "w") as file:
        file.write(text)
    return path


def sensor_changes(
    module: AnsibleModule, configuration: str, queues: "dict[str, str]"
) -> "Iterator[list[str]]":
    complexes = qconf(module, "-sc")
    missing = [name for name in ("rdma_status", "rdma_blocked") if not value(complexes, name)]
    if missing:
        complexes += "".join(f"{name} {name} INT >= NO NO 0 0\n" for name in missing)
        yield ["-Mc", saved(module, "complexes", complexes)]
    sensors = value(configuration, "load_sensor")
    if SENSOR not in re.split(r"[\s,]+", sensors):
        others = re.sub(r"(?m)^load_sensor\s.*\n", "", configuration)
        line = "load_sensor " + f"{sensors},{SENSOR}".lstrip(",")
        # qconf uses the file's name as the name of the configuration to replace.
        yield ["-Mconf", saved(module, "global", f"{others}{line}\n")]
    for name, queue in queues.items():
        if "rdma_blocked=" not in value(queue, "load_thresholds"):
            yield ["-aattr", "queue", "load_thresholds", "rdma_blocked=1", name]


def prolog_changes(
    module: AnsibleModule, configuration: str, queues: "dict[str, str]"
) -> "Iterator[list[str]]":
    for name, queue in queues.items():
        # A queue's prolog runs instead of the global one.
        prolog = value(queue, "prolog") or value(configuration, "prolog")
        if not prolog:
            yield ["-mattr", "queue", "prolog", PROLOG, name]
        elif PROLOG not in prolog:
            refuse_to_replace(module, f"The prolog of {name}", prolog, "sge-prolog")


def main() -> None:
    arguments = dict(ARGUMENTS, queues={"type": "list", "elements": "str", "required": True})
    module = AnsibleModule(arguments, supports_check_mode=True)
    configuration = qconf(module, "-sconf")
    queues = {name: qconf(module, "-sq", name) for name in module.params["queues"]}
    planners = {"sge-load-sensor": sensor_changes, "sge-prolog": prolog_changes}
    changes = [
        change
        for hook in module.params["hooks"]
        for change in planners[hook](module, configuration, queues)
    ]
    if changes:
        require_reached(module, lambda: [[name] for name in qconf(module, "-sel").split()])
    for change in [] if module.check_mode else changes:
        qconf(module, *change)
    module.exit_json(
        changed=bool(changes),
        diff={"prepared": "\n".join(f"qconf {' '.join(it)}" for it in changes)},
    )


if __name__ == "__main__":
    main()
