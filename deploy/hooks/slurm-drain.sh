# Draining and resuming this Slurm node. A drain is ours if its reason begins with the mark.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

mark='rdma-health:'
node=${SLURMD_NODENAME:-$(uname -n | cut -d. -f1)}

# A busy controller can take MessageTimeout to answer, and a health check has a minute in all.
slurm() {
    timeout 10 "$@" </dev/null
}

# Sets $node_state, $node_reason ("none" without one) and $node_partitions.
read_node() {
    rows=$(slurm sinfo --all --noheader --Node --nodes="$node" --format='%R|%T|%E')
    if [ -z "$rows" ]; then
        warn "sinfo says nothing of $node"
        return 1
    fi
    node_partitions=$(printf '%s\n' "$rows" | cut -d'|' -f1)
    row=${rows%%"$newline"*}
    row=${row#*|}
    node_state=${row%%|*} node_reason=${row#*|}
}

# A node that is also down reads "drained" too: slurm_protocol_defs.c, node_state_string.
is_drained() {
    case $node_state in drain*) return 0 ;; esac
    return 1
}

has_our_reason() {
    [ "${node_reason#"$mark "}" != "$node_reason" ]
}

is_ours() {
    has_our_reason && is_drained
}

# Whether this many more drains of ours would stay within the cap.
has_room_for() {
    rows=$(slurm sinfo --all --noheader --Node --states=drain --format='%N %E') || return 1
    # A node is listed once for each of its partitions.
    drained=$(printf '%s\n' "$rows" | sort -u | grep -c "^[^ ]* $mark ")
    [ $((drained + $1)) -le "$MAX_DRAINED" ]
}

may_drain() {
    if has_our_reason; then
        warn "not draining $node, which is already $node_state: $verdict"
        return 1
    elif [ "$node_reason" != none ]; then
        warn "not draining $node, which has another's reason: $verdict"
        return 1
    elif ! has_room_for 1; then
        warn "not draining $node, as that could exceed MAX_DRAINED=$MAX_DRAINED: $verdict"
        return 1
    fi
}

set_drain() {
    slurm scontrol update NodeName="$node" State=DRAIN Reason="$mark $verdict" && return
    warn "scontrol failed to drain $node for: $verdict"
    return 1
}

# RESUME would also bring up a node that is down, and cancel a reboot.
undrain() {
    slurm scontrol update NodeName="$node" State=UNDRAIN && return
    warn "$node stays drained, as scontrol failed to undrain it"
    return 1
}

# drain PARTITIONS, after read_node. Succeeds if the node ends up drained by this call.
drain() {
    may_drain || return 1
    # The last verdict may be from before a repair.
    ask "$CONFIRM_TIMEOUT" launcher=slurm fresh=1
    if ! { node_is_broken && enforced "$1"; }; then
        log "not draining $node, as a new check says: $status $verdict"
        return 1
    fi
    read_node && may_drain && set_drain || return 1
    # Nodes that fail together all find room. Each counts again, and steps back if there is none.
    if ! has_room_for 0; then
        read_node && is_ours && undrain &&
            warn "took back the drain of $node, as it could exceed MAX_DRAINED=$MAX_DRAINED: $verdict"
        return 1
    fi
    warn "drained $node: $verdict"
    return 0
}
