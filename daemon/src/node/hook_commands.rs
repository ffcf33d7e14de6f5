//! Whether the scheduler hooks would find the commands that they run on this host.

use std::os::unix::fs::PermissionsExt;

use rdma_health_probes::{Root, Roots};

use crate::config::Config;
use crate::config::hooks::HookSettings;
use crate::node::collect::{Observer, Occasion};
use crate::node::launchers::{self, Found};

/// What every hook runs, apart from the commands that no system is without.
const COMMON: [&str; 3] = ["curl", "logger", "awk"];

/// A sentence for each command that the hooks of this host's schedulers would not find.
pub fn missing(settings: &HookSettings, config: &Config, roots: &Roots) -> Vec<String> {
    let occasion = Occasion { config, fresh: true, announced: false, named: None };
    let observation = Observer::new(config, roots.clone(), None).observe(occasion);
    let (root, path) = (&roots.rootfs, settings.search_path());
    let mut sentences = Vec::new();
    let mut look_for = |commands: &[&str], folders: &[String], purpose: &str| {
        let absent: Vec<_> = commands.iter().filter(|it| !is_in(root, folders, it)).collect();
        sentences.extend(absent.iter().map(|command| {
            let folders = folders.join(":");
            format!(
                "the hooks need {command}{purpose}, and it is not in {folders}; \
                 add its folder to SEARCH_PATH"
            )
        }));
    };
    look_for(&COMMON, &path, "");
    for (listed, found) in launchers::all(config).zip(&observation.launchers) {
        if !runs_hooks_here(found) {
            continue;
        }
        let hooks = listed.profile.hook_commands;
        let own = found.launcher.command_folders();
        let own = own.iter().flat_map(|pattern| root.glob(pattern).into_iter().flatten());
        let folders: Vec<String> = path.iter().cloned().chain(own).collect();
        look_for(hooks.to_drain, &folders, " to drain and resume the node");
        if settings.has_cap() {
            look_for(hooks.to_count, &folders, " to keep within MAX_DRAINED");
        }
    }
    sentences
}

/// A daemon in a container runs its hooks there, among other files.
fn runs_hooks_here(found: &Found) -> bool {
    found.is_there()
        && found.launcher.duties(&found.presence).executes.is_true()
        && !found.presence.daemons.iter().any(|daemon| daemon.process.contained)
}

fn is_in(root: &Root, folders: &[String], command: &str) -> bool {
    folders.iter().any(|folder| {
        let file = root.resolve(format!("{folder}/{command}")).metadata();
        file.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    })
}
