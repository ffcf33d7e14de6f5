//! NVIDIA's driver API, as cuda.h declares it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

use super::{
    DmaBuf, Driver, Gpu, Obstacle, ObstacleKind, Vendor, failed, load_for_good, no_driver,
    pci_address,
};

const ERROR_OUT_OF_MEMORY: c_int = 2;
const ERROR_STUB_LIBRARY: c_int = 34;
const ERROR_DEVICE_UNAVAILABLE: c_int = 46;
const ERROR_NO_DEVICE: c_int = 100;
const ATTRIBUTE_USES_HOST_PAGE_TABLES: c_uint = 100;
const ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_uint = 116;
const ATTRIBUTE_DMA_BUF_SUPPORTED: c_uint = 124;
const HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;
const FLAG_MAPPING_TYPE_PCIE: u64 = 1;
/// The first driver that knows `FLAG_MAPPING_TYPE_PCIE`. Older ones refuse every flag.
const CUDA_12_8: c_int = 12080;

pub struct Cuda {
    error_name: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
    init: unsafe extern "C" fn(c_uint) -> c_int,
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    attribute: unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> c_int,
    bus_id: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int,
    retain_context: unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int,
    set_context: unsafe extern "C" fn(*mut c_void) -> c_int,
    allocate: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    copy_to_host: unsafe extern "C" fn(*mut c_void, u64, usize) -> c_int,
    /// `None` before CUDA 11.7.
    export: Option<unsafe extern "C" fn(*mut c_void, u64, usize, c_uint, u64) -> c_int>,
}

impl Cuda {
    pub fn load() -> Result<Self, Obstacle> {
        let load = || -> Result<Self, libloading::Error> {
            // SAFETY: the library's initialisers have no preconditions. The types are those of
            // cuda.h, whose macros choose the names that end in `_v2`.
            unsafe {
                let library = load_for_good("libcuda.so.1")?;
                Ok(Self {
                    error_name: *library.get(c"cuGetErrorName")?,
                    init: *library.get(c"cuInit")?,
                    version: *library.get(c"cuDriverGetVersion")?,
                    count: *library.get(c"cuDeviceGetCount")?,
                    device: *library.get(c"cuDeviceGet")?,
                    attribute: *library.get(c"cuDeviceGetAttribute")?,
                    bus_id: *library.get(c"cuDeviceGetPCIBusId")?,
                    retain_context: *library.get(c"cuDevicePrimaryCtxRetain")?,
                    set_context: *library.get(c"cuCtxSetCurrent")?,
                    allocate: *library.get(c"cuMemAlloc_v2")?,
                    copy_to_host: *library.get(c"cuMemcpyDtoH_v2")?,
                    export: library.get(c"cuMemGetHandleForAddressRange").ok().map(|it| *it),
                })
            }
        };
        let cuda = load().map_err(no_driver)?;
        // SAFETY: the call takes no pointer.
        cuda.check("cuInit", unsafe { (cuda.init)(0) })?;
        Ok(cuda)
    }

    fn check(&self, call: &str, status: c_int) -> Result<(), Obstacle> {
        let kind = match status {
            0 => return Ok(()),
            ERROR_OUT_OF_MEMORY => ObstacleKind::OutOfMemory,
            ERROR_STUB_LIBRARY => ObstacleKind::NoDriver,
            ERROR_DEVICE_UNAVAILABLE => ObstacleKind::Busy,
            ERROR_NO_DEVICE => ObstacleKind::NoGpu,
            _ => ObstacleKind::Other,
        };
        let mut name = null();
        // SAFETY: the call sets the pointer to a static C string, or to NULL.
        unsafe {
            (self.error_name)(status, &mut name);
            Err(failed(kind, call, status, name))
        }
    }

    fn device(&self, ordinal: c_int) -> Result<c_int, Obstacle> {
        let mut device = 0;
        // SAFETY: the call only writes the handle.
        self.check("cuDeviceGet", unsafe { (self.device)(&mut device, ordinal) })?;
        Ok(device)
    }

    /// `None` if the driver is older than the attribute.
    fn has(&self, device: c_int, attribute: c_uint) -> Option<bool> {
        let mut value = 0;
        // SAFETY: the call only writes the value.
        (unsafe { (self.attribute)(&mut value, attribute, device) } == 0).then_some(value != 0)
    }

    fn describe(&self, ordinal: c_int) -> Result<Gpu, Obstacle> {
        let device = self.device(ordinal)?;
        let address = pci_address(|text, length| {
            // SAFETY: the buffer has room for `length` bytes.
            self.check("cuDeviceGetPCIBusId", unsafe { (self.bus_id)(text, length, device) })
        })?;
        Ok(Gpu {
            vendor: Vendor::Nvidia,
            ordinal,
            address,
            lacks_gpu_direct: self.has(device, ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) == Some(false),
            is_coherent: self.has(device, ATTRIBUTE_USES_HOST_PAGE_TABLES) == Some(true),
        })
    }
}

impl Driver for Cuda {
    fn gpus(&self) -> Result<Vec<Gpu>, Obstacle> {
        let mut count = 0;
        // SAFETY: the call only writes the count.
        self.check("cuDeviceGetCount", unsafe { (self.count)(&mut count) })?;
        (0..count).map(|ordinal| self.describe(ordinal)).collect()
    }

    fn allocate(&self, gpu: &Gpu, bytes: usize) -> Result<u64, Obstacle> {
        let (device, mut context, mut start) = (self.device(gpu.ordinal)?, null_mut(), 0);
        // SAFETY: the calls only write the context and the address. The context is never released.
        unsafe {
            self.check("cuDevicePrimaryCtxRetain", (self.retain_context)(&mut context, device))?;
            self.check("cuCtxSetCurrent", (self.set_context)(context))?;
            self.check("cuMemAlloc", (self.allocate)(&mut start, bytes))?;
        }
        Ok(start)
    }

    fn exports_dma_buf(&self, gpu: &Gpu) -> bool {
        let is_supported = |device| self.has(device, ATTRIBUTE_DMA_BUF_SUPPORTED) == Some(true);
        self.export.is_some() && self.device(gpu.ordinal).is_ok_and(is_supported)
    }

    fn export(&self, start: u64, length: usize, over_pcie: bool) -> Result<DmaBuf, Obstacle> {
        const CALL: &str = "cuMemGetHandleForAddressRange";
        let export = self.export.ok_or(format!("the driver lacks {CALL}"))?;
        let (mut version, mut descriptor): (c_int, c_int) = (0, -1);
        // SAFETY: the calls only write the version and, for this type of handle, one `int`. After a
        // success that is a new descriptor, which nothing else owns.
        unsafe {
            self.check("cuDriverGetVersion", (self.version)(&mut version))?;
            let flags = if over_pcie && version >= CUDA_12_8 { FLAG_MAPPING_TYPE_PCIE } else { 0 };
            let handle = (&raw mut descriptor).cast();
            self.check(CALL, export(handle, start, length, HANDLE_TYPE_DMA_BUF_FD, flags))?;
            Ok(DmaBuf { descriptor: OwnedFd::from_raw_fd(descriptor), offset: 0 })
        }
    }

    fn copy_to_host(&self, start: u64, length: usize) -> Result<Vec<u8>, Obstacle> {
        let mut bytes = vec![0u8; length];
        // SAFETY: the call writes `length` bytes, and has finished when it returns.
        let status = unsafe { (self.copy_to_host)(bytes.as_mut_ptr().cast(), start, length) };
        self.check("cuMemcpyDtoH", status).map(|()| bytes)
    }
}
