//! Decides which libraries' sockets a rank tests, and where each would listen.

use itertools::Itertools;
use rdma_health_probes::ifaddrs;

use super::{
    Address, Certainty, Choice, Listener, MAX_GLOO_INTERFACES, MAX_OFFERS, NoListener, Offer, Plan,
    Purpose,
};
use crate::node::collect::job_sockets::JobSockets;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::libraries::sockets::{
    COMM_ID, FAMILY, GLOO_IFNAME, IFNAME, NcclSockets, Release, describe, gloo_choice,
    gloo_interfaces,
};
use crate::node::libraries::{Libraries, Library};
use crate::preflight::rendezvous::JobKind;
use crate::text::wrap::clipped;

/// What is known about the library that a job uses.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub env: &'a ProcessEnv,
    /// The value of `--library`.
    pub asked: Option<Library>,
    /// The library whose RDMA is tested.
    pub tested: Library,
    pub has_gpu: bool,
}

impl Job<'_> {
    /// `None` if there is no sign that the job uses NCCL.
    fn uses_nccl(self, seen: &JobSockets) -> Option<Certainty> {
        if let Some(asked) = self.asked {
            return (asked == Library::Nccl).then_some(Certainty::Known);
        }
        let (lines, kind) = (&seen.settings.known.nccl, JobKind::of(self.env));
        let has_variables = lines.iter().any(|line| line.is_exported());
        let is_nccl = self.tested == Library::Nccl;
        if (has_variables || kind == JobKind::Torch) && (is_nccl || self.has_gpu) {
            return Some(Certainty::Known);
        }
        if is_nccl && kind != JobKind::Mpi {
            return Some(Certainty::Assumed);
        }
        let has_settings = lines.iter().any(|it| [IFNAME, FAMILY].contains(&it.name.as_str()));
        let sets_ucx = self.env.variables.keys().any(|name| name.starts_with("UCX_"));
        let is_other = sets_ucx || kind == JobKind::Mpi;
        (is_nccl || has_variables || (has_settings && !is_other)).then_some(Certainty::Doubtful)
    }
}

/// The plan's ports and token are still 0. `Listeners::open` fills them in.
pub fn make(job: Job, seen: &JobSockets) -> Plan {
    let conf = Libraries::new(&seen.settings.known).nccl.conf;
    let addresses = seen.addresses.as_deref().unwrap_or_default();
    let root = seen.root.clone().unwrap_or_default();
    let nccl = |release| NcclSockets::new(conf, root.clone(), release);
    let mut choices = Vec::new();
    let mut add = |purpose: Purpose, certainty, basis: &str, chosen: Option<&ifaddrs::Address>| {
        let of_nccl = seen.settings.gap.as_ref().or(seen.root.as_ref().err());
        let fault = seen.addresses.as_ref().err().or(of_nccl.filter(|_| !purpose.is_gloo()));
        let listener = match fault {
            Some(fault) => Err(NoListener::Untested(clipped(&fault.detail).into())),
            None => chosen.map(listener).ok_or(NoListener::NoInterface),
        };
        choices.push(Choice { purpose, certainty, basis: clipped(basis).into(), listener });
    };
    if let Some(certainty) = job.uses_nccl(seen) {
        let basis = describe(conf, &[IFNAME, FAMILY]).unwrap_or(format!("{IFNAME} is not set"));
        add(Purpose::Nccl, certainty, &basis, nccl(Release::Newer).choose(addresses));
        add(Purpose::OlderNccl, certainty, &basis, nccl(Release::Older).choose(addresses));
        if let Some((root, basis)) = root.as_ref().zip(describe(conf, &[COMM_ID])) {
            add(Purpose::NcclBootstrap, certainty, &basis, root.neighbour(addresses));
        }
    }
    if let Some(value) = job.env.variable(GLOO_IFNAME) {
        let kind = JobKind::of(job.env);
        let is_other = job.asked == Some(Library::Ucx) || kind == JobKind::Mpi;
        let is_doubtful = is_other && kind != JobKind::Torch;
        let certainty = if is_doubtful { Certainty::Doubtful } else { Certainty::Known };
        let basis = format!("{GLOO_IFNAME}={value} in the environment");
        for (position, name) in (0..MAX_GLOO_INTERFACES).zip(gloo_interfaces(value)) {
            add(Purpose::Gloo(position), certainty, &basis, gloo_choice(name, addresses));
        }
    }
    Plan {
        choices,
        token: 0,
        namespace: seen.namespace,
        ephemeral_ports: seen.ephemeral_ports,
        offers: offers(&nccl(Release::Newer), addresses),
        own_addresses: addresses.iter().map(|it| it.ip).collect(),
    }
}

fn listener(address: &ifaddrs::Address) -> Listener {
    Listener {
        interface: address.interface.clone(),
        prefix_length: address.prefix_length,
        address: Address { ip: address.ip, scope_id: address.scope_id, ports: [0; 2] },
    }
}

/// The addresses that a setting could make NCCL take, and that might reach another host.
fn offers(current: &NcclSockets, addresses: &[ifaddrs::Address]) -> Vec<Offer> {
    let offer = |address: &ifaddrs::Address| {
        let listener = listener(address);
        if address.ip.is_loopback() || listener.address.is_link_local() {
            return None;
        }
        let named =
            NcclSockets { ifname: Some(format!("={}", address.interface)), ..current.clone() };
        let family = Some(family_of(listener.address).into());
        let is_taken = |settings: &NcclSockets| settings.choose(addresses) == Some(address);
        is_taken(&NcclSockets { family, ..named.clone() }).then(|| Offer {
            listener,
            needs_family: !is_taken(&named),
            suits_gloo: gloo_choice(&address.interface, addresses) == Some(address),
        })
    };
    addresses.iter().filter_map(offer).take(MAX_OFFERS).collect_vec()
}

/// The value of `NCCL_SOCKET_FAMILY` that allows this address.
pub(super) const fn family_of(address: Address) -> &'static str {
    if address.ip.is_ipv4() { "AF_INET" } else { "AF_INET6" }
}
