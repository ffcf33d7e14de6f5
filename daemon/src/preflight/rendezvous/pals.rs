//! The mpiexec of HPE Cray's PALS, which describes the run in a file on each node.

use super::{FindHosts, Identity, Launcher, MAX_RANKS, Process, address, slurm};

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    // srun imitates PALS with --mpi=cray_shasta.
    process.get("PALS_RANKID").filter(|_| !slurm::is_in_step(process))?;
    let ranks = match process.has("PMI_SIZE") {
        true => process.count("PMI_SIZE"),
        false => placement(process).map(|hosts| hosts.len() as u32),
    };
    let identity = Identity::Unique(process.values(&["PALS_APID", "PMI_SHARED_SECRET"]));
    let hosts: FindHosts = |process, _| Ok(placement(process)?.into_iter().take(1).collect());
    let launcher = Launcher::new(process.index("PALS_RANKID"), ranks, identity, hosts);
    let has_secret = process.has("PMI_SHARED_SECRET");
    Some(Launcher { has_secret, expected_hosts: |process, _| placement(process).ok(), ..launcher })
}

/// Returns the host of each rank. The list is never empty.
fn placement(process: &Process) -> Result<Vec<String>, String> {
    let file = process.host.read(process.required("PALS_APINFO")?)?;
    parse(&file).ok_or_else(|| process.invalid("PALS_APINFO", "a file of a known format"))
}

/// Reads apinfo.h's `pals_header_t`, `pals_pe_t` and `pals_node_t`: versions 1 to 5, 64-bit hosts.
fn parse(file: &[u8]) -> Option<Vec<String>> {
    const RANK_TABLE: usize = 64;
    const NODE_TABLE: usize = 88;
    const NODE_OF_RANK: usize = 8;
    const NAME_OF_NODE: std::ops::Range<usize> = 4..68;
    let int = |bytes: &[u8], at: usize| {
        usize::try_from(i32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?)).ok()
    };
    let size =
        |at: usize| usize::try_from(u64::from_ne_bytes(*file.get(at..)?.first_chunk()?)).ok();
    // The header gives each table's entry size, offset and number of entries.
    let table = |at: usize| {
        let entry = size(at).filter(|&entry| entry > 0)?;
        let count = int(file, at + 16).filter(|count| (1..=MAX_RANKS as usize).contains(count))?;
        let bytes = file.get(size(at + 8)?..)?.get(..entry.checked_mul(count)?)?;
        Some(bytes.chunks(entry).collect::<Vec<_>>())
    };
    int(file, 0).filter(|version| (1..=5).contains(version))?;
    let nodes = table(NODE_TABLE)?;
    let host = |rank: &[u8]| {
        let name = nodes.get(int(rank, NODE_OF_RANK)?)?.get(NAME_OF_NODE)?;
        address::host(std::str::from_utf8(name.split(|&byte| byte == 0).next()?).ok()?)
    };
    table(RANK_TABLE)?.into_iter().map(host).collect()
}
