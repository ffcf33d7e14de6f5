//! UCX's InfiniBand transports, as in src/uct/ib/base of UCX 1.22.

use rdma_health_probes::library_conf::{Line, Quirk, UCX_FILES};
use rdma_health_probes::packages::Version;

use super::{Conf, Entry, Mistake, Selection, has_floating_lid, leading_number, network, unquoted};
use crate::report::rail::{Choice, Gid, PKey, Rail, Transport};

const SUBNETS: &str = "UCX_IB_ROCE_SUBNETS";
const TRAFFIC_CLASS: &str = "UCX_IB_TRAFFIC_CLASS";
const SERVICE_LEVEL: &str = "UCX_IB_SL";
const ALL: [&str; 6] =
    [Ucx::DEVICES, Ucx::GID_INDEX, SUBNETS, Ucx::PKEY, Ucx::PATH_MTU, TRAFFIC_CLASS];
/// UCX's default for RoCE v2 (UCT_IB_DEFAULT_ROCEV2_DSCP).
const ROCE_V2_TRAFFIC_CLASS: u32 = 106;
/// UCX reads at most this many entries of a list (UCS_CONFIG_ARRAY_MAX).
const MAX_ENTRIES: usize = 128;
/// The models for which uct_ib_iface_set_path_mtu prefers an MTU of 2048.
const CONNECTX_3: [&str; 4] = ["MT4099", "MT4100", "MT4103", "MT4104"];
/// The names in `UCX_TLS` that give an RDMA transport on any vendor's device.
const RDMA_TRANSPORTS: [&str; 9] =
    ["all", "ib", "rc", "rc_v", "rc_verbs", "ud", "ud_v", "ud_verbs", "srd"];
const OPENIB_OUI: [u8; 3] = [0x00, 0x14, 0x05];
const HAS_SUBNETS: Version = Version(1, 18, 0);
/// From this version on, UCX prefers a global IPv6 GID to the link-local one, which comes first.
const PREFERS_GLOBAL_IPV6: Version = Version(1, 21, 0);
/// From this version on, a list of devices may exclude, and may name a device without its port.
const HAS_SHORT_LISTS: Version = Version(1, 21, 0);
const HAS_RANGES: Version = Version(1, 22, 0);

pub struct Ucx<'a> {
    pub conf: Conf<'a>,
    pub selection: Option<Selection<'a>>,
    version: Option<Version>,
}

impl<'a> Ucx<'a> {
    pub const DEVICES: &'static str = "UCX_NET_DEVICES";
    pub const GID_INDEX: &'static str = "UCX_IB_GID_INDEX";
    pub const PKEY: &'static str = "UCX_IB_PKEY";
    pub const PATH_MTU: &'static str = "UCX_IB_PATH_MTU";
    pub const TRAFFIC_CLASS: &'static str = TRAFFIC_CLASS;
    pub const SERVICE_LEVEL: &'static str = SERVICE_LEVEL;
    pub const TRANSPORTS: &'static str = "UCX_TLS";

    pub fn new(lines: &'a [Line], version: Option<Version>) -> Self {
        let conf = Conf { lines, first_wins: false, site_file: UCX_FILES[0] };
        let listed = conf.get(Self::DEVICES).filter(|line| line.value != "all");
        Self { conf, selection: listed.map(selection), version }
    }

    pub(super) fn is_at_least(&self, version: Version) -> bool {
        self.version.is_none_or(|own| own >= version)
    }

    pub fn prefers_global_ipv6(&self) -> bool {
        self.is_at_least(PREFERS_GLOBAL_IPV6)
    }

    /// The setting's number. `None` if it is left at its default, or if UCX refuses its value.
    fn number(&self, name: &str) -> Option<u32> {
        value(self.conf.get(name)?).ok().flatten()
    }

    fn is_known(&self, name: &str) -> bool {
        !self.conf.is_unknown(name) && self.conf.get(name).is_none_or(|line| value(line).is_ok())
    }

    pub fn gid_index(&self) -> Option<u32> {
        self.number(Self::GID_INDEX)
    }

    /// `UCX_IB_PKEY` is the partition key itself, whereas NCCL's setting is an index.
    pub fn partition(&self) -> Option<u16> {
        self.number(Self::PKEY)?.try_into().ok()
    }

    pub fn path_mtu(&self) -> Option<u32> {
        self.number(Self::PATH_MTU)
    }

    /// As in uct_ib_iface_config_select_sl. For `auto` this returns 0, although UCX's mlx5
    /// transports may pick a service level that has adaptive routing.
    pub fn service_level(&self) -> u32 {
        self.number(SERVICE_LEVEL).unwrap_or(0)
    }

    /// Whether a setting of this name affects which ports UCX opens, or how it connects.
    pub fn heeds(name: &str) -> bool {
        ALL.contains(&name) || name == SERVICE_LEVEL
    }

