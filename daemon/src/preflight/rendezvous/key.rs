//! Derives a run's key and ports, which keep it apart from other runs.

use ring::digest::{Context, SHA256};

use super::{HostPort, Identity, Process};

pub const VARIABLE: &str = "RDMA_HEALTH_RUN_KEY";
const FIRST_PORT: u16 = 10792;
const PORT_RANGE: u16 = 32;
const PORTS_TRIED: usize = 8;

/// Returns the key, and the offset of the run's ports in the range. The offset does not depend on
/// [`VARIABLE`], so that a rank with a wrong key still reaches rank 0 and is told so.
pub fn derive(
    process: &Process,
    identity: Identity,
    run_id: Option<&str>,
    ranks: u32,
) -> (Vec<u8>, u16) {
    let secret = process.get(VARIABLE);
    // Mix in the uid only if nothing else tells users apart, as it can differ between hosts.
    let (values, uid) = match identity {
        Identity::Reusable(values) if secret.is_none() => (values, process.host.uid().to_string()),
        Identity::Reusable(values) | Identity::Unique(values) => (values, String::new()),
    };
    let ranks = ranks.to_string();
    let digest = |secret: &str, uid: &str| -> Vec<u8> {
        let mut digest = Context::new(&SHA256);
        let own = [secret, run_id.unwrap_or(""), &ranks, uid];
        for part in own.into_iter().chain(values.iter().map(String::as_str)) {
            digest.update(&(part.len() as u64).to_be_bytes());
            digest.update(part.as_bytes());
        }
        digest.finish().as_ref().into()
    };
    (digest(secret.unwrap_or(""), &uid), digest("", "")[0].into())
}

/// Returns rank 0's candidate ports, and the port on which other ranks await its call. These
/// differ, or a rank could dial itself: rank 0's address (say, Docker's bridge) may exist on every
/// host.
pub fn ports(
    offset: u16,
    leader: Option<&HostPort>,
    job_port: Option<u16>,
) -> Result<(Vec<u16>, Option<u16>), String> {
    let first = match leader.map(|it| it.port) {
        Some(Some(port)) if Some(port) == job_port => {
            return Err(format!(
                "port {port} is the job's MASTER_PORT: give --rendezvous another, or none"
            ));
        }
        Some(Some(port)) => return Ok((vec![port], None)),
        Some(None) => Some(FIRST_PORT),
        None => None,
    };
    let range = (0..PORT_RANGE).map(|step| FIRST_PORT + (offset + step) % PORT_RANGE);
    let ports = first.into_iter().chain(range.filter(|&port| Some(port) != first));
    let mut ports = ports.filter(|&port| Some(port) != job_port);
    Ok((ports.by_ref().take(PORTS_TRIED).collect(), ports.next()))
}
