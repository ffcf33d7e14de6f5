//! The findings that `preflight`, `check` and the hooks print into a job's log.

use crate::explain::messages::{Cause, Form, Message, Stack, Step, means, phrase};
use crate::report::Code;

pub fn all() -> impl Iterator<Item = Message> {
    Code::ALL.iter().map(|code| {
        let cause = code.entry().explains.unwrap_or(Cause::Undetermined);
        let meaning = means(vec![cause].leak(), format!("rdma-health itself found {code}.").leak())
            .next("Follow the advice that comes with that line in the job's log.");
        let message = phrase(Stack::RdmaHealth, Step::Init, code.as_str()).says(meaning);
        Message { form: Form::Finding, ..message }
    })
}
