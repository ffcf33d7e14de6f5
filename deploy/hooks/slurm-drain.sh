# Drains and resumes this Slurm node. A drain is ours if its reason begins with $mark.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

# shellcheck source=SCRIPTDIR/cap.sh
. "${hook%/*}/cap.sh"
# shellcheck source=SCRIPTDIR/slurm-claim.sh
. "${hook%/*}/slurm-claim.sh"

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
        if command -v sinfo >/dev/null; then
            warn "sinfo says nothing of $node"
        else
            warn "sinfo is not in SEARCH_PATH, so $node is neither drained nor resumed"
        fi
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

# Lists the claims and our drains, and calls count_hosts. The claims are read first: a claim ends
# only after its drain begins, so no node is missed.
count_drains() {
    listing=''
    [ "$claims_work" = no ] || list_claims || return 1
    rows=$(slurm sinfo --all --noheader --Node --states=drain --format='%N %E') || return 1
    listing=$listing$newline$(printf '%s\n' "$rows" | sed -n "s/^\([^ ]*\) $mark .*/\1 blocked/p")
    count_hosts "$node"
}

# Whether this node's drain exceeds the cap and must be taken back. The nodes whose names sort last
# take theirs back at once. Any other node does so if there are still too many after two seconds, as
# happens when those nodes are down or run their health check later.
exceeds_cap() {
    has_cap && count_drains && [ "$room" -le 0 ] || return 1
    place_is_lost && return
    sleep 2
    count_drains && [ "$room" -le 0 ]
}

has_no_reason() {
    if has_our_reason; then
        warn "not draining $node, which is already $node_state: $verdict"
        return 1
    elif [ "$node_reason" != none ]; then
        warn "not draining $node, which has another's reason: $verdict"
        return 1
    fi
}

refuse_for_cap() {
    warn "not draining $node, as that could exceed MAX_DRAINED=$MAX_DRAINED: $verdict"
    return 1
}

set_drain() {
    slurm scontrol update NodeName="$node" State=DRAIN Reason="$mark $verdict" &&
        tell_drain slurm "$verdict" && return
    warn "scontrol failed to drain $node for: $verdict"
    return 1
}

# RESUME would also bring up a node that is down, and cancel a reboot.
undrain() {
    slurm scontrol update NodeName="$node" State=UNDRAIN && tell_drain slurm '' && return
    warn "$node stays drained, as scontrol failed to undrain it"
    return 1
}

# drain PARTITIONS, after read_node. Succeeds if the node ends up drained by this call.
drain() {
    has_no_reason || return 1
    ! has_cap || { count_drains && has_room; } || refuse_for_cap || return 1
    # The last verdict may be from before a repair.
    ask "$CONFIRM_TIMEOUT" launcher=slurm fresh=1
    if ! { node_is_broken && enforced "$1"; }; then
        log "not draining $node, as a new check says: $status $verdict"
        return 1
    fi
    if has_cap; then drain_within_cap; else drain_if_free; fi || return 1
    warn "drained $node: $verdict"
    return 0
}

# An admin may have given the node a reason meanwhile.
drain_if_free() {
    read_node && has_no_reason && set_drain
}

drain_within_cap() {
    { learn_if_claims_work && count_drains && has_room; } || refuse_for_cap || return 1
    if [ "$claims_work" = yes ]; then
        { wins_claim || refuse_for_cap; } && drain_if_free
        outcome=$?
        withdraw_claim
        return "$outcome"
    fi
    # Without claims, nodes that fail together all find room. So each node counts again after it has
    # drained, and undrains if the cap is exceeded.
    drain_if_free || return 1
    exceeds_cap || return 0
    read_node && is_ours && undrain &&
        warn "took back the drain of $node, as it exceeded MAX_DRAINED=$MAX_DRAINED: $verdict"
    return 1
}
