//! Made-up hosts' reports and their survey, for the tests of `cluster` and `explain`.

use std::time::{Duration, SystemTime};

use super::builder::SurveyBuilder;
use super::view::{ClusterFinding, Survey};
use crate::report::*;

const NOW: &str = "2030-06-01T12:00:00Z";
pub const KIB_64: Limit = Limit::Finite(64 << 10);

pub fn prediction(limit: Limit, from_submitter: bool) -> Prediction {
    Prediction { soft: Some(limit), hard: Some(limit), from_submitter, chain: vec![] }
}

fn host(name: &str, role: Role) -> Report {
    let propagation = Propagation { resources: vec!["memlock".into()], use_pam: false };
    Report {
        schema: SCHEMA_VERSION,
        host: name.into(),
        cluster: Some("alpha".into()),
        roles: vec![role],
        collected_at: NOW.into(),
        status: Status::Ok,
        required_memlock: Some(48 << 20),
        memory_bytes: Some(256 << 30),
        launchers: vec![Launcher {
            name: "slurm".into(),
            status: Status::Ok,
            in_verdict: true,
            propagation: Some(propagation),
            ..Launcher::default()
        }],
        ..Report::default()
    }
}

pub fn node(name: &str) -> Report {
    let mut report = host(name, Role::Compute);
    report.launchers[0].job.memlock = prediction(Limit::Unlimited, true);
    let port = |number, state: &str, rate| Port {
        number,
        state: state.into(),
        rate_gbps: Some(rate),
        ..Port::default()
    };
    report.devices.push(Device {
        name: "mlx5_0".into(),
        model: Some("MT4129".into()),
        firmware: Some("28.39.1002".into()),
        usable: true,
        caps: [("max_qp".into(), 131_072)].into(),
        ports: vec![port(1, "active", 400.0), port(2, "down", 10.0)],
        ..Device::default()
    });
    report
}

fn memlock_finding(code: Code, severity: Severity, scope: Scope, summary: String) -> Finding {
    Finding { severity, scope, ..Finding::new(code, summary) }
        .for_launcher("slurm")
        .for_resource(Resource::Memlock)
        .with_fix(Fix::advice("Raise it.").run("raise-it"))
}

/// A submit host, with the finding that its daemon would give it.
pub fn head(name: &str, sent: Limit) -> Report {
    let mut report = host(name, Role::Submit);
    report.launchers[0].submit = Some(PerResource::from_fn(|_| prediction(sent, false)));
    let (code, severity) = match sent {
        Limit::Unlimited => return report,
        _ if sent.is_below(48 << 20) => (Code::SlurmPropagatesLowMemlock, Severity::Fail),
        _ => (Code::SlurmPropagatesLimitedMemlock, Severity::Warn),
    };
    report.findings.push(memlock_finding(code, severity, Scope::Submit, "It sends little.".into()));
    Report { status: severity.status(), ..report }
}

/// A node whose slurmd has a low limit.
pub fn starved(name: &str, limit: Limit, pid: u32) -> Report {
    let mut report = node(name);
    report.launchers[0].job.memlock = prediction(limit, true);
    let summary = format!("slurmd (pid {pid}) on {name} has too little.");
    report.findings.push(memlock_finding(Code::MemlockLow, Severity::Fail, Scope::Node, summary));
    Report { status: Status::Fail, ..report }
}

pub fn summarize(reports: impl IntoIterator<Item = Report>) -> Survey {
    survey(reports, None)
}

pub fn survey(reports: impl IntoIterator<Item = Report>, max_age: Option<Duration>) -> Survey {
    tally(reports.into_iter().collect(), max_age, None)
}

pub fn tally(reports: Vec<Report>, max_age: Option<Duration>, since: Option<SystemTime>) -> Survey {
    let mut tally = SurveyBuilder::new(reports.len(), since);
    // The reports are added backwards, because hosts may answer in any order.
    for (index, report) in reports.into_iter().enumerate().rev() {
        tally.add(index, report);
    }
    tally.finish(|index| format!("target{index}"), humantime::parse_rfc3339(NOW).unwrap(), max_age)
}

pub fn all_findings(survey: &Survey) -> Vec<&ClusterFinding> {
    survey.faults.iter().flatten().collect()
}
