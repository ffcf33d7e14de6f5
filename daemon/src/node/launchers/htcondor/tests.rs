use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use rdma_health_probes::processes::Process;
use rdma_health_probes::shell::Variables;
use rdma_health_probes::{Fault, Root};

use super::macros::Setting;
use super::{HtCondor, conf};
use crate::node::launchers::Launcher;

const MAIN: &str = "/etc/condor/condor_config";
const KEY: &str = "MAX_FILE_DESCRIPTORS";

/// Reads the configuration as condor_starter does.
fn setting(files: &[(&str, &str)], name: &str) -> Result<Setting, Fault> {
    let directory = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = directory.path().join(&path[1..]);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let root = Root::new(directory.path());
    Ok(conf::read(&root, "STARTER", Some("n1"), &Variables::new())?.get(name))
}

/// `?` stands for an unknown value, and `!` for a configuration that cannot be read.
fn value(files: &[(&str, &str)], name: &str) -> String {
    setting(files, name).map_or("!".into(), |it| it.value.unwrap_or("?".into()))
}

#[test]
fn one_file_means_what_it_does_to_htcondor_or_is_unknown() {
    for (text, expected) in [
        ("X = $(Y)\nY = 1\ny = 2", "2"),
        ("X = 1\nX = $(x)0", "10"),
        ("STARTER.X = 1\nX = 2\nSTARTD.X = 3", "1"),
        ("X = 1\nSTARTER.X = $(X)1", "11"),
        ("X = 1 # why", "1 # why"),
        ("# why \\\nX = 1\\\n# 2 \\\n  3", "13"),
        ("X = 1\nY @=end\nX = 2\n@end", "1"),
        ("Y =\nX = $(Y:5)", "5"),
        ("Y = no\nif $(Y)\nX = 1\nelif ! defined Y\nX = 2\nelse\nX = 3\nendif", "3"),
        ("X = 1\nif false\nif true\nX = 2\nendif\nendif", "1"),
        ("X = 1\nif version >= 23.10\nY = 2\nelse\nuse security:x\nendif", "1"),
        ("X = 1\nif version >= 23.10\nX = 2\nendif", "?"),
        ("X = 1\ninclude ifexist : /none", "1"),
        ("X = $(DETECTED_CPUS)", "?"),
        ("X = $ENV(A)", "?"),
        ("X = $(Y)\nY = $(X)", "?"),
        ("X = 1\ninclude : /none", "!"),
        ("X = 1\ninclude command : /bin/true", "!"),
        ("X = 1\nLOCAL_CONFIG_FILE = /bin/true |", "!"),
        ("X = 1\nLOCAL_CONFIG_FILE = /none", "!"),
        ("include : /etc/condor/condor_config", "!"),
        ("X = 1\nif true", "!"),
        ("X 1", "!"),
    ] {
        assert_eq!(value(&[(MAIN, text)], "X"), expected, "{text}");
    }
}

#[test]
fn directories_come_in_byte_order_and_before_the_local_files() {
    let main = "X = main\nLOCAL_CONFIG_DIR = /b, /a\nREQUIRE_LOCAL_CONFIG_FILE = False\n\
                LOCAL_CONFIG_FILE = /none $(CONFIG_ROOT)/$(HOSTNAME).local";
    let paths = ["/a/1", "/b/9", "/b/10", "/b/9~", "/b/9.rpmnew", "/b/#9", "/b/.9", "/b/sub/1"];
    let texts = paths.map(|path| format!("X = $(X) {path}"));
    let mut files = vec![(MAIN, main), ("/etc/condor/n1.local", "X = $(X) local")];
    files.extend(paths.into_iter().zip(texts.iter().map(String::as_str)));
    assert_eq!(value(&files, "X"), "main /b/10 /b/9 /a/1 local");
}

#[test]
fn a_job_is_named_by_what_its_starter_was_told() {
    for (line, id) in [
        ("-f -local-name slot_type_1 -a slot1_2 head", Some("slot1_2")),
        ("-f -a 12.0 -slot-name slot1_2 head", Some("12.0")),
        ("-f head", None),
    ] {
        let words = line.split(' ').map(Into::into).collect();
        let starter = Process { name: "condor_starter".into(), words, ..Process::default() };
        assert_eq!(HtCondor::job_id(&Process::default(), &[starter]).as_deref(), id);
    }
}

prop_compose! {
    /// Generates (nofile limit, whether it has the `STARTER.` prefix, config text that sets it).
    fn assignment()(
        number in 1..100_000u32,
        prefix in select(&["", "STARTER.", "starter."][..]),
        key in select(&[KEY, "max_file_descriptors", "Max_File_Descriptors"][..]),
        above in select(&["", "\n", "# MAX_FILE_DESCRIPTORS = 0 \\\n", "STARTD.MAX_FILE_DESCRIPTORS = 0\n",
            "if false\nMAX_FILE_DESCRIPTORS = 0\nendif\n", "A @=x\nMAX_FILE_DESCRIPTORS = 0\n@x\n"][..]),
        indent in select(&["", " ", "\t"][..]),
        equals in select(&["=", " = ", "\t=\t", " = \\\n  "][..]),
        tail in select(&["", " \t"][..]),
    ) -> (u32, bool, String) {
        (number, !prefix.is_empty(), format!("{above}{indent}{prefix}{key}{equals}{number}{tail}\n"))
    }
}

const WORDS: &[&str] = &[
    "X", " = ", "$(X)", "$(", ")", ":", "\n", "\\\n", "if ", "else", "endif", "true", " @=", "@",
    "#", "use ROLE", "include ", MAIN, "é", "\0", "+", " ",
];

proptest! {
    #![proptest_config(Config {
        cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn the_last_line_wins_and_a_prefix_beats_it(
        parts in [(); 3].map(|()| vec(assignment(), 0..3)),
        end in select(&["\n", "\r\n"][..]),
    ) {
        let paths = [MAIN, "/d/1", "/local"];
        let mut texts = parts.each_ref().map(|part| part.iter().map(|it| &*it.2).collect::<String>());
        texts[0] += "LOCAL_CONFIG_FILE = /local\nLOCAL_CONFIG_DIR = /d\n";
        let texts = texts.map(|text| text.replace('\n', end));
        let files = Vec::from_iter(paths.into_iter().zip(texts.iter().map(String::as_str)));

        let written = || parts.iter().zip(paths).flat_map(|(part, path)| part.iter().map(move |it| (it, path)));
        let winner = written().rfind(|(it, _)| it.1).or_else(|| written().next_back());
        let found = setting(&files, KEY).unwrap();
        prop_assert_eq!(found.value, Ok(winner.map_or(String::new(), |(it, _)| it.0.to_string())));
        prop_assert_eq!(found.at.map(|at| at.file), winner.map(|(_, path)| path.to_owned()));
    }

    #[test]
    fn line_ends_change_no_result_and_no_fault(words in vec(select(WORDS), 0..30)) {
        let text = words.concat();
        let crlf = text.replace('\n', "\r\n");
        prop_assert_eq!(setting(&[(MAIN, &text)], "X"), setting(&[(MAIN, &crlf)], "X"));
    }
}
