//! One thing that changed on a node.

mod timeline;

use std::time::SystemTime;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;
use crate::text::printable;

pub(crate) use timeline::{Pause, Timeline};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Event {
    /// When the change was noticed: RFC 3339, in UTC.
    pub time: String,
    /// The earliest time at which the change may have happened, if that is well before `time`: the
    /// daemon was not running, the source could not be read, or a counter has been rising since
    /// then. Otherwise `null`.
    pub earliest: Option<String>,
    pub kind: EventKind,
    pub device: Option<String>,
    pub port: Option<u32>,
    /// What changed. The description of each `kind` lists the values that this field can have.
    pub what: String,
    /// The value before the change, or `null` if there was none.
    pub before: Option<String>,
    pub after: Option<String>,
}

words! {
    #[derive(PartialOrd, Ord)]
    EventKind {
        /// A port changed. `what` is `state` (from `active` to `down`, say), `rate`, `mtu`, `lid`
        /// or `pkeys`.
        Port = "port",
        /// A rail's counter rose. `what` is the counter's name, such as `link_downed` for a link
        /// flap.
        Counter = "counter",
        /// An entry of the GID table changed. `what` is `gid INDEX`.
        Address = "address",
        /// A device changed. `what` is `device` if it appeared or disappeared, or else `firmware`
        /// or `guid`.
        Device = "device",
        /// A limit changed. `what` is `LAUNCHER RESOURCE` for a limit that the launcher's jobs get,
        /// or `LAUNCHER memlock sent` for the limit that is sent with a job submitted here.
        Limit = "limit",
        /// A finding was raised, cleared or regraded. `what` is its code, and `before` and `after`
        /// are its grades.
        Finding = "finding",
        /// A run of `preflight` ended. If `what` is `run`, `after` is `passed`, `blamed` or
        /// `undecided`, for this host. Otherwise `what` is a finding's code, and a port went from
        /// and to `suspected`, `confirmed`, `cleared` or `forgotten`.
        Preflight = "preflight",
        /// A hook drained or resumed the node. `what` is the launcher, and `before` and `after`
        /// are the codes for which the node is out of service.
        Drain = "drain",
        /// A mute began or ended. `what` is its reason, and `before` and `after` are its ends.
        Mute = "mute",
        _ => Other = "other"
    }
}

impl Event {
    /// Returns `None` if `time` is malformed.
    pub(crate) fn noticed(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339_weak(&self.time).ok()
    }

    /// Whether the event was noticed at `since` or later.
    pub(crate) fn is_since(&self, since: SystemTime) -> bool {
        self.noticed().is_some_and(|noticed| noticed >= since)
    }

    /// Whether the event only says that a run of `preflight` took place.
    pub(crate) fn is_run(&self) -> bool {
        self.kind == EventKind::Preflight && self.what == "run"
    }

