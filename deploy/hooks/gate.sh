# For hooks whose scheduler stores no drain reason. A state file holds the verdict instead.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

# shellcheck source=SCRIPTDIR/cap.sh
. "${hook%/*}/cap.sh"
# shellcheck source=SCRIPTDIR/hosts.sh
. "${hook%/*}/hosts.sh"

# review LAUNCHER STATE_FILE SCHEDULER CONTEST
# Asks the daemon, and sets $blocked_for to the verdict for which the node is blocked, if it is.
# SCHEDULER and CONTEST are passed to keep_within_cap, whose $turn is stored in STATE_FILE.turn. In
# ENFORCE_PARTITIONS, the launcher's name stands for all its queues.
review() {
    noted=$(recall "$2") noted_turn=$(recall "$2.turn")
    blocked_for=$noted codes=${noted%%:*} turn=$noted_turn
    [ -z "$noted" ] || enforced "$1" || blocked_for=''
    ask "$TIMEOUT" "launcher=$1" ${blocked_for:+"drained_for=$blocked_for"}
    if node_is_broken && enforced "$1"; then
        blocked_for=$verdict
    elif proves_mended "$blocked_for"; then
        blocked_for=''
    elif [ -n "$blocked_for" ]; then
        warn "$(uname -n) stays blocked, as ${blocked_for%%:*} is not proved mended: $status $verdict"
    elif node_is_broken; then
        warn "$(uname -n) is broken ($exemption): $verdict"
    elif [ "$status" = unknown ]; then
        warn "leaving $(uname -n) as it is: $status $verdict"
    fi
    # If $turn cannot be stored, a contest that takes several runs would never end, so it is
    # skipped.
    if [ -z "$blocked_for" ] || [ -w "$(dirname -- "$2")" ]; then
        keep_within_cap "$3" "$4" "$noted"
    else
        keep_within_cap "$3" take_free_place "$noted"
    fi
    [ "$turn" = "$noted_turn" ] || store "$turn" "$2.turn"
    [ -z "$blocked_for$noted" ] || tell_drain "$1" "$blocked_for"
    [ "$blocked_for" != "$noted" ] || return 0
    if [ -n "$blocked_for" ]; then
        warn "keeping $1 jobs off $(uname -n): $blocked_for"
    else
        log "letting $1 jobs onto $(uname -n) again"
    fi
    store "$blocked_for" "$2"
}

recall() {
    [ ! -f "$1" ] || head -c 300 -- "$1" | tr -d '\n' | tr -c "$safe_characters" '[?*]'
}

# store TEXT FILE
store() {
    if [ -z "$1" ]; then
        rm -f -- "$2"
    else
        printf '%s\n' "$1" >"$2.$$" && mv -fT -- "$2.$$" "$2"
    fi || warn "cannot change $2, in which the hook remembers the node's state"
}
