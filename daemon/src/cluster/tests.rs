//! Tests that turn reports into a survey, without a network.

use std::time::SystemTime;

use super::builder::SurveyBuilder;
use super::fixtures::{KIB_64, all_findings, head, node, prediction, starved, summarize, survey};
use super::view::text;
use super::view::{ClusterFinding, Survey};
use crate::report::*;

fn changed(mut report: Report, change: impl FnOnce(&mut Report)) -> Report {
    change(&mut report);
    report
}

fn findings(summary: &Survey) -> Vec<String> {
    let line = |shared: &ClusterFinding| {
        let (hosts, affected) = (shared.hosts.folded(), shared.affected.folded());
        format!("{} {} {hosts} {affected}", shared.finding.severity, shared.finding.code)
    };
    all_findings(summary).into_iter().map(|shared| line(shared).trim().to_owned()).collect()
}

fn by_fix(survey: &Survey) -> Vec<&ClusterFinding> {
    all_findings(survey).into_iter().flat_map(ClusterFinding::by_fix).collect()
}

fn differences(summary: &Survey) -> Vec<String> {
    let all = summary.groups.iter().flat_map(|g| g.differences.iter().map(move |d| (g, d)));
    all.map(|(g, d)| format!("{} {}: {} / {}", g.hosts.folded(), d.setting, d.value, d.usual))
        .collect()
}

#[test]
fn a_low_submit_host_is_joined_with_the_nodes_that_it_starves_and_no_others() {
    let summary = summarize([
        head("head", KIB_64),
        head("login", Limit::Unlimited),
        node("n004"),
        changed(node("n005"), |r| r.launchers[0].job.memlock.hard = None),
        changed(node("other"), |r| r.cluster = Some("beta".into())),
        changed(node("refuses"), |r| r.launchers[0].job.memlock.from_submitter = false),
        changed(node("nohca"), |r| r.devices.clear()),
        starved("own", KIB_64, 1),
    ]);
    assert_eq!(
        findings(&summary),
        ["fail memlock_low own", "fail slurm_propagates_low_memlock head n[004-005]"]
    );
    let joined = &all_findings(&summary)[1].finding;
    assert!(joined.summary.starts_with("jobs submitted from head get 64 KiB on n[004-005]"));
    assert_eq!((joined.scope, &joined.fix.commands[..]), (Scope::Submit, &["raise-it".into()][..]));
}

#[test]
fn a_finite_limit_fails_only_on_nodes_that_need_more() {
    let stock = || head("head", Limit::Finite(257_581_056));
    let summary = summarize([stock(), node("n1")]);
    assert_eq!(findings(&summary), ["warn slurm_propagates_limited_memlock head n1"]);
    assert_eq!(summary.status, Status::Warn);

    let gpu = changed(node("gpu1"), |r| r.required_memlock = Some(384 << 20));
    let summary = summarize([stock(), node("n1"), gpu]);
    assert_eq!(findings(&summary), ["fail slurm_propagates_low_memlock head gpu1"]);
    assert_eq!(summary.status, Status::Fail);
}

#[test]
fn a_submit_host_keeps_its_own_finding_when_no_node_was_asked() {
    let summary = summarize([head("head", KIB_64)]);
    assert_eq!(findings(&summary), ["fail slurm_propagates_low_memlock head"]);
}

#[test]
fn nothing_is_joined_when_the_submit_host_does_not_propagate() {
    let quiet = changed(head("head", KIB_64), |r| {
        r.launchers[0].propagation = Some(Propagation::default());
        (r.status, r.findings) = (Status::Ok, vec![]);
    });
    let summary = summarize([quiet, node("n1")]);
    assert_eq!((summary.status, findings(&summary)), (Status::Ok, vec![]));
}

#[test]
fn a_stale_report_is_unknown_says_why_and_fails_nothing() {
    let stale = changed(head("head", KIB_64), |r| {
        (r.status, r.findings) = (Status::Unknown, vec![]);
        let state = SourceState::Timeout;
        r.sources.push(Source { name: "cycle".into(), state, ..Source::default() });
    });
    let survey = survey([stale, node("n1")], None);
    assert_eq!((survey.status, findings(&survey)), (Status::Unknown, vec![]));
    assert!(text::text(&survey).contains("? not known: cycle (timeout)"));
}

