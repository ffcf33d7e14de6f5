//! Whether a library's settings forbid relaxed ordering on PCIe, which some hosts need for full speed.

use super::{Libraries, Library, leading_number};

impl Libraries<'_> {
    /// NCCL relaxes the order for the values 1 and 2, its default (ncclIbRelaxedOrderingCapable).
    /// UCX by default relaxes it on the CPUs that gain by it (uct_ib_md_parse_relaxed_order), so
    /// only a plain no makes a difference to the speed.
    pub fn forbids_relaxed_ordering(&self, library: Library) -> bool {
        match library {
            Library::Nccl => {
                let line = self.nccl.conf.get("NCCL_IB_PCI_RELAXED_ORDERING");
                let line = line.filter(|line| !line.value.is_empty());
                line.is_some_and(|line| !matches!(leading_number(&line.value, 0), Some(1 | 2)))
            }
            Library::Ucx => self.ucx.conf.get("UCX_IB_PCI_RELAXED_ORDERING").is_some_and(|line| {
                ["n", "no", "off", "0"].iter().any(|no| line.value.eq_ignore_ascii_case(no))
            }),
        }
    }
}

#[test]
fn relaxed_ordering_is_on_unless_the_jobs_library_turns_it_off() {
    use rdma_health_probes::library_conf::Line;

    use crate::node::facts::LibraryFiles;

    for (nccl, ucx, expected) in [
        ("", "auto", [false, false]),
        ("0", "try", [true, false]),
        ("1", "No", [false, true]),
        ("2", "off", [false, true]),
        ("3", "y", [true, false]),
        ("yes", "1", [true, false]),
    ] {
        let files = LibraryFiles {
            nccl: vec![Line::exported("NCCL_IB_PCI_RELAXED_ORDERING", nccl)],
            ucx: vec![Line::exported("UCX_IB_PCI_RELAXED_ORDERING", ucx)],
            ..LibraryFiles::default()
        };
        let forbids = |library| Libraries::new(&files).forbids_relaxed_ordering(library);
        assert_eq!([Library::Nccl, Library::Ucx].map(forbids), expected, "{nccl} {ucx}");
    }
}
