mod fabric;
mod first_cause;
mod nccl_setup;
mod ranking;
mod reports;
mod stamps;
mod unlisted;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::tz::TimeZone;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;

use super::conclude::Conclusion;
use super::entry::Match;
use super::messages::{Cause, Level, Message, Stack, Step};
use super::read_ahead::ReadAhead;
use super::{Reports, conclude, known, needles, render, scan};
use crate::cluster::fixtures::{KIB_64, head, node, starved, summarize};
use crate::report::{Code, Finding, Limit, Report, Scope, Severity, Status};
use crate::units::hostlist::tests::seeded;

fn matches(log: impl AsRef<[u8]>) -> Vec<Match> {
    scan(log.as_ref(), false).unwrap().matches
}

fn samples() -> Vec<(&'static str, &'static str)> {
    include_str!("samples.txt").lines().skip(1).map(|l| l.split_once(" | ").unwrap()).collect()
}

fn verdicts(log: impl AsRef<[u8]>) -> Vec<String> {
    let verdict = |m: &Match| {
        let hosts = if m.hosts.is_empty() { "-".into() } else { m.folded_hosts() };
        format!("{} {} {} {hosts}", m.stack, m.step, m.cause)
    };
    matches(log).iter().map(verdict).collect()
}

fn ucx(host: &str, kbytes: u64) -> String {
    format!(
        "[1700000000.0] [{host}:39:0] ib_iface.c:1060 UCX  ERROR ibv_create_cq(cqe=4096) failed: \
         Cannot allocate memory : Please set max locked memory (ulimit -l) to 'unlimited' \
         (current: {kbytes} kbytes)\n"
    )
}

fn open_mpi(host: &str, limit: &str) -> String {
    format!(
        "The OpenFabrics (openib) BTL failed to initialize while trying to\n\n  Local host:    \
         {host}\n  Function:      ibv_create_cq()\n  Device:        mlx4_0\n  Memlock limit: \
         {limit}\n{}\n",
        "-".repeat(74)
    )
}

fn conclusion(log: &str, reports: Vec<Report>) -> Conclusion {
    let cluster = (!reports.is_empty()).then(|| Reports {
        survey: summarize(reports),
        connections: Vec::new(),
        runtimes: Default::default(),
        zone: TimeZone::UTC,
    });
    conclude(scan(log.as_bytes(), false).unwrap(), cluster).conclusion.unwrap()
}

#[test]
fn each_sample_gets_its_stack_step_cause_and_host() {
    for (expected, line) in samples() {
        assert_eq!(verdicts(line), [expected], "{line}");
    }
}

#[test]
fn the_noise_of_healthy_jobs_is_not_a_failure() {
    let log = "\
        [1.0] [n1:7:0] ib_md.c:1 UCX  DEBUG ibv_reg_dmabuf_mr() failed: Operation not supported\n\
        [1.0] [n1:7:0] ib_md.c:1 UCX  DIAG  ibv_open_device(mlx5_4) failed: Permission denied\n\
        n1:1:1 [0] NCCL INFO Call to ibv_reg_mr_iova2 failed with error Invalid argument\n\
        n1:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB ; OOB ib0:10.0.0.1<0>\n\
        libfabric:9:1::verbs:core:vrb_get_qp_cap():1<info> ibv_create_qp: Invalid argument (22)\n\
        libibverbs: Warning: couldn't load driver 'libvmw_pvrdma-rdmav34.so': No such file\n\
        WARNING: There was an error initializing an OpenFabrics device.\n\
        n3:20229:  open_hca: device mthca0 not found\n\
        checking for ibv_create_cq in -libverbs... yes\n\
        test_ibv_reg_mr: 12 passed, 0 failed\n\
        42 |     perror(\"ibv_reg_mr failed\");\n\
        max locked memory       (kbytes, -l) 64\n\
        Memlock limit: 65536\n\
        malloc: Cannot allocate memory\n";
    assert_eq!(verdicts(log), [""; 0]);
    let beside_a_failure = matches(format!("{log}No IB devices found\n"));
    assert_eq!(beside_a_failure.iter().filter(|m| m.level == Level::Context).count(), 4);
}

