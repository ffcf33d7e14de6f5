//! SRD, the reliable datagrams that jobs use on Amazon's EFA. libefa creates the QPs, and is loaded
//! at run time. Their reads and writes can be posted only through the calls in `ibv_qp_ex`.

use std::ffi::{c_int, c_uint, c_void};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::abi::{SEND_SIGNALED, Sge, WR_READ, WR_WRITE};
use super::device::{Device, SEND_DEPTH, failed};
use crate::gpu::load_for_good;
use crate::verbs::abi::{QpCap, QpHead};
use crate::verbs::library::{AddressHandle, Qp, checked, succeeded};

pub const QPT_DRIVER: c_uint = 0xff;
const DRIVER_TYPE_SRD: u32 = 0;
const CAN_READ: u32 = 1 << 0;
const CAN_WRITE: u32 = 1 << 3;
const WITH_PD_AND_SEND_OPS: u32 = 1 << 0 | 1 << 6;
const OP_WRITE: u64 = 1 << 0;
const OP_SEND: u64 = 1 << 2;
const OP_READ: u64 = 1 << 4;
const ACCESS_REMOTE_WRITE: c_int = 2;
const ACCESS_REMOTE_READ: c_int = 4;

/// What a device can do with remote memory. Early generations of EFA cannot write, or cannot read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemoteAccess {
    pub can_write: bool,
    pub can_read: bool,
}

impl RemoteAccess {
    pub const ALL: Self = Self { can_write: true, can_read: true };

    /// The flags for an MR. EFA refuses a flag for an operation that it lacks.
    pub(super) const fn flags(self) -> c_int {
        (if self.can_write { ACCESS_REMOTE_WRITE } else { 0 })
            | (if self.can_read { ACCESS_REMOTE_READ } else { 0 })
    }

    /// The operations that two devices both have.
    pub const fn shared_with(self, other: Self) -> Self {
        Self {
            can_write: self.can_write && other.can_write,
            can_read: self.can_read && other.can_read,
        }
    }
}

/// The errors by which EFA says why a peer cannot be reached.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
pub enum EfaError {
    #[strum(serialize = "EFA refuses the peer's address (EINVAL from ibv_create_ah)")]
    AddressRefused,
    #[strum(serialize = "The peer has never answered (EFA's vendor error 15)")]
    NeverAnswered,
    #[strum(serialize = "The peer answered before, and is now silent (EFA's vendor error 13)")]
    FellSilent,
    #[strum(serialize = "The peer has no address handle for the sender (EFA's vendor error 14)")]
    UnknownPeer,
}

impl EfaError {
    /// The numbers are those of `efa_io_comp_status` in rdma-core's providers/efa/efa_io_defs.h.
    pub(super) const fn of_vendor_error(number: u32) -> Option<Self> {
        match number {
            13 => Some(Self::FellSilent),
            14 => Some(Self::UnknownPeer),
            15 => Some(Self::NeverAnswered),
            _ => None,
        }
    }
}

/// `efadv_device_attr`.
#[derive(Default)]
#[repr(C)]
struct DeviceAttr {
    _mask_and_queue_limits: [u64; 3],
    device_caps: u32,
    _max_rdma_size: u32,
}

/// `efadv_qp_init_attr`.
#[repr(C)]
struct DriverAttr {
    _comp_mask: u64,
    driver_qp_type: u32,
    _reserved: u32,
}

/// `ibv_qp_init_attr_ex`.
#[derive(Default)]
#[repr(C)]
struct InitAttr {
    _qp_context: usize,
    send_cq: usize,
    recv_cq: usize,
    _srq: usize,
    cap: QpCap,
    qp_type: c_uint,
    _sq_sig_all: c_int,
    comp_mask: u32,
    pd: usize,
    _unused: [u64; 7],
    send_ops_flags: u64,
}

