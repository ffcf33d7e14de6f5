//! Describes the rails of a known good node as a `[[class]]` table of config.toml.

use crate::report::code::Proof;
use crate::report::rail::Rail;
use crate::report::{Device, Finding, Port, Report, Scope, Status};
use crate::text::printable;

pub struct ClassTable {
    pub toml: String,
    /// The node's findings, and a warning for each key of the class that was omitted or lowered.
    pub warnings: Vec<String>,
}

pub struct UnfitNode {
    pub status: Status,
    pub why: String,
}

type RailPort<'a> = (&'a Rail, &'a Device, &'a Port);

pub fn describe(report: &Report, name: &str, hosts: &str) -> Result<ClassTable, UnfitNode> {
    let rails = good_rails(report)?;
    let is_about_node = |it: &&Finding| it.status() != Status::Ok && it.scope == Scope::Node;
    let origin = format!("The rails of {}, as of {}.", report.host, report.collected_at);
    let mut class = ClassTable {
        toml: format!("# {}\n[[class]]\n", printable(&origin)),
        warnings: report.findings.iter().filter(is_about_node).map(line).collect(),
    };
    class.set("name", quoted(name));
    class.set("hosts", quoted(hosts));
    let pattern =
        |(rail, ..): &RailPort| format!("{}:{}", glob::Pattern::escape(&rail.device), rail.port);
    class.set("rails", list(rails.iter().map(pattern)));
    class.set("active_ports", rails.len());

    let layers = distinct(rails.iter().map(|(.., port)| port.link_layer.as_deref()));
    match layers.as_deref() {
        Some([layer @ ("infiniband" | "ethernet")]) => class.set("link_layer", quoted(layer)),
        Some([_, _, ..]) => class.leave_out("link_layer", "the rails differ in it"),
        _ => {}
    }
    let rates = rails.iter().map(|(.., port)| port.rate_gbps.filter(|&it| it > 0.0));
    if let Some(rates) = distinct(rates) {
        class.set_least("rate_gbps", &rates);
    }
    match distinct(rails.iter().map(|(rail, ..)| rail.mtu)).as_deref() {
        Some([mtu]) => class.set("mtu", mtu),
        Some(_) => class.leave_out("mtu", "the rails differ in it"),
        None => {}
    }
    let models = distinct(rails.iter().map(|(_, device, _)| device.model.as_deref()));
    match models.as_deref() {
        Some([model]) => class.set("model", quoted(model)),
        Some(models) => class.set("model", list(models.iter())),
        None => {}
    }
    let versions = rails.iter().map(|(_, device, _)| firmware(device.firmware.as_deref()?));
    match distinct(versions) {
        // Each model numbers its firmware differently, so no one minimum fits several models.
        Some(_) if models.is_some_and(|models| models.len() > 1) => {
            class.leave_out("min_firmware", "the rails are of several models");
        }
        Some(versions) => {
            let texts: Vec<String> = versions.iter().map(|(_, text)| quoted(text)).collect();
            class.set_least("min_firmware", &texts);
        }
        None => {}
    }
    Ok(class)
}

fn line(finding: &Finding) -> String {
    format!("{} {}: {}", finding.grade(), finding.code, finding.summary)
}

fn good_rails<'a>(report: &'a Report) -> Result<Vec<RailPort<'a>>, UnfitNode> {
    let refuse = |status, why: &str| Err(UnfitNode { status, why: why.into() });
    let is_unread = report.sources.iter().any(|it| it.name == "sysfs" && it.state.is_fault());
    let member = |rail: &'a Rail| {
        let device = report.devices.iter().find(|device| device.name == rail.device)?;
        Some((rail, device, device.ports.iter().find(|port| port.number == rail.port)?))
    };
    // Ignore a mismatch with the node's current class: the new class may be for new hardware.
    let is_fault = |finding: &&Finding| {
        let proof = finding.code.known().map(|code| code.entry().mended_by);
        finding.fails_node() && proof != Some(Proof::Class)
    };
    let rails =
        report.rails.as_ref().and_then(|it| it.iter().map(member).collect::<Option<Vec<_>>>());
    let inactive = report.rails().iter().find(|rail| !rail.active);
    match (rails, report.findings.iter().find(is_fault), inactive) {
        (_, Some(finding), _) => refuse(Status::Fail, &line(finding)),
        _ if is_unread => refuse(Status::Unknown, "not all of its devices could be read"),
        (None, ..) => refuse(Status::Unknown, "its report has no rails; make it with this version"),
        (_, _, Some(rail)) => {
            refuse(Status::Fail, &format!("its rail {} is not active", rail.name()))
        }
        (Some(rails), ..) if rails.is_empty() => refuse(Status::Fail, "it has no rail"),
        (Some(rails), ..) => Ok(rails),
    }
}

impl ClassTable {
    fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.toml += &format!("{key} = {value}\n");
    }

    /// Sets the key to the first of the sorted `values`, and warns if there are others.
    fn set_least(&mut self, key: &str, values: &[impl std::fmt::Display]) {
        self.set(key, &values[0]);
        if let [least, .., most] = values {
            self.warnings.push(format!(
                "{key} is the lowest value among the rails, which range from {least} to {most}"
            ));
        }
    }

    fn leave_out(&mut self, key: &str, why: &str) {
        self.warnings.push(format!("{key} is left out, since {why}"));
    }
}

/// The distinct values, sorted. `None` if any is unknown, since a class cannot require it then.
fn distinct<T: PartialOrd>(values: impl Iterator<Item = Option<T>>) -> Option<Vec<T>> {
    let mut values = values.collect::<Option<Vec<T>>>()?;
    values.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    values.dedup();
    Some(values)
}

/// A firmware version's numbers, by which versions sort, and its text. `None` if the text is no
/// version. A device without firmware shows only zeros.
fn firmware(text: &str) -> Option<(Vec<u64>, &str)> {
    let numbers: Vec<u64> =
        text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect();
    let is_version =
        text.starts_with(|c: char| c.is_ascii_digit()) && numbers.iter().any(|&it| it > 0);
    is_version.then_some((numbers, text))
}

/// A TOML string in which everything but printable ASCII is escaped.
fn quoted(text: &str) -> String {
    let escaped = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.into(),
        _ => format!("\\U{:08X}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

fn list(items: impl Iterator<Item = impl AsRef<str>>) -> String {
    let items: Vec<_> = items.map(|item| quoted(item.as_ref())).collect();
    match items.chunks(4).map(|row| row.join(", ")).collect::<Vec<_>>()[..] {
        [ref row] => format!("[{row}]"),
        ref rows => format!("[\n  {},\n]", rows.join(",\n  ")),
    }
}
