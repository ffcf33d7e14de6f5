//! The shape of the source, as ARCHITECTURE.md gives it.

use std::path::{Path, PathBuf};

/// A module imports only from those after it.
const FEATURES: [&str; 14] = [
    "cli",
    "server",
    "explain",
    "retest",
    "preflight",
    "cluster",
    "kubernetes",
    "node",
    "config",
    "report",
    "http",
    "units",
    "text",
    "error",
];

/// Each source file of a crate, by its path under `src`, without its tests.
fn sources(package: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let source = |file: PathBuf| {
        let name = file.strip_prefix(&root).unwrap().to_owned();
        let of_tests = ["tests", "tests.rs", "fixtures.rs"];
        let is_test = name.iter().any(|part| of_tests.iter().any(|it| part == *it));
        let text = (name.extension()? == "rs" && !is_test)
            .then(|| std::fs::read_to_string(&file).unwrap())?;
        Some((name, text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()))
    };
    let sources: Vec<_> = files.filter_map(source).collect();
    assert!(sources.len() > 20, "{package} has too few files");
    sources
}

/// Checks that each module in the daemon's `folder` imports only those after it in `order`.
fn assert_one_way(folder: &str, order: &[&str]) {
    let rank = |module: &str| order.iter().position(|known| *known == module);
    let absolute = if folder.is_empty() { "crate::".into() } else { format!("crate::{folder}::") };
    for (file, text) in sources("daemon") {
        let Ok(inside) = file.strip_prefix(folder) else { continue };
        let module = inside.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main", "mod"].contains(&module) {
            continue;
        }
        let own = rank(module).unwrap_or_else(|| panic!("{file:?} has no place in the order"));
        let depth = inside.iter().count() - usize::from(file.ends_with("mod.rs"));
        let relative = "super::".repeat(depth);
        for path in text.split(&absolute).skip(1).chain(text.split(&relative).skip(1)) {
            let items = match path.strip_prefix('{') {
                Some(list) => list.split('}').next().unwrap().split(',').collect(),
                None => vec![path],
            };
            for item in items {
                let is_name = |c: char| c.is_alphanumeric() || c == '_';
                let import = item.trim_start().split(|c| !is_name(c)).next().unwrap();
                let is_below = rank(import).is_some_and(|it| it >= own);
                assert!(is_below || import == "super", "{file:?} imports {absolute}{import}");
            }
        }
    }
}

#[test]
fn no_two_features_import_each_other() {
    assert_one_way("", &FEATURES);
}

#[test]
fn the_parts_of_a_node_import_one_way() {
    let commands = ["bundle", "check", "class", "config_check", "view", "cycle"];
    let folders =
        ["rules", "trials", "collect", "state", "reader", "launchers", "libraries", "facts"];
    assert_one_way("node", &[&commands[..], &folders].concat());
}

#[test]
fn the_command_line_is_short_and_has_no_circle() {
    let files = Vec::from_iter(sources("daemon").into_iter().filter(|it| it.0.starts_with("cli")));
    assert!(files.iter().map(|(_, text)| text.lines().count()).sum::<usize>() <= 2000);
    let shared = ["cluster", "remote", "paths"];
    let names = files.iter().map(|(file, _)| file.file_stem().unwrap().to_str().unwrap());
    let commands = names.filter(|name| !shared.contains(name));
    assert_one_way("cli", &Vec::from_iter(commands.chain(shared)));
}

#[test]
fn outside_its_own_files_slurm_is_named_in_few() {
    let all = sources("daemon").into_iter().chain(sources("probes"));
    // Calling one of Slurm's own modules takes no knowledge of Slurm.
    let names_it = |text: &str| text.to_lowercase().replace("slurm_requeue", "").contains("slurm");
    let naming = all.filter(|(_, text)| names_it(text)).map(|(file, _)| file);
    // What starts ranks is often started by srun, and has to tell.
    let starts_ranks = |file: &PathBuf| file.starts_with("preflight/rendezvous");
    let is_own = |file: &PathBuf| file.to_string_lossy().contains("slurm") || starts_ranks(file);
    // This one only lists the tables of messages, of which Slurm has its own.
    let is_a_list = |file: &PathBuf| file.ends_with("explain/known/mod.rs");
    let foreign: Vec<_> = naming.filter(|file| !is_own(file) && !is_a_list(file)).collect();
    assert!(foreign.len() <= 8, "{foreign:#?}");
}

#[test]
fn only_the_list_names_a_launcher_to_the_layers_above() {
    let sources = sources("daemon");
    let list =
        &sources.iter().find(|(file, _)| file == Path::new("node/launchers/mod.rs")).unwrap().1;
    let lines = list.rsplit("built_in! {").next().unwrap().split('}').next().unwrap().lines();
    let names: Vec<_> = lines.filter_map(|line| Some(line.trim().split_once("::")?.0)).collect();
    assert!(names.len() >= 10, "{names:?}");
    // systemd is also the name of a source.
    for name in names.into_iter().filter(|name| *name != "systemd") {
        for (file, text) in sources.iter().filter(|(file, _)| !file.starts_with("node/launchers")) {
            // There, ssh is the program that starts ranks.
            let is_program = name == "ssh" && file == Path::new("cli/remote.rs");
            assert!(is_program || !text.contains(&format!("\"{name}\"")), "{file:?} names {name}");
        }
    }
}

#[test]
fn rules_read_nothing() {
    for (file, text) in sources("daemon").iter().filter(|(file, _)| file.starts_with("node/rules"))
    {
        for words in ["std::fs", "std::env", "std::process", "::now()"] {
            assert!(!text.contains(words), "{file:?} has {words}");
        }
    }
}
