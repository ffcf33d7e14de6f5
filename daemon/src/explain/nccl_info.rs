//! Reads what each host's NCCL chose, from the lines that it prints at the level INFO.
//!
//! A job that is slow or hangs has no error, so these lines are all that shows why. They can be most
//! of a log, so each is read as bytes, and only what is new is copied.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::endpoint::own_socket;
use super::lines::Line;
use super::origin::is_host_name;
use super::recognise::number_after;
use super::skim::QuietLines;

/// Hosts past this many are not compared.
const MAX_HOSTS: usize = 20_000;
/// Only this much of a message, and of what precedes it, is read and kept.
const LONGEST_TEXT: usize = 400;
const LONGEST_NAME: usize = 64;

const TEST_HEADER: &[u8] = b"#  ";
static MARK: LazyLock<Finder> = LazyLock::new(|| Finder::new("NCCL INFO "));
static VIA_NET: LazyLock<Finder> = LazyLock::new(|| Finder::new(" via NET/"));

/// A choice, and the first line that shows it.
pub struct Said<T> {
    pub value: T,
    pub line: u64,
    pub text: String,
}

#[derive(Default)]
pub struct Choices {
    /// `IB`, `Socket`, or the name of a plug-in.
    pub network: Option<Said<String>>,
    pub has_plugin: Option<Said<bool>>,
    /// The interface and the address of the sockets by which the ranks meet.
    pub socket: Option<Said<(String, IpAddr)>>,
    /// True if any connection or device of the host has it.
    pub gpu_direct: Option<Said<bool>>,
}

#[derive(Default)]
pub struct NcclInfo {
    /// With each host's name, which is empty if the lines have lost their prefix.
    pub hosts: Vec<(Vec<u8>, Choices)>,
    positions: HashMap<Vec<u8>, usize>,
    /// The prefix of the last line that named a host, which is often the next one's too.
    last_prefix: Vec<u8>,
    /// The position of that host.
    last_host: Option<usize>,
    /// The most nodes that any communicator has.
    pub most_nodes: Option<u64>,
    most_ranks: u64,
    /// A bit for each of the ranks below 64 that has finished its start-up.
    started_ranks: u64,
    /// The lines on which rank 0 of a communicator of all ranks first and last finished its start-up.
    /// Every rank was alive at the last.
    pub starts: Option<Range<u64>>,
    /// Whether some rank closed a communicator in good order.
    pub has_shut_down: bool,
    first_test_host: Option<String>,
    test_spans_hosts: bool,
    pub uses_the_network: bool,
    pub has_infiniband: bool,
    pub has_roce: bool,
    pub has_efa: bool,
    pub names_devices: bool,
    pub names_a_gid_index: bool,
    pub asks_for_sockets: bool,
}

impl NcclInfo {
    pub fn read_all(&mut self, quiet: &QuietLines) {
        if MARK.find(quiet.text).is_some() || memchr::memchr(TEST_HEADER[0], quiet.text).is_some() {
            quiet.iter().for_each(|line| self.read(&line));
        }
    }

    pub fn read(&mut self, line: &Line) {
        if line.bytes.starts_with(TEST_HEADER) {
            return self.read_test_header(&String::from_utf8_lossy(line.bytes));
        }
        let Some(at) = MARK.find(line.bytes).filter(|&at| at < line.own_length) else { return };
        let start = at + MARK.needle().len();
        let end = line.bytes.len().min(start + LONGEST_TEXT);
        let info = InfoLine {
            number: line.number,
            prefix: &line.bytes[at.saturating_sub(LONGEST_TEXT)..at],
            whole: &line.bytes[at.saturating_sub(LONGEST_TEXT)..end],
        };
        match &line.bytes[start..end] {
            channel @ [b'C', b'h', ..] => self.read_channel(&info, channel),
            text @ [b'N' | b'U' | b'B' | b'P' | b'c' | b'n', ..] => {
                self.read_start_up(&info, &String::from_utf8_lossy(text));
            }
            _ => {}
        }
    }

