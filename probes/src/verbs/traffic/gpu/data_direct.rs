//! Data Direct: a ConnectX-8 can have a second PCI function beside a GPU, through which it reaches
//! that GPU's memory. NCCL uses it wherever libmlx5 reports one: src/transport/net_ib/init.cc.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use nix::errno::Errno;

use crate::gpu::{DmaBuf, load_for_good};
use crate::verbs::library::{Pd, Verbs, checked};

/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`.
const ACCESS_DATA_DIRECT: c_int = 1;

type FindPath = unsafe extern "C" fn(*mut c_void, *mut c_char, usize) -> c_int;
type Register =
    unsafe extern "C" fn(*mut c_void, u64, usize, u64, c_int, c_int, c_int) -> *mut c_void;

/// `None` if libmlx5 is missing, or older than Data Direct.
fn load() -> Option<(FindPath, Register)> {
    // SAFETY: the library's initialisers have no preconditions. The types are those of mlx5dv.h.
    unsafe {
        let library = load_for_good("libmlx5.so.1").ok()?;
        let find_path = *library.get(c"mlx5dv_get_data_direct_sysfs_path").ok()?;
        Some((find_path, *library.get(c"mlx5dv_reg_dmabuf_mr").ok()?))
    }
}

/// The PCI address of a device's Data Direct function, if it has one.
pub fn function_of(device: &str) -> Option<String> {
    let ((find_path, _), verbs) = (load()?, Verbs::load().ok()?);
    let context = verbs.open(*verbs.devices().ok()?.get(device)?).ok()?;
    let mut path = [0u8; 4096];
    // SAFETY: the context is open, and the call writes no more than it is told there is room for.
    // It refuses a device of another provider.
    let status = unsafe { find_path(context.0.as_ptr(), path.as_mut_ptr().cast(), path.len() - 1) };
    let path = CStr::from_bytes_until_nul(&path).ok().filter(|_| status == 0)?;
    path.to_str().ok()?.rsplit('/').next().map(String::from)
}

/// Registers a dma-buf under the address `start`, and returns the `ibv_mr`.
pub fn register(
    pd: &Pd,
    buffer: &DmaBuf,
    start: u64,
    length: usize,
    access: c_int,
) -> Result<NonNull<c_void>, Errno> {
    let (_, register) = load().ok_or(Errno::ENOSYS)?;
    let (pd, descriptor) = (pd.0.as_ptr(), buffer.descriptor.as_raw_fd());
    // SAFETY: the PD is alive, and the memory is a GPU's, where no Rust value lives.
    checked(|| unsafe {
        register(pd, buffer.offset, length, start, descriptor, access, ACCESS_DATA_DIRECT)
    })
}
