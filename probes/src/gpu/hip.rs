//! AMD's HIP runtime, as hip_runtime_api.h declares it, and the one call of hsa_ext_amd.h that
//! exports a dma-buf.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use libloading::Library;

use super::{
    DmaBuf, Driver, Gpu, Obstacle, ObstacleKind, Vendor, failed, load_for_good, no_driver,
    pci_address,
};

/// The name without a version comes only with the development package.
const NAMES: [&str; 4] =
    ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];
const ERROR_OUT_OF_MEMORY: c_int = 2;
const ERROR_NO_DEVICE: c_int = 100;
const MALLOC_FINE_GRAINED: c_uint = 1;

pub struct Hip {
    error_name: unsafe extern "C" fn(c_int) -> *const c_char,
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    bus_id: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int,
    set_device: unsafe extern "C" fn(c_int) -> c_int,
    allocate_with_flags: unsafe extern "C" fn(*mut *mut c_void, usize, c_uint) -> c_int,
    allocate: unsafe extern "C" fn(*mut *mut c_void, usize) -> c_int,
    copy_to_host: unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> c_int,
    /// Old releases of ROCm lack this call.
    export: Option<unsafe extern "C" fn(*const c_void, usize, *mut c_int, *mut u64) -> c_uint>,
}

/// ROCm is often installed where the loader does not look, so its own directory is tried too.
fn find_library() -> Result<&'static Library, libloading::Error> {
    let home = std::env::var("ROCM_PATH").ok().filter(|it| it.starts_with('/'));
    let directory = format!("{}/lib/", home.as_deref().unwrap_or("/opt/rocm"));
    let mut others =
        ["", &directory].into_iter().flat_map(|it| NAMES.map(|name| [it, name].concat()));
    // SAFETY: the library's initialisers have no preconditions.
    let load = |name: &str| unsafe { load_for_good(name) };
    load(NAMES[0]).or_else(|error| others.find_map(|name| load(&name).ok()).ok_or(error))
}

impl Hip {
    pub fn load() -> Result<Self, Obstacle> {
        let load = || -> Result<Self, libloading::Error> {
            let library = find_library()?;
            // SAFETY: the types are those of the headers. dlsym also searches what a library
            // depends on, so the HSA call comes from the copy of that runtime which HIP uses.
            unsafe {
                Ok(Self {
                    error_name: *library.get(c"hipGetErrorName")?,
                    count: *library.get(c"hipGetDeviceCount")?,
                    bus_id: *library.get(c"hipDeviceGetPCIBusId")?,
                    set_device: *library.get(c"hipSetDevice")?,
                    allocate_with_flags: *library.get(c"hipExtMallocWithFlags")?,
                    allocate: *library.get(c"hipMalloc")?,
                    copy_to_host: *library.get(c"hipMemcpyDtoH")?,
                    export: library.get(c"hsa_amd_portable_export_dmabuf").ok().map(|it| *it),
                })
            }
        };
        load().map_err(no_driver)
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), Obstacle> {
        let kind = match status {
            0 => return Ok(()),
            ERROR_OUT_OF_MEMORY => ObstacleKind::OutOfMemory,
            ERROR_NO_DEVICE => ObstacleKind::NoGpu,
            _ => ObstacleKind::Other,
        };
        // SAFETY: the call gives a static C string for any number.
        Err(unsafe { failed(kind, call, status, (self.error_name)(status)) })
    }
}

impl Driver for Hip {
    fn gpus(&self) -> Result<Vec<Gpu>, Obstacle> {
        let mut count = 0;
        // SAFETY: the call only writes the count.
        self.check("hipGetDeviceCount", unsafe { (self.count)(&mut count) })?;
        let describe = |ordinal| {
            let address = pci_address(|text, length| {
                // SAFETY: the buffer has room for `length` bytes.
                self.check("hipDeviceGetPCIBusId", unsafe { (self.bus_id)(text, length, ordinal) })
            })?;
            Ok(Gpu { vendor: Vendor::Amd, ordinal, address, ..Gpu::default() })
        };
        (0..count).map(describe).collect()
    }

    /// Prefers fine-grained memory, since the GPU's cache can hide a card's writes to other memory.
    fn allocate(&self, gpu: &Gpu, bytes: usize) -> Result<u64, Obstacle> {
        let mut start = null_mut();
        // SAFETY: the calls only write the address.
        unsafe {
            self.check("hipSetDevice", (self.set_device)(gpu.ordinal))?;
            let status = (self.allocate_with_flags)(&mut start, bytes, MALLOC_FINE_GRAINED);
            if status != 0 || start.is_null() {
                self.check("hipMalloc", (self.allocate)(&mut start, bytes))?;
            }
        }
        Ok(start as u64)
    }

    fn exports_dma_buf(&self, _: &Gpu) -> bool {
        self.export.is_some()
    }

    fn export(&self, start: u64, length: usize, _: bool) -> Result<DmaBuf, Obstacle> {
        const CALL: &str = "hsa_amd_portable_export_dmabuf";
        let export = self.export.ok_or(format!("the driver lacks {CALL}"))?;
        let (mut descriptor, mut offset) = (-1, 0);
        // SAFETY: the call only writes the descriptor and the offset.
        match unsafe { export(start as *const c_void, length, &mut descriptor, &mut offset) } {
            // SAFETY: the descriptor is new, and nothing else owns it.
            0 => Ok(DmaBuf { descriptor: unsafe { OwnedFd::from_raw_fd(descriptor) }, offset }),
            status => Err(format!("{CALL} failed with status {status:#x}").into()),
        }
    }

    fn copy_to_host(&self, start: u64, length: usize) -> Result<Vec<u8>, Obstacle> {
        let (mut bytes, start) = (vec![0u8; length], start as *mut c_void);
        // SAFETY: the call writes `length` bytes, and has finished when it returns.
        let status = unsafe { (self.copy_to_host)(bytes.as_mut_ptr().cast(), start, length) };
        self.check("hipMemcpyDtoH", status).map(|()| bytes)
    }
}