#[test]
fn messages_on_one_line_are_listed_in_their_order() {
    let [nvshmem, plain] = ["NVSHMEM WARN ibv_reg_mr failed", "ibv_reg_mr failed"];
    let stacks = |log: String| matches(log).iter().map(|it| it.stack).collect::<Vec<_>>();
    assert_eq!(stacks(format!("{nvshmem}\r{plain}")), [Stack::Nvshmem, Stack::Application]);
    assert_eq!(stacks(format!("{plain}\r{nvshmem}")), [Stack::Application, Stack::Nvshmem]);
}

#[test]
fn a_finding_that_several_hosts_share_is_quoted_as_an_example() {
    let found =
        conclusion(&ucx("n2", 64), vec![starved("n1", KIB_64, 7), starved("n2", KIB_64, 8)]);
    assert_eq!(found.finding.unwrap().example_host.as_deref(), Some("n1"));
    assert!(found.summary.contains("For example, on n1"), "{}", found.summary);
}

#[test]
fn a_thousand_ranks_fold_into_one_entry_for_each_limit() {
    let ranks = (0..1000).map(|rank| ucx(&format!("n{:03}", rank / 8), 64));
    let found = matches(ranks.chain([ucx("odd", 8192)]).collect::<String>());
    let seen: Vec<_> = found.iter().map(|m| (m.line, m.count, m.folded_hosts())).collect();
    assert_eq!(seen, [(1, 1000, "n[000-124]".into()), (1001, 1, "odd".into())]);
}

#[test]
fn no_log_makes_the_entries_many_or_loses_a_count() {
    let found = matches((1..=2000).map(|kbytes| ucx("n1", kbytes)).collect::<String>());
    assert_eq!((found.len(), found.iter().map(|m| m.count).sum::<u64>()), (101, 2000));
}

#[test]
fn open_mpis_help_text_is_read_over_its_lines() {
    let log = open_mpi("n1", "65536") + &open_mpi("n2", "65536") + &open_mpi("n3", "unlimited");
    assert_eq!(verdicts(&log), ["openmpi cq memlock n[1-2]", "openmpi cq undetermined n3"]);
    assert!(!matches(&log)[1].suspects.contains(&Cause::Memlock));

    let bare = "The OpenFabrics (openib) BTL failed to initialize\n...\nMemlock limit: 65536";
    assert_eq!((matches(bare)[0].step, matches(bare)[0].memlock), (Step::Mr, Some(KIB_64)));
    assert_eq!(matches(bare.replace("...", &"text\n".repeat(50)))[0].memlock, None);
}

#[test]
fn a_message_is_found_once_wherever_a_huge_line_is_cut() {
    for padding in (63_900..66_000).step_by(53) {
        let log =
            format!("{} {} {}\nend\n", ".".repeat(padding), ucx("n1", 64).trim(), ".".repeat(2000));
        let scan = scan(log.as_bytes(), false).unwrap();
        let seen: Vec<_> = scan.matches.iter().map(|m| (m.line, m.count, m.memlock)).collect();
        assert_eq!((scan.lines, seen), (2, vec![(1, 1, Some(KIB_64))]), "{padding}");
    }
}

#[test]
fn a_warning_accounts_only_for_a_failure_that_it_could_cause() {
    let warning = "libibverbs: Warning: RLIMIT_MEMLOCK is 32768 bytes.\n";
    let fits = conclusion(&format!("{warning}Couldn't allocate MR"), vec![]);
    assert_eq!((fits.cause, fits.certain), (Cause::Memlock, false));
    let unrelated = conclusion(&format!("{warning}No IB devices found"), vec![]);
    assert_eq!(unrelated.cause, Cause::Undetermined);
    assert_eq!(conclude(scan(warning.as_bytes(), false).unwrap(), None).status, Status::Warn);
}

#[test]
fn timeouts_that_follow_a_failure_are_not_its_cause() {
    let log = "Couldn't allocate MR\n[n1:7:0:7] Transport retry count exceeded on mlx5_0:1/IB";
    assert_eq!(conclusion(log, vec![]).cause, Cause::Undetermined);
}

