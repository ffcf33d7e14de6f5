# What all hooks share: their settings, the log, and asking the daemon.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with settings.sh and the hooks

# Some hooks inherit a job's environment, whose libraries may not suit the system's curl.
unset LD_LIBRARY_PATH LD_PRELOAD
export LC_ALL=C
set -f

newline='
'
safe_characters="A-Za-z0-9 '%()*+,./:;=@_-"

# Each hook sets $hook to its own path.
# shellcheck source=SCRIPTDIR/settings.sh
. "${hook%/*}/settings.sh"

log() {
    logger -s -t rdma-health-hook -p user.notice -- "${0##*/}: $1"
}

warn() {
    logger -s -t rdma-health-hook -p user.warning -- "${0##*/}: $1"
}

# selects LIST WORDS: whether LIST is "all" or has one of WORDS. Commas or blanks separate both.
selects() (
    IFS=$IFS,
    for listed in $1; do
        [ "$listed" = all ] && return 0
        for word in $2; do
            [ "$listed" = "$word" ] && return 0
        done
    done
    return 1
)

# ask SECONDS NAME=VALUE...
# Asks the daemon for a verdict, and sets $http, $status, $codes and $verdict. $verdict is the
# answer without its status, made safe for a drain reason. Any other answer has the status
# `unknown`.
ask() {
    seconds=$1
    shift
    for parameter; do
        set -- "$@" --data-urlencode "$parameter"
        shift
    done
    # -q comes first, or curl reads the user's .curlrc.
    response=$(curl -q --silent --noproxy '*' --max-time "$seconds" --max-filesize 65536 \
        --unix-socket "$SOCKET" --write-out '\n%{http_code}' --get "$@" \
        http://localhost/v1/check 2>/dev/null </dev/null) || response=000
    http=${response##*"$newline"}
    answer=$(printf %.300s "${response%%"$newline"*}" |
        tr '"`' "''" | tr -c "$safe_characters" '[?*]')
    status=${answer%%[ :]*}
    case $http:$status in
    200:ok | 200:warn | 200:fail | 200:unknown | 503:fail)
        verdict=${answer#"$status"}
        verdict=${verdict#[ :]}
        codes=${answer%%:*}
        codes=${codes#"$status"}
        codes=${codes# }
        ;;
    *) status=unknown codes='' verdict="no verdict from $SOCKET (HTTP status $http)" ;;
    esac
}

# tell_drain LAUNCHER REASON
# Tells the daemon for which codes the node is out of service, or with an empty REASON that it is in
# service. The daemon keeps that for its history, and has the node retested if it has lost a blame.
tell_drain() {
    told=$(printf %s "${2%%:*}" | tr -cd 'a-z0-9_,' | sed 's/[^,][^,]*/"&"/g')
    curl -q --silent --noproxy '*' --max-time "$TIMEOUT" --unix-socket "$SOCKET" \
        --data "{\"drain\":{\"launcher\":\"$1\",\"codes\":[$told]}}" \
        http://localhost/v1/notice >/dev/null 2>&1 </dev/null || true
}

node_is_broken() {
    [ "$http:$status" = 503:fail ]
}

# proves_mended REASON: whether the last answer, asked with drained_for=REASON, lets the node back.
proves_mended() {
    case $http:$status in
    200:ok) return 0 ;;
    # An older daemon ignores drained_for, and reports a failed trial as a warning until the trial
    # fails again. So a warning with that code, or with a code of the reason, proves nothing.
    200:warn) ! selects "${1%%:*},trial_failed" "$codes" ;;
    *) return 1 ;;
    esac
}

# Whether ENFORCE_CODES has a code of the last verdict. If not, $exemption says so. It points to
# check-config, because a misspelt code looks like any other to the hooks.
codes_are_enforced() {
    selects "$ENFORCE_CODES" "$codes" && return
    exemption='not enforced by ENFORCE_CODES'
    [ -z "$ENFORCE_CODES" ] ||
        exemption="$exemption on line $codes_line; to find a misspelt code, $see_check_config"
    return 1
}

# enforced PARTITIONS: whether the site wants the last verdict acted on in one of these partitions.
# If not, $exemption says which setting leaves the verdict out.
enforced() {
    codes_are_enforced || return 1
    selects "$ENFORCE_PARTITIONS" "$1" && return
    exemption="not enforced by ENFORCE_PARTITIONS on line $partitions_line, which lacks the exact"
    exemption="$exemption name $(printf %s "$1" | tr '\n' /)"
    return 1
}