#[test]
fn equal_findings_are_one_whatever_the_pid_but_another_limit_is_another() {
    let summary = summarize([
        starved("n1", KIB_64, 811),
        starved("n2", KIB_64, 90210),
        starved("n3", Limit::Finite(32 << 10), 811),
    ]);
    assert_eq!(findings(&summary), ["fail memlock_low n[1-2]", "fail memlock_low n3"]);
    assert!(all_findings(&summary)[0].finding.summary.contains("pid 811"));
}

#[test]
fn each_kind_of_drift_is_shown_against_the_commonest_value() {
    let daemon = |soft| {
        let limits = Limits::from_fn(|_| Bounds::new(soft, Limit::Unlimited));
        Daemon {
            limits: Limits { nofile: limits.nofile, ..Limits::default() },
            ..Daemon::default()
        }
    };
    let usual = |name| changed(node(name), |r| r.launchers[0].daemons = vec![daemon(KIB_64)]);
    type Change<'a> = &'a dyn Fn(&mut Report);
    let cases: [(Change, &str); 7] = [
        (&|r| r.devices[0].firmware = Some("28.1".into()), "MT4129 firmware: 28.1 / 28.39.1002"),
        (&|r| r.devices[0].caps = [("max_qp".into(), 8)].into(), "MT4129 max_qp: 8 / 131072"),
        (
            &|r| r.devices[0].ports[0].rate_gbps = Some(100.0),
            "active ports: 1 x 100 Gb/s / 1 x 400 Gb/s",
        ),
        (
            &|r| r.devices.push(Device { usable: false, ..r.devices[0].clone() }),
            "devices: 2 x MT4129 / 1 x MT4129",
        ),
        (
            &|r| r.launchers[0].job.memlock.soft = Some(KIB_64),
            "slurm job memlock: 64 KiB/unlimited / unlimited",
        ),
        (
            &|r| r.launchers[0].daemons.push(daemon(Limit::Finite(1024))),
            "slurm daemon nofile: 1024/unlimited / 65536/unlimited",
        ),
        (
            &|r| r.launchers[0].propagation = Some(Propagation::default()),
            "slurm propagates: none / memlock",
        ),
    ];
    for (change, expected) in cases {
        let summary = summarize([changed(usual("n1"), change), usual("n2"), usual("n3")]);
        assert_eq!(differences(&summary), [format!("n1 {expected}")]);
        assert_eq!(summary.status, Status::Warn);
    }
}

#[test]
fn what_rightly_differs_is_not_drift() {
    let old_firmware = |r: &mut Report| r.devices[0].firmware = Some("12.0".into());
    let extra = |device: Device| move |r: &mut Report| r.devices.push(device);
    let summary = summarize([
        node("n1"),
        node("n2"),
        head("head", Limit::Unlimited),
        changed(head("login", Limit::Unlimited), |r| r.devices = node("").devices),
        changed(changed(node("gpu"), old_firmware), |r| r.class = Some("gpu".into())),
        changed(changed(node("beta"), old_firmware), |r| r.cluster = Some("beta".into())),
        changed(node("unused-port"), |r| r.devices[0].ports[1].rate_gbps = Some(2.5)),
        changed(node("unknown"), |r| r.launchers[0].job.memlock = Prediction::default()),
        changed(node("no-caps"), |r| r.devices[0].caps.clear()),
        changed(node("busy"), |r| r.devices[0].in_use = [("qp".into(), 9)].into()),
        changed(node("vf"), extra(Device { virtual_function: true, ..Device::default() })),
        changed(node("nvswitch"), extra(Device { management: true, ..Device::default() })),
        changed(node("blind"), |r| {
            r.devices.clear();
            r.sources.push(Source { name: "sysfs".into(), ..Source::default() });
        }),
    ]);
    assert_eq!((differences(&summary), summary.status), (vec![], Status::Ok));
}

