//! The part of libibverbs' ABI that traffic needs. Posting and polling are inline functions in
//! verbs.h, which call through a table in the context.

use std::ffi::{c_int, c_uint, c_void};

use crate::verbs::abi::{QpHead, c_struct};

pub const ACCESS_REMOTE: c_int = 0x6;
pub const QPS_RTS: c_uint = 3;
pub const RC_TO_RTS: c_int = 0x1_2e01;
pub const UD_TO_RTS: c_int = 0x1_0001;
pub const WR_WRITE: c_uint = 0;
pub const WR_SEND: c_uint = 2;
pub const WR_READ: c_uint = 4;
pub const SEND_SIGNALED: c_uint = 2;
pub const WC_SUCCESS: c_uint = 0;
pub const WC_RETRY_EXCEEDED: c_uint = 12;
/// The size of the global routing header, which precedes a datagram in its receive buffer.
pub const GRH_BYTES: usize = 40;

c_struct! { Sge = ibv_sge { addr: u64, length: u32, lkey: u32, } }

c_struct!(RecvWr = ibv_recv_wr {
    wr_id: u64,
    next: *mut c_void,
    sg_list: *mut Sge,
    num_sge: c_int => _end[4],
});

c_struct!(Mr = ibv_mr {
    context: *mut c_void,
    pd: *mut c_void,
    addr: *mut c_void,
    length: usize,
    handle: u32,
    lkey: u32,
    rkey: u32 => _end[4],
});

#[derive(Default)]
#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: usize,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub imm_data: u32,
    /// `wr.rdma.remote_addr`, or `wr.ud.ah`.
    pub target: u64,
    /// `wr.rdma.rkey`, or `wr.ud.remote_qpn`.
    pub key_or_qpn: u32,
    pub qkey: u32,
    pub rest: [u64; 9],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Wc {
    pub wr_id: u64,
    pub status: c_uint,
    _opcode: c_uint,
    pub vendor_err: u32,
    pub byte_len: u32,
    _rest: [u32; 6],
}

/// The first fields of `ibv_context`, up to the last function pointer that we call.
#[repr(C)]
pub struct ContextHead {
    _device_and_ops: [usize; 12],
    pub poll_cq: unsafe extern "C" fn(*mut c_void, c_int, *mut Wc) -> c_int,
    _ops: [usize; 13],
    pub post_send: unsafe extern "C" fn(*mut QpHead, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut QpHead, *mut RecvWr, *mut *mut RecvWr) -> c_int,
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn layouts_and_constants() {
    use std::mem::offset_of;
    macro_rules! at {
        ($ours:ident = $theirs:literal: $($field:ident = $path:literal),+) => {
            [$((format!("offsetof(struct {}, {})", $theirs, $path), offset_of!($ours, $field) as u32)),+]
        };
    }
    let mask = |names: &str| format!("(IBV_QP_{})", names.replace(' ', " | IBV_QP_"));
    let numbers = [
        ("sizeof(struct ibv_send_wr)".into(), size_of::<SendWr>() as u32),
        ("sizeof(struct ibv_wc)".into(), size_of::<Wc>() as u32),
        ("sizeof(struct ibv_grh)".into(), GRH_BYTES as u32),
        ("(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)".into(), ACCESS_REMOTE as u32),
        (mask("STATE SQ_PSN TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC"), RC_TO_RTS as u32),
        (mask("STATE SQ_PSN"), UD_TO_RTS as u32),
        ("IBV_QPS_RTS".into(), QPS_RTS),
        ("IBV_WR_RDMA_WRITE".into(), WR_WRITE),
        ("IBV_WR_SEND".into(), WR_SEND),
        ("IBV_WR_RDMA_READ".into(), WR_READ),
        ("IBV_SEND_SIGNALED".into(), SEND_SIGNALED),
        ("IBV_WC_SUCCESS".into(), WC_SUCCESS),
        ("IBV_WC_RETRY_EXC_ERR".into(), WC_RETRY_EXCEEDED),
    ];
    let offsets = std::iter::empty()
        .chain(at!(SendWr = "ibv_send_wr": sg_list = "sg_list", num_sge = "num_sge",
            opcode = "opcode", send_flags = "send_flags", target = "wr.rdma.remote_addr",
            target = "wr.ud.ah", key_or_qpn = "wr.rdma.rkey", key_or_qpn = "wr.ud.remote_qpn",
            qkey = "wr.ud.remote_qkey"))
        .chain(
            at!(Wc = "ibv_wc": status = "status", vendor_err = "vendor_err", byte_len = "byte_len"),
        )
        .chain(at!(ContextHead = "ibv_context": poll_cq = "ops.poll_cq",
            post_send = "ops.post_send", post_recv = "ops.post_recv"));
    crate::netlink_wire::assert_numbers(&["infiniband/verbs.h"], offsets.chain(numbers));
}
