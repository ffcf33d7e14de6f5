//! The types with which `known` describes a library's error message.

use serde::Serialize;

pub use crate::report::Cause;

/// The library or program that printed a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Stack {
    Mvapich,
    Mpich,
    OpenMpi,
    IntelMpi,
    Ucx,
    Libfabric,
    Psm,
    Nccl,
    Perftest,
    Dapl,
    Librdmacm,
    Libibverbs,
    Nvshmem,
    Mooncake,
    Nixl,
    Rping,
    Gloo,
    Pytorch,
    /// srun, mpirun, torchrun, a shell or the kernel, which report how a rank ended.
    Launcher,
    #[serde(rename = "rdma-health")]
    #[strum(serialize = "rdma-health")]
    RdmaHealth,
    /// A program that calls verbs itself.
    Application,
}

/// The step of setting up or using RDMA at which a job failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Step {
    List,
    Open,
    Pd,
    Cq,
    Qp,
    Mr,
    Port,
    Connect,
    /// The queues were connected, and in use.
    Transfer,
    /// Start-up failed, and the message does not say in which call.
    Init,
    /// A TCP connection between ranks.
    Socket,
    /// The memory that the ranks of one host share.
    Shm,
    /// The program's own work.
    Run,
}

/// How grave a message is by itself. The gravest level sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Level {
    Error,
    /// The job may have run, but not as it should.
    Warning,
    /// Healthy jobs print the message too, so it is shown only if the log has something graver.
    #[strum(serialize = "NOTE")]
    Context,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// A fixed phrase.
    Phrase,
    /// A function's name. It matches only if the line says that the call failed.
    Call,
    /// The first line of one of Open MPI's help texts, whose details follow on later lines.
    Help,
    /// A phrase that matches only if the line gives the status of a work request that failed.
    Completion,
    /// A phrase that matches only if the line names a harmful asynchronous event.
    Event,
    /// One of our own codes. It matches only where it is reported as a fault.
    Finding,
    /// A library's mark of any error. It matches only if no other message is in the line.
    Unlisted,
    /// A line that reports no fault, but helps to interpret other lines.
    Fact(Fact),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fact {
    /// The job has found an RDMA device that it can use.
    HasDevice,
    /// The line names the peer of the message on the line before.
    Peer,
}

/// What a message proves.
#[derive(Clone, Copy, Debug)]
pub struct Meaning {
    /// The causes that the message leaves open, the likeliest first.
    pub suspects: &'static [Cause],
    pub text: &'static str,
    pub role: Role,
    /// Advice that fits the message better than that of its first suspect.
    pub next: Option<&'static str>,
    /// The same for the command that confirms its first suspect.
    pub check: Option<&'static str>,
}

/// How a message relates to the other messages of the same log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// The message only follows from another failure.
    Consequence,
    /// A port was down from the start. The job never used it, so it cannot explain a timeout.
    UnusedPort,
    /// A consequence which shows that the peer had already ended.
    PeerEnded,
    /// The fault slows a job, and so explains no error.
    Slowdown,
    /// The job went on for long after it, or started again.
    Outlived,
    Death(Death),
}

/// How a rank ended. The kind that says most about the reason sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Death {
    /// The hardware of its GPU failed.
    Hardware,
    OutOfMemory,
    Crash,
    /// SIGKILL, which launchers also send to the ranks that outlive a failure.
    Kill,
    /// SIGKILL in a list of all ranks, whose order does not say which ended first.
    ListedKill,
    /// An error of the program or its GPU. It is shown only if it explains other ranks' errors.
    Exception,
    /// The launcher says only that a rank has ended.
    Exit,
}

pub const fn means(suspects: &'static [Cause], text: &'static str) -> Meaning {
    Meaning { suspects, text, role: Role::Ordinary, next: None, check: None }
}

impl Meaning {
    pub const fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub const fn next(self, next: &'static str) -> Self {
        Self { next: Some(next), ..self }
    }

    pub const fn check(self, check: &'static str) -> Self {
        Self { check: Some(check), ..self }
    }

    /// The cause that the message proves: its only suspect, or a leading `Network`, which includes
    /// the suspects after it. A trailing `Undetermined` in the list means "or some other cause".
    pub const fn cause(&self) -> Cause {
        match self.suspects {
            [only] => *only,
            [.., Cause::Undetermined] => Cause::Undetermined,
            [Cause::Network, ..] => Cause::Network,
            _ => Cause::Undetermined,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The text that is searched for.
    pub needle: &'static str,
    /// More text that the line must contain, if the needle alone is too common. If it ends in a
    /// newline, it must be at the end of the line.
    pub with: &'static str,
    /// Texts that the line must not contain.
    pub unless: &'static [&'static str],
    pub form: Form,
    pub stack: Stack,
    pub step: Step,
    /// What the words themselves prove. If it is `None`, the step and the error number decide.
    pub meaning: Option<Meaning>,
    pub level: Level,
    /// Whether the message also matches at log levels such as INFO, which are otherwise ignored.
    pub at_any_log_level: bool,
}

pub const fn phrase(stack: Stack, step: Step, needle: &'static str) -> Message {
    let (form, level, meaning) = (Form::Phrase, Level::Error, None);
    Message {
        needle,
        with: "",
        unless: &[],
        form,
        stack,
        step,
        meaning,
        level,
        at_any_log_level: false,
    }
}

pub const fn call(step: Step, name: &'static str) -> Message {
    Message { form: Form::Call, ..phrase(Stack::Application, step, name) }
}

pub const fn help(step: Step, needle: &'static str) -> Message {
    Message { form: Form::Help, ..phrase(Stack::OpenMpi, step, needle) }
}

pub const fn completion(stack: Stack, needle: &'static str) -> Message {
    Message { form: Form::Completion, ..phrase(stack, Step::Transfer, needle) }
}

pub const fn event(stack: Stack, needle: &'static str) -> Message {
    Message { form: Form::Event, ..phrase(stack, Step::Transfer, needle) }
}

pub const fn fact(what: Fact, needle: &'static str) -> Message {
    let message = phrase(Stack::Application, Step::Init, needle).at_any_log_level();
    Message { form: Form::Fact(what), ..message }
}

impl Message {
    pub const fn with(self, with: &'static str) -> Self {
        Self { with, ..self }
    }

    pub const fn unless(self, unless: &'static [&'static str]) -> Self {
        Self { unless, ..self }
    }

    pub const fn says(self, meaning: Meaning) -> Self {
        Self { meaning: Some(meaning), ..self }
    }

    pub const fn warning(self) -> Self {
        Self { level: Level::Warning, ..self }
    }

    pub const fn context(self) -> Self {
        Self { level: Level::Context, ..self }
    }

    pub const fn at_any_log_level(self) -> Self {
        Self { at_any_log_level: true, ..self }
    }
}
