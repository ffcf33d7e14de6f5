//! The meanings of work completion statuses and of asynchronous events.
//!
//! Programs print a status or an event as a number, by its name in verbs.h, or in the words of
//! libibverbs' enum_strs.c. UCX and the EFA provider have words of their own.

use super::meanings::{
    ADDRESS_CHANGED, EFA_UNREACHED, EFA_WENT_SILENT, FOLLOWS, NO_ANSWER, PORT_WENT_DOWN,
};
use super::messages::Cause::*;
use super::messages::{Level, Meaning, Message, Step, means};
use super::recognise::number_after;

const WRONG_LENGTH: Meaning = means(
    &[Mtu, Undetermined],
    "A packet or message was not what the receiver expected. Ends that disagree on the MTU give \
     this, and so does a fault in the program.",
);
const LOCAL_MEMORY: Meaning = means(
    &[Pcie, GpuMemory, Undetermined],
    "The device could not reach a local buffer. With GPU memory, ACS or the IOMMU may be in the \
     way; or the program gave a wrong key or address.",
);
const REMOTE_MEMORY: Meaning = means(
    &[Pcie, GpuMemory, Mtu, Undetermined],
    "A request arrived, and the receiver could not carry it out: its buffer was out of reach or \
     had been released, or the ends disagree on the MTU.",
);
const NOT_READY: Meaning = means(
    &[Application, Undetermined],
    "The peer answered, but had no buffer ready: its program is stuck or slow. The path works.",
);
const BAD_REQUEST: Meaning = means(
    &[Provider, Pcie, Link, Undetermined],
    "The device refused the work request or its queue.",
);
const DEVICE_FAILED: Meaning = means(
    &[Pcie, NoDevice, Undetermined],
    "The device failed or was reset. The kernel's log says why.",
);
const OVERRUN: Meaning =
    means(&[Undetermined], "A completion queue overran, or could not be written.");
const KEYS_CHANGED: Meaning =
    means(&[Pkey, Undetermined], "The subnet manager changed the port's partitions.");
const LID_CHANGED: Meaning =
    means(&[Path, Link, Undetermined], "The subnet manager gave the port another LID.");

const RETRY_EXCEEDED: u64 = 12;
const RESPONSE_TIMEOUT: u64 = 20;

/// The failures in `enum ibv_wc_status`: the number, its spellings in lower case, and its meaning.
#[rustfmt::skip]
const STATUSES: [(u64, &[&str], Meaning); 23] = [
    (1, &["wc_loc_len_err", "local length error", "message too long"], WRONG_LENGTH),
    (2, &["wc_loc_qp_op_err", "local qp operation"], BAD_REQUEST),
    (3, &["wc_loc_eec_op_err", "local ee context operation"], BAD_REQUEST),
    (4, &["wc_loc_prot_err", "local protection", "local memory registration is", "invalid local key"], LOCAL_MEMORY),
    (5, &["wc_wr_flush_err", "work request flushed", "wr flushed"], FOLLOWS),
    (6, &["wc_mw_bind_err", "memory management operation", "memory window bind"], BAD_REQUEST),
    (7, &["wc_bad_resp_err", "bad response"], WRONG_LENGTH),
    (8, &["wc_loc_access_err", "local access"], LOCAL_MEMORY),
    (9, &["wc_rem_inv_req_err", "invalid request"], WRONG_LENGTH),
    (10, &["wc_rem_access_err", "remote access", "remote memory registration is"], REMOTE_MEMORY),
    (11, &["wc_rem_op_err", "remote op"], REMOTE_MEMORY),
    (RETRY_EXCEEDED, &["wc_retry_exc_err", "transport retry count", "unresponsive re", "unreachable remote"], NO_ANSWER),
    (13, &["wc_rnr_retry_exc_err", "rnr retry count", "receive-no-ready", "resource not ready"], NOT_READY),
    (14, &["wc_loc_rdd_viol_err", "local rdd violation"], BAD_REQUEST),
    (15, &["wc_rem_inv_rd_req_err", "remote invalid rd request"], BAD_REQUEST),
    (16, &["wc_rem_abort_err", "aborted error", "remote side aborted"], FOLLOWS),
    (17, &["wc_inv_eecn_err", "invalid ee context number"], BAD_REQUEST),
    (18, &["wc_inv_eec_state_err", "invalid ee context state"], BAD_REQUEST),
    (19, &["wc_fatal_err", "fatal error"], DEVICE_FAILED),
    (RESPONSE_TIMEOUT, &["wc_resp_timeout_err", "response timeout error"], NO_ANSWER),
    (21, &["wc_general_err", "general error"], BAD_REQUEST),
    (22, &["wc_tm_err", "tm error"], BAD_REQUEST),
    (23, &["wc_tm_rndv_incomplete", "tm software rendezvous"], BAD_REQUEST),
];

