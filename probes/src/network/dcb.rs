//! An interface's priority flow control (PFC), over rtnetlink, which needs no privilege. The
//! constants are from `linux/dcbnl.h`, and the reply is made by dcbnl_ieee_fill in net/dcb/dcbnl.c.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::SocketFlags;
use serde::{Deserialize, Serialize};

use crate::netlink_wire::{DATAGRAM_BYTES, Request, attributes, find, socket};
use crate::{Fault, FaultKind, Reading, attribute};

/// The file in which a saved copy of sysfs has each interface's [`Dcb`], by the interface's name.
pub const SAVED_FILE: &str = "rdma-health-dcb.json";

const GET_DCB: u16 = 78;
const IEEE_GET: u8 = 21;
/// The size of `struct dcbmsg`.
const HEADER_BYTES: usize = 4;
const INTERFACE_NAME: u16 = 1;
const IEEE: u16 = 13;
const IEEE_PFC: u16 = 2;
const IEEE_APP_TABLE: u16 = 3;
const IEEE_APP: u16 = 1;
const SELECTOR_DSCP: u8 = 5;
/// The offset of `pfc_en` in `struct ieee_pfc`.
const PFC_ENABLED_AT: usize = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dcb {
    /// A bit for each priority that has PFC.
    pub pfc: u8,
    /// For each DSCP of the application table, a bit for each priority that it is mapped to.
    pub dscp: BTreeMap<u8, u8>,
}

/// The result is absent if the driver or the kernel has no DCB, or the interface has gone.
pub fn read(interface: &str) -> Reading<Dcb> {
    let subject = format!("DCB of {interface}");
    let mut reply = Vec::new();
    let mut ask = || -> io::Result<_> {
        let request = Request { kind: GET_DCB, dump: false, body: &request(interface) };
        let socket = socket(None, SocketFlags::empty())?;
        request.exchange(&socket, &mut vec![0; DATAGRAM_BYTES], |body| {
            reply = body.into();
            ControlFlow::Continue(())
        })
    };
    match ask().map_err(|error| (Errno::from_io_error(&error), error)) {
        Ok(_) => parse(&subject, &reply),
        Err((Some(Errno::OPNOTSUPP | Errno::NODEV), error)) => {
            Err(FaultKind::Absent.because(format!("{subject}: {error}")))
        }
        Err((_, error)) => Err(Fault::io(subject, &error).required()),
    }
}

fn request(interface: &str) -> Vec<u8> {
    let length = 4 + interface.len() + 1;
    let attribute = [(length as u16).to_ne_bytes(), INTERFACE_NAME.to_ne_bytes()].concat();
    let mut body = [&[0, IEEE_GET, 0, 0], &attribute[..], interface.as_bytes()].concat();
    body.resize(HEADER_BYTES + length.next_multiple_of(4), 0);
    body
}

fn parse(subject: &str, reply: &[u8]) -> Reading<Dcb> {
    let malformed = || Fault::malformed(subject, "the reply is cut short");
    let ieee = reply.get(HEADER_BYTES..).and_then(|it| find(it, IEEE)).ok_or_else(malformed)?;
    // The kernel always adds the table, and leaves out PFC if the driver cannot tell.
    let table = find(ieee, IEEE_APP_TABLE).ok_or_else(malformed)?;
    let unsupported = || FaultKind::Absent.because(format!("{subject}: the driver reports no PFC"));
    let pfc = find(ieee, IEEE_PFC).ok_or_else(unsupported)?;
    let mut dcb = Dcb { pfc: *pfc.get(PFC_ENABLED_AT).ok_or_else(malformed)?, ..Dcb::default() };
    for (_, entry) in attributes(table).filter(|&(kind, _)| kind == IEEE_APP) {
        let &[selector, priority, a, b] = entry.first_chunk().ok_or_else(malformed)?;
        if let (SELECTOR_DSCP, 0..8, dscp @ 0..64) =
            (selector, priority, u16::from_ne_bytes([a, b]))
        {
            *dcb.dscp.entry(dscp as u8).or_default() |= 1 << priority;
        }
    }
    Ok(dcb)
}

pub fn is_saved(sysfs: &Path) -> bool {
    attribute::has_entry(&sysfs.join(SAVED_FILE)) != Ok(false)
}

