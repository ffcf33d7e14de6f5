"""Adds hooks to slurm.conf as docs/schedulers.md says, and keeps what the site has there."""

import glob
import os
import re
import tempfile
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.rdma_health_hooks import (
    ARGUMENTS,
    HOOKS,
    refuse_to_replace,
    require_reached,
)

PROGRAMS = {
    "slurm-prolog": "Prolog",
    "slurm-task-prolog": "TaskProlog",
    "slurm-health-check": "HealthCheckProgram",
}
NO_HOLD = "nohold_on_prolog_fail"
# With these options, every byte and line end of a file is written back unchanged.
TEXT: "dict[str, Any]" = {"encoding": "latin-1", "newline": ""}


def pattern(key: str) -> "re.Pattern[str]":
    """Matches a setting. Keys are case-insensitive, and one line may have several settings."""
    return re.compile(rf'(?i)^[^#]*?(?<!\S){key}\s*=[ \t]*"?([^\s"#]*)')


class Conf:
    """slurm.conf with the files that it includes."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.folder = os.path.dirname(path)
        self.before: dict[str, str] = {}
        self.files: dict[str, list[str]] = {}
        self.order: list[tuple[str, int]] = []
        self.read(self.path)

    def read(self, path: str) -> None:
        if path in self.files:
            return
        with open(path, **TEXT) as file:
            self.files[path] = file.readlines()
        self.before[path] = "".join(self.files[path])
        for index, line in enumerate(self.files[path]):
            self.order.append((path, index))
            include = re.match(r"(?i)\s*include\s+([^\s#]+)", line)
            if include:
                name = include.group(1).replace("%c", self.get("ClusterName").lower())
                name = os.path.join(self.folder, name)
                for included in sorted(glob.glob(name)) if "*" in name else [name]:
                    self.read(os.path.realpath(included))

    def places(self, key: str) -> "list[tuple[str, int, re.Match[str]]]":
        search = pattern(key).search
        found = ((path, index, search(self.files[path][index])) for path, index in self.order)
        return [(path, index, match) for path, index, match in found if match]

    def values(self, key: str) -> "list[str]":
        return [match.group(1) for _, _, match in self.places(key)]

    def get(self, key: str) -> str:
        """The key's last value, which is the one that Slurm uses."""
        return (self.values(key) or [""])[-1]

    def set(self, key: str, value: str) -> None:
        places = self.places(key)
        if places:
            path, index, match = places[-1]
            line = match.string
            self.files[path][index] = line[: match.start(1)] + value + line[match.end(1) :]
            return
        lines = self.files[self.path]
        if lines and not lines[-1].endswith("\n"):
            lines[-1] += "\n"
        self.order.append((self.path, len(lines)))
        lines.append(f"{key}={value}\n")

    def changed(self) -> "dict[str, str]":
        after = {path: "".join(lines) for path, lines in self.files.items()}
        return {path: text for path, text in after.items() if text != self.before[path]}


def add(module: AnsibleModule, conf: Conf, hook: str) -> None:
    key, program = PROGRAMS[hook], f"{HOOKS}/{hook}"
    is_new = program not in conf.values(key)
    if is_new and conf.get(key):
        refuse_to_replace(module, key, conf.get(key), hook)
    if is_new:
        conf.set(key, program)
    if hook == "slurm-prolog":
        parameters = conf.get("SchedulerParameters")
        if NO_HOLD not in parameters.lower().split(","):
            conf.set("SchedulerParameters", f"{parameters},{NO_HOLD}".lstrip(","))
    if hook == "slurm-health-check":
        if conf.get("HealthCheckInterval") in ("", "0"):
            conf.set("HealthCheckInterval", "300")
        if is_new and not conf.get("HealthCheckNodeState"):
            conf.set("HealthCheckNodeState", "ANY,CYCLE")


def nodes(module: AnsibleModule) -> "list[list[str]]":
    command = [module.get_bin_path("sinfo", required=True), "-ahN", "--format=%N %n"]
    environment = {"SLURM_CONF": module.params["conf"]}
    listed = module.run_command(command, check_rc=True, environ_update=environment)[1]
    return [line.split() for line in listed.splitlines()]


def main() -> None:
    arguments = dict(ARGUMENTS, conf={"type": "path", "required": True})
    module = AnsibleModule(arguments, supports_check_mode=True)
    # A configless node has no slurm.conf to edit, because it fetches it from the controller.
    if not os.path.exists(module.params["conf"]):
        module.exit_json(changed=False, found=False)
    try:
        conf = Conf(module.params["conf"])
    except OSError as error:
        module.fail_json(msg=str(error))
    for hook in module.params["hooks"]:
        add(module, conf, hook)

    changed = conf.changed()
    if changed:
        require_reached(module, lambda: nodes(module))
    for path, text in {} if module.check_mode else changed.items():
        # Replace the whole file atomically, so that hosts which share it all write the same text.
        with tempfile.NamedTemporaryFile("w", dir=module.tmpdir, delete=False, **TEXT) as new:
            new.write(text)
        module.atomic_move(new.name, path)
    diff = [
        {"before_header": path, "after_header": path, "before": conf.before[path], "after": text}
        for path, text in changed.items()
    ]
    module.exit_json(changed=bool(changed), found=True, diff=diff if module._diff else [])


if __name__ == "__main__":
    main()