    /// Reads `#  Rank  0 Group  0 Pid  12877 on n004 device  0`, which nccl-tests prints for each.
    fn read_test_header(&mut self, text: &str) {
        let place = text.split_once(" Pid ").and_then(|(_, rest)| rest.split_once(" on "));
        if let Some(host) = place.and_then(|(_, rest)| rest.split_whitespace().next()) {
            let is_first = *self.first_test_host.get_or_insert_with(|| name(host)) == name(host);
            self.test_spans_hosts |= !is_first;
        }
    }

    /// Reads `Channel 00/0 : 8[0] -> 0[0] [receive] via NET/IB/0/GDRDMA` (NCCL, transport/net.cc).
    fn read_channel(&mut self, info: &InfoLine, text: &[u8]) {
        let Some(at) = VIA_NET.find(text) else { return };
        let path = &text[at + VIA_NET.needle().len()..];
        let Some(slash) = memchr::memchr(b'/', path) else { return };
        self.uses_the_network = true;
        let Some(host) = self.host(info) else { return };
        let (network, rest) = path.split_at(slash);
        if host.network.is_none() {
            host.network = Some(info.says(name(&String::from_utf8_lossy(network))));
        }
        let is_direct = rest.windows(4).any(|word| matches!(word, b"/GDR"));
        // Senders go without it on many healthy hosts: see NCCL_NET_GDR_READ.
        if is_direct || (network != b"Socket" && text[..at].ends_with(b"[receive]")) {
            info.raise(&mut host.gpu_direct, is_direct);
        }
    }

    fn read_start_up(&mut self, info: &InfoLine, text: &str) {
        if text.starts_with("NCCL_") {
            return self.read_setting(text);
        }
        if text.starts_with(['c', 'n']) {
            return self.read_communicator(info.number, text);
        }
        if text.starts_with("NET/IB : Using [") {
            self.has_infiniband |= text["NET/IB".len()..].contains("/IB");
            self.has_roce |= text.contains("/RoCE");
        }
        self.has_efa |= text.contains("rovider is efa");
        let Some(host) = self.host(info) else { return };
        if let Some(network) = text.strip_prefix("Using network ") {
            host.network.get_or_insert_with(|| info.says(name(network)));
        } else if text.starts_with("Bootstrap") || text.starts_with("NET/IB : Using") {
            let socket = host.socket.is_none().then(|| own_socket(text)).flatten();
            if let Some((interface, address)) = socket {
                host.socket = Some(info.says((name(interface), address)));
            }
        } else if text.starts_with("Plugin Path") || text.starts_with("NET/Plugin: Loaded net") {
            info.raise(&mut host.has_plugin, true);
        } else if text.starts_with("NET/Plugin") {
            if text.contains("Could not find") || text.contains("No plugin found") {
                info.raise(&mut host.has_plugin, false);
            }
        } else if let Some((network, state)) = text.split_once(" : GPU Direct RDMA ")
            && network != "NET/Socket"
            && state.contains("abled for HCA")
        {
            info.raise(&mut host.gpu_direct, state.starts_with("Enabled"));
        }
    }

    fn read_setting(&mut self, text: &str) {
        let Some((variable, rest)) = text.split_once(" set ") else { return };
        let value = rest.rsplit(' ').next().unwrap_or_default().trim_end_matches('.');
        match variable {
            "NCCL_IB_HCA" => self.names_devices = true,
            "NCCL_IB_GID_INDEX" => self.names_a_gid_index |= value != "-1",
            "NCCL_IB_DISABLE" => self.asks_for_sockets |= value != "0",
            "NCCL_NET" => self.asks_for_sockets |= value.eq_ignore_ascii_case("Socket"),
            _ => {}
        }
    }

