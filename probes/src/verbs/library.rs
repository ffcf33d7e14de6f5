//! libibverbs, loaded at run time so that the program also starts where it is not installed.
//!
//! No handle here can dangle: the two calls that free anything consume their handles.
//! The kernel reclaims all else, including the library, when the child exits.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};

use nix::errno::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use super::abi::{
    ACCESS_RELAXED_ORDERING, AddressAttr, DeviceAttr, Gid, PortAttr, QpAttr, QpCap, QpHead,
    QpInitAttr,
};
use crate::gpu::{DmaBuf, load_for_good};

type Raw = *mut c_void;

#[derive(Clone, Copy)]
pub struct Device(NonNull<c_void>);
pub struct Context(pub(super) NonNull<c_void>);
pub struct Pd(pub(super) NonNull<c_void>);
pub struct Cq(pub(super) NonNull<c_void>);

pub struct Qp {
    pub(super) head: NonNull<QpHead>,
    pub kind: c_uint,
}

pub struct AddressHandle(pub(super) NonNull<c_void>);

// SAFETY: libibverbs is thread-safe, and the handle is only ever passed to it.
unsafe impl Send for Qp {}
// SAFETY: libibverbs is thread-safe, and the handle is only ever passed to it.
unsafe impl Send for AddressHandle {}

impl Qp {
    pub const fn number(&self) -> u32 {
        // SAFETY: the QP is alive, and begins with this structure.
        unsafe { self.head.as_ref() }.qp_num
    }
}

/// An anonymous mapping whose pages use no RAM until they are registered with a device.
pub struct Buffer {
    pub(super) start: Raw,
    pub(super) length: usize,
}

impl Buffer {
    pub fn map(length: usize) -> Result<Self, Errno> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address of a new anonymous mapping, so nothing is
        // overlaid.
        let start = unsafe { mmap_anonymous(null_mut(), length, protection, flags) };
        let start = start.map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
        // Huge pages would make unregistered memory resident. A kernel without them gives an error.
        // SAFETY: the range is the new mapping, and this advice changes none of its contents.
        let _ = unsafe { madvise(start, length, Advice::LinuxNoHugepage) };
        Ok(Self { start, length })
    }
}

pub struct Verbs {
    get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut Raw,
    get_device_name: unsafe extern "C" fn(Raw) -> *const c_char,
    open_device: unsafe extern "C" fn(Raw) -> Raw,
    query_device: unsafe extern "C" fn(Raw, *mut DeviceAttr) -> c_int,
    alloc_pd: unsafe extern "C" fn(Raw) -> Raw,
    create_cq: unsafe extern "C" fn(Raw, c_int, Raw, Raw, c_int) -> Raw,
    create_qp: unsafe extern "C" fn(Raw, *mut QpInitAttr) -> *mut QpHead,
    modify_qp: unsafe extern "C" fn(*mut QpHead, *mut QpAttr, c_int) -> c_int,
    query_port: unsafe extern "C" fn(Raw, u8, *mut PortAttr) -> c_int,
    query_gid: unsafe extern "C" fn(Raw, u8, c_int, *mut Gid) -> c_int,
    // Only traffic needs the next five calls, so a trial does not depend on them.
    create_ah: Option<unsafe extern "C" fn(Raw, *mut AddressAttr) -> Raw>,
    destroy_ah: Option<unsafe extern "C" fn(Raw) -> c_int>,
    destroy_cq: Option<unsafe extern "C" fn(Raw) -> c_int>,
    destroy_qp: Option<unsafe extern "C" fn(*mut QpHead) -> c_int>,
    wc_status_str: Option<unsafe extern "C" fn(c_uint) -> *const c_char>,
    reg_mr: unsafe extern "C" fn(Raw, Raw, usize, c_int) -> Raw,
    /// verbs.h uses this call for optional access flags. Libraries older than those flags lack it.
    reg_mr_iova2: Option<unsafe extern "C" fn(Raw, Raw, usize, u64, c_uint) -> Raw>,
    /// `ibv_reg_dmabuf_mr`, which is `None` before rdma-core 34.
    reg_dmabuf_mr: Option<unsafe extern "C" fn(Raw, u64, usize, u64, c_int, c_int) -> Raw>,
}

