//! The interface on which NCCL's ranks find each other, before any RDMA.

use itertools::Itertools;

use super::Outcome;
use crate::node::libraries::sockets::{self, IFNAME};
use crate::node::libraries::{Libraries, Library};
use crate::node::rules::Case;
use crate::node::rules::library_settings::setting;
use crate::report::{Code, Evidence, Finding};

/// A host may have thousands of interfaces for containers.
const MOST_SHOWN: usize = 16;

/// Only names are compared. `preflight` also looks at the addresses, and connects to them.
pub fn interface<'a>(case: &Case<'a>) -> Outcome<'a> {
    let line = Libraries::new(&case.hardware.library_files).nccl.conf.get(IFNAME);
    let Some((line, interfaces)) = line.zip(case.facts.setup.interfaces.optional()?) else {
        return Ok(Vec::new());
    };
    if !sockets::is_obeyed(&line.value) || interfaces.iter().any(sockets::filter(&line.value)) {
        return Ok(Vec::new());
    }
    let summary = format!(
        "{} fits no interface that is up, so NCCL cannot start unless the job overrides it.",
        setting(line)
    );
    let evidence =
        Evidence::new("interfaces that are up", interfaces.iter().take(MOST_SHOWN).join(" "));
    let advice = format!(
        "Bring that interface back, or set {IFNAME} to one on which the job's hosts reach each \
         other. `preflight` on two hosts names one."
    );
    let finding = Finding::new(Code::SocketInterfaceMissing, summary);
    Ok(vec![Library::Nccl.weigh(case, finding.with_evidence([evidence]).with_advice(advice))])
}