/// Like [`read`], for a saved copy of sysfs.
pub fn saved(sysfs: &Path, interface: &str) -> Reading<Dcb> {
    let file = sysfs.join(SAVED_FILE);
    let mut all: BTreeMap<String, Dcb> = serde_json::from_str(&attribute::text(&file)?)
        .map_err(|error| Fault::malformed(file.display(), error))?;
    all.remove(interface).ok_or_else(|| FaultKind::Absent.because(format!("{interface}: no DCB")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        let header = [(4 + value.len() as u16).to_ne_bytes(), kind.to_ne_bytes()].concat();
        let mut bytes = [&header, value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    /// A reply in the kernel's order: ETS, rates, PFC, the application table, and the peer's PFC.
    /// Each entry is an attribute's type, a selector, a priority and a protocol.
    fn reply(pfc: Option<u8>, entries: &[(u16, u8, u8, u16)]) -> Vec<u8> {
        let ieee_pfc = |enabled| [&[8, enabled][..], &[0; 134]].concat();
        let entry = |&(kind, selector, priority, protocol): &(u16, u8, u8, u16)| {
            attribute(kind, &[[selector, priority], protocol.to_ne_bytes()].concat())
        };
        let ieee = [
            attribute(1, &[0xff; 59]),
            attribute(7, &[0xff; 64]),
            pfc.map_or(Vec::new(), |it| attribute(2, &ieee_pfc(it))),
            attribute(3, &Vec::from_iter(entries.iter().flat_map(entry))),
            attribute(5, &ieee_pfc(0xff)),
        ];
        let name = attribute(1, b"ens1np0\0");
        [vec![0, 21, 0, 0], name, attribute(13, &ieee.concat()), attribute(14, &[0x0d])].concat()
    }

    #[test]
    fn a_reply_gives_the_own_pfc_and_the_entries_for_dscp() {
        let (udp, pcp) = ((1, 3, 5, 4791), (2, 255, 1, 26));
        let entries = [(1, 5, 3, 26), udp, pcp, (1, 5, 6, 48), (1, 5, 7, 48), (1, 5, 8, 1)];
        let expected = Dcb { pfc: 0x08, dscp: [(26, 0x08), (48, 0xc0)].into() };
        assert_eq!(parse("", &reply(Some(0x08), &entries)), Ok(expected));
        assert_eq!(parse("", &reply(Some(0), &[])), Ok(Dcb::default()));
        assert!(parse("", &reply(None, &entries)).unwrap_err().is_absent());
    }

    #[test]
    fn a_reply_that_is_cut_short_is_malformed() {
        let whole = reply(Some(0x08), &[(1, 5, 3, 26)]);
        // The last attribute, of 8 bytes, is not needed.
        for length in 0..whole.len() - 8 {
            assert_eq!(parse("", &whole[..length]).unwrap_err().kind, FaultKind::Malformed);
        }
    }

    /// A request that the kernel could not parse would give EINVAL, which is no absence.
    #[test]
    fn the_running_kernel_has_no_dcb_for_loopback_or_a_missing_interface() {
        for interface in ["lo", "missing", "missing-15-long"] {
            let fault = read(interface).unwrap_err();
            assert!(fault.is_absent(), "{fault}");
        }
    }

    #[cfg(feature = "abi-check")]
    #[test]
    fn the_numbers_are_those_of_the_kernels_headers() {
        crate::netlink_wire::assert_numbers(
            &["stddef.h", "linux/rtnetlink.h", "linux/dcbnl.h"],
            [
                ("RTM_GETDCB", GET_DCB.into()),
                ("DCB_CMD_IEEE_GET", IEEE_GET.into()),
                ("sizeof(struct dcbmsg)", HEADER_BYTES as u32),
                ("offsetof(struct dcbmsg, cmd)", 1),
                ("DCB_ATTR_IFNAME", INTERFACE_NAME.into()),
                ("DCB_ATTR_IEEE", IEEE.into()),
                ("DCB_ATTR_IEEE_PFC", IEEE_PFC.into()),
                ("DCB_ATTR_IEEE_APP_TABLE", IEEE_APP_TABLE.into()),
                ("DCB_ATTR_IEEE_APP", IEEE_APP.into()),
                ("IEEE_8021QAZ_APP_SEL_DSCP", SELECTOR_DSCP.into()),
                ("sizeof(struct ieee_pfc)", 136),
                ("offsetof(struct ieee_pfc, pfc_en)", PFC_ENABLED_AT as u32),
                ("offsetof(struct dcb_app, priority)", 1),
                ("offsetof(struct dcb_app, protocol)", 2),
            ],
        );
    }
}
