# Reads hooks.conf. The file is parsed, not sourced: a slip in it must not become a failed prolog on
# every node. `rdma-health check-config` has the same rules in daemon/src/config/hooks.rs, and
# tests/monitoring/test_hook_settings.py holds the two to the same messages.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

# Only for pointing out a misspelling. A test holds this list equal to the daemon's.
finding_codes='
acs_redirect address_space_low class_mismatch container_memlock_low
device_exhausted device_gone device_in_container device_nearly_full
device_node_closed device_node_missing device_node_restricted firmware_refused gid_index_moved
gid_index_wrong gpu_peer_memory_missing job_holds_many_objects job_near_limit libibverbs_missing
link_errors link_flapping link_layers_mixed memlock_limited memlock_low memlock_low_for_some_users
mtu_differs netns_exclusive no_active_port no_devices no_subnet_manager no_user_contexts
nofile_low non_rail_selected pcie_link_degraded pkey_unusable port_lost port_rate_low
prediction_contradicted provider_missing rail_down rail_slow restart_lowers_limit restart_pending
roce_gid_missing selected_device_missing session_denied setting_has_no_effect setting_misread
slurm_propagates_limited_memlock slurm_propagates_low_memlock slurm_propagates_low_nofile
source_unreadable submit_shell_memlock_low too_few_active_ports translation_table_small
trial_crashed trial_failed trial_stuck uverbs_missing
'
max_settings_bytes=1048576
max_settings_lines=1000
max_problems=10

# load_settings [FILE]
# Sets every setting, and $settings_problems to a line for each thing that is wrong.
load_settings() {
    ENFORCE_CODES='' ENFORCE_PARTITIONS=all MAX_DRAINED=10 REPAIR_SUBMITTER_MEMLOCK=no
    TIMEOUT=2 CONFIRM_TIMEOUT=15 SEARCH_PATH=/usr/local/bin SOCKET=/run/rdma-health/http.sock
    settings_file=${1:-/etc/rdma-health/hooks.conf}
    settings_problems='' problem_count=0 settings_usable=yes settings_given='' place=''
    # Only the default file may be absent.
    if [ -n "${1-}" ] || [ -e "$settings_file" ] || [ -L "$settings_file" ]; then
        read_settings
    fi
    [ "$settings_usable" = yes ] || ENFORCE_CODES=''
    export PATH="${SEARCH_PATH:+$SEARCH_PATH:}/usr/bin:/bin"
}

log_settings_problems() (
    IFS=$newline
    for problem in $settings_problems; do
        warn "$settings_file: $problem"
    done
)

read_settings() {
    if [ ! -r "$settings_file" ] || [ -d "$settings_file" ]; then
        refuse 'is missing, or cannot be read'
        return
    elif [ "$(stat -L -c %s -- "$settings_file")" -gt "$max_settings_bytes" ]; then
        refuse 'is larger than 1 MiB'
        return
    fi
    # Without its zero bytes, UTF-16 is ASCII. A byte order mark goes with the blanks in front.
    numbered=$(sed 's/\x00//g; s/\r*$//; s/\r/\n/g' <"$settings_file" |
        sed 's/#.*//; s/^[^[:graph:]]*//; s/[[:space:]]*$//' | grep -an .)
    blanks=$IFS IFS=$newline
    # shellcheck disable=SC2086 # one argument for each line
    set -- $numbered
    IFS=$blanks
    if [ $# -gt "$max_settings_lines" ]; then
        refuse "has more than $max_settings_lines lines that are not comments"
        return
    fi
    for line; do
        line_number=${line%%:*} setting=${line#*:}
        place="line $line_number: "
        take_setting
    done
}

# point_out CAUSE: notes a problem that leaves the other settings in force.
point_out() {
    problem_count=$((problem_count + 1))
    [ "$problem_count" -le "$max_problems" ] || return 0
    settings_problems=$settings_problems$place$1$newline
}

# refuse CAUSE: notes a line that cannot be used. It may have been meant to narrow enforcement.
refuse() {
    # The first refusal is told even after too many other problems.
    [ "$settings_usable" = no ] || [ "$problem_count" -lt "$max_problems" ] ||
        problem_count=$((max_problems - 1))
    point_out "$1; enforcement is off"
    settings_usable=no
}

# describe TEXT CAUSE
# Sets $described. A character that a word processor put in TEXT is the likelier cause, so it wins.
describe() {
    cause=$2
    case $1 in
    *[![:print:][:blank:]]*)
        find_typography "$1" || cause='has a character that is not plain ASCII'
        ;;
    esac
    described="\`$(printf %.80s "$1" | tr -c '[:print:]' '[?*]')\` $cause"
}

# find_typography TEXT: sets $cause, and succeeds, if TEXT has one of these in UTF-8.
find_typography() {
    case $1 in
    *[![:print:]]*) ;;
    *) return 1 ;;
    esac
    case $1 in
    *"$(printf '\342\200')"["$(printf '\230\231\234\235\236')"]*) cause='has a curly quote' ;;
    *"$(printf '\302\240')"*) cause='has a non-breaking space' ;;
    *) return 1 ;;
    esac
}

refuse_setting() {
    [ "$settings_usable" = yes ] || [ "$problem_count" -lt "$max_problems" ] || return 0
    describe "$setting" "$1"
    refuse "$described"
}

# doubt TEXT CAUSE
doubt() {
    [ "$problem_count" -lt "$max_problems" ] || return 0
    describe "$1" "$2"
    point_out "$described"
}