    /// A line whose value UCX refuses, so that it opens no InfiniBand transport at all.
    pub fn refused(&self) -> Option<&'a Line> {
        let names = [Self::GID_INDEX, Self::PKEY, Self::PATH_MTU, TRAFFIC_CLASS];
        names.into_iter().filter_map(|name| self.conf.get(name)).find(|line| value(line).is_err())
    }

    /// The `UCX_TLS` line, if it leaves UCX no RDMA transport: ucp_tl_aliases in ucp_context.c.
    pub fn without_rdma(&self, has_mlx5: bool) -> Option<&'a Line> {
        let line = self.conf.get(Self::TRANSPORTS).filter(|line| !line.value.is_empty())?;
        let is_rdma = |entry: &str| {
            let name = entry.trim_start_matches('\\').split(':').next().unwrap_or_default();
            let is_for_mlx5 = name == "dc" || name.ends_with("_x") || name.ends_with("_mlx5");
            RDMA_TRANSPORTS.contains(&name) || (has_mlx5 && is_for_mlx5)
        };
        let has_some = match line.value.strip_prefix('^') {
            Some(excluded) => excluded.split(',').all(|entry| entry != "ib"),
            None => line.value.split(',').any(is_rdma),
        };
        (!has_some).then_some(line)
    }

    /// Whether every version of UCX reads these settings in the same way.
    pub fn suit_all_versions(&self) -> bool {
        let is_plain = |it: &Selection| {
            !it.excludes
                && !it.line.value.contains('[')
                && it.entries.iter().all(|it| it.port.is_some())
        };
        [SUBNETS, Self::REACHABILITY].iter().all(|name| self.conf.get(name).is_none())
            && self.selection.as_ref().is_none_or(is_plain)
    }

    pub fn takes(&self, device: &str, port: u32) -> bool {
        self.selection.as_ref().is_none_or(|it| match self.is_at_least(HAS_SHORT_LISTS) {
            true => it.takes(device, port),
            false => it.line.value.split(',').any(|word| word == format!("{device}:{port}")),
        })
    }

    /// If `UCX_NET_DEVICES` uses syntax that the host's UCX may be too old for, returns a message
    /// saying so, and whether to report the problem as certain.
    pub fn too_new(&self, is_device: impl Fn(&str) -> bool) -> Option<(&'static str, bool)> {
        let selection = self.selection.as_ref()?;
        let lacks_port =
            selection.entries.iter().any(|it| it.port.is_none() && is_device(&it.name));
        let forms = [
            (selection.excludes, HAS_SHORT_LISTS, "UCX before 1.21 takes no list that excludes"),
            (lacks_port, HAS_SHORT_LISTS, "UCX before 1.21 takes no device without its port"),
            (selection.line.value.contains('['), HAS_RANGES, "UCX before 1.22 takes no range"),
        ];
        let is_unknown = |&(is_used, since, _): &(bool, Version, &str)| {
            is_used && self.version.is_none_or(|own| own < since)
        };
        // If the version is unknown, only a missing port counts as certain. That is a common
        // mistake, whereas whoever writes a range or an exclusion knows that their UCX has it.
        let is_sure = self.version.is_some() || lacks_port;
        forms.into_iter().find(is_unknown).map(|(.., why)| (why, is_sure))
    }

    /// The parameters that UCX would use on this rail, or `None` if it cannot use the fabric.
    /// `forced_class` is a traffic class that is configured on the port itself.
    pub fn choose(
        &self,
        rail: &Rail,
        model: Option<&str>,
        forced_class: Option<u32>,
    ) -> Option<Choice> {
        let (gid_index, pkey) = match rail.transport {
            Transport::Roce => (self.gid_index().or_else(|| self.roce_gid_index(rail)), None),
            Transport::Infiniband | Transport::OmniPath => {
                let is_routed =
                    |gid: &&Gid| has_floating_lid(gid) && gid.address.octets()[8..11] == OPENIB_OUI;
                let automatic = rail.gid(1).filter(is_routed).map_or(0, |gid| gid.index);
                (self.gid_index().or(rail.gids.as_ref().map(|_| automatic)), self.pkey(rail))
            }
            _ => return None,
        };
        let gid_index = gid_index.filter(|_| self.is_known(Self::GID_INDEX));
        let gid = gid_index.and_then(|index| rail.gid(index)).cloned();
        let most = if model.is_some_and(|it| CONNECTX_3.contains(&it)) { 2048 } else { u32::MAX };
        let mtu = self.path_mtu().or(rail.mtu.map(|mtu| mtu.min(most)));
        let usual_class = gid.as_ref().map(|gid| match gid.roce_version {
            Some(2) => forced_class.unwrap_or(ROCE_V2_TRAFFIC_CLASS),
            _ => 0,
        });
        let traffic_class = self.number(TRAFFIC_CLASS).or(usual_class);
        Some(Choice {
            used: rail.active && self.takes(&rail.device, rail.port),
            gid_index,
            gid,
            pkey: pkey.filter(|_| self.is_known(Self::PKEY)),
            mtu: mtu.filter(|_| self.is_known(Self::PATH_MTU)),
            traffic_class: traffic_class.filter(|_| self.is_known(TRAFFIC_CLASS)),
            chain: self.conf.chain(&ALL),
        })
    }

    pub fn subnets(&self) -> Option<&'a Line> {
        self.conf.get(SUBNETS).filter(|line| line.value != "all" && self.is_at_least(HAS_SUBNETS))
    }

    /// As in uct_ib_device_select_gid, the first GID of the most preferred kind. `None` if
    /// `UCX_IB_ROCE_SUBNETS` leaves no GID.
    fn roce_gid_index(&self, rail: &Rail) -> Option<u32> {
        let passes = |gid: &&Gid| {
            self.subnets().is_none_or(|line| {
                let excluded = line.value.strip_prefix('^');
                let mut networks = excluded.unwrap_or(&line.value).split(',').filter_map(network);
                networks.any(|network| network.contains(&gid.ip())) != excluded.is_some()
            })
        };
        let gids = rail.gids.as_ref().filter(|_| !self.conf.is_unknown(SUBNETS))?;
        let rank = |gid: &&Gid| {
            let is_put_last = gid.is_link_local() && self.prefers_global_ipv6();
            (gid.roce_version != Some(2), !gid.is_ipv4(), is_put_last, gid.index)
        };
        let best = gids.iter().filter(passes).min_by_key(rank).map(|gid| gid.index);
        best.or(self.subnets().is_none().then_some(0))
    }

    /// As in uct_ib_iface_init_pkey, the first matching key with full membership, or else the first
    /// with limited membership.
    fn pkey(&self, rail: &Rail) -> Option<PKey> {
        let suits = |key: &&PKey| self.partition().is_none_or(|wanted| key.partition() == wanted);
        let keys = rail.pkeys.iter().flatten().filter(suits);
        keys.min_by_key(|key| (!key.is_full_member(), key.index)).copied()
    }

    pub fn mistakes(&self) -> Vec<Mistake<'a>> {
        let mut mistakes: Vec<Mistake> = self.conf.mistakes(&ALL).collect();
        let is_plain = |line: &&Line| line.quirk != Some(Quirk::Continuation);
        for line in ALL.into_iter().filter_map(|name| self.conf.get(name)).filter(is_plain) {
            if let Err(why) = value(line) {
                mistakes.push(Mistake::of_value(line, format!("UCX accepts only {why}")));
            } else if line.name == Self::DEVICES && unquoted(&line.value) != line.value {
                let why = "UCX takes quotes, blanks and # for a part of a device's name";
                mistakes.push(Mistake::of_value(line, why));
            }
        }
        if let Some(line) = self.subnets().filter(|_| self.gid_index().is_some()) {
            let why = format!("UCX refuses it beside {}", Self::GID_INDEX);
            mistakes.push(Mistake::misread(line, why, None));
        }
        mistakes
    }
}