#[test]
fn limits_that_follow_ram_are_alike_and_so_are_fixed_ones() {
    let with = |name, ram: u64, memlock: u64, nproc: u64| {
        changed(node(name), |r| {
            r.memory_bytes = Some(ram);
            r.launchers[0].job.memlock = prediction(Limit::Finite(memlock), false);
            r.launchers[0].job.nproc = prediction(Limit::Finite(nproc), false);
        })
    };
    let (small, large) = (2_060_656_640, 270_000_000_000);
    let derived = [with("n1", small, 257_581_056, 7718), with("n2", large, large / 8, 1_029_561)];
    let fixed = [with("n1", small, 256 << 20, 8192), with("n2", large, 256 << 20, 8192)];
    for pair in [derived, fixed] {
        assert_eq!(summarize(pair).groups.len(), 1);
    }
}

#[test]
fn two_reports_with_one_name_both_count() {
    let summary = summarize([node("localhost"), starved("localhost", KIB_64, 1)]);
    assert_eq!(findings(&summary), ["fail memlock_low target1"]);
}

#[test]
fn text_fits_80_columns_and_a_peers_words_stay_text() {
    let hostile = "\x1b[2J\r\u{202e}x";
    let odd = changed(starved(hostile, KIB_64, 1), |r| {
        (r.class, r.cluster) = (Some("\x07".into()), Some(hostile.into()));
        r.findings[0].fix.commands = vec![hostile.into()];
        r.findings[0].evidence = vec![Evidence::new(hostile, hostile).expecting(hostile)];
    });
    let scattered = (0..300).map(|number| node(&format!("n{:04}", number * 3)));
    let drifted = changed(node("n9"), |r| r.devices[0].firmware = Some(hostile.into()));
    let text = text::text(&survey(scattered.chain([head("head", KIB_64), odd, drifted]), None));
    for line in text.lines() {
        assert!(line.len() <= 80 && line.bytes().all(|b| (b' '..=b'~').contains(&b)), "{line:?}");
    }
    assert!(text.contains("0897") && text.contains("! MT4129 firmware: \\u{1b}[2J"), "{text}");
}

#[test]
fn a_submit_hosts_own_word_on_a_fault_that_it_can_see_stands() {
    let low =
        |change: fn(&mut Report)| summarize([changed(head("head", KIB_64), change), node("n1")]);
    let warns = low(|r| (r.status, r.findings[0].severity) = (Status::Warn, Severity::Warn));
    assert_eq!(findings(&warns), ["warn slurm_propagates_low_memlock head n1"]);
    assert!(all_findings(&warns)[0].finding.summary.ends_with("It sends little."));
    assert_eq!(warns.status, Status::Warn);

    let silent = low(|r| (r.status, r.findings) = (Status::Ok, vec![]));
    assert_eq!((silent.status, findings(&silent)), (Status::Ok, vec![]));
    let one_user = low(|r| (r.status, r.findings[0].scope) = (Status::Ok, Scope::Job));
    assert_eq!(one_user.status, Status::Ok);
}

#[test]
fn a_silenced_warning_does_not_hide_what_only_the_nodes_show() {
    let silent = || {
        let stock = head("head", Limit::Finite(256 << 20));
        Report { status: Status::Ok, findings: vec![], ..stock }
    };
    assert_eq!(summarize([silent(), node("n1")]).status, Status::Ok);
    let gpu = changed(node("gpu1"), |r| r.required_memlock = Some(384 << 20));
    let summary = summarize([silent(), gpu]);
    assert_eq!(findings(&summary), ["fail slurm_propagates_low_memlock head gpu1"]);
    assert_eq!(summary.status, Status::Fail);
}

#[test]
fn a_limit_travels_only_within_one_launcher() {
    let other = changed(node("n2"), |r| r.launchers[0].name = "other".into());
    let summary = summarize([head("head", KIB_64), node("n1"), other]);
    assert_eq!(findings(&summary), ["fail slurm_propagates_low_memlock head n1"]);
}