#[test]
fn the_reports_name_the_submit_host_whose_limit_the_log_states() {
    let reports =
        || vec![head("head", KIB_64), head("login", Limit::Finite(8 << 20)), node("n004")];
    for (kbytes, summary) in
        [(64, "head's 64 KiB was propagated."), (8192, "login's 8 MiB was propagated.")]
    {
        let found = conclusion(&ucx("N004.example", kbytes), reports());
        assert_eq!((found.summary.as_str(), found.certain), (summary, true));
    }
    let other_limit = conclusion(&ucx("n004", 128), reports());
    assert!(other_limit.finding.is_none() && other_limit.summary.contains("No report shows"));
    let unstated = conclusion("Couldn't allocate MR", reports());
    assert_eq!((unstated.cause, unstated.certain), (Cause::Memlock, false));
}

#[test]
fn a_finding_is_blamed_only_on_its_own_hosts_and_for_what_it_can_cause() {
    let mut full = node("n3");
    full.findings.push(Finding {
        severity: Severity::Warn,
        scope: Scope::Node,
        ..Finding::new(Code::FirmwareRefused, "Full.")
    });
    let reports = || vec![head("head", KIB_64), starved("n1", KIB_64, 7), node("n2"), full.clone()];
    let code = |log: &str| {
        conclusion(log, reports()).finding.map(|shared| shared.finding.code.to_string())
    };
    assert_eq!(code(&ucx("n1", 64)).unwrap(), "memlock_low");
    assert_eq!(code(&ucx("n2", 64)).unwrap(), "slurm_propagates_low_memlock");
    assert_eq!(code(&open_mpi("n3", "unlimited")).unwrap(), "firmware_refused");
    assert_eq!(code(&open_mpi("n2", "unlimited")), None);
    assert_eq!(code("n1: No IB devices found"), None);
    let unasked = conclusion("n9: Couldn't allocate MR", vec![starved("n1", KIB_64, 7)]);
    assert!(unasked.summary.ends_with("There is no report from n9."), "{}", unasked.summary);
}

#[test]
fn a_loggers_wrapping_changes_no_verdict_and_no_host() {
    let wrappings: [fn(&str) -> String; 20] = [
        |line| format!("\u{feff}{line}"),
        |line| format!("\x1b]0;title\x07\x1b(B\x1b[m{line}"),
        |line| format!("#033[31m{line}#033[0m"),
        |line| line.chars().flat_map(|c| [c, '\0']).collect(),
        |line| line.replace('\'', "&#39;").replace('<', "&lt;").replace('>', "&gt;"),
        |line| json!({"log": format!("\x1b[31m{line}\x1b[0m\n"), "stream": "stderr"}).to_string(),
        |line| format!("a-json.log:3:{}", json!({"log": line})),
        |line| json!({"log": "failed", "why": format!("because\n{line}\n")}).to_string(),
        |line| json!({"MESSAGE": line.as_bytes()}).to_string(),
        |line| json!({"textPayload": format!("starting\n\x1b[1m{line}\n")}).to_string(),
        |line| format!("2026-01-31T10:00:00.1Z stderr F {line}"),
        |line| {
            format!(
                "2026-01-31T10:00:00Z stdout P {}\n2026-01-31T10:00:01Z stdout F {}",
                &line[..15],
                &line[15..]
            )
        },
        |line| format!("slurm-4711.out:12:{line}"),
        |line| format!("logs/job.o4711:{line}"),
        |line| format!("slurm-4711.out-12-{line}"),
        |line| format!("12:{line}"),
        |line| format!("> > {line}"),
        |line| format!("MESSAGE={line}"),
        |line| BASE64_STANDARD.encode(line),
        |line| {
            format!(
                "Subject: help\n\n{}\n--end\n",
                folded(&BASE64_STANDARD.encode(line), 76, "\r\n")
            )
        },
    ];
    for (expected, line) in samples() {
        let quoted_printable = folded(&line.replace('=', "=3D"), 75, "=\r\n");
        for log in wrappings.iter().map(|wrap| wrap(line)).chain([quoted_printable]) {
            assert_eq!(verdicts(&log), [expected], "{log}");
        }
    }
}

fn folded(text: &str, column: usize, line_end: &str) -> String {
    let lines: Vec<_> = text.as_bytes().chunks(column).map(String::from_utf8_lossy).collect();
    lines.join(line_end)
}

