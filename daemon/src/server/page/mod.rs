//! The status page. `maud` escapes HTML in every value, and `printable` escapes control characters.

mod fabric;

use std::time::Duration;

use itertools::Itertools;
use maud::{Markup, html};

use crate::node::rules::Verdict;
use crate::report::view::evidence::evidence_table;
use crate::report::view::maintenance;
use crate::report::view::rails::group_by;
use crate::report::{
    Bounds, Device, Finding, FindingCode, FixHost, Launcher, PerResource, Prediction, Report,
    Resource, SourceState, Status, Trial, TrialResult,
};
use crate::text::html::{badge, document, prose, table};
use crate::text::{self, printable};
use crate::units;

/// A table with more devices than this is shown in a collapsed section.
const SHOWN_DEVICES: usize = 16;

pub fn render(report: &Report, verdict: &Verdict, interval: Duration) -> String {
    let roles = report.roles.iter().map(|role| format!("{role} host"));
    let facts: Vec<String> = roles
        .chain(report.cluster.iter().map(|cluster| format!("cluster {cluster}")))
        .chain(report.class.iter().map(|class| format!("class {class}")))
        .chain(report.required_memlock.map(|bytes| format!("a job needs {}", units::bytes(bytes))))
        .chain((!report.collected_at.is_empty()).then(|| format!("as of {}", report.collected_at)))
        .collect();
    let body = html! {
        header class=(report.status.as_str()) {
            h1 { (printable(&report.host)) " " (badge(report.status.as_str()))
                @if report.has_unknown && report.status != Status::Unknown {
                    " " (badge(Status::Unknown.as_str()))
                }
            }
            p.summary { (headline(report, verdict)) }
            @if let Some(mute) = &report.mute {
                p { strong { "Muted " } (printable(&maintenance::mute(mute))) }
            }
            p.quiet { (printable(&facts.join(" · "))) }
        }
        main {
            @if !report.findings.is_empty() {
                h2 { "Findings" }
                @for one in &report.findings { (finding(one)) }
            }
            @if !report.silences.is_empty() {
                h2 { "Silences" }
                @for one in &report.silences { p { (printable(&maintenance::silence(one))) } }
            }
            (fabric::rails(report))
            (fabric::events(report))
            @if !report.launchers.is_empty() {
                h2 { "Launchers" }
                (launchers(report))
            }
            @if !report.devices.is_empty() {
                h2 { "Devices" }
                @if report.devices.len() <= SHOWN_DEVICES { (devices(report)) }
                @else {
                    details {
                        summary { (text::count(report.devices.len(), "device")) }
                        (devices(report))
                    }
                }
            }
            (containers(report))
            (sources(report))
        }
        footer.quiet {
            "rdma-health " (crate::report::VERSION) " looks every "
            (humantime::format_duration(interval).to_string())
            @for route in ["metrics", "v1/report", "v1/check", "v1/history", "v1/schema", "healthz"] {
                " · " a href=(route) { "/" (route) }
            }
        }
    };
    document(&format!("{}: {}", printable(&report.host), report.status.as_str()), None, "", body)
}

fn containers(report: &Report) -> Markup {
    let rows = crate::report::view::containers::rows(report);
    html! {
        @if !rows.is_empty() {
            h2 { "Running containers" }
            (table(&["Container", "Pid", "User", "Memlock", "Pinned"], html! {
                @for [container, cells @ ..] in &rows {
                    tr { th { (printable(container)) } @for cell in cells { td { (printable(cell)) } } }
                }
            }))
        }
    }
}

/// If findings explain the verdict, the headline only counts them, because their cards follow
/// directly below and the verdict's summary would repeat the first card.
fn headline(report: &Report, verdict: &Verdict) -> Markup {
    let explains = |finding: &Finding| {
        finding.status() == verdict.status
            && verdict.codes.iter().any(|code| code.as_str() == finding.code.as_str())
    };
    if !report.findings.iter().any(explains) {
        return prose(&verdict.summary);
    }
    let noun = |finding: &&Finding| match finding.status() {
        Status::Fail => "failure",
        Status::Warn => "warning",
        Status::Unknown => "open question",
        Status::Ok => "note",
    };
    let kinds = group_by(&report.findings, noun).into_iter();
    html! { (kinds.map(|(noun, all)| text::count(all.len(), noun)).join(", ")) }
}

fn or_dash(text: Option<&str>) -> Markup {
    html! { (printable(text.unwrap_or("–"))) }
}

