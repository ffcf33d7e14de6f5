//! The terms in which a message is described.

pub use crate::report::Cause;
use crate::report::words;

words! {
    #[derive(PartialOrd, Ord)]
    Stack {
        Mvapich = "mvapich",
        Mpich = "mpich",
        OpenMpi = "openmpi",
        IntelMpi = "intelmpi",
        Ucx = "ucx",
        Libfabric = "libfabric",
        Psm = "psm",
        Nccl = "nccl",
        Perftest = "perftest",
        Dapl = "dapl",
        Librdmacm = "librdmacm",
        Libibverbs = "libibverbs",
        Nvshmem = "nvshmem",
        Mooncake = "mooncake",
        Nixl = "nixl",
        Rping = "rping",
        _ =>
        /// A program that calls verbs itself.
        Application = "application"
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Step {
        List = "list",
        Open = "open",
        Pd = "pd",
        Cq = "cq",
        Qp = "qp",
        Mr = "mr",
        Port = "port",
        Connect = "connect",
        /// The queues were connected, and in use.
        Transfer = "transfer",
        _ =>
        /// Start-up, where the message does not say which call failed.
        Init = "init"
    }
}

/// How much a message means by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    /// The job may have run, but not as it should.
    Warning,
    /// Healthy jobs print it too, so it is shown only beside something graver.
    Context,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// A fixed phrase.
    Phrase,
    /// A function's name, which counts where the line says that it failed.
    Call,
    /// The first line of one of Open MPI's help texts, whose details follow on later lines.
    Help,
    /// Counts where the line gives the status of a work request that failed.
    Completion,
    /// Counts where the line names an asynchronous event that does harm.
    Event,
    /// No fault, but a fact that bears on other lines.
    Aside(Aside),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aside {
    /// The job has found an RDMA device that it can use.
    HasDevice,
    /// The address by which other processes will name this host.
    OwnAddress,
    /// The peer of the message on the line before.
    Peer,
}

/// The causes that remain, the likeliest first, and why. [`proved`] says which of them is claimed.
pub type Verdict = (&'static [Cause], &'static str);

/// A suspect is proved if it is the only one. `network` covers the causes that are listed after
/// it, and `undetermined` in a list stands for a cause that has no name.
pub const fn proved(suspects: &[Cause]) -> Cause {
    match suspects {
        [only] => *only,
        [.., Cause::Undetermined] => Cause::Undetermined,
        [Cause::Network, ..] => Cause::Network,
        _ => Cause::Undetermined,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub needle: &'static str,
    /// The line must hold this too, where the needle alone is too common. A line end stands for
    /// the end of the line.
    pub with: &'static str,
    pub form: Form,
    pub stack: Stack,
    pub step: Step,
    /// What the words themselves prove. Without it, the step and the error number decide.
    pub verdict: Option<Verdict>,
    pub level: Level,
    /// Whether it counts at a log level that is otherwise ignored.
    pub at_any_log_level: bool,
}

pub const fn phrase(stack: Stack, step: Step, needle: &'static str) -> Message {
    let (form, level) = (Form::Phrase, Level::Error);
    Message { needle, with: "", form, stack, step, verdict: None, level, at_any_log_level: false }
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

pub const fn aside(what: Aside, needle: &'static str) -> Message {
    let message = phrase(Stack::Application, Step::Init, needle).at_any_log_level();
    Message { form: Form::Aside(what), ..message }
}

impl Message {
    pub const fn with(self, with: &'static str) -> Self {
        Self { with, ..self }
    }

    pub const fn says(self, verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..self }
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
