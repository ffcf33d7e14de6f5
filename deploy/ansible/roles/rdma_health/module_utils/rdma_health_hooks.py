"""Code that the Slurm and Grid Engine modules share."""

from collections.abc import Callable

from ansible.module_utils.basic import AnsibleModule

HOOKS = "/usr/libexec/rdma-health"
ARGUMENTS = {
    "hooks": {"type": "list", "elements": "str", "required": True},
    "reached": {"type": "list", "elements": "str"},
}


def refuse_to_replace(module: AnsibleModule, setting: str, program: str, hook: str) -> None:
    module.fail_json(
        msg=f"{setting} is {program} already. Call {HOOKS}/{hook} from it, "
        f"and leave {hook} out of rdma_health_hooks."
    )


def require_reached(module: AnsibleModule, list_nodes: "Callable[[], list[list[str]]]") -> None:
    """Fails unless this run has reached all of the scheduler's nodes.

    A scheduler takes a node out of service when its prolog is missing there.

    `list_nodes` gives the names of each node.
    """
    if module.params["reached"] is None:
        return
    reached = {name.partition(".")[0] for name in module.params["reached"]}
    missing = sorted(
        {names[0] for names in list_nodes() if not reached & {it.partition(".")[0] for it in names}}
    )
    if missing:
        module.fail_json(
            msg=f"This run has not reached {len(missing)} of the scheduler's nodes, such as "
            f"{', '.join(missing[:10])}. Jobs would fail there if the hooks are not installed. "
            "Include them, or set rdma_health_hooks_despite_missing_nodes."
        )
