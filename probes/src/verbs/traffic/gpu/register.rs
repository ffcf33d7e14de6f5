//! Allocates memory on a GPU, and registers it with a card by dma-buf or as peer memory.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use nix::errno::Errno;

use super::{GpuSetup, Refusal, Registration, Way, data_direct};
use crate::gpu::{self, Driver, Gpu, Obstacle, ObstacleKind};
use crate::verbs::traffic::abi::Mr;
use crate::verbs::traffic::device::Device;

/// A multiple of every host's page size, as the length of a dma-buf must be.
pub const GPU_BYTES: usize = 64 << 10;

pub struct GpuMemory {
    pub driver: Box<dyn Driver>,
    pub start: u64,
    pub local_key: u32,
    pub remote_key: u32,
}

/// The `ibv_mr` or the refusal. An obstacle says nothing about the way that was tried.
type Attempt = Result<Result<NonNull<c_void>, Refusal>, Obstacle>;

struct Registrar<'a> {
    device: &'a Device,
    setup: &'a GpuSetup,
    driver: &'a dyn Driver,
    gpu: &'a Gpu,
    start: u64,
    access: c_int,
}

/// Tries the preferred way, and then the other. The memory is `None` if both were refused.
pub fn register(
    device: &Device,
    setup: &GpuSetup,
    access: c_int,
) -> Result<(Option<GpuMemory>, Registration), Obstacle> {
    let driver = gpu::load(setup.gpu.vendor)?;
    let gpu = driver.gpus()?.into_iter().find(|it| it.address == setup.gpu.address);
    let gpu = &gpu.ok_or(ObstacleKind::NoGpu.because("the driver no longer lists it"))?;
    let start = gpu::allocate_aligned(&*driver, gpu)?;
    let registrar = Registrar { device, setup, driver: &*driver, gpu, start, access };
    let dma_buf = if setup.with_data_direct { Way::DataDirect } else { Way::DmaBuf };
    let mut ways = [Way::PeerMemory, dma_buf];
    ways.rotate_left(setup.prefers_dma_buf.into());
    let mut registration = Registration::default();
    for way in ways {
        let (attempt, refusal) = match way {
            Way::PeerMemory => (registrar.as_peer_memory()?, &mut registration.peer_memory),
            _ => (registrar.by_dma_buf()?, &mut registration.dma_buf),
        };
        match attempt {
            Ok(mr) => {
                // SAFETY: the library gave an `ibv_mr`, which is never freed.
                let mr = unsafe { mr.cast::<Mr>().as_ref() };
                let memory = GpuMemory { driver, start, local_key: mr.lkey, remote_key: mr.rkey };
                return Ok((Some(memory), Registration { way: Some(way), ..registration }));
            }
            Err(why) => *refusal = Some(why),
        }
    }
    Ok((None, registration))
}

impl Registrar<'_> {
    /// Dma-buf counts as offered if the GPU says so and the card does not deny it, as in NCCL.
    fn by_dma_buf(&self) -> Attempt {
        let Self { device: Device { verbs, pd, .. }, start, access, .. } = *self;
        if !self.driver.exports_dma_buf(self.gpu) {
            return Ok(Err(Refusal::NotOfferedByGpu));
        }
        if verbs.takes_dma_buf(pd) == Some(false) {
            return Ok(Err(Refusal::NotOfferedByCard));
        }
        let buffer = match self.driver.export(start, GPU_BYTES, self.setup.over_pcie) {
            Ok(buffer) => buffer,
            Err(error) if error.kind == ObstacleKind::OutOfMemory => return Err(error),
            Err(error) => return Ok(Err(Refusal::Failed(error.detail))),
        };
        if self.setup.with_data_direct {
            let mr = data_direct::register(pd, &buffer, start, GPU_BYTES, access);
            return attempt("mlx5dv_reg_dmabuf_mr", mr);
        }
        attempt("ibv_reg_dmabuf_mr", verbs.register_dma_buf(pd, &buffer, start, GPU_BYTES, access))
    }

    fn as_peer_memory(&self) -> Attempt {
        let Device { verbs, pd, .. } = self.device;
        // SAFETY: the range is a GPU's memory, which is never freed and holds no Rust value.
        attempt("ibv_reg_mr", unsafe { verbs.register_at(pd, self.start, GPU_BYTES, self.access) })
    }
}

fn attempt(call: &str, result: Result<NonNull<c_void>, Errno>) -> Attempt {
    let text = |errno: Errno| format!("{call} failed with {errno:?}");
    match result {
        Ok(mr) => Ok(Ok(mr)),
        // These come from the limits on open files and of the rdma cgroup, and not from the GPU.
        Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::EAGAIN)) => Err(text(errno).into()),
        Err(Errno::ENOMEM) => Ok(Err(Refusal::NoRoom(text(Errno::ENOMEM)))),
        Err(errno) => Ok(Err(Refusal::Failed(text(errno)))),
    }
}
