//! Checks `config.toml` and `hooks.conf` against this host: whether the paths that they name exist,
//! and whether the hooks would find the commands that they run.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use rdma_health_probes::{Root, Roots};

use crate::config::hooks::HookSettings;
use crate::config::{Config, DEFAULT_FILE, MAX_FILE_MIB, PathKind};
use crate::node::collect::{CycleOptions, Observer};
use crate::node::launchers::{self, Found};
use crate::node::state::seen::SERVICE_DIRECTORIES;
use crate::text::file::read_at_most;

/// The commands that every hook runs and that a minimal system may lack.
const COMMON_COMMANDS: [&str; 3] = ["curl", "logger", "awk"];

/// The result of checking some files. Only `problems` make the check fail.
#[derive(Default)]
pub struct ConfigCheck {
    pub remarks: Vec<String>,
    pub problems: Vec<String>,
}

impl ConfigCheck {
    fn remark(&mut self, file: &Path, remark: &str) {
        self.remarks.push(format!("{} {remark}.", file.display()));
    }

    fn problem(&mut self, file: &Path, problem: &str) {
        self.problems.push(format!("{}: {problem}", file.display()));
    }

    /// Checks the named `config.toml` or the default one, and returns it if it could be loaded.
    pub fn check_config(&mut self, named: Option<&Path>, root: &Root) -> Option<Config> {
        let loaded = launchers::load_config(named)
            .and_then(|config| Ok((launchers::named_paths(&config)?, config)));
        let (paths, config) = loaded.map_err(|problem| self.problems.push(problem)).ok()?;
        let file = named.unwrap_or(Path::new(DEFAULT_FILE));
        for (table, path, kind) in paths {
            let names = format!("[{table}] names {path}");
            if !path.starts_with('/') {
                self.problem(file, &format!("{names}, which is not an absolute path"));
            } else if let Err(error) = check_path(&root.resolve(path), kind) {
                self.problem(file, &format!("{names}: {error}"));
            }
        }
        if self.problems.is_empty() {
            let absent = "is not there, so the defaults apply";
            self.remark(file, if file.exists() { "is valid" } else { absent });
        }
        Some(config)
    }

    /// Without a `config`, the host's schedulers are unknown, so no commands are looked for.
    pub fn check_hooks(&mut self, file: &Path, config: Option<&Config>, roots: &Roots) {
        let settings = match File::open(file).and_then(|it| read_at_most(it, MAX_FILE_MIB)) {
            Ok(bytes) => HookSettings::parse(&bytes),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                return self.problem(file, &format!("is {error}; enforcement is off"));
            }
            Err(error) => return self.problem(file, &error.to_string()),
        };
        let problems_before = self.problems.len();
        settings.problems.iter().for_each(|problem| self.problem(file, problem));
        // The socket and its usual folder exist only while the daemon runs.
        let may_get_socket = |folder: &Path| {
            roots.rootfs.resolve(folder).is_dir()
                || SERVICE_DIRECTORIES.map(Path::new).contains(&folder)
        };
        for (line, path, kind) in settings.paths() {
            let (real, folder) = (roots.rootfs.resolve(path), Path::new(path).parent());
            if kind == PathKind::Socket && !real.exists() && folder.is_some_and(may_get_socket) {
                let remark = format!("names {path} on line {line}, where nothing listens now");
                self.remark(file, &remark);
            } else if let Err(error) = check_path(&real, kind) {
                self.problem(file, &format!("line {line}: {path}: {error}"));
            }
        }
        for code in settings.codes.iter().filter(|code| !code.can_drain()) {
            self.remark(file, &format!("enforces {code}, which never fails a node"));
        }
        let missing = config.map_or(Vec::new(), |it| missing_commands(&settings, it, roots));
        for sentence in &missing {
            // The package installs this file on hosts that use no hook too, so a missing command
            // is a problem only once the file enforces something.
            match settings.enforces() {
                true => self.problem(file, sentence),
                false => self.remark(file, &format!("is not ready for enforcing: {sentence}")),
            }
        }
        if self.problems.len() == problems_before && missing.is_empty() {
            self.remark(file, "is valid");
        }
        if file.metadata().is_ok_and(|it| it.permissions().mode() & 0o004 == 0) {
            let remark = "is not readable by all, so hooks that run as a job's user ignore it";
            self.remark(file, remark);
        }
    }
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

/// A sentence for each command that the hooks of this host's schedulers would not find.
fn missing_commands(settings: &HookSettings, config: &Config, roots: &Roots) -> Vec<String> {
    let observation =
        Observer::new(config, roots.clone(), None).observe(CycleOptions::once(config));
    let (root, path) = (&roots.rootfs, settings.search_path());
    let mut sentences = Vec::new();
    let mut look_for = |commands: &[&str], folders: &[String], purpose: &str| {
        for command in commands.iter().filter(|it| !has_command(root, folders, it)) {
            sentences.push(format!(
                "the hooks need {command}{purpose}, and it is not in {}; add its folder to SEARCH_PATH",
                folders.join(":")
            ));
        }
    };
    look_for(&COMMON_COMMANDS, &path, "");
    let launchers = launchers::all(config).zip(&observation.launchers);
    for (listed, found) in launchers.filter(|(_, found)| runs_hooks_here(found)) {
        let own = found.launcher.command_folders();
        let own = own.iter().flat_map(|pattern| root.glob(pattern).into_iter().flatten());
        let folders: Vec<String> = path.iter().cloned().chain(own).collect();
        look_for(listed.profile.drain_commands, &folders, " to drain and resume the node");
        if settings.has_cap() {
            look_for(listed.profile.count_commands, &folders, " to keep within MAX_DRAINED");
        }
    }
    sentences
}

/// A daemon in a container runs its hooks in that container, whose files are not the host's.
fn runs_hooks_here(found: &Found) -> bool {
    found.is_there()
        && found.launcher.duties(&found.presence).executes.is_true()
        && !found.presence.daemons.iter().any(|daemon| daemon.process.contained)
}

fn has_command(root: &Root, folders: &[String], command: &str) -> bool {
    folders.iter().any(|folder| {
        let file = root.resolve(format!("{folder}/{command}")).metadata();
        file.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    })
}
