//! The part of libibverbs' ABI (IBVERBS_1.1) needed to allocate and connect QPs as a test.

use std::ffi::{c_int, c_uint, c_void};

use super::Caps;

pub const QPT_RC: c_uint = 2;
pub const QPT_UD: c_uint = 4;
pub const ACCESS_LOCAL_WRITE: c_int = 1;
pub const ACCESS_RELAXED_ORDERING: c_int = 1 << 20;
pub const QPS_INIT: c_uint = 1;
pub const QPS_RTR: c_uint = 2;
pub const PORT_ACTIVE: c_uint = 4;
pub const LINK_INFINIBAND: u8 = 1;

// The `ibv_qp_attr_mask` for each change of state. The test below names their flags.
pub const RC_TO_INIT: c_int = 0x39;
pub const RC_TO_RTR: c_int = 0x12_9181;
pub const UD_TO_INIT: c_int = 0x71;
pub const UD_TO_RTR: c_int = 0x1;

#[derive(Default)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

/// Declares a C structure. With `abi-check`, a test compares its size and every offset with
/// bindgen's.
///
/// Padding is declared after `=>`, so that it is zero and not undefined. The library may read it:
/// rdma-core 33 takes the end of `ibv_qp_init_attr` for a mask of flags.
macro_rules! c_struct {
    ($name:ident = $reference:ident {
        $($field:ident: $kind:ty $(=> $padding:ident[$bytes:literal])?,)+
    }) => {
        #[repr(C)]
        pub struct $name {
            $(pub $field: $kind, $(pub $padding: [u8; $bytes],)?)+
        }

        #[cfg(target_pointer_width = "64")]
        const _: () = assert!(
            size_of::<$name>() == 0 $(+ size_of::<$kind>() $(+ $bytes)?)+,
            "some padding is not declared"
        );

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is an integer, a raw pointer, or an array or structure of
                // those, so zero is valid.
                unsafe { std::mem::zeroed() }
            }
        }

        #[cfg(all(test, feature = "abi-check"))]
        #[test]
        fn $reference() {
            use std::mem::offset_of;
            assert_eq!(size_of::<$name>(), size_of::<rdma_sys::$reference>());
            assert_eq!(align_of::<$name>(), align_of::<rdma_sys::$reference>());
            $(assert_eq!(offset_of!($name, $field), offset_of!(rdma_sys::$reference, $field), stringify!($field));)+
        }
    };
}
pub(super) use c_struct;

c_struct!(
    DeviceAttr = ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int,
        max_mcast_grp: c_int,
        max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int,
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8 => _end[4],
    }
);

c_struct!(
    QpCap = ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
);

c_struct!(QpInitAttr = ibv_qp_init_attr {
    qp_context: *mut c_void,
    send_cq: *mut c_void,
    recv_cq: *mut c_void,
    srq: *mut c_void,
    cap: QpCap,
    qp_type: c_uint,
    sq_sig_all: c_int => _end[4],
});

c_struct!(
    PortAttr = ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16 => _end[2],
    }
);

c_struct!(
    GlobalRoute = ibv_global_route {
        dgid: Gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8 => _end[1],
    }
);

c_struct!(
    AddressAttr = ibv_ah_attr {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8 => _end[1],
    }
);

c_struct!(
    QpAttr = ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: QpCap,
        ah_attr: AddressAttr,
        alt_ah_attr: AddressAttr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8 => _gap[1],
        rate_limit: u32 => _end[4],
    }
);

/// The first fields of `ibv_qp`. Only the library ever creates this structure.
#[repr(C)]
pub struct QpHead {
    /// The QP's context, user pointer, PD, two CQs and SRQ.
    _pointers: [*mut c_void; 6],
    _handle: u32,
    pub qp_num: u32,
}

impl DeviceAttr {
    /// Only Amazon's EFA lacks the RC transport by design. Any other device that refuses RC is
    /// broken.
    pub const fn lacks_rc(&self) -> bool {
        const AMAZON: u32 = 0x1d0f;
        self.vendor_id == AMAZON
    }

    pub fn caps(&self) -> Caps {
        macro_rules! named {
            ($($field:ident),+) => { [$((stringify!($field), u64::try_from(self.$field).ok())),+] };
        }
        let counts = named!(
            max_qp,
            max_qp_wr,
            max_sge,
            max_cq,
            max_cqe,
            max_mr,
            max_pd,
            max_qp_rd_atom,
            max_mw,
            max_ah,
            max_srq,
            max_srq_wr,
            max_srq_sge
        );
        let all = counts.into_iter().chain([("max_mr_size", Some(self.max_mr_size))]);
        all.filter_map(|(name, value)| Some((name.into(), value?))).collect()
    }
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn constants() {
    assert_eq!(
        (QPT_RC, QPT_UD),
        (rdma_sys::ibv_qp_type::IBV_QPT_RC, rdma_sys::ibv_qp_type::IBV_QPT_UD)
    );
    assert_eq!(ACCESS_LOCAL_WRITE as c_uint, rdma_sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0);
    assert_eq!(
        (QPS_INIT, QPS_RTR),
        (rdma_sys::ibv_qp_state::IBV_QPS_INIT, rdma_sys::ibv_qp_state::IBV_QPS_RTR)
    );
    assert_eq!(
        std::mem::offset_of!(QpHead, qp_num),
        std::mem::offset_of!(rdma_sys::ibv_qp, qp_num)
    );
    let mask = |names: &str| format!("(IBV_QP_{})", names.replace(' ', " | IBV_QP_"));
    let to_rtr = "STATE AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER";
    crate::netlink_wire::assert_numbers(
        &["infiniband/verbs.h"],
        [
            (mask("STATE PKEY_INDEX PORT ACCESS_FLAGS"), RC_TO_INIT as u32),
            (mask(to_rtr), RC_TO_RTR as u32),
            (mask("STATE PKEY_INDEX PORT QKEY"), UD_TO_INIT as u32),
            (mask("STATE"), UD_TO_RTR as u32),
            ("IBV_ACCESS_RELAXED_ORDERING".into(), ACCESS_RELAXED_ORDERING as u32),
            ("IBV_PORT_ACTIVE".into(), PORT_ACTIVE),
            ("IBV_LINK_LAYER_INFINIBAND".into(), LINK_INFINIBAND.into()),
        ],
    );
}
