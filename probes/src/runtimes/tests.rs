use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::root::tree;

const FILES: [(Program, &str); 4] = [
    (Program::Containerd, "/etc/containerd/config.toml"),
    (Program::Crio, "/etc/crio/crio.conf"),
    (Program::Dockerd, "/etc/docker/daemon.json"),
    (Program::Podman, "/etc/containers/containers.conf"),
];

fn settings(program: Program, files: &[(&str, &str)]) -> Reading<Settings> {
    let (directory, rootfs) = tree(files);
    let roots = Roots { rootfs, procfs: "/proc".into(), sysfs: directory.path().into() };
    read_by_pid(&roots, program, None)
}

#[test]
fn a_fault_names_the_line_and_quotes_nothing() {
    for (program, file) in FILES {
        let fault = settings(program, &[(file, "\n\npassword = \"secret\n")]).unwrap_err();
        assert!(fault.detail.contains(file) && fault.detail.contains('3'), "{fault}");
        assert!(!fault.detail.contains("secret"), "{fault}");
    }
}

#[test]
fn the_reader_takes_no_options_from_another_process() {
    let fault = read_by_pid(&Roots::live(), Program::Dockerd, Some(std::process::id()));
    assert!(fault.unwrap_err().detail.ends_with("is no dockerd"));
}

#[test]
fn imports_and_nesting_are_bounded() {
    let (program, file) = FILES[0];
    assert_eq!(settings(program, &[(file, "imports = ['config.toml']")]).unwrap().ulimits, []);
    let many = format!("imports = [{}]", "'config.toml',".repeat(1000));
    assert!(settings(program, &[(file, &many)]).unwrap_err().detail.contains("more than 256"));
    for (program, file) in FILES {
        let deep =
            if program == Program::Dockerd { "" } else { "a = " }.to_owned() + &"[".repeat(100_000);
        assert_eq!(settings(program, &[(file, &deep)]).unwrap_err().kind, FaultKind::Malformed);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_limit_is_read_back_however_the_file_is_laid_out(
        soft in 0..i64::MAX,
        gap in "[ \t]{0,3}",
        end in "(\r?\n){1,3}",
        comment in "(# default_ulimits = \\[\"memlock=1\"\\])?",
    ) {
        let list = format!("{gap}default_ulimits{gap}={gap}[{comment}{end}{gap}'memlock={soft}:-1',{end}]");
        let entry = format!(r#""Name"{gap}:"memlock",{end}"soft":{gap}{soft},"HARD":-1"#);
        let texts = [
            format!("[crio.runtime]{end}{comment}{end}{list}"),
            format!(r#"{end}{{"default-ulimits":{end}{{"memlock":{gap}{{{entry}}}}}}}{end}"#),
            format!("{comment}{end}[containers]{gap}{end}{list}{end}"),
        ];
        for ((program, file), text) in FILES[1..].iter().zip(texts) {
            let settings = settings(*program, &[(file, &text)]).unwrap();
            let bounds = settings.ulimit(Resource::Memlock).map(|it| it.bounds);
            prop_assert_eq!(bounds, Some(Bounds::new(limit(soft), Limit::Unlimited)));
        }
    }
}
