# Reads hooks.conf. The file is parsed and not sourced, so that a typo in it cannot become a failed
# prolog on every node. This script only takes or refuses each line. `rdma-health check-config`
# (daemon/src/config/hooks.rs) refuses the same lines, and explains what is wrong with them.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with common.sh and the hooks

max_settings_bytes=1048576
max_settings_lines=1000
see_check_config='run rdma-health check-config'

# load_settings [FILE]
# Sets every setting. If there is something to log, $settings_problem says what.
load_settings() {
    ENFORCE_CODES='' ENFORCE_PARTITIONS=all MAX_DRAINED=10 REPAIR_SUBMITTER_MEMLOCK=no
    TIMEOUT=2 CONFIRM_TIMEOUT=15 SEARCH_PATH=/usr/local/bin SOCKET=/run/rdma-health/http.sock
    settings_file=${1:-/etc/rdma-health/hooks.conf}
    settings_problem='' settings_usable=yes
    # Only the default file may be absent.
    if [ -n "${1-}" ] || [ -e "$settings_file" ] || [ -L "$settings_file" ]; then
        read_settings
    fi
    if [ "$settings_usable" = no ]; then
        ENFORCE_CODES=''
    elif ! looks_like_codes "$ENFORCE_CODES"; then
        settings_problem="line $codes_line has a word that is not a finding code"
    fi
    export PATH="${SEARCH_PATH:+$SEARCH_PATH:}/usr/bin:/bin"
}

log_settings_problem() {
    [ -z "$settings_problem" ] || warn "$settings_file: $settings_problem; $see_check_config"
}

# refuse PROBLEM
# Turns enforcement off, because what was refused may have been meant to narrow it. Only the first
# problem is logged.
refuse() {
    [ "$settings_usable" = no ] || settings_problem="$1; enforcement is off"
    settings_usable=no
}

read_settings() {
    if [ ! -r "$settings_file" ] || [ -d "$settings_file" ]; then
        refuse 'is missing, or cannot be read'
        return
    elif [ "$(stat -L -c %s -- "$settings_file")" -gt "$max_settings_bytes" ]; then
        refuse 'is larger than 1 MiB'
        return
    fi
    # Dropping zero bytes turns UTF-16 into ASCII. The second sed also strips a byte order mark.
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
        line_number=${line%%:*}
        { split_setting "${line#*:}" && take_setting; } || refuse "line $line_number cannot be used"
    done
}

# split_setting LINE
# Sets $name and $value from a line that has lost its comment and the blanks around it. Fails unless
# the line is NAME=value, with a value in which a shell would expand nothing.
split_setting() {
    case $1 in
    *=*) name=${1%%=*} value=${1#*=} ;;
    *) return 1 ;;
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
    case $value in *[\"\'\$\`\\]*) return 1 ;; esac
}

# Sets $name to $value, or fails if the name is unknown or the value is not valid for it.
take_setting() {
    case $name in
    ENFORCE_CODES)
        lower_value
        case $value in none | no | off | false) value='' ;; esac
        ENFORCE_CODES=$value codes_line=$line_number
        ;;
    ENFORCE_PARTITIONS) ENFORCE_PARTITIONS=$value partitions_line=$line_number ;;
    SEARCH_PATH) SEARCH_PATH=$value ;;
    MAX_DRAINED)
        lower_value
        { is_number "$value" || [ "$value" = unlimited ]; } && MAX_DRAINED=$value
        ;;
    TIMEOUT) is_seconds "$value" && TIMEOUT=$value ;;
    CONFIRM_TIMEOUT) is_seconds "$value" && CONFIRM_TIMEOUT=$value ;;
    REPAIR_SUBMITTER_MEMLOCK)
        lower_value
        { [ "$value" = yes ] || [ "$value" = no ]; } && REPAIR_SUBMITTER_MEMLOCK=$value
        ;;
    SLURM_CONF) [ -z "$value" ] || { is_absolute "$value" && export SLURM_CONF="$value"; } ;;
    SOCKET) is_absolute "$value" && SOCKET=$value ;;
    *) return 1 ;;
    esac
}

lower_value() {
    case $value in *[A-Z]*) value=$(printf %s "$value" | tr '[:upper:]' '[:lower:]') ;; esac
}

# A number has only digits, and few enough of them for the shell's arithmetic.
is_number() {
    case $1 in '' | *[!0-9]*) return 1 ;; esac
    [ ${#1} -le 18 ]
}

# Zero is refused, because curl takes it to mean no timeout.
is_seconds() {
    is_number "$1" && [ "${1#0}" = "$1" ]
}

is_absolute() {
    [ "${1#/}" != "$1" ]
}

# looks_like_codes LIST
# Whether each word of LIST is "all", or has the form of a finding code: words joined by underscores.
# Only check-config knows which codes exist.
looks_like_codes() (
    IFS=$IFS,
    for word in $1; do
        case $word in
        *[!a-z0-9_]*) return 1 ;;
        '' | all | *_*) ;;
        *) return 1 ;;
        esac
    done
)
