//! One host's report as text for 80 columns.

use itertools::Itertools;

use crate::node::launchers::{self, measured};
use crate::report::view::{containers, describe_fix, maintenance, rails};
use crate::report::{Device, Finding, Launcher, Report, Resource, Status, Trial, TrialResult};
use crate::text::table::{self, Cell};
use crate::text::wrap::paragraph;
use crate::text::{self, printable};
use crate::units::{self, hostlist};

const MEMLOCK: Resource = Resource::Memlock;
/// With more devices than this, devices that differ only in name share a row.
const MOST_DEVICE_ROWS: usize = 16;

pub fn text(report: &Report, named: Option<&str>) -> String {
    let mut out = heading(report, named);
    out.extend(report.mute.iter().map(|it| paragraph("MUTED ", "  ", &maintenance::mute(it))));
    let caller = measured::caller().name;
    let dooms =
        |it: &Finding| it.status() == Status::Fail && it.launcher.as_deref() == Some(caller);
    if named.is_none() && report.findings.iter().any(dooms) {
        out += "That is the host's status. An RDMA job started from here would FAIL: see below,\n\
                and run `rdma-health preflight`.\n";
    }
    let launchers = report.launchers.iter().filter(|it| named.is_none_or(|name| name == it.name));
    let rows = launchers.map(launcher_row);
    out += &table(["LAUNCHER", "STATUS", "DAEMON", "JOB MEMLOCK", "TRIAL"], rows);
    out.extend(failing_runtimes(report).filter(|_| named.is_none()));
    out += &table(["DEVICE", "MODEL", "FIRMWARE", "USED", "PORTS"], device_rows(&report.devices));
    out += &table(["RAILS", "LINK", "WHY"], rails::taken(report));
    out += &table(["NOT RAILS", "WHY"], rails::passed_over(report));
    out += &libraries(report);
    out += &table(["RUNNING IN", "PID", "USER", "MEMLOCK", "PINNED"], containers::rows(report));
    let mut printed: Vec<&Finding> = Vec::new();
    for finding in report.findings.iter().filter(|it| named.is_none_or(|name| it.bears_on(name))) {
        out += "\n";
        out += &describe(finding, &printed);
        printed.push(finding);
    }
    out.extend((!report.silences.is_empty()).then_some("\n"));
    for silence in &report.silences {
        out += &paragraph("SILENCED ", "  ", &maintenance::silence(silence));
    }
    for source in report.sources.iter().filter(|source| source.state.is_fault()) {
        let detail = source.detail.as_deref().unwrap_or(source.state.as_str());
        out += "\n";
        out += &paragraph("NOT READ ", "  ", &format!("{}: {detail}", source.name));
    }
    out
}

fn heading(report: &Report, named: Option<&str>) -> String {
    let roles = report.roles.iter().map(|role| role.to_string());
    let class = report.class.iter().map(|class| format!("class {class}"));
    let kind = roles.chain(class).join(", ");
    let mut heading =
        if kind.is_empty() { report.host.clone() } else { format!("{} ({kind})", report.host) };
    heading.extend(named.map(|name| format!(", {name}")));
    heading.extend(report.assumed.user.as_ref().map(|user| format!(", for {user}")));
    let status = report.status.in_words(report.has_unknown).to_uppercase();
    paragraph("", "  ", &format!("{heading}: {status}"))
}

/// Returns an empty string if there are no rows.
fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    match &table::draw(titles, rows.into_iter().map(|row| row.map(Cell::text)))[..] {
        [_heading] => String::new(),
        drawn => format!("\n{}", drawn.concat()),
    }
}

/// A hint for each container runtime in which RDMA would fail. A runtime affects the node's status
/// only with `--launcher`, because many hosts have one that never starts an RDMA job.
fn failing_runtimes(report: &Report) -> impl Iterator<Item = String> {
    launchers::failing_runtimes(report).map(|(runtime, _)| {
        let (jobs, name) = (runtime.jobs(), runtime.name);
        let hint = format!("RDMA can fail in {jobs}: see `check --launcher {name}`.");
        paragraph("", "  ", &hint)
    })
}

fn launcher_row(launcher: &Launcher) -> [String; 5] {
    let daemon = match launcher.daemons.first() {
        Some(daemon) => units::limit(MEMLOCK, daemon.limits.memlock.soft),
        None if launchers::built_in().any(|it| it.name == launcher.name && it.has_no_daemon()) => {
            "-".into()
        }
        None => "stopped".into(),
    };
    let predicted = !launcher.job.memlock.chain.is_empty();
    let job = match launcher.sent_memlock() {
        _ if predicted => units::limit(MEMLOCK, launcher.job.memlock.soft),
        Some(sent) => format!("sends {}", units::limit(MEMLOCK, Some(sent))),
        None => "-".into(),
    };
    let status = if launcher.in_verdict || !predicted {
        launcher.status.in_words(launcher.has_unknown)
    } else {
        "shown".into()
    };
    [launcher.name.clone(), status, daemon, job, trials(&launcher.trials)]
}

