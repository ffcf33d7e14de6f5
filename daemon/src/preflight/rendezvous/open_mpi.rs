//! Open MPI's mpirun. Version 4 names its daemons' hosts in variables. Version 5 tells only PMIx.

use super::{Identity, LOOPBACK, Launcher, Process, Seat, args};

const MPIRUN: &str = "OMPI_MCA_orte_hnp_uri";
const OWN_DAEMON: &str = "OMPI_MCA_orte_local_daemon_uri";
const DAEMON_HOSTS: &str = "OMPI_MCA_orte_node_regex";

pub struct OpenMpi;

impl Launcher for OpenMpi {
    fn started(&self, process: &Process) -> bool {
        process.has("OMPI_COMM_WORLD_RANK")
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index("OMPI_COMM_WORLD_RANK")
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        process.count("OMPI_COMM_WORLD_SIZE")
    }

    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String> {
        if is_on_one_host(process) {
            Ok(vec![LOOPBACK.into()])
        } else if process.has(MPIRUN) {
            first_daemons(process, seat)
        } else {
            let hosts = ask_pmix(process, if seat.rank == 0 { seat.ranks } else { 1 })?;
            Ok(process.pmix_hosts.get_or_init(|| hosts).iter().take(1).cloned().collect())
        }
    }

    fn identity(&self, process: &Process) -> Identity {
        // The first is 128 random bits, in version 4. The second holds mpirun's host and pid.
        Identity::Unique(
            process.values(&["OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"]),
        )
    }

    fn expected_hosts(&self, process: &Process, ranks: u32) -> Option<Vec<String>> {
        if is_on_one_host(process) {
            return Some(vec![process.host.name(); ranks as usize]);
        }
        // Rank 0 must not be the only one to ask: mpirun would take the others for crashed.
        process.pmix_hosts.get().cloned()
    }
}

fn is_on_one_host(process: &Process) -> bool {
    process
        .get("OMPI_COMM_WORLD_LOCAL_SIZE")
        .is_some_and(|here| Some(here) == process.get("OMPI_COMM_WORLD_SIZE"))
}

fn ask_pmix(process: &Process, count: u32) -> Result<Vec<String>, String> {
    // That store has one lock for each local rank, and never frees one (`pmix_gds_ds21_lock_init`).
    // If we took it, the rank's MPI_Init would fail.
    if process.get("PMIX_GDS_MODULE").is_some_and(|stores| stores.contains("ds21")) {
        return Err("mpirun's PMIx serves each rank only once, which is left to the job".into());
    }
    process.required("PMIX_NAMESPACE")?;
    let hosts = process.host.pmix_hosts(count)?;
    let checked = hosts.iter().map(|host| args::host(host)).collect::<Option<_>>();
    checked.ok_or_else(|| "PMIx names a host that cannot be one".into())
}

/// mpirun is daemon 0. It puts rank 0 on its own host, or on daemon 1's if its own runs no rank.
/// Only a rank file or the like changes that, and rank 0 notices.
fn first_daemons(process: &Process, seat: Seat) -> Result<Vec<String>, String> {
    let own_daemon = daemon_number(process.required(OWN_DAEMON)?)
        .ok_or_else(|| process.is_not(OWN_DAEMON, "a daemon's address"))?;
    let mut mpirun = addresses(process.required(MPIRUN)?);
    if own_daemon == 0 {
        mpirun.insert(0, LOOPBACK.into());
        mpirun.push(process.host.name());
        mpirun.dedup();
        return Ok(mpirun);
    }
    // mpirun leaves out a list that is too long for a command line.
    let daemons = match process.get(DAEMON_HOSTS) {
        Some(list) => {
            daemons(list).ok_or_else(|| process.is_not(DAEMON_HOSTS, "a list of hosts"))?
        }
        None => Vec::new(),
    };
    let host_of = |number| daemons.iter().find(|it| it.1 == number).map(|it| it.0.clone());
    let mpirun = host_of(0).into_iter().chain(mpirun);
    let used = process.count("OMPI_MCA_orte_num_nodes")? as usize;
    let second = host_of(1).filter(|_| used < daemons.len());
    if seat.rank == 0 && (own_daemon != 1 || second.is_none()) {
        let own = process.host.name();
        return Err(format!("the other ranks cannot tell that mpirun put rank 0 on {own}"));
    }
    let mut hosts: Vec<_> = second.into_iter().chain(mpirun).collect();
    hosts.dedup();
    if hosts.is_empty() { Err(process.is_not(MPIRUN, "mpirun's address")) } else { Ok(hosts) }
}

/// The 2 of `1122172928.2;tcp://192.0.2.3:44605`.
fn daemon_number(uri: &str) -> Option<u32> {
    uri.split(';').next()?.split_once('.')?.1.parse().ok()
}

/// Of `1122172928.0;tcp://192.0.2.1,198.51.100.1:51537;tcp6://[2001:db8::1]:51538`.
/// A loopback address is not mpirun's for a rank on another host.
fn addresses(uri: &str) -> Vec<String> {
    let lists =
        uri.split(';').filter_map(|part| Some(part.split_once("://")?.1.rsplit_once(':')?.0));
    let all = lists.flat_map(|list| list.split(',')).map(|it| it.trim_matches(['[', ']']));
    let is_remote = |it: &&str| it.parse().is_ok_and(|it: std::net::IpAddr| !it.is_loopback());
    all.filter(is_remote).map(Into::into).collect()
}

/// Each daemon's host and number, from `head,n[2:1-3,7]-ib@0(5)` (`nidmap_create` in regx_fwd.c).
/// A bracket begins with the width of its numbers. After the `@` come runs of daemons' numbers.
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
        let ranges: Vec<_> = ranges.split(',').map(padded).collect();
        hostlist += &format!("[{}]{suffix}", ranges.join(","));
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
