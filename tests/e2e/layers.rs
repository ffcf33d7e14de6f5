//! The shape of the source, as ARCHITECTURE.md gives it.

use std::path::{Path, PathBuf};

/// A module imports only from those after it.
const FEATURES: [&str; 13] = [
    "cli",
    "server",
    "explain",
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
        let is_test = name.iter().any(|part| part == "tests" || part == "tests.rs");
        let text = (name.extension()? == "rs" && !is_test)
            .then(|| std::fs::read_to_string(&file).unwrap())?;
        Some((name, text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()))
    };
    let sources: Vec<_> = files.filter_map(source).collect();
    assert!(sources.len() > 20, "{package} has too few files");
    sources
}

/// The modules that a text names by a path from the crate's root.
fn imports(text: &str, depth: usize) -> Vec<&str> {
    let to_root = "super::".repeat(depth);
    let paths =
        text.split("crate::").skip(1).chain(text.split(&to_root).skip(1).collect::<Vec<_>>());
    paths.map(|path| path.split(|c: char| !c.is_ascii_lowercase()).next().unwrap()).collect()
}

#[test]
fn imports_run_one_way() {
    let rank = |layer: &str| FEATURES.iter().position(|known| *known == layer);
    for (file, text) in sources("daemon") {
        let layer = file.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main"].contains(&layer) {
            continue;
        }
        let own = rank(layer).unwrap_or_else(|| panic!("{file:?} is in no layer"));
        let depth = file.iter().count() - usize::from(file.ends_with("mod.rs"));
        for import in imports(&text, depth) {
            assert!(rank(import).is_some_and(|it| it >= own), "{file:?} imports crate::{import}");
        }
    }
}

#[test]
fn outside_its_own_files_slurm_is_named_in_few() {
    let all = sources("daemon").into_iter().chain(sources("probes"));
    let naming =
        all.filter(|(_, text)| text.to_lowercase().contains("slurm")).map(|(file, _)| file);
    // What starts ranks is often started by srun, and has to tell.
    let starts_ranks = |file: &PathBuf| file.starts_with("preflight/rendezvous");
    let is_own = |file: &PathBuf| file.to_string_lossy().contains("slurm") || starts_ranks(file);
    let foreign: Vec<_> = naming.filter(|file| !is_own(file)).collect();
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
            assert!(!text.contains(&format!("\"{name}\"")), "{file:?} names {name}");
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
