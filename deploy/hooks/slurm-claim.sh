# A Slurm node's claim to a place under the cap (see cap.sh): a word in front of the node's comment,
# for a few seconds. A drain cannot serve as the claim, since cloud tools terminate a drained node.
# shellcheck shell=sh
# shellcheck disable=SC2034,SC2154 # variables are shared with cap.sh and slurm-drain.sh

claim='rdma-health-claim-'
# A claim that is this many seconds old was left by a hook that was killed.
claim_lifetime=300
claims_work=no

# Nodes have a comment since Slurm 20.11.
learn_if_claims_work() {
    version=$(slurm sinfo --version) || return 1
    case ${version##* } in 20.11.* | 2[1-9].* | [3-9][0-9].*) claims_work=yes ;; esac
}

list_claims() {
    rows=$(slurm sinfo --all --noheader --Node --Format='NodeList:0 ,Comment:0') || return 1
    listing=$(printf '%s\n' "$rows" | awk -v claim="$claim" -v now="$(date +%s)" -v most="$claim_lifetime" '
        index($2, claim) == 1 {
            age = now - substr($2, length(claim) + 1)
            if (age <= most && -age <= most) print $1, "claiming"
        }')
}

# Sets $whole_comment to the node's comment, and $comment to that comment without any claim.
read_comment() {
    whole_comment=$(slurm sinfo --all --noheader --nodes="$node" --Format=Comment:0) || return 1
    [ "$whole_comment" != '(null)' ] || whole_comment=''
    case $whole_comment in
    "$claim"*' '*) comment=${whole_comment#* } ;;
    "$claim"*) comment='' ;;
    *) comment=$whole_comment ;;
    esac
}

set_comment() {
    slurm scontrol update NodeName="$node" Comment="$1"
}

# Makes a claim, and waits up to five seconds for nodes whose names sort later to withdraw theirs.
wins_claim() {
    read_comment && set_comment "$claim$(date +%s)${comment:+ $comment}" || return 1
    for _ in 1 2 3 4 5; do
        count_drains && ! claim_is_lost || return 1
        has_room && return
        sleep 1
    done
    return 1
}

withdraw_claim() {
    for _ in 1 2; do
        read_comment && { [ "$comment" = "$whole_comment" ] || set_comment "$comment"; } && return
    done
    warn "the comment of $node may still begin with $claim, which counts for $claim_lifetime seconds"
}
