//! NCCL's own InfiniBand transport, as in src/transport/net_ib of NCCL 2.30. RCCL has the same
//! code.

use ipnet::IpNet;
use rdma_health_probes::library_conf::{Flavour, Line, Quirk};

use super::{Conf, Entry, Mistake, Selection, has_floating_lid, leading_number, network, unquoted};
use crate::report::rail::{Choice, Gid, Rail, Transport};

const FAMILY: &str = "NCCL_IB_ADDR_FAMILY";
const RANGE: &str = "NCCL_IB_ADDR_RANGE";
const VERSION: &str = "NCCL_IB_ROCE_VERSION_NUM";
const FLID_INDEX: &str = "NCCL_IB_ROUTABLE_FLID_GID_INDEX";
const TRAFFIC_CLASS: &str = "NCCL_IB_TC";
const SERVICE_LEVEL: &str = "NCCL_IB_SL";
const NUMBERS: [&str; 6] =
    [Nccl::DISABLE, Nccl::GID_INDEX, Nccl::PKEY, VERSION, FLID_INDEX, TRAFFIC_CLASS];
const ALL: [&str; 10] = [
    Nccl::NET,
    Nccl::DISABLE,
    Nccl::HCA,
    Nccl::GID_INDEX,
    FAMILY,
    RANGE,
    VERSION,
    FLID_INDEX,
    Nccl::PKEY,
    TRAFFIC_CLASS,
];
/// The names of NCCL's built-in networks, as values of `NCCL_NET`.
const SOCKET: &str = "Socket";
const IB: &str = "IB";
/// NCCL reads at most this many entries of `NCCL_IB_HCA` (MAX_IB_DEVS).
const MAX_ENTRIES: usize = 32;

pub struct Nccl<'a> {
    pub conf: Conf<'a>,
    pub selection: Option<Selection<'a>>,
}

impl<'a> Nccl<'a> {
    pub const DISABLE: &'static str = "NCCL_IB_DISABLE";
    pub const NET: &'static str = "NCCL_NET";
    pub const HCA: &'static str = "NCCL_IB_HCA";
    pub const GID_INDEX: &'static str = "NCCL_IB_GID_INDEX";
    pub const FAMILY: &'static str = FAMILY;
    pub const PKEY: &'static str = "NCCL_IB_PKEY";

    pub fn new(lines: &'a [Line], flavour: Flavour) -> Self {
        let conf = Conf { lines, first_wins: true, site_file: flavour.site_file() };
        Self { conf, selection: conf.get(Self::HCA).map(selection) }
    }

    /// As in ncclLoadParam, a value that is not a number counts as 0, and an empty one as unset.
    fn number(&self, name: &str) -> Option<i64> {
        let line = self.conf.get(name).filter(|line| !line.value.is_empty())?;
        Some(leading_number(&line.value, 0).unwrap_or(0))
    }

    fn index(&self, name: &str) -> Option<u32> {
        self.number(name)?.try_into().ok()
    }