#[test]
fn each_host_is_offered_its_own_fix_and_a_thousand_fixes_are_one_paragraph() {
    let fixes: [fn(u32) -> Fix; 3] = [
        |number| Fix::advice("Raise it.").run(format!("prlimit --pid {number}")),
        |number| Fix::advice("Restart it.").then_restart(format!("restart daemon@{number}")),
        |number| Fix::advice(format!("Edit line {number}.")),
    ];
    for fix in fixes {
        let own =
            |at| changed(starved(&format!("n{at}"), KIB_64, at), |r| r.findings[0].fix = fix(at));
        let survey = survey((1000..2000).map(own), None);
        assert_eq!((survey.faults.len(), by_fix(&survey).len()), (1, 1000));
        for (at, shared) in (1000..).zip(by_fix(&survey)) {
            assert_eq!((shared.hosts.folded(), &shared.finding.fix), (format!("n{at}"), &fix(at)));
        }
        let text = text::text(&survey);
        assert!(
            text.contains("memlock_low on n[1000-1999]") && text.lines().count() < 30,
            "{text}"
        );
        assert!(text.contains("For n1001 only") && text.contains("For n[1003-1999] the"), "{text}");

        let own = |at| changed(head(&format!("h{at}"), KIB_64), |r| r.findings[0].fix = fix(at));
        let joined = summarize([own(1), own(2), node("n1")]);
        assert_eq!(
            by_fix(&joined).iter().map(|it| it.finding.fix.clone()).collect::<Vec<_>>(),
            [fix(1), fix(2)]
        );
    }
}

#[test]
fn rounding_to_a_double_is_no_drift() {
    let with =
        |name, cap| changed(node(name), |r| r.devices[0].caps = [("page".into(), cap)].into());
    let pair = [with("n1", 0xffff_ffff_ffff_f000), with("n2", 18_446_744_073_709_548_000)];
    assert_eq!(summarize(pair).groups.len(), 1);
}

#[test]
fn old_reports_are_named_and_count_only_against_a_limit_that_was_given() {
    let dated = |name, at: &str| Report { collected_at: at.into(), ..node(name) };
    let reports = || {
        [
            dated("n1", "2030-06-01T11:30:00Z"),
            dated("n2", "2027-01-01T00:00:00Z"),
            dated("n3", "2027-01-02T00:00:00Z"),
        ]
    };
    let noted = survey(reports(), None);
    let text = text::text(&noted).replace("\n  ", " ");
    assert!(text.starts_with("3 hosts: OK (3 ok, 2 from old reports)"), "{text}");
    let note = "OLD n[2-3]: the report is 3 years old (2027-01-01T00:00:00Z), 3 years older than";
    assert!(text.contains(note), "{text}");
    for (limit, status, old) in
        [("10y", Status::Ok, 0), ("1h", Status::Unknown, 1), ("1m", Status::Unknown, 2)]
    {
        let survey = survey(reports(), humantime::parse_duration(limit).ok());
        assert_eq!((survey.status, survey.gaps.old.len()), (status, old), "{limit}");
    }

    let odd = survey([node("n1"), dated("n2", "2099-01-01T00:00:00Z"), dated("n3", "")], None);
    let text = text::text(&odd);
    assert!(text.contains("n2: dated 2099-01-01T00:00:00Z, 68 years ahead"), "{text}");
    assert!(text.contains("n3: the report has no date in UTC") && !text.contains("OLD"), "{text}");
}

#[test]
fn a_huge_value_does_not_flood_the_text() {
    let huge = changed(node("n3"), |r| r.devices[0].firmware = Some("2 ".repeat(35_000)));
    let odd = changed(node("n4"), |r| r.class = Some("c".repeat(70_000)));
    assert!(text::text(&survey([node("n1"), node("n2"), huge, odd], None)).len() < 3000);
}

fn short_of_ports(name: &str, summary: &str, advice: &str) -> Report {
    let finding = Finding::new(Code::TooFewActivePorts, summary).with_fix(Fix::advice(advice));
    Report { status: Status::Fail, findings: vec![finding], ..node(name) }
}

#[test]
fn hosts_whose_names_are_letters_of_the_summary_share_one_finding() {
    let survey = summarize(["a", "b", "c"].map(|name| short_of_ports(name, "a bad cable", "")));
    assert_eq!(findings(&survey), ["fail too_few_active_ports a,b,c"]);
    assert_eq!(survey.faults[0][0].example_host, None);
}