/// The start of `ibv_qp_ex`, up to the last call that we use. Only the library creates it.
#[repr(C)]
struct QpEx {
    _head: QpHead,
    _state_and_type: [c_uint; 2],
    _mutex: libc::pthread_mutex_t,
    _condition: libc::pthread_cond_t,
    _events_completed: u32,
    _comp_mask: u64,
    wr_id: u64,
    wr_flags: c_uint,
    _atomics_and_windows: [usize; 4],
    wr_rdma_read: Option<unsafe extern "C" fn(*mut Self, u32, u64)>,
    wr_rdma_write: Option<unsafe extern "C" fn(*mut Self, u32, u64)>,
    _write_imm: usize,
    wr_send: Option<unsafe extern "C" fn(*mut Self)>,
    _other_sends: [usize; 3],
    wr_set_ud_addr: unsafe extern "C" fn(*mut Self, *mut c_void, u32, u32),
    _xrc_and_inline: [usize; 3],
    wr_set_sge: unsafe extern "C" fn(*mut Self, u32, u64, u32),
    _set_sge_list: usize,
    wr_start: unsafe extern "C" fn(*mut Self),
    wr_complete: unsafe extern "C" fn(*mut Self) -> c_int,
}

type CreateQp =
    unsafe extern "C" fn(*mut c_void, *mut InitAttr, *mut DriverAttr, u32) -> *mut QpHead;

pub struct Srd {
    create_qp: CreateQp,
    pub access: RemoteAccess,
}

/// The QP to which a request goes. Even a read or a write names one, as SRD has no connections.
pub struct Destination<'a> {
    pub handle: &'a AddressHandle,
    pub number: u32,
    pub qkey: u32,
}

impl Srd {
    /// Asks an EFA device what it offers. The result is `None` if libefa cannot be loaded.
    pub fn of(device: &Device) -> Result<Option<Self>, String> {
        type Query = unsafe extern "C" fn(*mut c_void, *mut DeviceAttr, u32) -> c_int;
        let load = || -> Result<(Query, CreateQp), libloading::Error> {
            // SAFETY: the library's initialisers have no preconditions. The types are efadv.h's.
            unsafe {
                let library = load_for_good("libefa.so.1")?;
                Ok((*library.get(c"efadv_query_device")?, *library.get(c"efadv_create_qp_ex")?))
            }
        };
        let Ok((query, create_qp)) = load() else { return Ok(None) };
        let (mut attributes, size) = (DeviceAttr::default(), size_of::<DeviceAttr>() as u32);
        // SAFETY: the context is open, and the call writes at most `size` bytes.
        let status = unsafe { query(device.context.0.as_ptr(), &mut attributes, size) };
        succeeded(status).map_err(failed("efadv_query_device"))?;
        let [can_write, can_read] =
            [CAN_WRITE, CAN_READ].map(|it| attributes.device_caps & it != 0);
        Ok(Some(Self { create_qp, access: RemoteAccess { can_write, can_read } }))
    }