# Takes $setting, a line without its comment and the blanks around it.
take_setting() {
    case $setting in
    *=*) name=${setting%%=*} value=${setting#*=} ;;
    *)
        refuse_setting 'is not NAME=value'
        return
        ;;
    esac
    case $name in *[a-z]*) name=$(printf %s "$name" | tr '[:lower:]' '[:upper:]') ;; esac
    name=${name#EXPORT[[:blank:]]}
    name=${name#"${name%%[![:blank:]]*}"}
    name=${name%"${name##*[![:blank:]]}"}
    value=${value#"${value%%[![:blank:]]*}"}
    case $value in
    \"*\" | \'*\')
        value=${value#?}
        value=${value%?}
        ;;
    esac
    case $value in
    *[\"\']*) refuse_setting 'has a quote that is not one of a pair around the value' ;;
    *[\$\`\\]*) refuse_setting 'has a $, a backquote or a backslash, and nothing is expanded' ;;
    *) take_value && note_repetition ;;
    esac
}

# Fails if it refuses the line.
take_value() {
    case $name in
    ENFORCE_CODES) take_codes ;;
    ENFORCE_PARTITIONS) take_partitions ;;
    SEARCH_PATH) take_search_path ;;
    MAX_DRAINED)
        lower_value
        needs 'a whole number, or unlimited' is_cap && MAX_DRAINED=$value
        ;;
    TIMEOUT) needs 'whole seconds, from 1 up' is_seconds && TIMEOUT=$value ;;
    CONFIRM_TIMEOUT) needs 'whole seconds, from 1 up' is_seconds && CONFIRM_TIMEOUT=$value ;;
    REPAIR_SUBMITTER_MEMLOCK)
        lower_value
        needs 'yes or no' is_yes_or_no && REPAIR_SUBMITTER_MEMLOCK=$value
        ;;
    SLURM_CONF) [ -z "$value" ] || { take_path && export SLURM_CONF="$value"; } ;;
    SOCKET) take_path && SOCKET=$value ;;
    *)
        refuse_setting 'names no setting'
        return 1
        ;;
    esac
}

# needs WHAT TEST: refuses the line, and fails, unless $value passes the test.
needs() {
    "$2" "$value" && return
    refuse_setting "needs $1"
    return 1
}

# Digits only, and few enough for the shell's arithmetic.
is_number() {
    case $1 in '' | *[!0-9]*) return 1 ;; esac
    [ ${#1} -le 18 ]
}

is_cap() {
    is_number "$1" || [ "$1" = unlimited ]
}

# To curl, a timeout of 0 means none.
is_seconds() {
    is_number "$1" && [ "${1#0}" = "$1" ]
}

is_yes_or_no() {
    [ "$1" = yes ] || [ "$1" = no ]
}

is_absolute() {
    [ "${1#/}" != "$1" ]
}

lower_value() {
    case $value in *[A-Z]*) value=$(printf %s "$value" | tr '[:upper:]' '[:lower:]') ;; esac
}

# for_each_word FUNCTION: calls it with each word of $value. Commas or blanks separate them.
for_each_word() {
    check=$1 blanks=$IFS IFS=$IFS,
    # shellcheck disable=SC2086 # one argument for each word
    set -- $value
    IFS=$blanks
    for word; do
        [ -z "$word" ] || "$check" "$word"
    done
    return 0
}

take_codes() {
    lower_value
    ENFORCE_CODES=$value
    case $value in
    none | no | off | false) ENFORCE_CODES='' ;;
    *) for_each_word check_code ;;
    esac
}

check_code() {
    [ "$1" = all ] || is_finding_code "$1" && return
    meant=$(printf %s "$1" | tr - _)
    if is_finding_code "$meant"; then
        doubt "$1" "enforces nothing; write $meant"
    else
        doubt "$1" 'enforces nothing; write all, or codes from findings.md'
    fi
}

is_finding_code() {
    case $finding_codes in *[[:space:]]"$1"[[:space:]]*) return 0 ;; esac
    return 1
}

take_partitions() {
    ENFORCE_PARTITIONS=$value partitions_line=$line_number
    case $value in
    *[![:blank:],]*) for_each_word check_partition ;;
    *) doubt "$setting" 'enforces nowhere; write all, or names' ;;
    esac
}

# The schedulers tell names apart by case, so ALL can be one partition among others.
check_partition() {
    case $1 in
    all) ;;
    [Aa][Ll][Ll] | [Yy][Ee][Ss] | [Tt][Rr][Uu][Ee] | *[!A-Za-z0-9_.:/@+-]*)
        doubt "$1" 'is taken as the exact name of one partition or queue; for every one, write all'
        ;;
    esac
}

take_search_path() {
    SEARCH_PATH=$value
    case :$value in
    *:[!/]* | ?*:) doubt "$value" 'needs absolute paths, with colons between them' ;;
    *) check_typography ;;
    esac
}

take_path() {
    needs 'an absolute path' is_absolute && check_typography
}

# A path may have letters of any language, but hardly these.
check_typography() {
    ! find_typography "$value" || doubt "$value" "$cause"
}

# The last line wins, as in sh. $settings_given has "NAME LINE VALUE" for each, the latest first.
note_repetition() {
    case $settings_given in
    *"$newline$name "*)
        earlier=${settings_given#*"$newline$name "}
        earlier=${earlier%%"$newline"*}
        [ "${earlier#* }" = "$value" ] || point_out "$name replaces the value from line ${earlier%% *}"
        ;;
    esac
    settings_given="$newline$name $line_number $value$settings_given"
}