#[test]
fn the_journal_names_the_host_where_the_message_does_not() {
    for (log, host) in [
        ("Jan 31 10:00:00 n7 bench[12]: Couldn't allocate MR", "n7"),
        ("2026-01-31T10:00:00+0000 n7 bench[12]: Couldn't allocate MR", "n7"),
        ("Sat 2026-01-31 10:00:00 UTC n7 bench[12]: Couldn't allocate MR", "n7"),
        (r#"{"MESSAGE": "Couldn't allocate MR", "_HOSTNAME": "n7"}"#, "n7"),
        ("Jan 31 10:00:00 head pdsh[12]: n7: Couldn't allocate MR", "n7"),
        ("Jan 31 10:00:00 head srun[12]: n7:1:1 NCCL WARN Call to ibv_reg_mr failed", "n7"),
        ("joblog:n7:1:1 NCCL WARN Call to ibv_reg_mr failed", "n7"),
        ("joblog:12:n7:1:1 NCCL WARN Call to ibv_reg_mr failed", "n7"),
        ("joblog:12:Couldn't allocate MR", ""),
        ("12/100 - loss: 0.1234n7:1:1 NCCL WARN Call to ibv_reg_mr failed", "n7"),
        ("10:00:00 ERROR main[12]: Couldn't allocate MR", ""),
    ] {
        assert_eq!(matches(log)[0].folded_hosts(), host, "{log}");
    }
}

#[test]
fn a_wrapped_message_is_found_at_any_width() {
    let mut missed = Vec::new();
    for (_, line) in samples() {
        for width in 40..=132 {
            let options = textwrap::Options::new(width).break_words(false);
            let by_words =
                textwrap::fill(line, options.word_splitter(textwrap::WordSplitter::NoHyphenation));
            let logs = [by_words, folded(line, width, "\n")];
            // Logs with a line that ends in `=` are skipped: they are read as quoted-printable.
            let plain = logs.into_iter().filter(|log| !log.contains("=\n"));
            missed.extend(plain.filter(|log| matches(log).is_empty()));
        }
    }
    assert_eq!(missed, [""; 0]);
}

#[test]
fn a_wrapped_message_keeps_its_host_error_and_limit() {
    let nccl = "n1:41233:41390 [3] misc/ibvwrap.cc:190 NCCL WARN Call to ibv_reg_mr failed with error Bad address";
    for line in [nccl, ucx("n1", 64).trim()] {
        let details = |log: &str| {
            matches(log)
                .iter()
                .map(|m| (m.folded_hosts(), m.errno, m.memlock, m.count))
                .collect::<Vec<_>>()
        };
        for width in [50, 60, 72, 76, 80, 100] {
            let quoted = textwrap::indent(&textwrap::fill(line, width), "> ");
            for log in [textwrap::fill(line, width), quoted, folded(line, width, "\n")] {
                assert_eq!(details(&log), details(line), "{log}");
            }
        }
    }
}

#[test]
fn neighbouring_lines_are_not_taken_for_one_message() {
    for clean in [
        "#3  0x00007f5a in ibv_reg_mr () from /lib/libibverbs.so.1\nmalloc: Cannot allocate memory",
        "checking whether the library has ibv_create_cq... yes\nit says No such file or directory",
    ] {
        assert_eq!(verdicts(clean), [""; 0]);
    }
    let log = "n1:1:1 [0] NCCL INFO comm 0x55 rank 0 nranks 2 - Init COMPLETE\n\
               rdma_setup_startup_ring(431).................: cannot create cq\nrm: Permission denied";
    let found = matches(log);
    assert_eq!((found[0].errno, found[0].hosts.len()), (None, 0));
}

const QUIET_LINES: [&str; 5] = [
    "\x1b[32mstep 4200\x1b[0m loss=0.6931 at 18250 tokens a second\r\n",
    " 42%|████████▍           | 25200/60000 [01:20<12:00,  4.80it/s]\r",
    "step 7\n\n \t\n",
    "\x1b]0;a title\x07\x1b[2K\r### ^^^ R&D\x1b\n",
    "n3:7:7 [0] NCCL INFO Channel 00/0 : 8[0] -> 0[0] [receive] via NET/IB/0/GDRDMA\n",
];

#[test]
fn a_message_is_found_wherever_a_block_or_the_buffer_ends() {
    let wrapped = textwrap::fill(&ucx("n1", 64), 60);
    for (quiet, end) in itertools::iproduct!(QUIET_LINES, [16 << 10, 128 << 10]) {
        for repeats in end / quiet.len() - 8..end / quiet.len() + 2 {
            let before = quiet.repeat(repeats) + "\n";
            let log = before.clone() + &wrapped + &quiet.repeat(500);
            let found = scan(ReadAhead::new(Vec::new(), log.as_bytes()), false).unwrap();
            let seen = Vec::from_iter(found.matches.iter().map(|it| (it.line, it.count)));
            assert_eq!(seen, [(before.lines().count() as u64 + 2, 1)], "{quiet:?} {repeats}");
            assert_eq!(found.lines, log.lines().count() as u64);
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn skimming_changes_no_result(
        pieces in vec((prop::sample::select(samples()), 40..132usize, 0..6usize, 0..400usize), 1..4),
        quiet in prop::sample::select(&QUIET_LINES[..]),
    ) {
        let mut log = String::new();
        for ((_, line), width, form, quiet_lines) in pieces {
            log += &(quiet.repeat(quiet_lines) + "\n");
            log += &match form {
                0 => folded(line, width, "\n"),
                1 => textwrap::fill(line, width),
                2 => folded(line, 75, "=\n"),
                3 => BASE64_STANDARD.encode(line),
                4 => open_mpi("n1", "65536"),
                _ => nccl_setup::log(&["n1 Using network IB", "n2 Using network IBext"]),
            };
            log += "\n";
        }
        // A buffer that holds no whole line is never skimmed.
        let in_full = scan(std::io::BufReader::with_capacity(7, log.as_bytes()), true).unwrap();
        prop_assert_eq!(&scan(log.as_bytes(), true).unwrap(), &in_full);
        prop_assert_eq!(scan(ReadAhead::new(Vec::new(), log.as_bytes()), true).unwrap(), in_full);
    }

    #[test]
    fn the_index_finds_what_a_plain_search_for_each_needle_does(
        pieces in vec((prop::sample::select(&known::ALL[..]), 0..3usize, "[ -~]{0,3}"), 1..4),
    ) {
        let piece = |(it, cut, junk): &(Message, usize, String)| {
            format!("{}{junk}", &it.needle[..it.needle.len() - cut])
        };
        let text: String = pieces.iter().map(piece).collect();
        let places = (0..text.len()).flat_map(|at| (0..known::ALL.len()).map(move |it| (at, it)));
        let plain = places.filter(|&(at, it)| text[at..].starts_with(known::ALL[it].needle));
        let mut found = needles::find(text.as_bytes(), 0..text.len(), usize::MAX);
        found.sort_unstable();
        prop_assert_eq!(found, plain.collect::<Vec<_>>());
    }

    #[test]
    fn prefixes_colours_line_ends_and_bad_bytes_change_no_verdict(
        (expected, line) in prop::sample::select(samples()),
        prefix in prop::sample::select(&["", " 17: ", "[3] ", "[1,42]<stderr>:", "[rank5]:", "99%\r"][..]),
        colour_at in any::<prop::sample::Index>(),
        end in prop::sample::select(&["", "\n", "\r\n", "\x1b[0m\r\n"][..]),
        noise in vec(0x80..=0xffu8, 0..40),
    ) {
        // pdsh's label is known only at the start of a line.
        let prefix = if line.starts_with("n12: ") { "" } else { prefix };
        let (left, right) = line.split_at(colour_at.index(line.len()));
        let line = format!("\n{prefix}{left}\x1b[1;31m{right}{end}");
        prop_assert_eq!(verdicts([&noise, line.as_bytes()].concat()), [expected]);
    }

    #[test]
    fn any_splice_of_messages_is_explained_in_plain_text(
        pieces in vec((prop::sample::select(samples()), any::<[prop::sample::Index; 2]>(), any::<[u8; 2]>()), 0..30),
    ) {
        let mut log = Vec::new();
        for ((_, line), ends, junk) in pieces {
            let [a, b] = ends.map(|end| end.index(line.len() + 1));
            log.extend([&line.as_bytes()[a.min(b) / 4..a.max(b)], &junk].concat());
        }
        let text = render::text(&conclude(scan(&log[..], false).unwrap(), None), &TimeZone::UTC);
        prop_assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
}
