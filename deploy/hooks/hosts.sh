# Asks a scheduler other than Slurm which hosts our hooks have blocked, for cap.sh. `rdma-health
# check-config` looks for the commands used here: see `count_commands` in daemon/src/node/launchers.
# shellcheck shell=sh
# shellcheck disable=SC2016,SC2034,SC2154 # awk has the $1; variables are shared with cap.sh

# list_hosts SCHEDULER
# Asks the scheduler, and calls count_hosts. On failure, $list_problem says why, and $can_list is
# "no" if the scheduler can never be asked from this host, as opposed to being busy now.
list_hosts() {
    can_list=yes own_name=${host:-$(uname -n)} list_problem='awk failed'
    case $1 in
    sge | htcondor | pbs | torque | lsf | flux) "list_$1" && count_hosts "$own_name" ;;
    *)
        can_list=no list_problem='this hook knows no way to ask that scheduler'
        return 1
        ;;
    esac
}

# query COMMAND ARGUMENT...: sets $reply.
query() {
    if ! command -v "$1" >/dev/null; then
        can_list=no list_problem="$1 is not in SEARCH_PATH"
        return 1
    fi
    # Standard error is appended only after a failure, so that no warning is read as a host's name.
    reply=$({
        complaint=$(timeout "$CONFIRM_TIMEOUT" "$@" 2>&1 >&3 </dev/null) && exit
        printf '\n%s' "${complaint:-no answer}"
        exit 1
    } 3>&1) && return
    list_problem="${1##*/}: $(printf %.200s "${reply##*"$newline"}" | tr -c "$safe_characters" '[?*]')"
    return 1
}

list_by() {
    listing=$(printf '%s\n' "$reply" | awk "$@")
}

# Grid Engine's own installer puts the commands in a folder for each architecture.
list_sge() {
    own=$(set +f && for it in "${SGE_ROOT:-/none}"/bin/*/qhost; do
        [ -x "$it" ] && "$it" -help >/dev/null 2>&1 && printf %s "$it" && break
    done)
    query "$(command -v qhost || printf %s "${own:-qhost}")" -xml -F rdma_blocked || {
        case $reply in *'neither submit nor admin host'*) can_list=no ;; esac
        return 1
    }
    list_by -F "['\"<>]" '
        $2 == "host name=" && $3 != "global" { name = $3; print name, "open" }
        $2 == "resourcevalue name=" && $3 == "rdma_blocked" && name != "" {
            if ($7 + 0) print name, ($7 + 0 > 0 ? "blocked" : "claiming")
        }'
}

# HTCondor has a ClassAd for each slot, so a host can be listed more than once.
list_htcondor() {
    query condor_config_val FULL_HOSTNAME || return
    own_name=$reply
    query condor_status -startd -constraint 'RdmaBlocked =?= true || RdmaClaim =?= true' \
        -af Machine RdmaBlocked || return
    list_by '{ print $1, ($2 == "true" ? "blocked" : "claiming") }'
}

# A host that is down does not count: the server keeps its last resources, and it cannot unblock.
list_pbs() {
    query "$(command -v pbsnodes || command -v /opt/pbs/bin/pbsnodes || echo pbsnodes)" -a || return
    list_by '
        /^[^ \t]/ { name = $1; is_down = 0; print name, "open" }
        $1 == "state" && $3 ~ /down|unknown/ { is_down = 1 }
        $1 == "resources_available.rdma_blocked" && $3 == "True" && !is_down { print name, "blocked" }'
}

list_torque() {
    query pbsnodes -a || return
    list_by '
        /^[^ \t]/ { name = $1; print name, "open" }
        $1 == "status" && /message=ERROR rdma-health: / { print name, "blocked" }'
}

list_lsf() {
    query lsload -w -I rdma_blocked || return
    list_by 'NF && $1 != "HOST_NAME" { print $1, ($3 ~ /^\*?1(\.0*)?$/ ? "blocked" : "open") }'
}

# Flux writes the drain reason itself, so every drain after a failed prolog or housekeeping counts:
# see job-manager/plugins/perilog.c and flux-housekeeping@.service. A node that runs this hook is
# not drained, so only the number of drained nodes matters, and the listing has made-up names.
list_flux() {
    query flux getattr size || return
    size=$reply
    query flux resource drain --no-header --format='{nnodes} {reason}' || return
    list_by -v size="$size" '
        $2 == "prolog" || $2 ~ /^housekeeping/ { drained += $1 }
        END { for (i = 1; i < size + 0; i++) print "#" i, (i <= drained ? "blocked" : "open") }'
}