fn trials(trials: &[Trial]) -> String {
    let others = || trials.iter().filter(|trial| trial.result != TrialResult::Ok);
    let trial = match others().find(|it| it.result != TrialResult::Skipped).or(others().next()) {
        Some(trial) => trial,
        None if trials.is_empty() => return "-".into(),
        None => return format!("ok on {}", text::count(trials.len(), "device")),
    };
    let [step, errno, reason] =
        [&trial.step, &trial.errno, &trial.reason].map(|it| it.as_deref().unwrap_or("?"));
    let (device, step) =
        (&trial.device, if step.len() == 2 { step.to_uppercase() } else { step.into() });
    match (trial.result, trial.pinned_bytes) {
        (TrialResult::Fail, Some(pinned @ 1..)) => {
            format!("{device}: {step} failed after {} ({errno})", units::bytes(pinned))
        }
        (TrialResult::Fail, _) => format!("{device}: {step} failed ({errno})"),
        (TrialResult::Skipped, _) => format!("skipped: {reason}"),
        (result, _) => format!("{device}: {result} at {step}"),
    }
}

fn libraries(report: &Report) -> String {
    let libraries = rails::libraries(report);
    let rows = libraries.iter().flat_map(|library| {
        library.choices.iter().map(|[on, choice]| [library.name.into(), on.clone(), choice.clone()])
    });
    let settings = libraries.iter().flat_map(|it| &it.settings).map(|it| rails::setting(it));
    table(["LIBRARY", "ON", "WOULD CHOOSE"], rows) + &table(["SETTING", "FROM"], settings)
}

fn device_rows(devices: &[Device]) -> Vec<[String; 5]> {
    let mut rows: Vec<_> = devices.iter().map(device_row).collect();
    if rows.len() > MOST_DEVICE_ROWS {
        let folded = |(_, rows): (_, Vec<[String; 5]>)| {
            let mut row = rows[0].clone();
            row[0] = hostlist::fold(rows.iter().map(|row| &row[0]));
            row
        };
        rows = rails::group_by(rows, |row| row[1..].to_vec()).into_iter().map(folded).collect();
    }
    rows
}

fn device_row(device: &Device) -> [String; 5] {
    let mut ports = device.ports.iter().map(|port| {
        let rate =
            port.rate_gbps.filter(|_| port.state == "active").map(|rate| format!("{rate} Gb/s"));
        let words = [Some(port.state.clone()), rate, port.link_layer.clone()];
        words.into_iter().flatten().join(" ")
    });
    let or_dash = |text: Option<&String>| text.map_or("-".into(), String::clone);
    [
        device.name.clone(),
        or_dash(device.model.as_ref().or(device.driver.as_ref())),
        or_dash(device.firmware.as_ref()),
        if device.usable { "yes" } else { "no" }.into(),
        or_dash(Some(&ports.join(", ")).filter(|it| !it.is_empty())),
    ]
}

fn describe(finding: &Finding, earlier: &[&Finding]) -> String {
    let title = format!("{} {} ({})", finding.grade().to_uppercase(), finding.code, finding.scope);
    let mut out = paragraph("", "  ", &format!("{title}: {}", finding.summary));
    if finding.status() == Status::Ok {
        return out;
    }
    let widths = finding.evidence.iter().map(|it| it.seen.chars().count());
    let width = widths.filter(|&width| width <= 24).max().unwrap_or(0);
    for evidence in &finding.evidence {
        let expected =
            evidence.expected.as_ref().map_or(String::new(), |it| format!(" (expected: {it})"));
        let (seen, source) = (printable(&evidence.seen), &evidence.source);
        out += &if seen.chars().count() <= width {
            let indent = " ".repeat(width + 6);
            paragraph(&format!("    {seen:width$}  "), &indent, &format!("{source}{expected}"))
        } else {
            paragraph("    ", "      ", &format!("{source}: {seen}{expected}"))
        };
    }
    match earlier.iter().find(|it| it.fix == finding.fix && !it.fix.commands.is_empty()) {
        Some(same) => out + &format!("  Fix: as for {} above.\n", same.code),
        None => out + &describe_fix(&finding.fix, "this host"),
    }
}