    fn read_communicator(&mut self, line: u64, text: &str) {
        self.has_shut_down |= text.ends_with("Destroy COMPLETE");
        self.most_nodes = self.most_nodes.max(number_after(text, " nNodes "));
        if let Some(ranks) = number_after(text, " nranks ") {
            if ranks > self.most_ranks {
                (self.most_ranks, self.starts) = (ranks, None);
            }
            let rank = number_after(text, " rank ").filter(|&rank| rank < 64);
            if let Some(rank) = rank.filter(|_| text.ends_with("Init COMPLETE")) {
                self.started_ranks |= 1 << rank;
                if rank == 0 && ranks == self.most_ranks {
                    self.starts.get_or_insert(line..line).end = line;
                }
            }
        }
    }

    fn host(&mut self, info: &InfoLine) -> Option<&mut Choices> {
        if self.last_host.is_none() || self.last_prefix != info.prefix {
            let name = host_before(info.prefix);
            let same = self.last_host.filter(|&last| self.hosts[last].0 == name);
            let known = same.or_else(|| self.positions.get(name).copied());
            self.last_host = known.or_else(|| self.add_host(name));
            info.prefix.clone_into(&mut self.last_prefix);
        }
        Some(&mut self.hosts[self.last_host?].1)
    }

    fn add_host(&mut self, name: &[u8]) -> Option<usize> {
        let is_valid = name.is_empty() || str::from_utf8(name).is_ok_and(is_host_name);
        (is_valid && self.hosts.len() < MAX_HOSTS).then(|| {
            self.positions.insert(name.into(), self.hosts.len());
            self.hosts.push((name.into(), Choices::default()));
            self.hosts.len() - 1
        })
    }

    /// Whether some host found an RDMA device that it could use.
    pub fn has_device(&self) -> bool {
        let mut networks = self.hosts.iter().filter_map(|(_, host)| host.network.as_ref());
        self.has_infiniband
            || self.has_roce
            || self.has_efa
            || networks.any(|it| it.value.starts_with("IB"))
    }

    /// The address by which the other ranks name each host.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, String)> {
        let named = self.hosts.iter().filter(|(name, _)| !name.is_empty());
        named.filter_map(|(name, host)| {
            Some((host.socket.as_ref()?.value.1, String::from_utf8_lossy(name).into()))
        })
    }

    /// Whether the log proves that no communicator left its host. Before 2.20, NCCL does not print
    /// the number of nodes, so there every rank must have started on the log's only host, or be
    /// listed there by nccl-tests.
    pub fn stays_on_one_host(&self) -> bool {
        let all_started = u64::from(self.started_ranks.count_ones()) == self.most_ranks;
        let by_ranks = self.hosts.len() == 1 && self.most_ranks > 0 && all_started;
        let by_test =
            self.first_test_host.is_some() && !self.test_spans_hosts && self.hosts.len() < 2;
        !self.uses_the_network && self.most_nodes.map_or(by_ranks || by_test, |nodes| nodes == 1)
    }
}

struct InfoLine<'a> {
    number: u64,
    prefix: &'a [u8],
    whole: &'a [u8],
}

impl InfoLine<'_> {
    fn says<T>(&self, value: T) -> Said<T> {
        Said { value, line: self.number, text: String::from_utf8_lossy(self.whole).trim().into() }
    }

    /// Records a yes or a no. One yes outweighs any number of noes.
    fn raise(&self, known: &mut Option<Said<bool>>, value: bool) {
        if known.as_ref().is_none_or(|known| value && !known.value) {
            *known = Some(self.says(value));
        }
    }
}

fn name(text: &str) -> String {
    text.trim().chars().take(LONGEST_NAME).collect()
}

/// Takes the host from the end of `n004:3916:3920 [0] `.
fn host_before(prefix: &[u8]) -> &[u8] {
    let mut fields = prefix.rsplitn(3, |&byte| byte == b':');
    let is_pid = |field: &[u8]| !field.is_empty() && field.iter().all(u8::is_ascii_digit);
    let (true, Some(rest)) = (fields.nth(1).is_some_and(is_pid), fields.next()) else { return &[] };
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    rest.rsplit(|byte| !is_in_name(byte)).next().unwrap_or_default()
}
