//! Values that NCCL reads as they were written, and with which it can then make no connection.

use rdma_health_probes::library_conf::Line;

use super::Case;
use super::library_settings::{rewrite, setting};
use crate::node::libraries::nccl_numbers::{QUEUE_PAIRS, TIMEOUT};
use crate::node::libraries::{Libraries, Library, Nccl};
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Finding, SettingEdit};

/// NCCL's receiver asks for this many CQ entries for each QP: ncclIbAcceptImpl in
/// src/transport/net_ib/connect.cc.
const ENTRIES_PER_QP: u64 = 512;
/// A RoCE port has no other partition than this one.
const DEFAULT_PARTITION: u16 = 0x7fff;
/// Cards drop the higher bits of a timeout, but rxe_qp_chk_attr in Linux refuses them.
const MAX_SOFT_ROCE_TIMEOUT: i64 = 31;

struct Refusal<'a> {
    line: &'a Line,
    why: String,
    /// A value with which NCCL connects.
    better: String,
}

/// A refusal fails a job. On a node it only warns, because a job may override the site's file, or
/// run a release of NCCL that does not know the setting.
pub fn of_settings(case: &Case) -> Vec<Finding> {
    let nccl = Libraries::new(&case.hardware.library_files).nccl;
    let is_used = |rail: &&Rail| rail.nccl.as_ref().is_some_and(|choice| choice.used);
    let rails = Vec::from_iter(case.hardware.rails.iter().filter(is_used));
    if rails.is_empty() {
        return Vec::new();
    }
    let refusals = [
        network_name(case, &nccl),
        partition(&nccl, &rails),
        prefix_length(&nccl),
        queue_pairs(case, &nccl, &rails),
        timeout(case, &nccl, &rails),
    ];
    let code = if case.inside_job { Code::SettingRefused } else { Code::SettingMisread };
    let finding = |Refusal { line, why, better }| {
        let summary = format!("With {}, NCCL cannot connect: {why}.", setting(line));
        let fix = SettingEdit::Replace(format!("{}={better}", line.name)).for_admin();
        let fix = rewrite(fix, nccl.conf, &line.name, Some(&better));
        Library::Nccl.weigh(case, Finding::new(code, summary).with_fix(fix))
    };
    refusals.into_iter().flatten().map(finding).collect()
}

/// Outside a job, the warning about the misread line says the same.
fn network_name<'a>(case: &Case, nccl: &Nccl<'a>) -> Option<Refusal<'a>> {
    let (line, better) = nccl.misspelt_network().filter(|_| case.inside_job)?;
    Some(Refusal { line, why: "it has no network of that name".into(), better })
}

fn partition<'a>(nccl: &Nccl<'a>, rails: &[&Rail]) -> Option<Refusal<'a>> {
    nccl.partition().filter(|&partition| partition != DEFAULT_PARTITION)?;
    let all_are_roce = rails.iter().all(|rail| rail.transport == Transport::Roce);
    let why = "a RoCE port has only the default partition".into();
    let line = nccl.conf.get(Nccl::PKEY_VALUE).filter(|_| all_are_roce)?;
    Some(Refusal { line, why, better: "-1".into() })
}

/// As in ncclIbFindDevBySubnet.
fn prefix_length<'a>(nccl: &Nccl<'a>) -> Option<Refusal<'a>> {
    nccl.number(Nccl::BY_SUBNET).filter(|&is_on| is_on != 0)?;
    nccl.number(Nccl::PREFIX_LENGTH).filter(|length| !(1..=32).contains(length))?;
    let why = "the length is for IPv4 alone, and must be from 1 to 32".into();
    Some(Refusal { line: nccl.conf.get(Nccl::PREFIX_LENGTH)?, why, better: "24".into() })
}

fn queue_pairs<'a>(case: &Case, nccl: &Nccl<'a>, rails: &[&Rail]) -> Option<Refusal<'a>> {
    let cap = |rail: &&Rail| case.hardware.device(&rail.device)?.cap("cqe");
    let entries = rails.iter().filter_map(cap).min()?;
    let most = Some(entries / ENTRIES_PER_QP).filter(|&most| most > 0)?;
    let is_too_many = QUEUE_PAIRS.current(nccl.conf).unsigned_abs() > most;
    let line = nccl.conf.get(QUEUE_PAIRS.name).filter(|_| is_too_many)?;
    let why = format!("a CQ holds at most {entries} entries, which is enough for {most} QPs");
    Some(Refusal { line, why, better: (1_u64 << most.ilog2()).to_string() })
}

fn timeout<'a>(case: &Case, nccl: &Nccl<'a>, rails: &[&Rail]) -> Option<Refusal<'a>> {
    let mut devices = rails.iter().filter_map(|rail| case.hardware.device(&rail.device));
    let is_refused = TIMEOUT.current(nccl.conf) > MAX_SOFT_ROCE_TIMEOUT
        && devices.any(|device| device.sysfs.is_software());
    let why = format!("soft-RoCE takes no timeout above {MAX_SOFT_ROCE_TIMEOUT}");
    let line = nccl.conf.get(TIMEOUT.name).filter(|_| is_refused)?;
    Some(Refusal { line, why, better: MAX_SOFT_ROCE_TIMEOUT.to_string() })
}