/// Wraps a call that reports failure by returning NULL and setting errno.
pub fn checked<T>(call: impl FnOnce() -> *mut T) -> Result<NonNull<T>, Errno> {
    Errno::clear();
    NonNull::new(call()).ok_or_else(Errno::last)
}

/// Checks a status that is an errno. Some providers negate it, or return -1 and set errno.
pub fn succeeded(status: c_int) -> Result<(), Errno> {
    match status {
        0 => Ok(()),
        -1 => Err(Errno::last()),
        errno => Err(Errno::from_raw(errno.saturating_abs())),
    }
}

impl Verbs {
    pub fn load() -> Result<Self, String> {
        let load = || -> Result<Self, libloading::Error> {
            // SAFETY: the library's initialisers have no preconditions. The types are those of
            // verbs.h for the default symbol version, which is the one that dlsym gives.
            unsafe {
                let library = load_for_good("libibverbs.so.1")?;
                Ok(Self {
                    get_device_list: *library.get(c"ibv_get_device_list")?,
                    get_device_name: *library.get(c"ibv_get_device_name")?,
                    open_device: *library.get(c"ibv_open_device")?,
                    query_device: *library.get(c"ibv_query_device")?,
                    alloc_pd: *library.get(c"ibv_alloc_pd")?,
                    create_cq: *library.get(c"ibv_create_cq")?,
                    create_qp: *library.get(c"ibv_create_qp")?,
                    modify_qp: *library.get(c"ibv_modify_qp")?,
                    query_port: *library.get(c"ibv_query_port")?,
                    query_gid: *library.get(c"ibv_query_gid")?,
                    create_ah: library.get(c"ibv_create_ah").ok().map(|it| *it),
                    destroy_ah: library.get(c"ibv_destroy_ah").ok().map(|it| *it),
                    destroy_cq: library.get(c"ibv_destroy_cq").ok().map(|it| *it),
                    destroy_qp: library.get(c"ibv_destroy_qp").ok().map(|it| *it),
                    wc_status_str: library.get(c"ibv_wc_status_str").ok().map(|it| *it),
                    reg_mr: *library.get(c"ibv_reg_mr")?,
                    reg_mr_iova2: library.get(c"ibv_reg_mr_iova2").ok().map(|symbol| *symbol),
                    reg_dmabuf_mr: library.get(c"ibv_reg_dmabuf_mr").ok().map(|symbol| *symbol),
                })
            }
        };
        load().map_err(|error| error.source().unwrap_or(&error).to_string())
    }

    /// The devices that libibverbs lists, by name.
    pub fn devices(&self) -> Result<BTreeMap<String, Device>, Errno> {
        let mut count = 0;
        // SAFETY: the call only writes the count.
        let list = checked(|| unsafe { (self.get_device_list)(&mut count) })?;
        // SAFETY: the list has `count` entries.
        let list = unsafe { std::slice::from_raw_parts(list.as_ptr(), count.max(0) as usize) };
        let named = |&device: &Raw| {
            let device = NonNull::new(device)?;
            // SAFETY: the device is from the list, and its name is NULL or a C string inside it.
            let name = unsafe { CStr::from_ptr((self.get_device_name)(device.as_ptr()).as_ref()?) };
            Some((name.to_string_lossy().into_owned(), Device(device)))
        };
        Ok(list.iter().filter_map(named).collect())
    }

    pub fn open(&self, device: Device) -> Result<Context, Errno> {
        // SAFETY: the device is from the list.
        checked(|| unsafe { (self.open_device)(device.0.as_ptr()) }).map(Context)
    }