/// The harmful events in `enum ibv_event_type`: the number, its spellings, its level and meaning.
#[rustfmt::skip]
const EVENTS: [(u64, &[&str], Level, Meaning); 12] = [
    (0, &["event_cq_err", "cq error"], Level::Error, OVERRUN),
    (1, &["event_qp_fatal", "local work queue catastrophic"], Level::Error, BAD_REQUEST),
    (2, &["event_qp_req_err", "invalid request local work"], Level::Error, WRONG_LENGTH),
    (3, &["event_qp_access_err", "local access violation"], Level::Error, REMOTE_MEMORY),
    (7, &["event_path_mig_err", "path migration request error"], Level::Warning, FOLLOWS),
    (8, &["event_device_fatal", "local catastrophic error"], Level::Error, DEVICE_FAILED),
    // A job survives a short flap, and any flap of a port that it has opened but does not use.
    (10, &["event_port_err", "port error"], Level::Warning, PORT_WENT_DOWN),
    (11, &["event_lid_change", "lid change"], Level::Warning, LID_CHANGED),
    (12, &["event_pkey_change", "p_key change"], Level::Warning, KEYS_CHANGED),
    (14, &["event_srq_err", "srq catastrophic"], Level::Error, BAD_REQUEST),
    (18, &["event_gid_change", "gid table change"], Level::Warning, ADDRESS_CHANGED),
    (19, &["event_wq_fatal", "wq fatal"], Level::Error, BAD_REQUEST),
];

/// Gives `message` the meaning of the status in `text`, in which its needle begins at `start`.
pub fn completion(message: Message, text: &str, start: usize) -> Option<Message> {
    const KEYS: [&str; 6] =
        ["with error ", "status=", "status number ", "status: ", "status ", "status -- "];
    // Only UCX prints the status before the needle.
    let said = if message.needle.starts_with("(synd") { text } else { &text[start..] };
    let said = said.to_ascii_lowercase();
    let named = STATUSES.iter().find(|(_, words, _)| words.iter().any(|it| said.contains(it)));
    let status = named.or_else(|| {
        // A message with a fixed `meaning` prints libfabric's numbers, so they are not looked up.
        let keys = if message.meaning.is_some() { &[][..] } else { &KEYS };
        let stated = keys.iter().find_map(|key| number_after(&said, key))?;
        STATUSES.iter().find(|(number, ..)| *number == stated)
    });
    let meaning = of_efa(&said).or(status.map(|(.., meaning)| *meaning)).or(message.meaning)?;
    // A peer that never answered points to the connection, and not to the transfer.
    let is_unanswered = matches!(status, Some((RETRY_EXCEEDED | RESPONSE_TIMEOUT, ..)));
    let step = if is_unanswered { Step::Connect } else { message.step };
    Some(Message { step, ..message.says(meaning) })
}

/// EFA tells a peer that never answered from one that has stopped (libfabric, efa_errno.h).
fn of_efa(said: &str) -> Option<Meaning> {
    let is_unanswered = said.contains("unresponsive re") || said.contains("unreachable remote");
    is_unanswered.then(|| if said.contains("previously") { EFA_WENT_SILENT } else { EFA_UNREACHED })
}

/// Gives `message` the meaning of the event in `text`, which begins with its needle.
pub fn event(message: Message, text: &str) -> Option<Message> {
    let said = text.to_ascii_lowercase();
    let named = EVENTS.iter().find(|(_, words, ..)| words.iter().any(|it| said.contains(it)));
    let &(.., level, meaning) = named.or_else(|| {
        let stated = number_after(&said, "fatal event ")?;
        EVENTS.iter().find(|(number, ..)| *number == stated)
    })?;
    let step = if level == Level::Warning { Step::Port } else { message.step };
    Some(Message { step, level, ..message.says(meaning) })
}
