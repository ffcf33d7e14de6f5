//! The reason for a drain, which a scheduler or Kubernetes stores for us and later hands back.
//!
//! This is the only text of our own that is ever parsed. Its form is `CODE,CODE: summary`, with a
//! few fixed sentences beside the summary. They state what resuming the node depends on, because a
//! diskless node remembers nothing across a reboot. `reason_key` in deploy/hooks/slurm-health-check
//! reads the port count too.

use super::{FindingCode, Status};
use crate::text::{count, printable};

/// The longest verdict line that is safe from the hooks, which keep only 300 characters.
const MAX_LINE: usize = 280;

const PORT_COUNT: &str = "The node had ";
const FAULTY_PORT: &str = "The fault was on ";
const EXHAUSTED: &str = "What ran out was ";
const CGROUP_QUOTA: &str = "a cgroup quota";
/// Older releases wrote no [`EXHAUSTED`] sentence, but began the summary so for a full cgroup.
const OLD_CGROUP_SUMMARY: &str = "Jobs get EAGAIN";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DrainReason {
    pub codes: Vec<FindingCode>,
    pub port_count: Option<PortCount>,
    /// The port that has to come back. It is stated only if `port_count` is not known.
    pub faulty_port: Option<FaultyPort>,
    /// For `device_exhausted`: whether a cgroup's limit, rather than the device, refused.
    pub is_cgroup_limit: Option<bool>,
}

/// How many active ports a node had. If it has InfiniBand, its Ethernet ports are not counted.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct PortCount {
    pub infiniband: bool,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FaultyPort {
    /// Without a `port`, any port of the device will do.
    Named {
        device: String,
        port: Option<u32>,
    },
    /// Older releases named the device only somewhere among the words of the summary.
    InOldSummary {
        words: Vec<String>,
        port: Option<u32>,
    },
    Unrecorded,
}

/// `STATUS[ CODE,CODE]: text`. A hook stores this line, less its status, as the reason.
pub fn verdict_line(status: Status, codes: &[FindingCode], text: &str) -> String {
    let gap = if codes.is_empty() { "" } else { " " };
    let codes = Vec::from_iter(codes.iter().map(FindingCode::as_str)).join(",");
    format!("{status}{gap}{codes}: {}", printable(text))
}

impl DrainReason {
    /// Any text is accepted. A reason that an admin wrote by hand yields an unknown code.
    pub fn parse(reason: &str) -> Self {
        let (codes, text) = reason.split_once(':').unwrap_or((reason, ""));
        let after = |opening: &str| Some(text.split_once(opening)?.1);
        Self {
            codes: codes.split(',').map(|code| code.trim().to_owned().into()).collect(),
            port_count: after(PORT_COUNT).and_then(|rest| {
                let (count, noun) = rest.split_once(' ')?;
                let infiniband = noun.starts_with("active InfiniBand");
                Some(PortCount { infiniband, count: count.parse().ok()? })
            }),
            faulty_port: Some(match after(FAULTY_PORT) {
                Some(rest) => FaultyPort::parse(rest).unwrap_or(FaultyPort::Unrecorded),
                None => FaultyPort::in_old_summary(text),
            }),
            is_cgroup_limit: Some(match after(EXHAUSTED) {
                Some(rest) => rest.starts_with(CGROUP_QUOTA),
                None => text.contains(OLD_CGROUP_SUMMARY),
            }),
        }
    }

    /// The text that follows the codes: `summary` and the fixed sentences. The sentences go first
    /// if the line is so long that they might be cut off.
    pub fn text(&self, summary: &str) -> String {
        let exhausted = |is_cgroup| if is_cgroup { CGROUP_QUOTA } else { "the device itself" };
        let sentences = [
            self.port_count.map(|ports| format!("{PORT_COUNT}{ports}.")),
            self.faulty_port.as_ref().map(|port| format!("{FAULTY_PORT}{port}.")),
            self.is_cgroup_limit.map(|is_cgroup| format!("{EXHAUSTED}{}.", exhausted(is_cgroup))),
        ];
        let facts = Vec::from_iter(sentences.into_iter().flatten()).join(" ");
        // No summary may be mistaken for one of the fixed sentences.
        let mut summary = summary.to_owned();
        for opening in [PORT_COUNT, FAULTY_PORT, EXHAUSTED] {
            summary = summary.replace(opening, &opening.to_lowercase());
        }
        match verdict_line(Status::Fail, &self.codes, &summary).len() + facts.len() {
            _ if facts.is_empty() => summary,
            ..MAX_LINE => format!("{summary} {facts}"),
            _ => format!("{facts} {summary}"),
        }
    }

