//! Tests that explain a log together with the rails, events and findings of its hosts.

use jiff::tz::TimeZone;

use super::fabric::TIMEOUT;
use crate::cluster::fixtures::{node, summarize};
use crate::explain::conclude::{Explanation, Reports, conclude};
use crate::explain::join::{EventCoverage, Join};
use crate::explain::messages::Cause;
use crate::explain::{render, scan};
use crate::report::event::{Event, EventKind};
use crate::report::rail::{Gid, Rail};
use crate::report::{Code, Finding, Report, Scope, Severity};

/// The test reports are dated 12:00 on this day.
const DAY: &str = "2030-06-01";
/// A timeout between n1's mlx5_1 and n2's mlx5_1, which are named by their GIDs.
const BY_GID: &str = "n1:7:9 [0] NCCL WARN NET/IB: Got completion from peer 10.9.9.2<4000> with \
    status=12 opcode=0 localGid ::ffff:10.0.1.1 remoteGids::ffff:10.0.1.2 hca mlx5_1";

type Host = Report;

/// Builds host number H. Its rail `mlx5_R` has the address 10.0.R.H and the LID 10 * H + R.
fn host(number: u32) -> Host {
    let rail = |rail| {
        let gid = |version: u8| Gid {
            index: version.into(),
            address: format!("::ffff:10.0.{rail}.{number}").parse().unwrap(),
            roce_version: Some(version),
            netdev: None,
            prefix_length: None,
        };
        let (gids, lid) = (Some(vec![gid(1), gid(2)]), Some(10 * number + rail));
        Rail { device: format!("mlx5_{rail}"), port: 1, gids, lid, ..Rail::default() }
    };
    Report { rails: Some(vec![rail(0), rail(1)]), ..node(&format!("n{number}")) }
}

/// Each event is written as `TIME DEVICE WHAT BEFORE AFTER`.
fn with_events(number: u32, events: &[&str]) -> Host {
    let mut report = host(number);
    for event in events {
        let [time, device, what, before, after] = event.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{event}");
        };
        report.events.push(Event {
            time: format!("{DAY}T{time}Z"),
            kind: if what == "link_downed" { EventKind::Counter } else { EventKind::Port },
            device: Some(device.into()),
            port: Some(1),
            what: what.into(),
            before: Some(before.into()),
            after: Some(after.into()),
            ..Event::default()
        });
    }
    report
}

fn flapped(device: &str) -> Host {
    let down = format!("03:02:11 {device} state active down");
    with_events(2, &[&down, &format!("03:02:15 {device} state down active")])
}

struct Outcome {
    explanation: Explanation,
    /// The printed text, joined into one line.
    text: String,
}

impl Outcome {
    fn cause(&self) -> (Cause, bool) {
        self.explanation.conclusion.as_ref().map(|it| (it.cause, it.certain)).unwrap()
    }

    fn peer(&self) -> Option<String> {
        let peer = self.explanation.connections[0].peer.as_ref()?;
        let device = peer.device.as_deref().filter(|_| peer.device_is_certain);
        Some(format!("{} {}", peer.host, device.unwrap_or("any")))
    }
}

fn explain_in(zone: &TimeZone, log: &str, hosts: Vec<Host>) -> Outcome {
    let scan = scan(log.as_bytes(), true).unwrap();
    let mut join = Join::new(&scan.connections, zone);
    hosts.iter().for_each(|report| join.visit(report));
    let (connections, runtimes) = (join.finish(), Default::default());
    let reports = Reports { survey: summarize(hosts), connections, runtimes, zone: zone.clone() };
    let explanation = conclude(scan, Some(reports));
    let text = render::text(&explanation, zone).split_whitespace().collect::<Vec<_>>().join(" ");
    Outcome { explanation, text }
}

fn explain(log: &str, hosts: Vec<Host>) -> Outcome {
    explain_in(&TimeZone::UTC, log, hosts)
}

fn at(time: &str, line: &str) -> String {
    format!("{DAY}T{time}Z {line}")
}