    pub fn query(&self, context: &Context) -> Result<DeviceAttr, Errno> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the context is open, and the structure has the library's layout.
        succeeded(unsafe { (self.query_device)(context.0.as_ptr(), &mut attributes) })?;
        Ok(attributes)
    }

    pub fn alloc_pd(&self, context: &Context) -> Result<Pd, Errno> {
        // SAFETY: the context is open.
        checked(|| unsafe { (self.alloc_pd)(context.0.as_ptr()) }).map(Pd)
    }

    pub fn create_cq(&self, context: &Context, entries: c_int) -> Result<Cq, Errno> {
        // SAFETY: the context is open; the user pointer and the channel may be NULL.
        checked(|| unsafe {
            (self.create_cq)(context.0.as_ptr(), entries, null_mut(), null_mut(), 0)
        })
        .map(Cq)
    }

    pub fn create_qp(&self, pd: &Pd, cq: &Cq, qp_type: c_uint, depth: u32) -> Result<Qp, Errno> {
        self.create_deep_qp(pd, cq, qp_type, depth, 16)
    }

    /// Creates a QP whose receive queue holds `receives` requests.
    pub fn create_deep_qp(
        &self,
        pd: &Pd,
        cq: &Cq,
        qp_type: c_uint,
        depth: u32,
        receives: u32,
    ) -> Result<Qp, Errno> {
        let cap = QpCap {
            max_send_wr: depth,
            max_recv_wr: receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (send_cq, recv_cq) = (cq.0.as_ptr(), cq.0.as_ptr());
        let mut attributes = QpInitAttr { send_cq, recv_cq, cap, qp_type, ..QpInitAttr::default() };
        // SAFETY: the PD and the CQ are alive, and the structure has the library's layout.
        let head = checked(|| unsafe { (self.create_qp)(pd.0.as_ptr(), &mut attributes) })?;
        Ok(Qp { head, kind: qp_type })
    }

    pub fn modify_qp(&self, qp: &Qp, attributes: &mut QpAttr, mask: c_int) -> Result<(), Errno> {
        // SAFETY: the QP is alive, and the structure has the library's layout.
        succeeded(unsafe { (self.modify_qp)(qp.head.as_ptr(), attributes, mask) })
    }

    pub fn create_ah(&self, pd: &Pd, address: &mut AddressAttr) -> Result<AddressHandle, Errno> {
        let create_ah = self.create_ah.ok_or(Errno::ENOSYS)?;
        // SAFETY: the PD is alive, and the structure has the library's layout.
        checked(|| unsafe { create_ah(pd.0.as_ptr(), address) }).map(AddressHandle)
    }

    /// Destroys a QP, and then the address handles that only this QP has used.
    pub fn destroy(
        &self,
        qp: Qp,
        handles: impl IntoIterator<Item = AddressHandle>,
    ) -> Result<(), Errno> {
        let destroy_qp = self.destroy_qp.ok_or(Errno::ENOSYS)?;
        // SAFETY: the QP is alive, and this call consumes the only handle to it.
        succeeded(unsafe { destroy_qp(qp.head.as_ptr()) })?;
        let destroy_ah = self.destroy_ah.ok_or(Errno::ENOSYS)?;
        // SAFETY: each address handle is alive and consumed here, and the one QP that used it is
        // gone.
        handles.into_iter().try_for_each(|it| succeeded(unsafe { destroy_ah(it.0.as_ptr()) }))
    }

    pub fn destroy_cq(&self, cq: Cq) -> Result<(), Errno> {
        let destroy_cq = self.destroy_cq.ok_or(Errno::ENOSYS)?;
        // SAFETY: the CQ is alive, and this call consumes the only handle to it. The kernel refuses
        // the call while a QP uses the CQ.
        succeeded(unsafe { destroy_cq(cq.0.as_ptr()) })
    }

    pub fn describe_status(&self, status: c_uint) -> String {
        let Some(status_str) = self.wc_status_str else { return format!("status {status}") };
        // SAFETY: the function gives a static C string for any number.
        let name = unsafe { CStr::from_ptr(status_str(status)) };
        format!("{} (status {status})", name.to_string_lossy())
    }

    pub fn query_port(&self, context: &Context, port: u8) -> Result<PortAttr, Errno> {
        let mut attributes = PortAttr::default();
        // SAFETY: the context is open. The exported function writes only the fields of ABI version
        // 1.1, all of which our structure has.
        succeeded(unsafe { (self.query_port)(context.0.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }

    pub fn query_gid(&self, context: &Context, port: u8, index: u8) -> Option<Gid> {
        let mut gid = Gid::default();
        // SAFETY: the context is open, and the call only writes the GID.
        let status = unsafe { (self.query_gid)(context.0.as_ptr(), port, index.into(), &mut gid) };
        (status == 0).then_some(gid)
    }

    /// Tests for dma-buf support as NCCL does, by registering an invalid descriptor. Only a driver
    /// that supports dma-buf gets far enough to fail with EBADF.
    pub fn takes_dma_buf(&self, pd: &Pd) -> Option<bool> {
        let Some(register) = self.reg_dmabuf_mr else { return Some(false) };
        // SAFETY: the PD is alive, and no memory is named.
        let ask = |access| checked(|| unsafe { register(pd.0.as_ptr(), 0, 0, 0, -1, access) });
        let answer = match ask(0) {
            Err(Errno::EOPNOTSUPP) => ask(ACCESS_RELAXED_ORDERING),
            answer => answer,
        };
        match answer {
            Err(Errno::EBADF) => Some(true),
            Err(Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT) => Some(false),
            _ => None,
        }
    }

    /// Registers a dma-buf under the address `start`, and returns the `ibv_mr`.
    pub fn register_dma_buf(
        &self,
        pd: &Pd,
        buffer: &DmaBuf,
        start: u64,
        length: usize,
        access: c_int,
    ) -> Result<NonNull<c_void>, Errno> {
        let register = self.reg_dmabuf_mr.ok_or(Errno::ENOSYS)?;
        let (pd, descriptor) = (pd.0.as_ptr(), buffer.descriptor.as_raw_fd());
        // SAFETY: the PD is alive, and the memory is a GPU's, where no Rust value lives.
        checked(|| unsafe { register(pd, buffer.offset, length, start, descriptor, access) })
    }

    /// Registers memory that another library has allocated, and returns the `ibv_mr`. Relaxed
    /// ordering is left out where libibverbs is too old for it.
    ///
    /// # Safety
    ///
    /// The range must never be freed, and no Rust value may live there.
    pub unsafe fn register_at(
        &self,
        pd: &Pd,
        start: u64,
        length: usize,
        access: c_int,
    ) -> Result<NonNull<c_void>, Errno> {
        let access = match self.reg_mr_iova2 {
            Some(_) => access,
            None => access & !ACCESS_RELAXED_ORDERING,
        };
        // SAFETY: the caller vouches for the range.
        unsafe { self.register_range(pd, start as Raw, length, access) }
    }

    /// Registers the start of a buffer, and returns the `ibv_mr`. Some cards refuse a region
    /// without relaxed ordering (validate_ordering_access in mlx5/mr.c), so we retry with it, as
    /// NCCL and UCX ask for it on those cards.
    pub fn register(
        &self,
        pd: &Pd,
        buffer: &Buffer,
        length: usize,
        access: c_int,
    ) -> Result<NonNull<c_void>, Errno> {
        // SAFETY: the range lies in a mapping that is never removed, and no Rust value lives there.
        let register = |access| unsafe {
            self.register_range(pd, buffer.start, length.min(buffer.length), access)
        };
        match register(access) {
            Err(Errno::EOPNOTSUPP) => register(access | ACCESS_RELAXED_ORDERING),
            answer => answer,
        }
    }

    /// Chooses the call as verbs.h does. Relaxed ordering on a library that is too old for it gives
    /// EOPNOTSUPP.
    ///
    /// # Safety
    ///
    /// As for [`Self::register_at`].
    unsafe fn register_range(
        &self,
        pd: &Pd,
        start: Raw,
        length: usize,
        access: c_int,
    ) -> Result<NonNull<c_void>, Errno> {
        let pd = pd.0.as_ptr();
        if access & ACCESS_RELAXED_ORDERING == 0 {
            // SAFETY: the PD is alive, and the caller vouches for the range.
            return checked(|| unsafe { (self.reg_mr)(pd, start, length, access) });
        }
        let register = self.reg_mr_iova2.ok_or(Errno::EOPNOTSUPP)?;
        // SAFETY: as above. The iova is the region's own address, which is what `reg_mr` uses.
        checked(|| unsafe { register(pd, start, length, start as u64, access as c_uint) })
    }
}
