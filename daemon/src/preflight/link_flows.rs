//! What a run learnt about the flows of one link, and about the packets that the link lost.

use rdma_health_probes::verbs::traffic::{MAX_BURST, udp_source_port};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

/// A link is lossy if one direction loses this many packets of a long burst, which is 0.2%. A link
/// that loses 1% stays below that three times in a million.
const MIN_LOST: u16 = 4;

/// The flows of a link in the class of the job's data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flows {
    pub tried: u8,
    /// A bit for each flow that failed where another passed.
    pub dead: u16,
    /// The flow label of the lowest bit. It is 0 where labels choose no path, as on InfiniBand.
    pub first_label: u16,
    /// Whether both drivers are known to derive the UDP source port from the label.
    pub has_known_ports: bool,
}

impl Flows {
    pub const fn dead_count(self) -> u32 {
        self.dead.count_ones()
    }

    pub fn dead_labels(self) -> impl Iterator<Item = u16> {
        let is_dead = move |bit: &u16| self.first_label != 0 && self.dead >> bit & 1 == 1;
        (0..16).filter(is_dead).map(move |bit| self.first_label + bit)
    }

    /// The UDP source ports of the dead flows, if the drivers are known to have used them.
    pub fn dead_source_ports(self) -> Option<Vec<u16>> {
        self.has_known_ports.then(|| self.dead_labels().map(udp_source_port).collect())
    }
}

impl Serialize for Flows {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        if self.tried > 0 {
            fields.serialize_entry("flows", &self.tried)?;
            fields.serialize_entry("dead_flows", &self.dead_count())?;
        }
        if self.dead != 0 {
            fields.serialize_entry("flow_labels", &Vec::from_iter(self.dead_labels()))?;
            fields.serialize_entry("udp_source_ports", &self.dead_source_ports())?;
        }
        fields.end()
    }
}

/// The datagrams of a link's last burst. In each array, those that `from` sent come first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Packets {
    /// It is 0 for a direction in which nothing was counted.
    pub sent: [u16; 2],
    pub lost: [u16; 2],
}

impl Packets {
    pub fn is_counted(self) -> bool {
        self.sent != [0; 2]
    }

    pub fn has_lost(self) -> bool {
        self.lost != [0; 2]
    }

    /// Whether the burst was long enough to tell a lossy link from a stray loss.
    pub fn is_long(self) -> bool {
        self.sent.contains(&MAX_BURST)
    }

    pub fn is_lossy(self) -> bool {
        self.is_long() && self.lost.iter().any(|&lost| lost >= MIN_LOST)
    }
}

impl Serialize for Packets {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(None)?;
        if self.is_counted() {
            fields.serialize_entry("packets", &self.sent)?;
            fields.serialize_entry("lost_packets", &self.lost)?;
            fields.serialize_entry("lossy", &self.is_lossy())?;
        }
        fields.end()
    }
}

/// What went wrong at first on a link that passed when it was tried again. The gravest comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FirstFailure {
    /// An answer took too long, and nothing shows that a packet of the test was lost.
    Late,
    Lost,
    /// A request was refused, or the wrong bytes arrived.
    Error,
}

impl FirstFailure {
    pub const fn describe(self) -> &'static str {
        match self {
            Self::Late => "an answer was late",
            Self::Lost => "packets were lost",
            Self::Error => "a request was refused or brought the wrong bytes",
        }
    }
}