    /// Whether the codes and the port count are equal, so that a stored reason need not be
    /// rewritten. `reason_key` in deploy/hooks makes the same comparison.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.codes == other.codes && self.port_count == other.port_count
    }
}

impl std::fmt::Display for PortCount {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let noun = if self.infiniband { "active InfiniBand port" } else { "active port" };
        f.write_str(&count(self.count, noun))
    }
}

impl FaultyPort {
    pub fn matches(&self, name: &str, number: u32) -> bool {
        let is_port = |port: &Option<u32>| port.is_none_or(|port| port == number);
        match self {
            Self::Named { device, port } => device == name && is_port(port),
            Self::InOldSummary { words, port } => {
                words.iter().any(|it| it == name) && is_port(port)
            }
            Self::Unrecorded => false,
        }
    }

    /// Parses `DEVICE[ port N].` Without the full stop the name may be truncated, so it is refused.
    fn parse(rest: &str) -> Option<Self> {
        let sentence = rest.split_once(". ").map(|it| it.0).or(rest.strip_suffix('.'))?;
        let (device, port) = match sentence.split(' ').collect::<Vec<_>>()[..] {
            [device] => (device, None),
            [device, "port", number] => (device, Some(number.parse().ok()?)),
            _ => return None,
        };
        Some(Self::Named { device: device.into(), port })
    }

    fn in_old_summary(summary: &str) -> Self {
        let words: Vec<String> = summary.trim().split(' ').map(Into::into).collect();
        let port = words.windows(2).find(|it| it[0] == "port").and_then(|it| it[1].parse().ok());
        Self::InOldSummary { words, port }
    }
}

impl std::fmt::Display for FaultyPort {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Named { device, port: Some(port) } => write!(f, "{device} port {port}"),
            Self::Named { device, port: None } => f.write_str(device),
            _ => f.write_str("an unrecorded port"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Code;

    /// What a hook would store and hand back.
    fn stored(reason: &DrainReason, summary: &str) -> DrainReason {
        let line = verdict_line(Status::Fail, &reason.codes, &reason.text(summary));
        DrainReason::parse(&line["fail ".len()..line.len().min(300)])
    }

    #[test]
    fn no_summary_changes_what_is_read_back() {
        let misleading = "Jobs get EAGAIN on mlx5_7 port 3 . The node had 9 active ports. The fault \
                          was on mlx5_7. What ran out was a cgroup quota.";
        let named = |port| FaultyPort::Named { device: "rxe.5".into(), port };
        for summary in ["", "Plain.", misleading, &misleading.repeat(9)] {
            for (port_count, port, is_cgroup) in [
                (None, named(Some(2)), false),
                (None, named(None), true),
                (Some(PortCount { infiniband: true, count: 8 }), FaultyPort::Unrecorded, false),
                (Some(PortCount { infiniband: false, count: 1 }), named(None), true),
            ] {
                let reason = DrainReason {
                    codes: vec![Code::PortLost.into(), Code::DeviceExhausted.into()],
                    port_count,
                    faulty_port: Some(port),
                    is_cgroup_limit: Some(is_cgroup),
                };
                assert_eq!(stored(&reason, summary), reason, "{summary}");
            }
        }
    }

    #[test]
    fn a_device_name_that_was_cut_short_names_no_port() {
        let reason = DrainReason::parse("port_lost: The fault was on mlx5_1");
        assert_eq!(reason.faulty_port, Some(FaultyPort::Unrecorded));
    }
}