    /// Creates a QP, which changes its state as a UD one does.
    pub fn create_qp(&self, device: &Device) -> Result<Qp, Errno> {
        let (cq, RemoteAccess { can_write, can_read }) =
            (device.cq.0.as_ptr() as usize, self.access);
        let mut attributes = InitAttr {
            send_cq: cq,
            recv_cq: cq,
            cap: QpCap {
                max_send_wr: SEND_DEPTH,
                max_recv_wr: 16,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: QPT_DRIVER,
            comp_mask: WITH_PD_AND_SEND_OPS,
            pd: device.pd.0.as_ptr() as usize,
            send_ops_flags: OP_SEND
                | (if can_write { OP_WRITE } else { 0 })
                | (if can_read { OP_READ } else { 0 }),
            ..InitAttr::default()
        };
        let mut of_driver =
            DriverAttr { _comp_mask: 0, driver_qp_type: DRIVER_TYPE_SRD, _reserved: 0 };
        let (context, size) = (device.context.0.as_ptr(), size_of::<DriverAttr>() as u32);
        // SAFETY: the context, the PD and the CQ are alive, and both structures have the library's
        // layout.
        let head = checked(|| unsafe {
            (self.create_qp)(context, &mut attributes, &mut of_driver, size)
        })?;
        Ok(Qp { head, kind: QPT_DRIVER })
    }
}

/// Posts a request on a QP from [`Srd::create_qp`]. A send ignores `remote`, an address and its key.
pub fn post(
    qp: &Qp,
    id: u64,
    opcode: c_uint,
    span: Sge,
    to: &Destination,
    remote: (u64, u32),
) -> Result<(), Errno> {
    if qp.kind != QPT_DRIVER {
        return Err(Errno::EINVAL);
    }
    let qp = qp.head.cast::<QpEx>().as_ptr();
    // SAFETY: a QP that was created with send operations is the start of an `ibv_qp_ex`, in which
    // the library has set the calls that build any request. The QP and the handle are alive, and
    // the device reaches only registered memory, where no Rust value lives.
    unsafe {
        let rdma = match opcode {
            WR_WRITE => Some((*qp).wr_rdma_write.ok_or(Errno::EOPNOTSUPP)?),
            WR_READ => Some((*qp).wr_rdma_read.ok_or(Errno::EOPNOTSUPP)?),
            _ => None,
        };
        let send = (*qp).wr_send.ok_or(Errno::EOPNOTSUPP)?;
        ((*qp).wr_start)(qp);
        ((*qp).wr_id, (*qp).wr_flags) = (id, SEND_SIGNALED);
        match rdma {
            Some(rdma) => rdma(qp, remote.1, remote.0),
            None => send(qp),
        }
        ((*qp).wr_set_sge)(qp, span.lkey, span.addr, span.length);
        ((*qp).wr_set_ud_addr)(qp, to.handle.0.as_ptr(), to.number, to.qkey);
        succeeded(((*qp).wr_complete)(qp))
    }
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn layouts_and_constants() {
    macro_rules! layout {
        ($ours:ident = $theirs:literal: $($field:ident),+) => {
            [$((
                format!("offsetof(struct {}, {})", $theirs, stringify!($field)),
                std::mem::offset_of!($ours, $field) as u32,
            )),+]
        };
    }
    // `CAN_WRITE` is left out, since the efadv.h of Debian 12 is older than that flag.
    let numbers = [
        ("sizeof(struct efadv_device_attr)", size_of::<DeviceAttr>() as u32),
        ("sizeof(struct ibv_qp_init_attr_ex)", size_of::<InitAttr>() as u32),
        ("IBV_QPT_DRIVER", QPT_DRIVER),
        ("EFADV_QP_DRIVER_TYPE_SRD", DRIVER_TYPE_SRD),
        ("EFADV_DEVICE_ATTR_CAPS_RDMA_READ", CAN_READ),
        ("(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)", WITH_PD_AND_SEND_OPS),
        ("IBV_QP_EX_WITH_RDMA_WRITE", OP_WRITE as u32),
        ("IBV_QP_EX_WITH_SEND", OP_SEND as u32),
        ("IBV_QP_EX_WITH_RDMA_READ", OP_READ as u32),
        ("IBV_ACCESS_REMOTE_WRITE", ACCESS_REMOTE_WRITE as u32),
        ("IBV_ACCESS_REMOTE_READ", ACCESS_REMOTE_READ as u32),
    ];
    let all = (numbers.map(|(name, number)| (name.to_owned(), number)).into_iter())
        .chain(layout!(DeviceAttr = "efadv_device_attr": device_caps))
        .chain(layout!(DriverAttr = "efadv_qp_init_attr": driver_qp_type))
        .chain(layout!(InitAttr = "ibv_qp_init_attr_ex": send_cq, recv_cq, cap, qp_type, comp_mask,
            pd, send_ops_flags))
        .chain(layout!(QpEx = "ibv_qp_ex": wr_id, wr_flags, wr_rdma_read, wr_rdma_write, wr_send,
            wr_set_ud_addr, wr_set_sge, wr_start, wr_complete));
    crate::netlink_wire::assert_numbers(&["infiniband/efadv.h"], all);
}