fn finding(finding: &Finding) -> Markup {
    let fix = &finding.fix;
    let port = finding.port.map(|number| format!("port {number}"));
    let about = [&finding.launcher, &finding.device, &port];
    let host = if fix.host == FixHost::Here { "this host" } else { "the scheduler's controller" };
    let as_root = format!("As root on {host}:");
    let commands = |when: &str, commands: &[String]| {
        html! {
            @if !commands.is_empty() {
                p.quiet { (when) }
                pre { @for command in commands { @for line in command.lines() { (printable(line)) "\n" } } }
            }
        }
    };
    html! {
        details class={ "card " (finding.grade()) } open[finding.status() != Status::Ok] {
            summary {
                (badge(finding.grade())) " " strong { (prose(&finding.summary)) }
                span.about.quiet {
                    code { (printable(finding.code.as_str())) } " · scope " (finding.scope.as_str())
                    @for part in about.into_iter().flatten() { " · " (printable(part)) }
                }
            }
            @if !finding.evidence.is_empty() { (evidence_table(&finding.evidence)) }
            @if !fix.summary.is_empty() { p { strong { "Fix: " } (prose(&fix.summary)) } }
            (commands(&as_root, &fix.commands))
            (commands(if fix.commands.is_empty() { &as_root } else { "Then, to put it into effect:" }, &fix.restart))
        }
    }
}

/// The codes of the findings that give a launcher its status.
fn reasons(report: &Report, launcher: &Launcher) -> Vec<FindingCode> {
    let explains = |it: &&Finding| {
        launcher.status != Status::Ok
            && it.status() == launcher.status
            && it.bears_on(&launcher.name)
            && !it.is_about_other_jobs()
    };
    report.findings.iter().filter(explains).map(|it| it.code.clone()).unique().collect()
}

fn launchers(report: &Report) -> Markup {
    let launchers = &report.launchers;
    let memlock = |bounds: Bounds| units::bounds(Resource::Memlock, bounds);
    let headings =
        ["Launcher", "Status", "Daemon's memlock", "Next start", "Job's memlock", "Trial"];
    let rows = html! {
        @for launcher in launchers {
            @let daemon = launcher.daemons.iter().map(|it| it.limits.memlock).min_by_key(|it| it.soft);
            @let next_start = launcher.next_start.memlock;
            tr {
                th { (printable(&launcher.name)) }
                td {
                    @if launcher.in_verdict {
                        (badge(launcher.status.as_str()))
                        @for reason in reasons(report, launcher) {
                            div { code { (printable(reason.as_str())) } }
                        }
                    }
                    @else { span.quiet { "only shown" } }
                }
                td { (or_dash(daemon.map(memlock).as_deref())) }
                td { (or_dash((next_start != Bounds::UNKNOWN).then(|| memlock(next_start)).as_deref())) }
                td {
                    @if runs_jobs(launcher) {
                        strong { (memlock(launcher.job.memlock.bounds())) }
                        @if launcher.job.memlock.from_submitter {
                            div.quiet { "or the submitter's, if lower" }
                        }
                    }
                    @if let Some(sent) = launcher.sent_memlock() {
                        div { "sends " strong { (units::limit(Resource::Memlock, Some(sent))) } " with a job" }
                    }
                }
                td { (trials(&launcher.trials)) }
            }
        }
    };
    html! {
        (table(&headings, rows))
        @for launcher in launchers {
            @let open = launcher.in_verdict && launcher.status != Status::Ok;
            @let name = printable(&launcher.name);
            @if runs_jobs(launcher) {
                (chains(&format!("How a job from {name} gets its limits"), &launcher.job, open))
            }
            @if let Some(submit) = &launcher.submit {
                (chains(&format!("How a login that submits to {name} gets its limits"), submit, open))
            }
        }
    }
}

fn runs_jobs(launcher: &Launcher) -> bool {
    launcher.submit.is_none() || !launcher.job.memlock.chain.is_empty()
}

fn chains(title: &str, predictions: &PerResource<Prediction>, open: bool) -> Markup {
    let chain = |resource: Resource| {
        let rows = html! {
            @for step in &predictions[resource].chain {
                tr {
                    td.value { (units::bounds(resource, step.bounds())) }
                    td { (prose(&step.describe())) }
                }
            }
        };
        table(&[resource.name(), "Set by"], rows)
    };
    let others = Resource::ALL.into_iter().filter(|&resource| resource != Resource::Memlock);
    html! {
        details.chain open[open] {
            summary { (title) }
            (chain(Resource::Memlock))
            @for resource in others {
                details {
                    summary.quiet {
                        (resource.name()) ": " (units::bounds(resource, predictions[resource].bounds()))
                    }
                    (chain(resource))
                }
            }
        }
    }
}

/// Devices whose trials had the same outcome share a line.
fn trials(trials: &[Trial]) -> Markup {
    let groups = group_by(trials, |trial| outcome(trial));
    html! {
        @if groups.is_empty() { "–" }
        @for (outcome, devices) in groups {
            div {
                @if let [trial] = devices[..] { (printable(&trial.device)) }
                @else { (text::count(devices.len(), "device")) }
                ": " (prose(&outcome))
            }
        }
    }
}

fn outcome(trial: &Trial) -> String {
    let mut words = trial.result.to_string();
    if trial.result != TrialResult::Ok {
        words.extend(trial.step.iter().map(|step| format!(" at {step}")));
        let pinned = trial.pinned_bytes.filter(|&bytes| bytes > 0);
        words.extend(pinned.map(|bytes| format!(" after {}", units::bytes(bytes))));
        words.extend(trial.errno.iter().chain(&trial.reason).map(|why| format!(" ({why})")));
    }
    words
}

