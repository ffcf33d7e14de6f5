//! The GPUs that a process may use, and their memory. The vendor's driver is loaded at run time. It
//! can hang or crash its caller, so only a child calls it, and frees everything by exiting.

mod cuda;
mod hip;
pub mod topology;

use std::error::Error;
use std::ffi::{CStr, c_char};
use std::os::fd::OwnedFd;

use libloading::Library;
use serde::{Deserialize, Serialize};

/// Both drivers serve smaller requests from a shared block, which ROCm would export as a whole.
const ALLOCATION_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub vendor: Vendor,
    /// The GPU's number among those that the driver shows to this process.
    pub ordinal: i32,
    /// The PCI address, as sysfs writes it.
    pub address: String,
    /// The driver says that no card can reach this GPU's memory, as on consumer GPUs.
    pub lacks_gpu_direct: bool,
    /// The GPU has a coherent link to the CPU beside PCIe, such as Grace's C2C.
    pub is_coherent: bool,
}

/// Why a GPU could not be tested. No obstacle says anything about GPUDirect itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Obstacle {
    pub kind: ObstacleKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ObstacleKind {
    NoDriver,
    NoGpu,
    /// Another process holds a GPU that is in exclusive mode.
    Busy,
    OutOfMemory,
    /// The child gave no answer in time, or died.
    Interrupted,
    Other,
}

impl ObstacleKind {
    pub fn because(self, detail: impl Into<String>) -> Obstacle {
        Obstacle { kind: self, detail: detail.into() }
    }
}

impl From<String> for Obstacle {
    fn from(detail: String) -> Self {
        ObstacleKind::Other.because(detail)
    }
}

/// A dma-buf, and the offset in it at which the exported range begins.
pub struct DmaBuf {
    pub descriptor: OwnedFd,
    pub offset: u64,
}

pub trait Driver {
    fn gpus(&self) -> Result<Vec<Gpu>, Obstacle>;

    /// Makes `gpu` this thread's GPU, and returns the address of `bytes` of its memory.
    fn allocate(&self, gpu: &Gpu, bytes: usize) -> Result<u64, Obstacle>;

    fn exports_dma_buf(&self, gpu: &Gpu) -> bool;

    /// With `over_pcie`, a coherent GPU is mapped through its PCIe link and not through the CPU.
    fn export(&self, start: u64, length: usize, over_pcie: bool) -> Result<DmaBuf, Obstacle>;

    fn copy_to_host(&self, start: u64, length: usize) -> Result<Vec<u8>, Obstacle>;
}

pub fn load(vendor: Vendor) -> Result<Box<dyn Driver>, Obstacle> {
    Ok(match vendor {
        Vendor::Nvidia => Box::new(cuda::Cuda::load()?),
        Vendor::Amd => Box::new(hip::Hip::load()?),
    })
}

/// The GPUs of the first driver that shows any. The drivers themselves apply `CUDA_VISIBLE_DEVICES`
/// and its like, and leave out a GPU whose device node the process may not open.
pub fn list() -> Result<Vec<Gpu>, Obstacle> {
    let mut obstacles = Vec::new();
    for vendor in [Vendor::Nvidia, Vendor::Amd] {
        match load(vendor).and_then(|driver| driver.gpus()) {
            Ok(gpus) if !gpus.is_empty() => return Ok(gpus),
            Ok(_) => obstacles.push(ObstacleKind::NoGpu.because("the driver lists none")),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }
    let of_loaded = obstacles.iter().find(|it| it.kind != ObstacleKind::NoDriver).cloned();
    let details = Vec::from_iter(obstacles.into_iter().map(|it| it.detail));
    Err(of_loaded.unwrap_or(ObstacleKind::NoDriver.because(details.join("; "))))
}

/// Allocates memory on a GPU. The address is aligned to the host's page, as a dma-buf must be.
pub fn allocate_aligned(driver: &dyn Driver, gpu: &Gpu) -> Result<u64, Obstacle> {
    let start = driver.allocate(gpu, ALLOCATION_BYTES)?;
    Ok(start.next_multiple_of(rustix::param::page_size() as u64))
}

/// Loads a library that is never unloaded, so that its functions stay mapped.
///
/// # Safety
///
/// The library's initialisers must have no preconditions.
pub(crate) unsafe fn load_for_good(name: &str) -> Result<&'static Library, libloading::Error> {
    // SAFETY: the caller vouches for the initialisers.
    Ok(Box::leak(Box::new(unsafe { Library::new(name) }?)))
}

fn no_driver(error: libloading::Error) -> Obstacle {
    ObstacleKind::NoDriver.because(error.source().unwrap_or(&error).to_string())
}

/// Makes the obstacle for a call that gave an error.
///
/// # Safety
///
/// `name` must be NULL or a C string.
unsafe fn failed(kind: ObstacleKind, call: &str, status: i32, name: *const c_char) -> Obstacle {
    // SAFETY: the caller vouches for the string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    kind.because(format!("{call} failed with {}", name.unwrap_or(format!("error {status}").into())))
}

/// Has a driver write a PCI address into a buffer of the given length, and gives it sysfs's case.
fn pci_address(
    write: impl FnOnce(*mut c_char, i32) -> Result<(), Obstacle>,
) -> Result<String, Obstacle> {
    let mut text = [0u8; 32];
    write(text.as_mut_ptr().cast(), text.len() as i32 - 1)?;
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    Ok(text.to_string_lossy().to_ascii_lowercase())
}
