use std::collections::BTreeSet;
use std::io::Write;
use std::process::Command;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(10791),
        failure_persistence: None,
        ..Config::default()
    }
}

fn expand(text: &str) -> Vec<String> {
    Hostlist::parse(text).unwrap().iter().collect()
}

#[test]
fn lists_expand_in_order_and_keep_their_padding() {
    for (list, names) in [
        ("head,n[004-006,010]", "head n004 n005 n006 n010"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[08-010]", "n08 n09 n10"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
        (" a,,b\r\n\tc,", "a b c"),
        ("10.0.0.[1-2]:9000", "10.0.0.1:9000 10.0.0.2:9000"),
    ] {
        assert_eq!(expand(list).join(" "), names);
    }
}

#[test]
fn malformed_and_huge_lists_are_refused() {
    let range = |text: &str| Error::Range(text.into());
    for (list, error) in [
        (" ,", Error::Empty),
        ("n[1-3", Error::Unclosed),
        ("n1]", Error::Character(']')),
        ("n*", Error::Character('*')),
        ("n[]", range("")),
        ("n[3-1]", range("3-1")),
        ("n[1-]", range("1-")),
        ("n[+1]", range("+1")),
        ("n[1, 2]", range(" 2")),
        ("n[[1]]", range("[1")),
        ("n[1-99999999999999999999]", range("1-99999999999999999999")),
        ("n[0-200000]", Error::TooMany),
        ("a[1-150000],b[1-150000]", Error::TooMany),
        (&"[1-999999999]".repeat(9), Error::TooMany),
        (&"[1]".repeat(300), Error::NameTooLong),
    ] {
        assert_eq!(Hostlist::parse(list), Err(error), "{list}");
    }
    assert_eq!(expand("n[1-200000]").len(), 200_000);
}

#[test]
fn membership_heeds_padding_but_not_case() {
    let list = Hostlist::parse("head,n[004-008]").unwrap();
    let found = ["HEAD", "n008", "n8", "n009", "hea"].map(|host| list.contains(host));
    assert_eq!(found, [true, true, false, false, false]);
}

#[test]
fn folding_is_tight() {
    for list in [
        "head,n[004-008,010]",
        "n[8-11]",
        "n[098-102]",
        "n7",
        "r[1-40]n[01-16]",
        "r[1-2]n[5]",
        "r1n[1-4],r2n[1-3]",
        "n[1-9].hpc2.example",
        "n[1-9]:9000",
    ] {
        assert_eq!(fold(expand(list).iter().rev()), list);
    }
    assert_eq!(fold([""; 0]), "");
}

/// Generates hostlists in the syntax that every version of Slurm accepts.
fn slurm_hostlist() -> impl Strategy<Value = String> {
    let range = (0..120u32, 0..4u32, 1..4usize).prop_map(|(first, more, width)| match more {
        0 => format!("{first:0width$}"),
        _ => format!("{first:0width$}-{}", first + more),
    });
    let bracket = ("[a-c][0-2]?-?", vec(range, 1..3))
        .prop_map(|(prefix, ranges)| format!("{prefix}[{}]", ranges.join(",")));
    let pattern = prop_oneof!["[a-c]{1,3}[0-9]{0,3}", vec(bracket, 1..4).prop_map(|b| b.concat())];
    vec(pattern, 1..4).prop_map(|patterns| patterns.join(","))
}

#[test]
fn expansion_and_folding_agree_with_scontrol() {
    if Command::new("scontrol").arg("--version").output().is_err() {
        // Writes to standard error directly, because the test harness captures `eprintln!`.
        writeln!(std::io::stderr(), "SKIPPED: hostlists against scontrol, not installed").unwrap();
        return;
    }
    let mut conf = tempfile::NamedTempFile::new().unwrap();
    conf.write_all(b"ClusterName=test\nSlurmctldHost=localhost\n").unwrap();
    let scontrol = |list: &str| -> Vec<String> {
        let mut command = Command::new("scontrol");
        let output = command.env("SLURM_CONF", conf.path()).args(["show", "hostnames", list]);
        let output = String::from_utf8(output.output().unwrap().stdout).unwrap();
        output.lines().map(String::from).collect()
    };
    let outcome = TestRunner::new(seeded(150)).run(&slurm_hostlist(), |list| {
        // Compare sorted: with three or more brackets, Slurm expands the names in another order.
        let (mut ours, mut theirs) = (expand(&list), scontrol(&list));
        ours.sort();
        theirs.sort();
        prop_assert_eq!(&ours, &theirs);
        let refolded = BTreeSet::from_iter(scontrol(&fold(&ours)));
        prop_assert_eq!(refolded, BTreeSet::from_iter(ours));
        Ok(())
    });
    outcome.unwrap();
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn folding_round_trips(names in vec("[ab]?[019]{0,3}[x.]?[019]{1,2}(-ib|9{18})?", 1..60)) {
        let mut unfolded = expand(&fold(&names));
        unfolded.sort();
        prop_assert_eq!(unfolded, Vec::from_iter(BTreeSet::from_iter(names)));
    }

    #[test]
    fn whatever_parses_contains_its_names(text in r"[n0-2\[\],é -]{0,12}") {
        if let Ok(list) = Hostlist::parse(&text) {
            prop_assert!(list.iter().take(20).all(|name| list.contains(&name)));
        }
    }
}