#[test]
fn a_peer_is_found_by_its_gid_address_name_or_lid() {
    let ucx = "[n1:7:0:7] Transport retry count exceeded on mlx5_1:1/IB (synd 0x15)\n[n1:7:0:7] RC";
    let mooncake = "Process failed for slice (local_nic: mlx5_0, peer_nic: PEER:1@mlx5_1): \
                    transport retry counter exceeded";
    let own = "n2:7:7 [0] NCCL INFO Bootstrap : Using eth0:10.9.9.2<0>";
    let by_socket = TIMEOUT.replace("10.0.0.2", "10.9.9.2");
    for (log, peer) in [
        (BY_GID.into(), Some("n2 mlx5_1")),
        (TIMEOUT.into(), Some("n2 any")),
        (TIMEOUT.replace("10.0.0.2", "N2.example"), Some("n2 any")),
        (format!("{own}\n{by_socket}"), Some("n2 any")),
        (format!("{own}\n{}\n{by_socket}", own.replace("n2", "n3")), None),
        (by_socket, None),
        (format!("{ucx} QP 0x1 wqe[0]: SEND [rqpn 0x2 dlid=21 sl=0]"), Some("n2 mlx5_1")),
        (format!("{ucx} QP 0x1 [rqpn 0x2 dlid=30 dgid=::ffff:10.0.0.2 ]"), Some("n2 mlx5_0")),
        (mooncake.replace("PEER", "10.0.0.2"), Some("n2 mlx5_1")),
        (mooncake.replace("PEER", "n3"), Some("n3 mlx5_1")),
    ] {
        assert_eq!(explain(&log, (1..=3).map(host).collect()).peer().as_deref(), peer, "{log}");
    }
    let twin = Report { rails: host(2).rails, ..node("other") };
    assert_eq!(explain(BY_GID, vec![host(2), twin]).peer(), None);
}

#[test]
fn a_flap_at_the_time_is_the_cause() {
    let found = explain(&at("03:02:45", BY_GID), vec![host(1), flapped("mlx5_1")]);
    let end = "Cause: link (line 1). n2's mlx5_1 went down at 03:02:11 UTC on 2030-06-01.";
    assert!(found.text.ends_with(end) && found.text.contains("history --since"), "{}", found.text);

    let counted = with_events(1, &["03:03:05 mlx5_1 link_downed 0 1"]);
    assert_eq!(explain(&at("03:02:45", BY_GID), vec![counted]).cause(), (Cause::Link, true));
    let mut unwatched = with_events(2, &["09:00:00 mlx5_1 link_downed 0 1"]);
    unwatched.events[0].earliest = Some(format!("{DAY}T01:00:00Z"));
    assert_eq!(explain(&at("03:02:45", BY_GID), vec![unwatched]).cause(), (Cause::Link, false));
    let any_rail = explain(&at("03:02:45", TIMEOUT), vec![flapped("mlx5_1")]);
    assert_eq!(any_rail.cause(), (Cause::Link, false));
    let still_down = with_events(2, &["01:00:00 mlx5_1 state active down"]);
    assert_eq!(explain(&at("03:02:45", BY_GID), vec![still_down]).cause(), (Cause::Link, true));
}

#[test]
fn an_event_of_another_time_rail_or_host_is_not_blamed() {
    let bystander = with_events(3, &["03:02:11 mlx5_1 state active down"]);
    for (time, peer) in [
        ("03:30:00", flapped("mlx5_1")),
        ("02:50:00", flapped("mlx5_1")),
        ("03:02:45", flapped("mlx5_0")),
        ("03:02:45", host(2)),
    ] {
        let found = explain(&at(time, BY_GID), vec![host(1), peer, bystander.clone()]);
        assert_eq!(found.cause(), (Cause::Network, false), "{}", found.text);
    }
    let own_fault = at("03:02:45", "n2:7:9 NCCL WARN Call to ibv_reg_mr failed, errno 11\n");
    let found = explain(&(own_fault + &at("03:02:50", BY_GID)), vec![flapped("mlx5_1")]);
    assert_eq!(found.cause().0, Cause::DeviceCapacity);
}

#[test]
fn a_loggers_record_gives_the_time_too() {
    let time = format!("{DAY}T03:02:45.5Z");
    let microseconds = time.parse::<jiff::Timestamp>().unwrap().as_microsecond().to_string();
    for log in [
        format!("{time} stderr F {BY_GID}"),
        serde_json::json!({"log": BY_GID, "time": time}).to_string(),
        serde_json::json!({"MESSAGE": BY_GID, "__REALTIME_TIMESTAMP": microseconds}).to_string(),
    ] {
        assert_eq!(explain(&log, vec![flapped("mlx5_1")]).cause(), (Cause::Link, true), "{log}");
    }
}