#[test]
fn neither_a_figure_nor_a_rewording_changes_the_hosts_of_a_finding() {
    let survey = summarize([
        short_of_ports("n1", "1 port is down.", "Check the cable."),
        short_of_ports("n2", "2 ports are down.", "Check the cable."),
        short_of_ports("n3", "The class needs more ports.", "Look at the switch."),
    ]);
    assert_eq!(findings(&survey), ["fail too_few_active_ports n[1-3]"]);
    assert_eq!(survey.faults[0][0].example_host.as_deref(), Some("n1"));
    let advised =
        by_fix(&survey).into_iter().map(|it| (it.hosts.folded(), &*it.finding.fix.summary));
    let expected = [("n[1-2]".into(), "Check the cable."), ("n3".into(), "Look at the switch.")];
    assert_eq!(Vec::from_iter(advised), expected);
    let text = text::text(&survey);
    assert!(text.contains("example is from n1") && text.contains("On n3: The class"), "{text}");
}

#[test]
fn each_field_of_a_finding_tells_faults_apart() {
    let changes: [fn(&mut Finding); 9] = [
        |it| it.code = Code::RailDown.into(),
        |it| it.severity = Severity::Warn,
        |it| it.leaves_unknown = true,
        |it| it.scope = Scope::Job,
        |it| it.launcher = Some("slurm".into()),
        |it| it.resource = Some("nofile".into()),
        |it| it.device = Some("mlx5_1".into()),
        |it| it.port = Some(2),
        |it| it.step = Some("cq".into()),
    ];
    for change in changes {
        let odd = changed(short_of_ports("n2", "", ""), |r| change(&mut r.findings[0]));
        assert_eq!(summarize([short_of_ports("n1", "", ""), odd]).faults.len(), 2);
    }
}

#[test]
fn two_findings_of_one_host_stay_two_even_if_only_their_words_differ() {
    let findings = ["pam", "sysfs"].map(|source| Finding::new(Code::SourceUnreadable, source));
    let host = |name| Report { findings: findings.to_vec(), ..node(name) };
    let survey = summarize([host("n1"), host("n2")]);
    let listed = all_findings(&survey).into_iter().map(|it| (&it.finding, it.hosts.0.len()));
    assert_eq!(Vec::from_iter(listed), [(&findings[0], 2), (&findings[1], 2)]);
}

#[test]
fn a_submit_host_is_listed_once_when_only_it_starves_a_node() {
    let gpu = changed(node("gpu1"), |r| {
        r.required_memlock = Some(384 << 20);
        r.launchers[0].job.memlock = prediction(Limit::Finite(512 << 20), true);
    });
    let [h1, h2] =
        [("h1", 256), ("h2", 900)].map(|(name, mib)| head(name, Limit::Finite(mib << 20)));
    let expected =
        ["fail slurm_propagates_low_memlock h1 gpu1", "warn slurm_propagates_limited_memlock h2"];
    assert_eq!(findings(&summarize([h1, h2, gpu])), expected);
}

#[test]
fn the_status_is_the_gravest_of_the_hosts_own_and_of_what_the_comparison_adds() {
    use Status::*;
    for (own, has_drift, has_unread, expected) in [
        (&[Ok, Ok][..], false, false, Ok),
        (&[], false, false, Unknown),
        (&[Ok, Warn], false, false, Warn),
        (&[Ok, Ok], true, false, Warn),
        (&[Ok], false, true, Unknown),
        (&[Fail, Ok], true, true, Fail),
    ] {
        let mut builder = SurveyBuilder::new(own.len() + 1, None);
        for (index, &status) in own.iter().enumerate() {
            let mut report = Report { status, ..node(&format!("n{index}")) };
            report.devices[0].firmware = has_drift.then(|| index.to_string());
            builder.add(index, report);
        }
        if has_unread {
            builder.add_unread(own.len(), "no answer".into());
        }
        let survey = builder.finish(|index| index.to_string(), SystemTime::now(), None);
        assert_eq!(survey.status, expected, "{own:?} {has_drift} {has_unread}");
    }
}
