# For hooks whose scheduler keeps no reason for us: a file holds the verdict that closed the node.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

# review LAUNCHER STATE_FILE
# Asks the daemon, and sets $blocked_for to the verdict for which the node is closed, if it is.
# In ENFORCE_PARTITIONS, the launcher's name stands for all its queues.
review() {
    noted=''
    [ ! -f "$2" ] || noted=$(head -c 300 -- "$2" | tr -d '\n' | tr -c "$safe_characters" '[?*]')
    blocked_for=$noted codes=${noted%%:*}
    [ -z "$noted" ] || enforced "$1" || blocked_for=''
    ask "$TIMEOUT" "launcher=$1" ${blocked_for:+"drained_for=$blocked_for"}
    if node_is_broken && enforced "$1"; then
        blocked_for=$verdict
        [ "$verdict" = "$noted" ] || warn "keeping $1 jobs off $(uname -n): $verdict"
    elif proves_mended "$blocked_for"; then
        blocked_for=''
    elif [ -n "$blocked_for" ]; then
        warn "$(uname -n) stays blocked, as ${blocked_for%%:*} is not proved mended: $status $verdict"
    elif node_is_broken; then
        warn "$(uname -n) is broken ($exemption): $verdict"
    elif [ "$status" = unknown ]; then
        warn "leaving $(uname -n) as it is: $status $verdict"
    fi
    [ "$blocked_for" = "$noted" ] || note "$1" "$2"
}

note() {
    if [ -z "$blocked_for" ]; then
        log "letting $1 jobs onto $(uname -n) again"
        rm -f -- "$2"
    else
        printf '%s\n' "$blocked_for" >"$2.$$" && mv -fT -- "$2.$$" "$2"
    fi || warn "cannot change $2, which keeps a failed node closed while the daemon is unsure"
}
