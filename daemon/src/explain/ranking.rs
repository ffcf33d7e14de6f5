//! Ranks the causes that a message leaves open, by what the rest of the log shows. Pure.

use serde::Serialize;

use super::advice::{self, Fabric};
use super::entry::Match;
use super::messages::{Cause, Level, Role, Step};
use super::nccl_info::NcclInfo;

/// An admin can try this many before a list stops being a help.
const MOST_SUSPECTS: usize = 3;

#[derive(Debug, PartialEq, Serialize)]
pub struct Suspect {
    pub cause: Cause,
    /// The one command that tells this cause from the others.
    pub check: &'static str,
}

/// Reorders each entry's suspects, and drops those that cannot occur in this job.
pub fn rank(matches: &mut [Match], nccl: &NcclInfo) {
    use Cause::*;
    let warned_of =
        matches.iter().filter(|it| it.level != Level::Error && it.role == Role::Ordinary);
    let warned_of: Vec<_> = warned_of.flat_map(open_causes).collect();
    for entry in matches.iter_mut().filter(|entry| entry.suspects.len() > 1) {
        if nccl.has_efa {
            entry.fabric = Fabric::Efa;
        }
        let is_impossible = |cause: &Cause| match cause {
            Gid | Pkey | Mtu if entry.fabric == Fabric::Efa => true,
            Network | Path | Link | Gid | Pkey | Mtu => {
                nccl.stays_on_one_host() && entry.follows_something()
            }
            _ => false,
        };
        let mut suspects = entry.suspects.clone();
        suspects.retain(|cause| !is_impossible(cause));
        let is_listing = entry.step == Step::List;
        let is_of_one_port = entry.is_of_one_local_port() || entry.is_of_one_peer();
        // An error at a later step says less about its cause than the warnings before it.
        let is_late = entry.level == Level::Error
            && (entry.follows_something() || matches!(entry.step, Step::Connect | Step::Init));
        let warning = |cause| warned_of.iter().position(|&it| is_late && it == cause);
        let class = |cause| match cause {
            Network if cause == entry.suspects[0] => 0,
            Undetermined => 5,
            _ if warning(cause).is_some() => 1,
            Path if entry.fabric == Fabric::Efa => 2,
            Link if is_of_one_port => 2,
            Application if entry.is_of_one_peer() => 2,
            Gid if nccl.names_a_gid_index || entry.has_link_local_gid => 2,
            DeviceSelection if is_listing && (nccl.names_devices || nccl.asks_for_sockets) => 2,
            DeviceSelection if nccl.has_infiniband && nccl.has_roce => 2,
            // Within one subnet of InfiniBand, packets carry no GID.
            Gid if nccl.has_infiniband && !nccl.has_roce => 4,
            _ => 3,
        };
        suspects.sort_by_key(|&cause| (class(cause), warning(cause)));
        entry.suspects = suspects;
    }
}

/// `network` is left out, since it only stands for the causes that follow it.
fn open_causes(entry: &Match) -> impl Iterator<Item = Cause> {
    let is_heading = |&(place, cause): &(usize, Cause)| place == 0 && cause == Cause::Network;
    let named = entry.suspects.iter().copied().enumerate().filter(move |it| !is_heading(it));
    named
        .map(|(_, cause)| cause)
        .filter(|cause| ![Cause::Undetermined, entry.cause].contains(cause))
}

pub fn likeliest(entry: &Match) -> Vec<Suspect> {
    let suspect = |cause| {
        let own = entry.own_check.filter(|(of, _)| *of == cause).map(|(_, check)| check);
        Suspect { cause, check: own.unwrap_or(advice::telling_command(cause, entry.fabric)) }
    };
    open_causes(entry).take(MOST_SUSPECTS).map(suspect).collect()
}
