//! Through which card NCCL reaches a GPU's memory, and how. The rules are those of
//! src/graph/{paths,topo}.cc and src/transport/net_ib in NCCL 2.30.

use std::path::PathBuf;

use rdma_health_probes::gpu::topology::{DEFAULT_FILE, Place};
use rdma_health_probes::gpu::{Gpu, Vendor};

use super::{Libraries, Library, leading_number};
use crate::node::facts::LibraryFiles;

/// NCCL's estimate for a link between two processors, on Skylake. Newer ones are rated higher.
const BETWEEN_CPUS_GBPS: f32 = 80.0;

/// NCCL's kinds of path between a GPU and a card, from the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Distance {
    /// Nearer than any card. As a limit, this turns GPUDirect off.
    #[strum(serialize = "LOC", serialize = "NVL", serialize = "NVB", serialize = "C2C")]
    Loc,
    /// Through one PCIe switch.
    Pix,
    /// Through several switches.
    Pxb,
    /// Through a coherent link to the processor, and then PCIe.
    #[strum(serialize = "P2C", serialize = "PXN")]
    P2c,
    /// Through a processor.
    Phb,
    /// Between processors.
    Sys,
}

impl Distance {
    pub fn between(gpu: &Gpu, at: &Place, card: &Place) -> Self {
        match (at.switches.first(), card.switches.first()) {
            (Some(_), _) if at.switches == card.switches => Self::Pix,
            (Some(own), Some(other)) if own == other => Self::Pxb,
            _ if at.numa_node != card.numa_node => Self::Sys,
            _ if gpu.is_coherent => Self::P2c,
            _ => Self::Phb,
        }
    }

    /// Reads `NCCL_NET_GDR_LEVEL`, which takes a name or, from older releases, a number.
    fn of_level(text: &str) -> Option<Self> {
        let numbered = [Self::Loc, Self::Pix, Self::Pxb, Self::Phb];
        match text.starts_with(|c: char| c.is_ascii_digit()) {
            true => Some(*numbered.get(leading_number(text, 0)? as usize).unwrap_or(&Self::Sys)),
            false => text.parse().ok(),
        }
    }
}

/// The indexes of the cards among which NCCL shares a GPU: those with the most bandwidth to it, and
/// of those the nearest. Each card has its distance, if that is known, and its rate in Gb/s.
pub fn nearest(cards: &[(Option<Distance>, Option<f32>)]) -> Vec<usize> {
    let merit = |&(distance, rate): &(Option<Distance>, Option<f32>)| {
        let (distance, rate) = (distance.unwrap_or(Distance::Sys), rate.unwrap_or(0.0));
        let gbps = if distance == Distance::Sys { rate.min(BETWEEN_CPUS_GBPS) } else { rate };
        (gbps as u32, std::cmp::Reverse(distance))
    };
    let best = cards.iter().map(merit).max();
    (0..cards.len()).filter(|&index| Some(merit(&cards[index])) == best).collect()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuDirectSettings {
    /// The greatest distance at which the library uses GPUDirect. `None` stands for any.
    limit: Option<Distance>,
    dma_buf: Option<bool>,
    pub with_data_direct: bool,
    pub topology_file: PathBuf,
}

impl GpuDirectSettings {
    pub fn of(files: &LibraryFiles) -> Self {
        let conf = Libraries::new(files).nccl.conf;
        let text =
            |name| conf.get(name).map(|line| line.value.as_str()).filter(|it| !it.is_empty());
        let switch = |name| text(name).map(|it| leading_number(it, 0).unwrap_or(0) != 0);
        let is_on = |name| switch(name).unwrap_or(true);
        let usual = if is_on("NCCL_NET_GDR_C2C") { Distance::P2c } else { Distance::Pxb };
        let limit = text("NCCL_NET_GDR_LEVEL").and_then(Distance::of_level).unwrap_or(usual);
        Self {
            limit: (files.job_library != Some(Library::Ucx)).then_some(limit),
            dma_buf: switch("NCCL_DMABUF_ENABLE"),
            with_data_direct: is_on("NCCL_IB_DATA_DIRECT"),
            topology_file: text("NCCL_TOPO_FILE").unwrap_or(DEFAULT_FILE).into(),
        }
    }

    /// RCCL uses dma-buf only when told to, and NCCL unless told not to.
    pub fn prefers_dma_buf(&self, vendor: Vendor) -> bool {
        self.dma_buf.unwrap_or(vendor == Vendor::Nvidia)
    }

    /// Whether the library is known to copy through the host at this distance.
    pub fn is_too_far(&self, distance: Option<Distance>) -> bool {
        self.limit.is_some_and(|limit| distance.unwrap_or(Distance::Pix) > limit)
    }
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::library_conf::Line;

    use super::Distance::{P2c, Phb, Pix, Pxb, Sys};
    use super::*;

    #[test]
    fn distances_are_those_of_nccl() {
        let at = |node, switches: &[&str]| Place {
            numa_node: Some(node),
            switches: switches.iter().map(|&it| it.into()).collect(),
        };
        for (is_coherent, gpu, card, expected) in [
            (false, at(0, &["a", "b"]), at(0, &["a", "b"]), Pix),
            (false, at(0, &["a", "b"]), at(0, &["a"]), Pxb),
            (true, at(0, &["a", "b"]), at(0, &["a", "c"]), Pxb),
            (false, at(0, &["a"]), at(0, &["d"]), Phb),
            (false, at(0, &[]), at(0, &[]), Phb),
            (true, at(0, &[]), at(0, &["d"]), P2c),
            (true, at(0, &["a"]), at(1, &["d"]), Sys),
        ] {
            let of = Gpu { is_coherent, ..Gpu::default() };
            assert_eq!(Distance::between(&of, &gpu, &card), expected, "{gpu:?} {card:?}");
        }
    }

    #[test]
    fn bandwidth_decides_before_distance() {
        let card = |distance, gbps| (Some(distance), Some(gbps));
        assert_eq!(nearest(&[card(Phb, 400.0), card(Pix, 400.0), card(Pix, 400.0)]), [1, 2]);
        assert_eq!(nearest(&[card(Pix, 25.0), card(Phb, 400.0)]), [1]);
        assert_eq!(nearest(&[card(Sys, 400.0), card(Phb, 200.0)]), [1]);
        assert_eq!(nearest(&[(None, None), (None, None)]), [0, 1]);
    }

    #[test]
    fn the_level_says_how_far_gpu_direct_reaches() {
        let too_far = |library, name, value| {
            let nccl = vec![Line::exported(name, value)];
            let files = LibraryFiles { nccl, job_library: Some(library), ..Default::default() };
            let settings = GpuDirectSettings::of(&files);
            let all = [None, Some(Pix), Some(Pxb), Some(P2c), Some(Phb), Some(Sys)];
            all.into_iter().filter(|&it| settings.is_too_far(it)).count()
        };
        for (level, expected) in
            [("", 2), ("phb", 2), ("PHB", 1), ("3", 1), ("9", 0), ("PIX", 4), ("LOC", 6), ("0", 6)]
        {
            assert_eq!(too_far(Library::Nccl, "NCCL_NET_GDR_LEVEL", level), expected, "{level}");
        }
        assert_eq!(too_far(Library::Nccl, "NCCL_NET_GDR_C2C", "0"), 3);
        assert_eq!(too_far(Library::Ucx, "NCCL_NET_GDR_LEVEL", "LOC"), 0);
    }
}