    /// The line that turns NCCL's RDMA off. `NCCL_NET` picks one network by name, ignoring case
    /// (ncclNetInit in src/plugin/net.cc). Any name but `Socket` may be a plug-in that does RDMA.
    pub fn disabled_by(&self) -> Option<&'a Line> {
        let is_off = self.number(Self::DISABLE).is_some_and(|number| number != 0);
        let sockets = self.conf.get(Self::NET).filter(|it| it.value.eq_ignore_ascii_case(SOCKET));
        self.conf.get(Self::DISABLE).filter(|_| is_off).or(sockets)
    }

    /// The value of `NCCL_IB_GID_INDEX`, which NCCL applies only to RoCE ports.
    pub fn gid_index(&self) -> Option<u32> {
        self.index(Self::GID_INDEX)
    }

    pub fn flid_gid_index(&self) -> u32 {
        self.index(FLID_INDEX).unwrap_or(1)
    }

    pub fn pkey_index(&self) -> u32 {
        self.index(Self::PKEY).unwrap_or(0)
    }

    pub fn service_level(&self) -> u32 {
        self.index(SERVICE_LEVEL).unwrap_or(0)
    }

    /// Whether a setting of this name affects which ports NCCL opens, or how it connects.
    pub fn heeds(name: &str) -> bool {
        ALL.contains(&name) || name == SERVICE_LEVEL
    }

    pub fn wants_ipv6(&self) -> bool {
        self.conf.get(FAMILY).is_some_and(|line| line.value == "AF_INET6")
    }

    pub fn wants_version(&self) -> i64 {
        self.number(VERSION).unwrap_or(2)
    }

    fn range(&self) -> Option<IpNet> {
        network(&self.conf.get(RANGE)?.value).filter(|it| it.addr().is_ipv6() == self.wants_ipv6())
    }

    /// Whether NCCL would open this port, provided that the port is active.
    pub fn takes(&self, device: &str, port: u32) -> bool {
        self.disabled_by().is_none()
            && self.selection.as_ref().is_none_or(|it| it.takes(device, port))
    }

    /// The parameters that NCCL would use on this rail. `None` if its own transport cannot use it.
    pub fn choose(&self, rail: &Rail) -> Option<Choice> {
        let mut choice = Choice { mtu: rail.mtu, ..Choice::default() };
        let names: &[&str] = match rail.transport {
            Transport::Roce => {
                choice.gid_index = self.gid_index().or_else(|| self.roce_gid_index(rail));
                choice.traffic_class = Some(self.index(TRAFFIC_CLASS).unwrap_or(0));
                &[Self::GID_INDEX, FAMILY, RANGE, VERSION, TRAFFIC_CLASS]
            }
            Transport::Infiniband | Transport::OmniPath => {
                let floating = rail.gid(self.flid_gid_index()).filter(|it| has_floating_lid(it));
                choice.gid_index = rail.gids.as_ref().map(|_| floating.map_or(0, |it| it.index));
                let mut keys = rail.pkeys.iter().flatten().copied();
                choice.pkey = keys.find(|key| key.index == self.pkey_index());
                &[FLID_INDEX, Self::PKEY]
            }
            _ => return None,
        };
        Some(Choice {
            used: rail.active && self.takes(&rail.device, rail.port),
            gid: choice.gid_index.and_then(|index| rail.gid(index)).cloned(),
            chain: self.conf.chain(&[&[Self::NET, Self::DISABLE, Self::HCA], names].concat()),
            ..choice
        })
    }

    /// As in ncclIbGetGidIndex and ncclUpdateGidIndex. NCCL keeps index 0 if no other GID suits.
    fn roce_gid_index(&self, rail: &Rail) -> Option<u32> {
        let (range, mut chosen) = (self.range(), rail.gid(0));
        let suits = |gid: &&Gid| {
            gid.is_ipv4() != self.wants_ipv6() && range.is_none_or(|it| it.contains(&gid.ip()))
        };
        for gid in rail.gids.as_ref()?.iter().filter(|gid| gid.index > 0).filter(suits) {
            let is_of_other_family = chosen.is_some_and(Gid::is_ipv4) != gid.is_ipv4();
            let is_better = !gid.is_link_local()
                && gid.roce_version.map(i64::from) == Some(self.wants_version())
                && chosen
                    .is_none_or(|it| it.is_link_local() || it.roce_version != gid.roce_version);
            if is_of_other_family || is_better {
                chosen = Some(gid);
            }
        }
        Some(chosen.map_or(0, |gid| gid.index))
    }

    pub fn mistakes(&self) -> Vec<Mistake<'a>> {
        let mut mistakes: Vec<Mistake> = self.conf.mistakes(&ALL).collect();
        for name in ALL {
            let Some(first) = self.conf.get(name) else { continue };
            mistakes.extend(self.of_value(first));
            // Only a conflict within one file is a mistake; overriding another file is deliberate.
            let is_lost = |it: &&Line| it.value != first.value && it.at.file == first.at.file;
            let why = format!("NCCL keeps the first value, that of line {}", first.at.line);
            let lost = self.conf.named(name).filter(is_lost);
            mistakes.extend(lost.map(|line| Mistake::no_effect(line, &why, None)));
        }
        mistakes
    }

    fn of_value(&self, line: &'a Line) -> Option<Mistake<'a>> {
        let (name, value) = (line.name.as_str(), &line.value);
        let why = match name {
            _ if value.is_empty() => return None,
            _ if NUMBERS.contains(&name) && leading_number(value, 0).is_none() => {
                "NCCL reads what does not begin with a digit as 0"
            }
            Self::HCA if selects_otherwise(line, unquoted(value)) => {
                "NCCL takes quotes, blanks and comments for a part of a device's name"
            }
            Self::NET if !is_built_in(value) && is_built_in(&unquoted(value)) => {
                "NCCL takes quotes, blanks and comments for a part of the name, and finds no such network"
            }
            FAMILY if !["AF_INET", "AF_INET6"].contains(&value.as_str()) => {
                "NCCL knows AF_INET and AF_INET6, and takes any other value as AF_INET"
            }
            RANGE if self.range().is_none() => {
                "NCCL ignores a value that is not ADDRESS/LENGTH in its address family"
            }
            _ => return None,
        };
        Some(Mistake::of_value(line, why))
    }

    /// The lines that NCCL misreads in the versions that do not strip a carriage return.
    pub fn with_carriage_return(&self) -> impl Iterator<Item = &'a Line> + use<'a> {
        let conf = self.conf;
        let of_text =
            [Self::NET, Self::HCA, FAMILY].into_iter().filter_map(move |name| conf.get(name));
        let matters = |line: &Line| {
            line.name != Self::HCA || selects_otherwise(line, format!("{}\r", line.value))
        };
        of_text.filter(move |line| line.quirk == Some(Quirk::CarriageReturn) && matters(line))
    }
}

fn is_built_in(network: &str) -> bool {
    [SOCKET, IB].iter().any(|name| name.eq_ignore_ascii_case(network))
}

/// Whether `value` would select other ports than the line does. NCCL ignores what follows a port's
/// number, so not every stray blank matters.
fn selects_otherwise(line: &Line, value: String) -> bool {
    let mut other = line.clone();
    other.value = value;
    selection(line).entries != selection(&other).entries
}

/// Parses `NCCL_IB_HCA`, `[^][=]name[:port[:rail[:plane]]],...`, as ncclIbInitDevices and
/// parseStringList in src/misc/utils.cc do.
fn selection(line: &Line) -> Selection<'_> {
    let excluded = line.value.strip_prefix('^');
    let list = excluded.unwrap_or(&line.value);
    let exact = list.strip_prefix('=');
    let entry = |entry: &str| {
        let mut fields = entry.split(':');
        let name = fields.next().filter(|name| !name.is_empty())?.into();
        let port = fields.next().filter(|port| !port.is_empty());
        let port =
            port.map(|port| leading_number(port, 10).unwrap_or(0)).filter(|&port| port != -1);
        Some(Entry { name, port: port.map(|port| port.try_into().unwrap_or(0)) })
    };
    let entries = exact.unwrap_or(list).split(',').filter_map(entry).take(MAX_ENTRIES).collect();
    Selection { line, excludes: excluded.is_some(), by_prefix: exact.is_none(), entries }
}
