//! The network interface of an Ethernet port, from the files of Linux's net/core/net-sysfs.c.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::root::{list, read_text};
use crate::{Optional, Reading, attribute};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Netdev {
    pub name: String,
    pub mtu: Option<u32>,
    /// Whether it only accelerates a Hyper-V guest's synthetic interface.
    pub behind_netvsc: bool,
    pub bond: Option<Bond>,
}

/// The files are those of Linux's Documentation/networking/bonding.rst.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bond {
    /// Such as `802.3ad`.
    pub mode: String,
    /// The sum over the members that can send.
    pub gbps: Option<f64>,
    pub members: Vec<Member>,
}

impl Bond {
    /// Whether it spreads traffic over its members, and so loses bandwidth with each.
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
    /// It has a link, and LACP has not joined it to the aggregator in use.
    NotAggregated,
}

fn directory(sysfs: &Path, name: &str) -> PathBuf {
    sysfs.join("class/net").join(name)
}

/// A software device names its interface. A card's are under its function, numbered by `dev_port`.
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

/// Whether it surely has no link, and no bond has one in its place.
pub(crate) fn is_unplugged(sysfs: &Path, name: &str) -> bool {
    let directory = directory(sysfs, name);
    let has_no_carrier = match read_text(&directory.join("carrier")) {
        Ok(text) => text == "0\n",
        // The answer for an interface that is not up.
        Err(error) => Errno::from_io_error(&error) == Some(Errno::INVAL),
    };
    has_no_carrier && attribute::exists(&directory.join("master")) == Ok(false)
}

/// `None` also while it has no link, when the file reads -1 or fails.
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

/// The first word of a file of the bonding driver, which leaves some empty.
fn word(file: &Path) -> Reading<Option<String>> {
    let text = attribute::text(file).optional()?;
    Ok(text.and_then(|text| text.split_whitespace().next().map(Into::into)))
}

/// Absent for any other kind of interface.
fn bond(sysfs: &Path, name: &str) -> Reading<Bond> {
    let files = directory(sysfs, name).join("bonding");
    let names = attribute::text(&files.join("slaves"))?;
    let mode = word(&files.join("mode"))?.unwrap_or_default();
    let aggregator = word(&files.join("ad_aggregator"))?;
    let mut members = Vec::new();
    for name in names.split_whitespace() {
        let files = directory(sysfs, name).join("bonding_slave");
        // It may just have left the bond.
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
