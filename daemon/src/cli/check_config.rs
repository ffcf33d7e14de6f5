//! `rdma-health check-config`: finds mistakes in the settings before a restart or a hook does.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rdma_health_probes::Roots;

use crate::config::hooks::{self, HookSettings, NamedPath, PathKind};
use crate::config::{Config, DEFAULT_FILE};
use crate::error::Failure;
use crate::node::cycle::PathArgs;
use crate::node::hook_commands;
use crate::node::launchers;
use crate::node::state::seen::SERVICE_DIRECTORIES;
use crate::server::WebConfig;
use crate::text::printable;
use crate::text::stdout::print;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also this file of TLS settings and passwords
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
    /// The scheduler hooks' settings [default: hooks.conf beside the configuration, if it exists]
    #[arg(long, value_name = "FILE")]
    hooks: Option<PathBuf>,
    /// Leave out the hooks' settings, which the daemon does not read
    #[arg(long, conflicts_with = "hooks")]
    no_hooks: bool,
    #[command(flatten)]
    paths: PathArgs,
}

/// Every file is checked, whatever is wrong with another.
struct Outcome {
    roots: Roots,
    remarks: Vec<String>,
    problems: Vec<String>,
}

pub fn run(args: &Args, named: Option<&Path>) -> Result<ExitCode, Failure> {
    let file = named.unwrap_or(Path::new(DEFAULT_FILE));
    let mut outcome =
        Outcome { roots: args.paths.roots()?, remarks: Vec::new(), problems: Vec::new() };
    let config = launchers::load_config(named);
    match config.as_ref().map_err(String::clone).and_then(launchers::named_paths) {
        Ok(paths) => outcome.check_config(file, &paths),
        Err(problem) => outcome.problems.push(problem),
    }
    outcome.problems.extend(args.web_config.as_deref().and_then(|it| WebConfig::load(it).err()));

    let beside = file.with_file_name(hooks::FILE_NAME);
    let absent = beside.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    match &args.hooks {
        Some(named) => outcome.check_hooks(named, config.as_ref().ok()),
        None if args.no_hooks || absent => {}
        None => outcome.check_hooks(&beside, config.as_ref().ok()),
    }

    for remark in &outcome.remarks {
        print(&format!("{}\n", printable(remark)))?;
    }
    if outcome.problems.is_empty() {
        Ok(ExitCode::SUCCESS)
    } else {
        Err(Failure::Usage(outcome.problems.join("\n")))
    }
}

impl Outcome {
    fn remark(&mut self, file: &Path, remark: &str) {
        self.remarks.push(format!("{} {remark}.", file.display()));
    }

    fn problem(&mut self, file: &Path, problem: &str) {
        self.problems.push(format!("{}: {problem}", file.display()));
    }

    fn check_config(&mut self, file: &Path, paths: &[(&str, String, PathKind)]) {
        for (table, path, kind) in paths {
            if !path.starts_with('/') {
                self.problem(
                    file,
                    &format!("[{table}] names {path}, which is not an absolute path"),
                );
            } else if let Err(error) = check_path(&self.roots.rootfs.resolve(path), *kind) {
                self.problem(file, &format!("[{table}] names {path}: {error}"));
            }
        }
        if self.problems.is_empty() {
            self.remark(
                file,
                if file.exists() { "is valid" } else { "is not there, so the defaults apply" },
            );
        }
    }

    /// Without a `config`, nothing says which schedulers the host has.
    fn check_hooks(&mut self, file: &Path, config: Option<&Config>) {
        let settings = match read_hooks(file) {
            Ok(bytes) => HookSettings::parse(&bytes),
            Err(error) => return self.problem(file, &error.to_string()),
        };
        let problems_before = self.problems.len();
        settings.problems.iter().for_each(|problem| self.problem(file, problem));
        for NamedPath { line, path, kind } in settings.paths() {
            let (shown, real) = (path.display(), self.roots.rootfs.resolve(&path));
            // The socket and its usual folder are there only while the daemon runs.
            let may_come = |folder: &Path| {
                self.roots.rootfs.resolve(folder).is_dir()
                    || SERVICE_DIRECTORIES.map(Path::new).contains(&folder)
            };
            if kind == PathKind::Socket && !real.exists() && path.parent().is_some_and(may_come) {
                self.remark(
                    file,
                    &format!("names {shown} on line {line}, where nothing listens now"),
                );
            } else if let Err(error) = check_path(&real, kind) {
                self.problem(file, &format!("line {line}: {shown}: {error}"));
            }
        }
        for code in settings.codes.iter().filter(|code| !code.can_drain()) {
            self.remark(file, &format!("enforces {}, which never fails a node", code.as_str()));
        }
        let missing = config.map(|it| hook_commands::missing(&settings, it, &self.roots));
        for sentence in missing.iter().flatten() {
            // The package brings this file to hosts that use no hook, too.
            if settings.enforces() {
                self.problem(file, sentence);
            } else {
                self.remark(file, &format!("is not ready for enforcing: {sentence}"));
            }
        }
        if self.problems.len() == problems_before && missing.iter().all(Vec::is_empty) {
            self.remark(file, "is valid");
        }
        if file.metadata().is_ok_and(|it| it.permissions().mode() & 0o004 == 0) {
            self.remark(
                file,
                "is not readable by all, so hooks that run as a job's user ignore it",
            );
        }
    }
}

fn read_hooks(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(hooks::MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > hooks::MAX_FILE_BYTES {
        return Err(io::Error::other("is larger than 1 MiB; enforcement is off"));
    }
    Ok(bytes)
}

fn check_path(path: &Path, kind: PathKind) -> io::Result<()> {
    let found = path.metadata()?.file_type();
    let (fits, otherwise) = match kind {
        PathKind::Directory => (found.is_dir(), "not a directory"),
        PathKind::File => (found.is_file(), "not a file"),
        PathKind::Socket => (found.is_socket(), "not a socket"),
    };
    if fits { Ok(()) } else { Err(io::Error::other(otherwise)) }
}
