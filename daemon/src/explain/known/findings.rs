//! The findings that `preflight` and `check` print into a job's log.

use crate::explain::messages::{Cause, Form, Message, Stack, Step, means, phrase};
use crate::report::Code;

pub fn all() -> impl Iterator<Item = Message> {
    Code::ALL.iter().map(|code| {
        let cause = code.entry().explains.unwrap_or(Cause::Undetermined);
        let meaning = means(vec![cause].leak(), "rdma-health found this itself, in the job.")
            .next("Follow the advice that is printed below that line, in the job's log.");
        let message = phrase(Stack::RdmaHealth, Step::Init, code.as_str()).says(meaning);
        Message { form: Form::Finding, ..message }
    })
}
