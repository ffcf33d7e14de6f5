//! Open MPI's mpirun. Version 4 names its daemons' hosts in variables. Version 5 tells only PMIx.

use itertools::Itertools;

use super::{Identity, LOOPBACK, Launcher, Position, Process, address};

const MPIRUN: &str = "OMPI_MCA_orte_hnp_uri";
const OWN_DAEMON: &str = "OMPI_MCA_orte_local_daemon_uri";
const DAEMON_HOSTS: &str = "OMPI_MCA_orte_node_regex";

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    process.get("OMPI_COMM_WORLD_RANK")?;
    let rank = process.index("OMPI_COMM_WORLD_RANK");
    let ranks = process.count("OMPI_COMM_WORLD_SIZE");
    // Open MPI 4 puts 128 random bits in the first variable. The second has mpirun's host and pid.
    let names = ["OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"];
    let (identity, has_secret) = (Identity::Unique(process.values(&names)), process.has(names[0]));
    Some(Launcher {
        expected_hosts,
        has_secret,
        ..Launcher::new(rank, ranks, identity, leader_hosts)
    })
}

fn leader_hosts(process: &Process, position: Position) -> Result<Vec<String>, String> {
    if is_on_one_host(process) {
        Ok(vec![LOOPBACK.into()])
    } else if process.has(MPIRUN) {
        first_daemons(process, position)
    } else {
        let hosts = ask_pmix(process, if position.rank == 0 { position.ranks } else { 1 })?;
        Ok(process.pmix_hosts.get_or_init(|| hosts).iter().take(1).cloned().collect())
    }
}

fn expected_hosts(process: &Process, ranks: u32) -> Option<Vec<String>> {
    if is_on_one_host(process) {
        return Some(vec![process.host.name(); ranks as usize]);
    }
    // Use only a cached answer: once one rank calls PMIx, mpirun treats those that don't as failed.
    process.pmix_hosts.get().cloned()
}

fn is_on_one_host(process: &Process) -> bool {
    let local = process.get("OMPI_COMM_WORLD_LOCAL_SIZE");
    local.is_some() && local == process.get("OMPI_COMM_WORLD_SIZE")
}

fn ask_pmix(process: &Process, count: u32) -> Result<Vec<String>, String> {
    // PMIx's ds21 store has one lock for each local rank, and never frees a lock
    // (`pmix_gds_ds21_lock_init`). If this process took it, the job's MPI_Init would fail.
    if process.get("PMIX_GDS_MODULE").is_some_and(|stores| stores.contains("ds21")) {
        return Err("mpirun's PMIx serves each rank only once, which is left to the job".into());
    }
    process.required("PMIX_NAMESPACE")?;
    let hosts = process.host.pmix_hosts(count)?;
    let checked = hosts.iter().map(|host| address::host(host)).collect::<Option<_>>();
    checked.ok_or_else(|| "PMIx gives an invalid host name".into())
}

/// Returns where to look for rank 0: mpirun (daemon 0) puts it on its own host, or else on daemon
/// 1's. If a rank file or a mapping option puts it elsewhere, rank 0 gets an error.
fn first_daemons(process: &Process, position: Position) -> Result<Vec<String>, String> {
    let own_daemon = daemon_number(process.required(OWN_DAEMON)?)
        .ok_or_else(|| process.invalid(OWN_DAEMON, "a daemon's address"))?;
    let mpirun = addresses(process.required(MPIRUN)?);
    if own_daemon == 0 {
        let all = [LOOPBACK.into()].into_iter().chain(mpirun).chain([process.host.name()]);
        return Ok(all.dedup().collect());
    }
    // mpirun omits the list of daemons if it is too long for a command line.
    let daemons = process.get(DAEMON_HOSTS).map_or(Some(Vec::new()), daemons);
    let daemons = daemons.ok_or_else(|| process.invalid(DAEMON_HOSTS, "a list of hosts"))?;
    let host_of = |number| daemons.iter().find(|it| it.1 == number).map(|it| it.0.clone());
    let mpirun = host_of(0).into_iter().chain(mpirun);
    let used = process.count("OMPI_MCA_orte_num_nodes")? as usize;
    let second = host_of(1).filter(|_| used < daemons.len());
    if position.rank == 0 && (own_daemon != 1 || second.is_none()) {
        return Err(process.misplaced_by("mpirun"));
    }
    let hosts: Vec<_> = second.into_iter().chain(mpirun).dedup().collect();
    if hosts.is_empty() { Err(process.invalid(MPIRUN, "mpirun's address")) } else { Ok(hosts) }
}

/// Reads the 2 out of `1122172928.2;tcp://192.0.2.3:44605`.
fn daemon_number(uri: &str) -> Option<u32> {
    uri.split(';').next()?.split_once('.')?.1.parse().ok()
}

/// Parses `1122172928.0;tcp://192.0.2.1,198.51.100.1:51537;tcp6://[2001:db8::1]:51538`.
/// Loopback addresses are left out, since they do not lead to mpirun from another host.
fn addresses(uri: &str) -> Vec<String> {
    let lists =
        uri.split(';').filter_map(|part| Some(part.split_once("://")?.1.rsplit_once(':')?.0));
    let all = lists.flat_map(|list| list.split(',')).map(|it| it.trim_matches(['[', ']']));
    let is_remote = |it: &&str| it.parse().is_ok_and(|it: std::net::IpAddr| !it.is_loopback());
    all.filter(is_remote).map(Into::into).collect()
}

/// Parses `head,n[2:1-3,7]-ib@0(5)` into hosts and daemon numbers (`nidmap_create` in regx_fwd.c).
/// `2:` pads the host numbers to two digits, and `@0(5)` means five daemons numbered from 0.
fn daemons(list: &str) -> Option<Vec<(String, u32)>> {
    const NO_DAEMON: u32 = u32::MAX;
    let (names, runs) = list.split_once('@')?;
    let mut parts = names.split('[');
    let mut hostlist = parts.next()?.to_owned();
    for part in parts {
        let (width, rest) = part.split_once(':')?;
        let (ranges, suffix) = rest.split_once(']')?;
        let width = usize::from(width.parse::<u8>().ok()?);
        let padded = |range: &str| match range.split_once('-') {
            Some((first, last)) => format!("{first:0>width$}-{last}"),
            None => format!("{range:0>width$}"),
        };
        hostlist += &format!("[{}]{suffix}", ranges.split(',').map(padded).join(","));
    }
    let run = |run: &str| {
        let (first, count) = run.trim_end_matches(')').split_once('(').unwrap_or((run, "1"));
        let (first, count): (u32, u32) = first.parse().ok().zip(count.parse().ok())?;
        Some((0..count).map(move |step| first.saturating_add(step)))
    };
    let runs: Vec<_> = runs.split(',').map(run).collect::<Option<_>>()?;
    let hosts = crate::units::hostlist::Hostlist::parse(&hostlist).ok()?;
    Some(hosts.iter().zip(runs.into_iter().flatten()).filter(|it| it.1 != NO_DAEMON).collect())
}
