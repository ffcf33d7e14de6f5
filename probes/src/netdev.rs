//! The network interface of an Ethernet port, from the files of Linux's net/core/net-sysfs.c.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::root::{list, read_text};
use crate::{Optional, Reading, attribute};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Netdev {
    pub name: String,
    pub mtu: Option<u32>,
    /// Whether this is a virtual function that backs a Hyper-V guest's netvsc interface.
    pub behind_netvsc: bool,
    pub bond: Option<Bond>,
}

/// A bond, from the files that Linux's Documentation/networking/bonding.rst describes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bond {
    /// The bonding mode, such as `802.3ad`.
    pub mode: String,
    /// The total speed of the members that can send.
    pub gbps: Option<f64>,
    pub members: Vec<Member>,
}

impl Bond {
    /// Whether the bond spreads traffic over its members, so that losing one costs bandwidth.
    pub fn aggregates(&self) -> bool {
        !["active-backup", "broadcast"].contains(&self.mode.as_str())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub state: MemberState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberState {
    Up,
    Down,
    /// The member has a link, but LACP has not joined it to the aggregator in use.
    NotAggregated,
}

pub(crate) fn directory(sysfs: &Path, name: &str) -> PathBuf {
    sysfs.join("class/net").join(name)
}

/// Finds a port's interface. A software device names it in `parent`. A card's interfaces are listed
/// under its PCI function, and `dev_port` says which port each belongs to.
pub(crate) fn of_port(device: &Path, ports: usize, port: u32) -> Reading<Option<String>> {
    if let Some(name) = attribute::value(&device.join("parent")).optional()? {
        return Ok(Some(name));
    }
    let interfaces = device.join("device/net");
    for name in list(&interfaces).optional()?.unwrap_or_default() {
        let number = || attribute::number::<u32>(&interfaces.join(&name).join("dev_port"));
        if ports == 1 || number().optional()? == port.checked_sub(1) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// Whether an interface certainly has no carrier, and has no bond or other master above it.
pub(crate) fn is_unplugged(sysfs: &Path, name: &str) -> bool {
    let directory = directory(sysfs, name);
    let has_no_carrier = match read_text(&directory.join("carrier")) {
        Ok(text) => text == "0\n",
        // The kernel gives EINVAL for an interface that is not up.
        Err(error) => Errno::from_io_error(&error) == Some(Errno::INVAL),
    };
    has_no_carrier && attribute::exists(&directory.join("master")) == Ok(false)
}

/// Whether an interface is known to lack `IFF_UP`, as after `ip link set down`.
pub(crate) fn is_set_down(sysfs: &Path, name: &str) -> bool {
    let flags = attribute::text(&directory(sysfs, name).join("flags")).ok();
    let flags =
        flags.and_then(|text| u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok());
    flags.is_some_and(|flags| flags & libc::IFF_UP as u32 == 0)
}

/// An interface's speed. Without a link the file reads -1 or fails, which gives `None`.
pub(crate) fn gbps(sysfs: &Path, name: &str) -> Option<f64> {
    let mbps: i32 =
        attribute::lines(&directory(sysfs, name).join("speed")).ok()?.trim().parse().ok()?;
    (mbps > 0).then(|| f64::from(mbps) / 1e3)
}

pub(crate) fn read(sysfs: &Path, name: String) -> Reading<Netdev> {
    let directory = directory(sysfs, &name);
    let above = attribute::link_name(&directory.join("master/device/driver"))?;
    let mtu = match attribute::lines(&directory.join("mtu")) {
        // An interface that is being removed refuses every read.
        Err(_) if !attribute::exists(&directory.join("mtu"))? => None,
        text => text?.trim().parse().ok(),
    };
    let bond = bond(sysfs, &name).optional()?;
    Ok(Netdev { name, mtu, behind_netvsc: above.as_deref() == Some("hv_netvsc"), bond })
}

/// Reads the first word of a file of the bonding driver, which leaves some of its files empty.
fn word(file: &Path) -> Reading<Option<String>> {
    let text = attribute::text(file).optional()?;
    Ok(text.and_then(|text| text.split_whitespace().next().map(Into::into)))
}

/// Reads the bond called `name`. An interface that is not a bond gives an `Absent` fault.
fn bond(sysfs: &Path, name: &str) -> Reading<Bond> {
    let files = directory(sysfs, name).join("bonding");
    let names = attribute::text(&files.join("slaves"))?;
    let mode = word(&files.join("mode"))?.unwrap_or_default();
    let aggregator = word(&files.join("ad_aggregator"))?;
    let mut members = Vec::new();
    for name in names.split_whitespace() {
        let files = directory(sysfs, name).join("bonding_slave");
        // The member may have left the bond since the list was read.
        let Some(status) = word(&files.join("mii_status"))? else { continue };
        let own = word(&files.join("ad_aggregator_id"))?;
        let state = match aggregator.as_ref().zip(own.as_ref()) {
            _ if status != "up" => MemberState::Down,
            Some((used, own)) if used != own => MemberState::NotAggregated,
            _ => MemberState::Up,
        };
        members.push(Member { name: name.into(), state });
    }
    Ok(Bond { mode, gbps: gbps(sysfs, name), members })
}
