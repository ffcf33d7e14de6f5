use std::time::Duration;

use crate::config::{Bytes, Config};

fn parse(toml: &str) -> Result<Config, String> {
    Config::parse(toml, [], &super::extension())
}

const EXAMPLE: &str = include_str!("../../../../../deploy/config.toml");

/// The example with its settings uncommented. Its real comments begin with `##`, and stay comments.
fn uncommented(example: &str) -> String {
    example.lines().map(|line| line.strip_prefix('#').unwrap_or(line).to_owned() + "\n").collect()
}

#[test]
fn every_key_of_the_example_is_known_and_its_defaults_are_the_real_ones() {
    assert_eq!(parse(&uncommented(EXAMPLE)).unwrap().silences.len(), 2);

    let defaults = uncommented(EXAMPLE.split("## Everything below").next().unwrap());
    let mut stated = parse(&defaults).unwrap();
    (stated.cluster, stated.roles, stated.required_memlock) = (None, None, None);
    assert_eq!(format!("{stated:?}"), format!("{:?}", Config::default()));
}

#[test]
fn an_error_names_the_key_or_the_value() {
    for (toml, named) in [
        ("intervall = '30s'", "intervall"),
        ("interval = 30", "such as \"30s\""),
        ("trials = false", "\"off\""),
        ("[silence]\ncode = 'memlock_low'", "[[key]]"),
        ("devices.include = ['mlx5_0:1']", "without a port"),
        ("[[class]]\nname = 'gpu'\nhosts = 'g1.example.org'", "short names"),
        ("interval = '0s'", "interval"),
        ("trials = 'sometimes'", "trials"),
        ("required_memlock = '48M'", "48M"),
        ("required_memlock = 49152", "required_memlock"),
        ("required_nofile = -1", "required_nofile"),
        ("roles = ['head']", "head"),
        ("job_launchers = ['slrum']", "slrum"),
        ("[devices]\nexclude = ['mlx5_[']", "mlx5_["),
        ("[slurm]\nversion = 'new'", "new"),
        ("[[launcher]]\nname = 'ssh'\nprocess = 'dropbear'", "already"),
        ("[[launcher]]\nname = 'flux'", "process"),
        ("[[launcher]]\nname = 'flux'\nunit = '../flux.service'", "unit"),
        ("[[class]]\nname = 'gpu'\nhosts = 'g[1-'", "hosts"),
        ("[[class]]\nname = 'gpu'\nhosts = 'g1'\nports = 8", "ports"),
        ("[[class]]\nname = ''\nhosts = 'g1'", "name"),
        ("[slurm]\nconfig = '/x'", "config"),
        ("[ssh]\nport = 22", "no settings"),
        ("[[silence]]", "silence"),
        ("[[silence]]\ncode = 'memlock_lo'", "memlock_lo"),
    ] {
        let error = parse(toml).unwrap_err();
        assert!(error.contains(named), "{toml}: {error}");
    }
}

#[test]
fn the_environment_overrides_the_file() {
    let parse = |variables: &[(&str, &str)]| {
        let variables =
            variables.iter().map(|(key, value)| (format!("RDMA_HEALTH_{key}"), value.to_string()));
        Config::parse("interval = '1m'\nrequired_nofile = 4096", variables, &super::extension())
    };
    let config = parse(&[
        ("INTERVAL", "5s"),
        ("CLUSTER", "007"),
        ("REQUIRED_MEMLOCK", "1048576"),
        ("SHOW_NAMES_ON_TCP", "true"),
        ("DEVICES__EXCLUDE", "a*,b"),
        ("SGE__EXECD_PARAMS", "A=1,B=2"),
    ])
    .unwrap();
    assert_eq!((config.interval, config.required_nofile), (Duration::from_secs(5), 4096));
    assert_eq!((config.required_memlock, config.show_names_on_tcp), (Some(Bytes(1 << 20)), true));
    assert_eq!(["ab", "b", "c"].map(|name| config.devices.admits(name)), [false, false, true]);
    assert_eq!(config.cluster.as_deref(), Some("007"));
    let sge: std::collections::BTreeMap<String, String> = config.section("sge").unwrap();
    assert_eq!(sge["execd_params"], "A=1,B=2");
    assert!(parse(&[("INTERVALL", "5s")]).unwrap_err().contains("intervall"));
}

#[test]
fn an_added_launcher_replaces_each_built_in_one_that_was_not_released_with_the_key() {
    const RELEASED: &str = "slurm sge pbs lsf ssh mpd containerd docker systemd current";
    let names = |name: &str, key: &str, value: &str| {
        let config = parse(&format!("[[launcher]]\nname = '{name}'\n{key} = '{value}'"))?;
        let names = super::all(&config).map(|listed| listed.profile.name.to_owned());
        Ok::<_, String>(Vec::from_iter(names))
    };
    for profile in super::built_in() {
        let is_released = RELEASED.split(' ').any(|name| name == profile.name);
        let count = |names: &[String]| names.iter().filter(|name| *name == profile.name).count();
        match names(profile.name, "process", "own") {
            Ok(names) => {
                assert_eq!((is_released, count(&names)), (false, 1), "{}", profile.name);
                assert_eq!(names.last().unwrap(), profile.name);
            }
            Err(error) => assert!(is_released && error.contains("already"), "{error}"),
        }
        let services = profile.units.iter().filter(|unit| unit.ends_with(".service"));
        let processes = profile.processes.iter().map(|process| ("process", process));
        for (key, value) in processes.chain(services.map(|unit| ("unit", unit))) {
            assert_eq!(
                count(&names("own", key, value).unwrap()),
                usize::from(is_released),
                "{value}"
            );
        }
    }
}
