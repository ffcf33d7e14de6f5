//! `rdma-health bundle`: packs what one cycle read of sysfs, for a bug report.

mod reduce;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use flate2::Compression;
use flate2::write::GzEncoder;
use itertools::Itertools;
use rdma_health_probes::Roots;
use rdma_health_probes::network::{arp, dcb};
use rdma_health_probes::recorder::{self, Node};
use tar::{EntryType, Header};

use crate::config::Config;
use crate::error::Failure;
use crate::node::cycle::Collector;
use crate::node::rules::{self, Judgement, Question};
use crate::node::state::events::Journal;
use crate::report::Report;
use crate::report::rail::Rail;
use crate::text::shell_word;
use crate::text::wrap::paragraph;

const FOLDER: &str = "rdma-health-bundle";
pub const CONTENTS: &str = "It holds the host's name, its IP and MAC addresses, routes, ARP and PFC \
    settings and interface names, GUIDs, LIDs and P_Keys, the cards' serial numbers and firmware, the \
    machine's make and PCI devices, and the times of events. It holds nothing from /etc, and no user's \
    or process's name.";

pub struct Packed {
    pub files: usize,
    pub devices: usize,
}

/// Runs one cycle and writes the archive to `file`, which must not exist yet.
pub fn create(file: &Path, roots: Roots, config: Config) -> Result<Packed, Failure> {
    let (config, question) = (Arc::new(config), Question::default());
    let (sysfs, is_live) = (roots.sysfs.clone(), roots.sysfs_is_live());
    let mut collector = Collector::new(config.clone(), roots, None);
    let (observation, mut tree) = recorder::record(&sysfs, || collector.collect(true, &question));
    // Leave out /sys/fs, since the names of control groups would reveal users and their jobs.
    tree.retain(|path, _| !path.starts_with("fs"));
    // Of a device that the configuration excludes, only the name was read. Its empty directory
    // would look like a damaged device when the bundle is replayed.
    for name in &observation.facts.hardware.left_out {
        tree.remove(&Path::new("class/infiniband").join(name));
    }
    let shared = &observation.facts.hardware.interfaces.shared;
    if !shared.addresses.is_empty() {
        let json = serde_json::to_vec_pretty(&shared.known).map_err(io::Error::from)?;
        tree.insert(arp::SAVED_FILE.into(), Node::File(json));
    }
    let flow_control = observation.facts.setup.dcb.iter();
    let flow_control: BTreeMap<_, _> =
        flow_control.filter_map(|(name, it)| Some((name, it.for_display()?))).collect();
    if !flow_control.is_empty() {
        let json = serde_json::to_vec_pretty(&flow_control).map_err(io::Error::from)?;
        tree.insert(dcb::SAVED_FILE.into(), Node::File(json));
    }
    let Judgement { mut report, .. } = rules::evaluate(&observation, &config, &question);
    if is_live && let Some(events) = Journal::of_service(config.source_timeout) {
        events.add_to(&mut report);
    }
    let report = reduce::report(report);
    let json = serde_json::to_vec_pretty(&report);
    let read =
        tree.values().filter(|it| matches!(it, Node::File(text) if !text.is_empty())).count();

    let mut nodes: BTreeMap<PathBuf, Node> =
        tree.into_iter().map(|(path, node)| (Path::new("sys").join(path), node)).collect();
    nodes.extend([
        ("".into(), Node::Directory),
        ("sys".into(), Node::Directory),
        ("report.json".into(), Node::File(json.map_err(io::Error::from)?)),
        ("README".into(), Node::File(readme(&report).into())),
    ]);
    let time = observation.collected_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let name = file.display();
    write(file, &pack(&nodes, time)?).map_err(|it| Failure::Other(format!("{name}: {it}")))?;

    Ok(Packed { files: read, devices: report.devices.len() })
}

fn readme(report: &Report) -> String {
    format!(
        "Made by rdma-health {}.\n\n\
         sys/         What one cycle read of /sys. An empty file was only listed or looked for.\n\
         report.json  That cycle's devices, rails and events, and the codes of its findings.\n\n\
         {}\nTo replay it:\n\n    rdma-health check --path.sysfs=sys\n\n\
         /etc and /proc are then your own. To give it the roles and rails that the host had:\n\n    \
         RDMA_HEALTH_ROLES={} RDMA_HEALTH_RAILS={} rdma-health check --path.sysfs=sys\n",
        crate::report::VERSION,
        paragraph("", "", CONTENTS),
        shell_word(&report.roles.iter().map(|role| role.as_str()).join(",")),
        shell_word(&report.rails().iter().map(Rail::name).join(",")),
    )
}

/// Makes the compressed tar archive. Every entry belongs to uid 0, so that no user is named.
fn pack(nodes: &BTreeMap<PathBuf, Node>, time: u64) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, node) in nodes {
        let (kind, mode, content) = match node {
            Node::File(content) => (EntryType::Regular, 0o644, &content[..]),
            Node::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
            Node::Directory => (EntryType::Directory, 0o755, &[][..]),
        };
        let (mut header, path) = (Header::new_gnu(), Path::new(FOLDER).join(path));
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        header.set_mtime(time);
        header.set_uid(0);
        header.set_gid(0);
        match node {
            Node::Link(target) => archive.append_link(&mut header, path, target)?,
            _ => archive.append_data(&mut header, path, content)?,
        }
    }
    archive.into_inner()?.finish()
}

/// Creates a new file that only its owner can read: root runs this in shared directories, and some
/// of the content is readable only by root.
fn write(file: &Path, archive: &[u8]) -> io::Result<()> {
    let mut output = File::options().write(true).create_new(true).mode(0o600).open(file)?;
    output.write_all(archive).inspect_err(|_| drop(std::fs::remove_file(file)))
}