/// Parses as the ucs_config_sscanf functions in src/ucs/config/parser.c do. The error lists the
/// values that UCX accepts.
fn value(line: &Line) -> Result<Option<u32>, &'static str> {
    let text = line.value.to_ascii_lowercase();
    let number = |radix| leading_number(&text, radix).map(|it| it.try_into().unwrap_or(u32::MAX));
    match line.name.as_str() {
        Ucx::PATH_MTU if text == "default" => Ok(None),
        Ucx::PATH_MTU => {
            let is_listed = ["512", "1024", "2048", "4096"].contains(&text.as_str());
            number(10).filter(|_| is_listed).map(Some).ok_or("512, 1024, 2048, 4096 and default")
        }
        _ if text == "auto" => Ok(None),
        Ucx::PKEY => {
            let key = number(16).filter(|&key| text.starts_with("0x") && key <= 0x7fff);
            key.map(Some).ok_or("0x0 to 0x7fff, which is a key without its top bit, and auto")
        }
        Ucx::GID_INDEX | TRAFFIC_CLASS | SERVICE_LEVEL => {
            number(10).map(Some).ok_or("a number and auto")
        }
        _ => Ok(None),
    }
}

/// Parses `UCX_NET_DEVICES`, which may also name network interfaces: see
/// ucp_is_resource_in_device_list in src/ucp/core/ucp_context.c.
fn selection(line: &Line) -> Selection<'_> {
    let excluded = line.value.strip_prefix('^');
    let entry = |word: String| {
        // UCX compares the whole word as text, so `:01` does not mean port 1.
        let port = |(name, port): (&str, &str)| {
            let number = port.parse::<u32>().ok().filter(|number| number.to_string() == port)?;
            Some(Entry { name: name.into(), port: Some(number) })
        };
        word.split_once(':').and_then(port).unwrap_or(Entry { name: word, port: None })
    };
    let words = excluded.unwrap_or(&line.value).split(',').flat_map(expanded);
    let entries = words.map(entry).take(MAX_ENTRIES).collect();
    Selection { line, excludes: excluded.is_some(), by_prefix: false, entries }
}

/// Expands a range, so that `mlx5_[0-3]:1` becomes four entries.
fn expanded(word: &str) -> Vec<String> {
    let range = || {
        let (before, rest) = word.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let numbers = first.parse::<u32>().ok()?..=last.parse().ok()?;
        Some(numbers.take(MAX_ENTRIES).map(|number| format!("{before}{number}{after}")).collect())
    };
    range().unwrap_or_else(|| vec![word.into()])
}
