//! Gives each build a version of its own: `0.2.0+20270105093000.g1a2b3c4`.
//!
//! The commit's time in UTC comes first, so that dpkg and rpm take a later commit for an upgrade.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

/// What the program is made from, relative to this crate.
const SOURCES: [&str; 4] = [".", "../probes", "../Cargo.toml", "../Cargo.lock"];

fn git(arguments: &[&str]) -> Option<String> {
    // A copy of the source may lie inside some other project's checkout.
    Path::new("../.git").exists().then_some(())?;
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// `TIME.gCOMMIT`, from git, or else from the file that `git archive` fills in.
fn commit() -> Option<String> {
    let archived = || std::fs::read_to_string("commit.txt").ok();
    let line = git(&["log", "-1", "--no-show-signature", "--format=%ct %H"]).or_else(archived)?;
    let (seconds, hash) = line.split_once(' ')?;
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds.parse().ok()?);
    let mut time = humantime::format_rfc3339_seconds(time).to_string();
    time.retain(|c| c.is_ascii_digit());
    Some(format!("{time}.g{}", hash.get(..7)?))
}

/// `.modifiedHASH`, if the sources differ from the commit.
fn modification() -> Option<String> {
    let diff = git(&[&["diff", "--no-ext-diff", "HEAD", "--"], &SOURCES[..]].concat())?;
    let mut hasher = DefaultHasher::new();
    diff.hash(&mut hasher);
    (!diff.is_empty()).then(|| format!(".modified{:07x}", hasher.finish() >> 36))
}

fn main() {
    let moves_of_head = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    for path in SOURCES.into_iter().chain(moves_of_head.as_deref()) {
        println!("cargo::rerun-if-changed={path}");
    }
    let commit = commit().unwrap_or("unknown".into());
    let (release, modification) = (env!("CARGO_PKG_VERSION"), modification().unwrap_or_default());
    println!("cargo::rustc-env=BUILD_VERSION={release}+{commit}{modification}");
}
