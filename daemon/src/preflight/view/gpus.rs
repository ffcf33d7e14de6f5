//! How many GPUs passed `--gpu`, and by which way.

use std::collections::BTreeMap;

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::gpu::Way;
use serde::Serialize;

use super::figures::{count, grouped};
use crate::preflight::results::{GpuTest, LinkResult};

#[derive(Serialize)]
pub struct Counts {
    ok: usize,
    fail: usize,
    unknown: usize,
    /// The GPUs that passed, by their way. A way that none took is left out.
    ways: BTreeMap<Way, usize>,
}

impl Counts {
    pub fn of(gpus: &[GpuTest]) -> Self {
        let with = |result| gpus.iter().filter(move |gpu| gpu.result == result);
        Self {
            ok: with(LinkResult::Ok).count(),
            fail: with(LinkResult::Fail).count(),
            unknown: with(LinkResult::Unknown).count(),
            ways: with(LinkResult::Ok).filter_map(|gpu| gpu.way).counts().into_iter().collect(),
        }
    }
}

/// As in `15 of 16 GPUs passed: 8 by dma-buf, 7 by peer memory.` A finding explains an empty list.
pub fn sentence(gpus: &[GpuTest]) -> Option<String> {
    let Counts { ok, ways, .. } = Counts::of(gpus);
    let ways = ways.iter().map(|(way, &number)| format!("{} by {way}", grouped(number))).join(", ");
    let ways = if ways.is_empty() { ways } else { format!(": {ways}") };
    let is_looped =
        |it: &&GpuTest| it.result == LinkResult::Ok && it.peer.as_ref() == Some(&it.host);
    let looped = match gpus.iter().filter(is_looped).count() {
        0 => String::new(),
        number => {
            format!(" {} of them had no peer, and used a loopback connection.", grouped(number))
        }
    };
    let all = count(gpus.len(), "GPU");
    (!gpus.is_empty()).then(|| format!("{} of {all} passed{ways}.{looped}", grouped(ok)))
}