fn devices(report: &Report) -> Markup {
    let has_rail = |device: &Device| report.rails().iter().any(|rail| rail.device == device.name);
    let rows = html! {
        @for device in &report.devices {
            tr.quiet[!device.usable && !has_rail(device)] {
                th { (printable(&device.name)) }
                td {
                    (or_dash(device.model.as_deref().or(device.driver.as_deref())))
                    @if let Some(description) = &device.description {
                        div.quiet { (printable(description)) }
                    }
                }
                td { (or_dash(device.firmware.as_deref())) }
                td {
                    @for port in &device.ports {
                        div {
                            (port.number) ": " (printable(&port.state))
                            @if let Some(rate) = port.rate_gbps { ", " (rate) " Gb/s" }
                            @if let Some(layer) = &port.link_layer { ", " (printable(layer)) }
                        }
                    }
                }
                td {
                    @if device.in_use.is_empty() { "–" }
                    @for object in ["cq", "qp", "mr"] {
                        @if let Some(count) = device.in_use.get(object) {
                            div {
                                (object) " " @if device.in_use_is_lower_bound { "≥ " } (count)
                                @if let Some(max) = device.caps.get(&format!("max_{object}")) {
                                    span.quiet { " of " (max) }
                                }
                            }
                        }
                    }
                }
                td {
                    @if device.usable { (or_dash(device.trial.as_ref().map(outcome).as_deref())) }
                    @else if has_rail(device) { "none, as its rail is down" }
                    @else { "not used for jobs" }
                }
            }
        }
    };
    table(&["Device", "Model", "Firmware", "Ports", "In use", "Trial"], rows)
}

fn sources(report: &Report) -> Markup {
    let faults = report.sources.iter().filter(|source| source.state.is_fault()).count();
    let read = report.sources.iter().filter(|source| source.state == SourceState::Ok).count();
    html! {
        h2 { "Sources" }
        details open[faults > 0] {
            summary { (read) " read, " (faults) " could not be read" }
            (table(&["Source", "State", "Detail"], html! {
                @for source in &report.sources {
                    tr {
                        th { (printable(&source.name)) }
                        td {
                            @if source.state.is_fault() { (badge(source.state.as_str())) }
                            @else { (source.state.as_str()) }
                        }
                        td { (prose(source.detail.as_deref().unwrap_or_default())) }
                    }
                }
            }))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn page(json: serde_json::Value, summary: &str) -> String {
        let report: Report = serde_json::from_value(json).unwrap();
        let verdict = Verdict::of(&Vec::from_iter(&report.findings));
        render(&report, &Verdict { summary: summary.into(), ..verdict }, Duration::from_secs(30))
    }

    #[test]
    fn text_from_the_host_stays_text_everywhere() {
        let x = "<script>\"\u{202e}\u{1b}";
        let trial = json!({"device": x, "result": "fail", "step": x, "errno": x, "reason": x});
        let limits = json!({"memlock": {"chain": [{"source": x, "file": x, "line": 1}]}});
        let report = json!({
            "schema": 1, "host": x, "cluster": x, "class": x, "collected_at": x, "status": "fail",
            "launchers": [{"name": x, "job": limits, "submit": limits, "trials": [trial]}],
            "devices": [{
                "name": x, "model": x, "firmware": x, "description": x, "usable": true,
                "trial": trial, "ports": [{"state": x, "link_layer": x}],
            }],
            "findings": [{
                "code": x, "launcher": x, "device": x, "summary": x,
                "evidence": [{"source": x, "seen": x, "expected": x}],
                "fix": {"summary": x, "commands": [x], "restart": [x]},
            }],
            "sources": [{"name": x, "detail": x}],
            "rails": [{
                "device": x, "why": x, "netdev": x, "recent": {x: 1},
                "nccl": {"chain": [{"name": x, "value": x, "file": x}]},
            }],
            "other_ports": [{"device": x, "why": x}],
            "events": [{"time": x, "earliest": x, "device": x, "what": x, "before": x, "after": x}],
            "events_since": x,
        });
        let page = page(report, x);
        assert!(!page.contains("<script") && !page.contains(['\u{202e}', '\u{1b}']), "{page}");
        assert_eq!(page.matches("&lt;script&gt;&quot;\\u{202e}\\u{1b}").count(), 56);
    }

    #[test]
    fn the_headline_is_said_once_and_backticks_become_code() {
        let summary = "Run `ibstat` <now>, or `";
        let finding = json!({"severity": "fail", "summary": summary});
        for findings in [json!([]), json!([finding])] {
            let report = json!({"schema": 1, "host": "n1", "status": "fail", "findings": findings});
            let page = page(report, summary);
            assert_eq!(page.matches("Run <code>ibstat</code> &lt;now&gt;, or `").count(), 1);
        }
    }
}