#[test]
fn a_time_without_a_zone_is_this_machines_and_says_so() {
    let log = format!("[{DAY} 05:02:45] {BY_GID}");
    let found = explain_in(&TimeZone::posix("EET-2").unwrap(), &log, vec![flapped("mlx5_1")]);
    assert_eq!(found.cause(), (Cause::Link, false));
    assert!(found.text.contains("went down at 05:02:11 +02:00") && found.text.contains("no zone"));
    assert_eq!(explain(&log, vec![flapped("mlx5_1")]).cause().0, Cause::Network);
}

#[test]
fn what_a_report_cannot_tell_is_said() {
    let history = |found: &Outcome| found.explanation.connections[0].peer.as_ref().unwrap().history;
    let timeless = explain(BY_GID, vec![flapped("mlx5_1")]);
    assert_eq!((timeless.cause().0, history(&timeless)), (Cause::Network, EventCoverage::Recent));
    assert!(timeless.text.contains("maybe unrelated: n2's mlx5_1 went down"), "{}", timeless.text);

    assert_eq!(history(&explain(&at("13:00:00", BY_GID), vec![host(2)])), EventCoverage::TooOld);
    let by_name = at("03:00:00", &TIMEOUT.replace("10.0.0.2", "n2"));
    assert_eq!(history(&explain(&by_name, vec![node("n2")])), EventCoverage::Unknown);
}

#[test]
fn a_finding_is_blamed_on_the_peers_rail_and_on_no_other() {
    let with_finding = |number, code, device| {
        let mut report = host(number);
        let finding = Finding {
            severity: Severity::Fail,
            scope: Scope::Node,
            ..Finding::new(code, "Wrong.")
        }
        .for_device(device);
        report.findings.push(finding);
        explain(BY_GID, vec![host(1), (report)]).cause()
    };
    for (code, cause) in [
        (Code::GidIndexWrong, Cause::Gid),
        (Code::LinkFlapping, Cause::Link),
        (Code::MtuDiffers, Cause::Mtu),
        (Code::PkeyUnusable, Cause::Pkey),
    ] {
        assert_eq!(with_finding(2, code, "mlx5_1"), (cause, false));
        assert_eq!(with_finding(2, code, "mlx5_0").0, Cause::Network);
        assert_eq!(with_finding(3, code, "mlx5_1").0, Cause::Network);
    }
}

#[test]
fn a_finding_is_blamed_only_for_a_message_that_it_can_cause() {
    let mut report = host(1);
    for code in [Code::RailSlow, Code::AcsRedirect, Code::LinkLayersMixed, Code::NoUserContexts] {
        report.findings.push(Finding {
            severity: Severity::Warn,
            scope: Scope::Node,
            ..Finding::new(code, "Wrong.")
        });
    }
    for (log, code) in [
        ("n1: cq completion failed status 4", Some("acs_redirect")),
        ("n1:7:9 NCCL WARN Attempted to merge incompatible devices", Some("link_layers_mixed")),
        ("n1.77hfi_userinit: assign_context command failed: busy", Some("no_user_contexts")),
        ("n1: cq completion failed status 13", None),
    ] {
        let found = explain(log, vec![report.clone()]).explanation.conclusion;
        assert_eq!(
            found.unwrap().finding.map(|it| it.finding.code.to_string()).as_deref(),
            code,
            "{log}"
        );
    }
}

#[test]
fn hosts_that_were_found_ok_are_not_to_be_checked_again() {
    let advises_check = |log| explain(log, vec![host(1)]).text.contains("rdma-health check");
    assert!(!advises_check("n1: Couldn't allocate MR"));
    assert!(advises_check("n9: Couldn't allocate MR"));
}

#[test]
fn no_log_makes_the_connections_many() {
    let line = |n| TIMEOUT.replace("10.0.0.2", &format!("10.1.{}.{}", n / 200, n % 200)) + "\n";
    let found = explain(&(0..2000).map(line).collect::<String>(), vec![host(1)]);
    assert_eq!(
        (found.explanation.connections.len(), found.explanation.matches[0].count),
        (256, 2000)
    );
    assert!(found.text.contains("--json has 251 more connections."), "{}", found.text);
}
