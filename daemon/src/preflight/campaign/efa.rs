//! What EFA's own errors say about a link, and the ports that had to do without SRD.

use rdma_health_probes::verbs::traffic::{EfaError, SMALL_BYTES, Stage};

use super::Campaign;
use super::conclude::{Findings, finding};
use super::wording::Symptom;
use crate::preflight::results::LinkError;
use crate::report::{Code, Fix, Severity};

pub const fn link_error(error: EfaError) -> LinkError {
    match error {
        EfaError::NeverAnswered | EfaError::FellSilent => LinkError::NoAnswer,
        EfaError::AddressRefused | EfaError::UnknownPeer => LinkError::Refused,
    }
}

pub fn symptom(stage: Stage, error: EfaError, mtu: u16) -> Symptom {
    let (code, does, advice) = match (error, stage) {
        (EfaError::AddressRefused, _) => (
            Code::PathDead,
            "cannot connect".into(),
            Some(
                "EFA does not reach another availability zone: see that all instances are in the same one.",
            ),
        ),
        (EfaError::UnknownPeer, _) => (
            Code::TransferFailed,
            "is refused access to remote memory".into(),
            Some(
                "Both ends had made their handles, so the suspect is the device: see the kernel's log.",
            ),
        ),
        (EfaError::NeverAnswered, _) => (
            Code::PathDead,
            "passes nothing".into(),
            Some(
                "The suspects are the security group, which must admit all traffic from and to itself, and the subnets.",
            ),
        ),
        (EfaError::FellSilent, Stage::Full) => {
            (Code::PathMtu, format!("passes {SMALL_BYTES} bytes but not {mtu}"), None)
        }
        (EfaError::FellSilent, _) => (
            Code::PathDead,
            "stops passing traffic".into(),
            Some(
                "The suspects are an instance or a device that has failed, and a security group that has just changed.",
            ),
        ),
    };
    let (detail, fix) = (format!("{error}."), advice.map(Fix::advice));
    Symptom { detail, fix, ..Symptom::new(code, Severity::Fail, does) }
}

impl Campaign {
    pub(super) fn report_missing_srd(&self, findings: &mut Findings) {
        const SUMMARY: &str = "libefa.so.1 cannot be loaded, so EFA was tested with UD, and not with SRD as jobs use it.";
        for end in self.run.ends.iter().filter(|end| end.sends_datagrams && end.srd.is_none()) {
            let advice = "Install rdma-core's libefa, or add its directory to LD_LIBRARY_PATH.";
            findings.add(finding(Code::SrdUnavailable, SUMMARY, advice), None, [end.rank]);
        }
    }
}
