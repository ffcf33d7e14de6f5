//! NCCL's own InfiniBand transport, as in src/transport/net_ib of NCCL 2.30 and as NCCL 2.32
//! behaves. A job's release is not known, so where they differ the newer one is predicted. RCCL
//! has the same code.

use ipnet::IpNet;
use rdma_health_probes::library_conf::{Flavour, Line, Quirk};

use super::nccl_numbers::{self as numbers, PKEY_INDEX, TRAFFIC_CLASS};
use super::{Conf, Entry, Mistake, Selection, has_floating_lid, leading_number, network, unquoted};
use crate::report::rail::{Choice, Gid, Rail, Transport};

const FAMILY: &str = "NCCL_IB_ADDR_FAMILY";
const RANGE: &str = "NCCL_IB_ADDR_RANGE";
const VERSION: &str = numbers::ROCE_VERSION.name;
const FLID_INDEX: &str = numbers::FLID_INDEX.name;
const CONTROL_CLASS: &str = numbers::CONTROL_CLASS.name;
const SERVICE_LEVEL: &str = numbers::SERVICE_LEVEL.name;
/// The class of GPU-initiated traffic.
const GIN_CLASS: &str = "NCCL_GIN_IB_TC";
/// The numbers that every release reads with ncclLoadParam.
const LOOSE_NUMBERS: [&str; 3] = [Nccl::DISABLE, Nccl::PKEY_VALUE, GIN_CLASS];
const ALL: [&str; 15] = [
    Nccl::NET,
    Nccl::DISABLE,
    Nccl::HCA,
    Nccl::GID_INDEX,
    FAMILY,
    RANGE,
    VERSION,
    FLID_INDEX,
    Nccl::PKEY,
    Nccl::PKEY_VALUE,
    TRAFFIC_CLASS.name,
    CONTROL_CLASS,
    GIN_CLASS,
    SERVICE_LEVEL,
    numbers::QUEUE_PAIRS.name,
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
    pub const GID_INDEX: &'static str = numbers::GID_INDEX.name;
    pub const FAMILY: &'static str = FAMILY;
    pub const PKEY: &'static str = PKEY_INDEX.name;
    pub const PKEY_VALUE: &'static str = "NCCL_IB_PKEY_VALUE";
    pub const TRAFFIC_CLASS: &'static str = TRAFFIC_CLASS.name;
    pub const GIN_CLASS: &'static str = GIN_CLASS;
    pub const SERVICE_LEVEL: &'static str = SERVICE_LEVEL;
    pub const BY_SUBNET: &'static str = "NCCL_IB_SUBNET_AWARE_ROUTING";
    pub const PREFIX_LENGTH: &'static str = "NCCL_IB_SUBNET_PREFIX_LEN";

    pub fn new(lines: &'a [Line], flavour: Flavour) -> Self {
        let conf = Conf { lines, first_wins: true, site_file: flavour.site_file() };
        Self { conf, selection: conf.get(Self::HCA).map(selection) }
    }

    /// As in ncclLoadParam of NCCL 2.32, which ignores a value that does not begin with a number.
    pub fn number(&self, name: &str) -> Option<i64> {
        leading_number(&self.conf.get(name)?.value, 0)
    }

    fn index(&self, number: &numbers::Number) -> Option<u32> {
        number.current(self.conf).try_into().ok()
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
        self.index(&numbers::GID_INDEX)
    }

    pub fn flid_gid_index(&self) -> u32 {
        self.index(&numbers::FLID_INDEX).unwrap_or(1)
    }

    pub fn pkey_index(&self) -> u32 {
        self.index(&PKEY_INDEX).unwrap_or(0)
    }

    /// The index of the P_Key that NCCL 2.30 and older take.
    pub fn older_pkey_index(&self) -> i64 {
        PKEY_INDEX.older(self.conf)
    }

    /// The partition that `NCCL_IB_PKEY_VALUE` names, which overrides the index. NCCL 2.32 takes the
    /// first P_Key of that partition, whatever its membership. NCCL 2.30 ignores the setting.
    pub fn partition(&self) -> Option<u16> {
        self.number(Self::PKEY_VALUE).filter(|&key| key >= 0).map(|key| key as u16 & 0x7fff)
    }

    pub fn service_level(&self) -> u32 {
        self.index(&numbers::SERVICE_LEVEL).unwrap_or(0)
    }

    /// The classes that are set for control messages and for GPU-initiated traffic on RoCE, each
    /// with its setting. Without a setting, either travels in the class of the data.
    pub fn other_classes(&self) -> impl Iterator<Item = (&'static str, u32)> + use<> {
        let gin = self.number(GIN_CLASS).and_then(|class| class.try_into().ok());
        let classes = [(CONTROL_CLASS, self.index(&numbers::CONTROL_CLASS)), (GIN_CLASS, gin)];
        classes.into_iter().filter_map(|(name, class)| Some((name, class?)))
    }

    /// The class of GPU-initiated traffic, and the setting that changes it.
    pub fn gpu_initiated_class(&self) -> (&'static str, u32) {
        let own = self.other_classes().find(|&(name, _)| name == GIN_CLASS);
        own.unwrap_or_else(|| (TRAFFIC_CLASS.name, self.index(&TRAFFIC_CLASS).unwrap_or(0)))
    }

    /// Whether a setting of this name affects which ports NCCL opens, or how it connects.
    pub fn heeds(name: &str) -> bool {
        ALL.contains(&name)
    }

    pub fn wants_ipv6(&self) -> bool {
        self.conf.get(FAMILY).is_some_and(|line| line.value == "AF_INET6")
    }

    pub fn wants_version(&self) -> i64 {
        numbers::ROCE_VERSION.current(self.conf)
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
                choice.traffic_class = Some(self.index(&TRAFFIC_CLASS).unwrap_or(0));
                &[Self::GID_INDEX, FAMILY, RANGE, VERSION, TRAFFIC_CLASS.name, CONTROL_CLASS]
            }
            Transport::Infiniband | Transport::OmniPath => {
                let floating = rail.gid(self.flid_gid_index()).filter(|it| has_floating_lid(it));
                choice.gid_index = rail.gids.as_ref().map(|_| floating.map_or(0, |it| it.index));
                let mut keys = rail.pkeys.iter().flatten().copied();
                choice.pkey = match self.partition() {
                    Some(partition) => keys.find(|key| key.partition() == partition),
                    None => keys.find(|key| key.index == self.pkey_index()),
                };
                &[FLID_INDEX, Self::PKEY, Self::PKEY_VALUE]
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

    /// Whether NCCL would find a routable GID on this RoCE rail if no index were set.
    pub fn finds_gid_by_itself(&self, rail: &Rail) -> bool {
        self.roce_gid_index(rail).and_then(|index| rail.gid(index)).is_some_and(Gid::is_routable)
    }

    /// Whether a misread number changes nothing on these rails, whichever release reads it.
    pub fn is_harmless(&self, line: &Line, rails: &[Rail]) -> bool {
        let is_roce = |rail: &&Rail| rail.transport == Transport::Roce;
        let mut roce = rails.iter().filter(is_roce).peekable();
        match line.name.as_str() {
            Self::GID_INDEX => {
                let older = u32::try_from(numbers::GID_INDEX.older(self.conf)).ok();
                let current = |rail| self.gid_index().or_else(|| self.roce_gid_index(rail));
                roce.all(|rail| current(rail) == older)
            }
            Self::PKEY | FLID_INDEX => roce.count() == rails.len(),
            VERSION | CONTROL_CLASS => roce.peek().is_none(),
            name => name == TRAFFIC_CLASS.name && roce.peek().is_none(),
        }
    }

    /// A line that names a built-in network amid quotes, blanks or a comment, and that name.
    pub fn misspelt_network(&self) -> Option<(&'a Line, String)> {
        let line = self.conf.get(Self::NET).filter(|line| !is_built_in(&line.value))?;
        Some((line, unquoted(&line.value))).filter(|(_, name)| is_built_in(name))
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
        if let Some(number) = numbers::VITAL.iter().find(|number| number.name == name) {
            return number.mistake(line);
        }
        let why = match name {
            _ if value.is_empty() => return None,
            _ if LOOSE_NUMBERS.contains(&name) && leading_number(value, 0).is_none() => {
                "NCCL ignores what does not begin with a digit, or reads it as 0"
            }
            Self::HCA if selects_otherwise(line, unquoted(value)) => {
                "NCCL takes quotes, blanks and comments for a part of a device's name"
            }
            Self::NET if self.misspelt_network().is_some() => {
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
        let of_text = [Self::NET, Self::HCA, FAMILY, super::sockets::IFNAME]
            .into_iter()
            .filter_map(move |name| conf.get(name));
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
