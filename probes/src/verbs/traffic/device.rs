//! An open device, and the calls on it that a trial does not need.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{NonNull, null_mut};

use nix::errno::Errno;

use super::abi::{ContextHead, RecvWr, SEND_SIGNALED, SendWr, Sge, Wc};
use crate::verbs::abi::{AddressAttr, QpAttr, QpHead};
use crate::verbs::library::{Context, Cq, Pd, Qp, Verbs, checked, succeeded};

/// `ib_write_bw`'s depth.
pub const SEND_DEPTH: u32 = 128;
const CQ_ENTRIES: c_int = 1023;

pub struct Device {
    pub verbs: Verbs,
    pub context: Context,
    pub pd: Pd,
    cq: Cq,
    create_ah: unsafe extern "C" fn(*mut c_void, *mut AddressAttr) -> *mut c_void,
    destroy_ah: unsafe extern "C" fn(*mut c_void) -> c_int,
    destroy_qp: unsafe extern "C" fn(*mut QpHead) -> c_int,
    status_name: unsafe extern "C" fn(c_uint) -> *const c_char,
}

// SAFETY: libibverbs is thread-safe, and these handles are only ever passed to it.
unsafe impl Sync for Device {}

pub struct QueuePair(Qp);
pub struct AddressHandle(NonNull<c_void>);

// SAFETY: as for `Device`.
unsafe impl Send for QueuePair {}
// SAFETY: as for `Device`.
unsafe impl Send for AddressHandle {}

impl QueuePair {
    pub const fn number(&self) -> u32 {
        self.0.number()
    }
}

/// Where a work request goes.
pub enum Target<'a> {
    /// The receive queue of a connected peer.
    Peer,
    Memory {
        address: u64,
        key: u32,
    },
    Datagram {
        handle: &'a AddressHandle,
        number: u32,
        qkey: u32,
    },
}

pub fn failed(call: &'static str) -> impl Fn(Errno) -> String {
    move |errno| format!("{call} failed with {errno:?}")
}

impl Device {
    pub fn open(name: &str) -> Result<Self, String> {
        let verbs = Verbs::load()?;
        let listed = verbs.devices().map_err(failed("listing the devices"))?;
        let found = listed.iter().find(|(listed, _)| listed == name);
        let device = found.ok_or("libibverbs does not list it")?.1;
        let context = verbs.open(device).map_err(failed("opening it"))?;
        let pd = verbs.alloc_pd(&context).map_err(failed("allocating a PD"))?;
        let cq = verbs.create_cq(&context, CQ_ENTRIES).map_err(failed("creating a CQ"))?;
        let load = || -> Result<Self, libloading::Error> {
            // SAFETY: `Verbs` keeps this library loaded for good. The types are those of verbs.h.
            unsafe {
                let library = libloading::Library::new("libibverbs.so.1")?;
                Ok(Self {
                    create_ah: *library.get(c"ibv_create_ah")?,
                    destroy_ah: *library.get(c"ibv_destroy_ah")?,
                    destroy_qp: *library.get(c"ibv_destroy_qp")?,
                    status_name: *library.get(c"ibv_wc_status_str")?,
                    verbs,
                    context,
                    pd,
                    cq,
                })
            }
        };
        load().map_err(|error| error.to_string())
    }

    const fn calls(&self) -> &ContextHead {
        // SAFETY: the context is never closed, and begins with this structure.
        unsafe { self.context.0.cast().as_ref() }
    }

    pub fn create_qp(&self, kind: c_uint) -> Result<QueuePair, Errno> {
        self.verbs.create_deep_qp(&self.pd, &self.cq, kind, SEND_DEPTH).map(QueuePair)
    }

    pub fn modify(&self, qp: &QueuePair, to: &mut QpAttr, mask: c_int) -> Result<(), Errno> {
        self.verbs.modify_qp(&qp.0, to, mask)
    }

    pub fn create_handle(&self, address: &mut AddressAttr) -> Result<AddressHandle, Errno> {
        // SAFETY: the PD is alive, and the structure has the library's layout.
        checked(|| unsafe { (self.create_ah)(self.pd.0.as_ptr(), address) }).map(AddressHandle)
    }

    pub fn destroy(&self, qp: QueuePair, handle: Option<AddressHandle>) -> Result<(), Errno> {
        // SAFETY: the QP is alive, and its only handle ends here.
        succeeded(unsafe { (self.destroy_qp)(qp.0.head.as_ptr()) })?;
        // SAFETY: likewise, and the one QP that used it is gone.
        handle.map_or(Ok(()), |it| succeeded(unsafe { (self.destroy_ah)(it.0.as_ptr()) }))
    }

    pub fn send(
        &self,
        qp: &QueuePair,
        id: u64,
        opcode: c_uint,
        span: Sge,
        target: Target,
    ) -> Result<(), Errno> {
        let (target, key_or_qpn, qkey) = match target {
            Target::Peer => (0, 0, 0),
            Target::Memory { address, key } => (address, key, 0),
            Target::Datagram { handle, number, qkey } => (handle.0.as_ptr() as u64, number, qkey),
        };
        let mut request = SendWr {
            wr_id: id,
            sg_list: &raw const span as usize,
            num_sge: 1,
            opcode,
            send_flags: SEND_SIGNALED,
            target,
            key_or_qpn,
            qkey,
            ..SendWr::default()
        };
        let post = self.calls().post_send;
        // SAFETY: the QP is alive, and the request is copied before the call returns. The device
        // reaches only registered memory, where no Rust value lives.
        succeeded(unsafe { post(qp.0.head.as_ptr(), &mut request, &mut null_mut()) })
    }

    pub fn receive(&self, qp: &QueuePair, id: u64, mut span: Sge) -> Result<(), Errno> {
        let mut request = RecvWr { wr_id: id, sg_list: &mut span, num_sge: 1, ..RecvWr::default() };
        let post = self.calls().post_recv;
        // SAFETY: as in `send`.
        succeeded(unsafe { post(qp.0.head.as_ptr(), &mut request, &mut null_mut()) })
    }

    /// The completions that are there now, as many as fit.
    pub fn poll<'a>(&self, room: &'a mut [Wc]) -> Result<&'a [Wc], String> {
        let poll = self.calls().poll_cq;
        // SAFETY: the CQ is alive, and the call writes no more entries than it is told there are.
        let count = unsafe { poll(self.cq.0.as_ptr(), room.len() as c_int, room.as_mut_ptr()) };
        let filled = usize::try_from(count).ok().and_then(|count| room.get(..count));
        filled.ok_or_else(|| format!("polling the CQ gave {count}"))
    }

    pub fn describe(&self, status: c_uint) -> String {
        // SAFETY: the function gives a static C string for any number.
        let name = unsafe { CStr::from_ptr((self.status_name)(status)) };
        format!("{} (status {status})", name.to_string_lossy())
    }
}
