# Keeps the number of blocked nodes within MAX_DRAINED, although each node decides for itself.
#
# A node first claims a place under the cap, which keeps no job away. It blocks only when the
# scheduler shows its claim, and shows fewer other claims and blocks than the cap. When nodes race,
# the last one to count sees all the others, so together they cannot exceed the cap.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

has_cap() {
    [ "$MAX_DRAINED" != unlimited ]
}

# count_hosts OWN_NAME
# Reads $listing, whose lines are a host's name and "open", "claiming" or "blocked". Sets $shown_as
# to this host's state, $room to the cap less the other blocked hosts, and the counts of the other
# hosts. The counts named "ahead" are of hosts whose names sort before this host's.
count_hosts() {
    claims_ahead=''
    read -r shown_as room others blocked claims blocked_ahead claims_ahead <<COUNTS
$(printf '%s\n' "$listing" | awk -v own="$1" -v cap="$MAX_DRAINED" '
    function short(name) { sub(/\..*/, "", name); return tolower(name) }
    NF == 2 && (state[$1] != "blocked" && $2 != "open" || state[$1] == "") { state[$1] = $2 }
    END {
        if (!(own in state)) for (name in state) if (short(name) == short(own)) alias = name
        if (alias != "") own = alias
        for (name in state) if (name "" != own "") {
            others++
            all[state[name]]++
            if (name "" < own "") ahead[state[name]]++
        }
        printf "%s %d %d %d %d %d %d\n", (own in state) ? state[own] : "absent",
            (cap + 0 > 1e6 ? 1e6 : cap) - all["blocked"], others, all["blocked"], all["claiming"],
            ahead["blocked"], ahead["claiming"]
    }')
COUNTS
    [ -n "$claims_ahead" ]
}

has_room() {
    [ "$claims" -lt "$room" ]
}

# If there are more claims than free places, the nodes whose names sort last withdraw theirs.
claim_is_lost() {
    [ "$claims_ahead" -ge "$room" ]
}

# If too many nodes are blocked, the nodes whose names sort last open again. So does a node whose
# place was taken while the scheduler did not show it as blocked.
place_is_lost() {
    [ "$room" -le 0 ] || return 1
    [ "$shown_as" != blocked ] || [ "$blocked_ahead" -ge "$MAX_DRAINED" ]
}

# keep_within_cap SCHEDULER CONTEST BLOCKED_BEFORE
# For the hooks that run periodically; it needs hosts.sh. It empties $blocked_for unless the node
# already has a place under the cap, or wins one by CONTEST, which names a function below. The
# caller keeps $turn from one run to the next, and shows the scheduler a claim while $turn is
# "claim".
keep_within_cap() {
    if [ -z "$blocked_for" ] || ! has_cap; then
        turn=''
    elif [ -n "$3" ]; then
        turn=''
        [ "$MAX_DRAINED" -gt 0 ] && ! { list_hosts "$1" && place_is_lost; } && return
        stay_open 'more nodes are blocked than MAX_DRAINED allows'
    elif [ "$MAX_DRAINED" -eq 0 ] || is_resting; then
        stay_open "that would exceed MAX_DRAINED=$MAX_DRAINED"
    elif list_hosts "$1"; then
        "$2"
    elif [ "$can_list" = no ]; then
        warn "MAX_DRAINED has no effect, as $list_problem"
    else
        stay_open "the blocked nodes cannot be counted ($list_problem)"
    fi
}

stay_open() {
    warn "leaving $(uname -n) open, as $1: $blocked_for"
    blocked_for=''
}

# A node that finds no place waits before it counts again, and longer in a larger cluster. If every
# node fails, the scheduler then gets only about ten queries a second.
rest() {
    turn=rest-until-$(($(date +%s) + others / 10))
    stay_open "that would exceed MAX_DRAINED=$MAX_DRAINED"
}

# A wait of over an hour is ignored, since it means that the clock was set back.
is_resting() {
    is_number "${turn#rest-until-}" || return 1
    left=$((${turn#rest-until-} - $(date +%s)))
    [ "$left" -gt 0 ] && [ "$left" -le 3600 ]
}

claim_place() {
    if [ "$turn:$shown_as" = claim:claiming ] && has_room; then
        turn=''
    elif has_room || { [ "$turn" = claim ] && ! claim_is_lost; }; then
        turn=claim
        stay_open 'its claim to a place under MAX_DRAINED is not yet decided'
    else
        rest
    fi
}

take_free_place() {
    [ "$shown_as" = blocked ] && ! place_is_lost || has_room || rest
}

# A lottery, for a scheduler that cannot show claims. If every node has failed, the first draw gives
# away a quarter of the free places, and the odds double with each draw. So nodes that fail together
# block a few at a time, and a node that fails alone is sure to win after some runs.
draw_place() {
    case $turn in draw-[0-9] | draw-1[0-9] | draw-20) draws=${turn#draw-} ;; *) draws=0 ;; esac
    open=$((others - blocked + 1))
    lot=$(od -An -N2 -tu2 /dev/urandom)
    if [ "$room" -le 0 ]; then
        rest
    elif [ "$open" -le "$room" ] || [ $((lot * 4 * open)) -lt $((room * 65536 << draws)) ]; then
        turn=''
    else
        turn=draw-$((draws + 1))
        stay_open 'it has not yet drawn a place under MAX_DRAINED'
    fi
}
