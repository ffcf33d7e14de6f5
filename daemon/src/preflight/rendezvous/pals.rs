//! The mpiexec of HPE Cray's PALS, which describes the run in a file on each node.

use super::{Identity, Launcher, MAX_RANKS, Process, Seat, args};

pub struct Pals;

impl Launcher for Pals {
    fn started(&self, process: &Process) -> bool {
        // srun imitates PALS with --mpi=cray_shasta.
        process.has("PALS_RANKID") && !super::is_in_step(process)
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index("PALS_RANKID")
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        if process.has("PMI_SIZE") {
            return process.count("PMI_SIZE");
        }
        Ok(placement(process)?.len() as u32)
    }

    fn hosts(&self, process: &Process, _: Seat) -> Result<Vec<String>, String> {
        Ok(placement(process)?.into_iter().take(1).collect())
    }

    fn identity(&self, process: &Process) -> Identity {
        Identity::Unique(process.values(&["PALS_APID", "PMI_SHARED_SECRET"]))
    }

    fn expected_hosts(&self, process: &Process, _: u32) -> Option<Vec<String>> {
        placement(process).ok()
    }
}

/// The host of each rank. At least one.
fn placement(process: &Process) -> Result<Vec<String>, String> {
    let file = process.host.read(process.required("PALS_APINFO")?)?;
    parse(&file).ok_or_else(|| process.is_not("PALS_APINFO", "a file of a known format"))
}

/// `pals_header_t`, `pals_pe_t` and `pals_node_t` of apinfo.h, up to version 5, on a 64-bit host.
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
    // The header gives each table's size of entry, offset and number of entries.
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
        args::host(std::str::from_utf8(name.split(|&byte| byte == 0).next()?).ok()?)
    };
    table(RANK_TABLE)?.into_iter().map(host).collect()
}
