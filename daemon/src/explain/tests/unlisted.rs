//! Errors that the catalogue does not list.

use super::fabric::TIMEOUT;
use super::{conclusion, matches, verdicts};
use crate::explain::messages::Cause;

const WARNED: &str = "n1:7:9 [0] init.cc:1 NCCL WARN Call to frobnicate failed";
const GAVE_UP: &str = "RuntimeError: NCCL error: unhandled system error";

#[test]
fn a_librarys_error_never_passes_for_a_healthy_log() {
    for line in
        [GAVE_UP, "[1.0] [n1:7:0] a.c:1 UCX  ERROR frobnicate failed", "Fatal error in PMPI_Init: "]
    {
        assert_eq!(conclusion(line, vec![]).cause, Cause::Undetermined, "{line}");
    }
}

#[test]
fn nccls_warning_is_shown_only_beside_a_failure_that_nothing_else_explains() {
    assert_eq!(verdicts(WARNED), [""; 0]);
    assert_eq!(matches([WARNED, GAVE_UP].join("\n"))[0].text, WARNED);
    assert_eq!(verdicts([WARNED, TIMEOUT, GAVE_UP].join("\n")), ["nccl connect network n1"]);
}

#[test]
fn the_error_number_of_any_call_counts() {
    let first = |log: String| {
        let found = conclusion(&log, vec![]);
        found.suspects.first().map_or(found.cause, |suspect| suspect.cause)
    };
    assert_eq!(first(format!("{WARNED}: Too many open files")), Cause::Nofile);
    assert_eq!(
        first("CCOM WARN Call to accept failed : Too many open files".into()),
        Cause::Nofile
    );
    assert_eq!(first(format!("{WARNED}: No space left on device\n{GAVE_UP}")), Cause::SharedMemory);
    assert_eq!(first("Libfabric error: (-12) Cannot allocate memory".into()), Cause::Memlock);
}

#[test]
fn the_reason_that_pytorch_prints_after_the_result_counts() {
    let log = format!("{GAVE_UP}\nLast error:\nDuplicate GPU detected : rank 0 and rank 1");
    assert_eq!(conclusion(&log, vec![]).cause, Cause::Application);
}