    /// Describes the event in one escaped line, without the time: `mlx5_3 went down`.
    pub(crate) fn describe(&self) -> String {
        use EventKind::*;
        let place = match (&self.device, self.port) {
            (Some(device), Some(port)) if port != 1 => format!("{device}:{port}"),
            (Some(device), _) => device.clone(),
            (None, _) => String::new(),
        };
        let on = if place.is_empty() { String::new() } else { format!(" on {place}") };
        let (before, after) = (self.before.as_deref(), self.after.as_deref());
        let total = |text: Option<&str>| text?.parse::<u64>().ok();
        let rise = total(after).zip(total(before)).and_then(|(to, from)| to.checked_sub(from));
        let entry = self.what.replace("gid ", "GID index ");
        let line = match (self.kind, self.what.as_str(), before, after, rise) {
            (Port, "state", _, Some("down"), _) => format!("{place} went down"),
            (Port, "state", _, Some("active"), _) => format!("{place} came up"),
            (Port, "state", Some(from), Some(to), _) => format!("{place} went from {from} to {to}"),
            (Counter, "link_downed", .., Some(1)) => format!("{place} lost its link once"),
            (Counter, "link_downed", .., Some(n)) => format!("{place} lost its link {n} times"),
            (Counter, name, _, Some(to), Some(n)) => format!("{name}{on} rose by {n}, to {to}"),
            (Address, _, None, Some(new), _) => format!("{place} gained {new} at {entry}"),
            (Address, _, Some(old), None, _) => format!("{place} lost {old} at {entry}"),
            (Device, "device", None, Some(_), _) => format!("{place} appeared"),
            (Device, "device", Some(_), None, _) => format!("{place} disappeared"),
            (Finding, code, None, Some(grade), _) => format!("{code} ({grade}) was raised{on}"),
            // A silence ends a finding just as a repair does.
            (Finding, code, Some(grade), None, _) => {
                format!("{code} ({grade}) is no longer reported{on}")
            }
            (Preflight, "run", _, Some("passed"), _) => {
                "this host's ports passed traffic in a run of preflight".into()
            }
            (Preflight, "run", _, Some("blamed"), _) => "preflight blamed this host".into(),
            (Preflight, "run", ..) => {
                "preflight ran, and neither passed nor blamed this host".into()
            }
            (Preflight, code, _, Some(state), _) => format!("{code}{on} was {state}"),
            (Drain, launcher, _, Some(codes), _) => format!("drained in {launcher} for {codes}"),
            (Drain, launcher, Some(codes), None, _) => {
                format!("resumed in {launcher}, after {codes}")
            }
            (Mute, reason, _, Some(until), _) => format!("muted until {until}: {reason}"),
            (Mute, reason, _, None, _) => format!("the mute ended: {reason}"),
            (_, what, ..) => {
                let subject = match what {
                    "mtu" => "MTU",
                    "lid" => "LID",
                    "guid" => "GUID",
                    "pkeys" => "P_Keys",
                    _ => &entry,
                };
                let (from, to) = (before.unwrap_or("none"), after.unwrap_or("none"));
                format!("{subject}{on} changed from {from} to {to}")
            }
        };
        printable(&line).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::EventKind::*;
    use super::*;

    #[test]
    fn each_kind_of_event_reads_as_a_sentence() {
        let gid = "10.0.0.1 (RoCE v2)";
        for (kind, port, what, before, after, line) in [
            (Port, 1, "state", "active", "down", "mlx5_3 went down"),
            (Port, 2, "state", "init", "active", "mlx5_3:2 came up"),
            (Port, 1, "state", "active", "init", "mlx5_3 went from active to init"),
            (Port, 1, "mtu", "4096", "1024", "MTU on mlx5_3 changed from 4096 to 1024"),
            (Counter, 1, "link_downed", "4", "7", "mlx5_3 lost its link 3 times"),
            (Counter, 1, "symbol_error", "4", "9", "symbol_error on mlx5_3 rose by 5, to 9"),
            (Address, 1, "gid 3", gid, "", "mlx5_3 lost 10.0.0.1 (RoCE v2) at GID index 3"),
            (Address, 1, "gid 3", "a", "b", "GID index 3 on mlx5_3 changed from a to b"),
            (Device, 1, "device", "present", "", "mlx5_3 disappeared"),
            (Finding, 1, "port_down", "", "fail", "port_down (fail) was raised on mlx5_3"),
            (Preflight, 1, "path_dead", "", "suspected", "path_dead on mlx5_3 was suspected"),
            (Drain, 1, "pbs", "", "path_dead", "drained in pbs for path_dead"),
            (Drain, 1, "pbs", "path_dead", "", "resumed in pbs, after path_dead"),
            (Mute, 1, "new cable", "noon", "", "the mute ended: new cable"),
            (Other, 1, "a\nb", "", "1", "a\\nb on mlx5_3 changed from none to 1"),
        ] {
            let value = |text: &str| (!text.is_empty()).then(|| text.to_owned());
            let event = Event {
                kind,
                device: value("mlx5_3"),
                port: Some(port),
                what: what.into(),
                before: value(before),
                after: value(after),
                ..Event::default()
            };
            assert_eq!(event.describe(), line);
        }
    }
}
