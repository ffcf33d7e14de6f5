//! The one table of finding codes: how grave each can be, whom it concerns, and what shows that it
//! is mended. A rule starts from [`raise`], and can only make its finding milder.

use crate::model::report::{Code, Finding, Resource, Scope, Severity};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grade {
    Fail,
    Warn,
    Info,
    /// Something that the verdict needs could not be established.
    Unknown,
}

/// What must be seen before a node that was drained for a code comes back. In every case, no
/// finding may still fail the node or leave it unknown, and it must have a device for jobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proof {
    /// The code drains no node.
    NotNeeded,
    /// This limit of a job is known.
    Limit(Resource),
    /// The way from a program to each device has been checked.
    Access,
    /// A trial has passed on each device.
    Trial,
    /// The same, unless it was a control group's limit and trials are off.
    Capacity,
    /// As many ports are active as before.
    Ports,
    /// The same, and its code does not even warn. After a reboot, a
    /// diskless node only warns of an address that it has lost.
    Addresses,
    /// The same, and each rail has been watched for a whole window, and does not flap.
    Steady,
    /// The same, and the host still has a class to be held to.
    Class,
}

pub struct Entry {
    pub gravest: Grade,
    pub widest: Scope,
    pub mended_by: Proof,
}

#[rustfmt::skip]
pub const fn entry(code: Code) -> Entry {
    use {Code::*, Grade::*, Proof::*, Resource::*, Scope::*};
    let (gravest, widest, mended_by) = match code {
        MemlockLow                    => (Fail,    Node,   Limit(Memlock)),
        MemlockLimited                => (Warn,    Node,   NotNeeded),
        MemlockLowForSomeUsers        => (Warn,    Job,    NotNeeded),
        NofileLow                     => (Fail,    Node,   Limit(Nofile)),
        AddressSpaceLow               => (Fail,    Node,   Limit(As)),
        SessionDenied                 => (Fail,    Node,   Limit(Memlock)),
        SettingHasNoEffect            => (Warn,    Node,   NotNeeded),
        SettingMisread                => (Warn,    Node,   NotNeeded),
        RestartLowersLimit            => (Warn,    Node,   NotNeeded),
        RestartPending                => (Info,    Node,   NotNeeded),
        SlurmPropagatesLowMemlock     => (Fail,    Submit, NotNeeded),
        SlurmPropagatesLimitedMemlock => (Warn,    Submit, NotNeeded),
        SlurmPropagatesLowNofile      => (Warn,    Submit, NotNeeded),
        SubmitShellMemlockLow         => (Warn,    Submit, NotNeeded),
        DeviceExhausted               => (Fail,    Node,   Capacity),
        DeviceNearlyFull              => (Warn,    Node,   NotNeeded),
        FirmwareRefused               => (Warn,    Job,    NotNeeded),
        TranslationTableSmall         => (Fail,    Node,   Ports),
        JobNearLimit                  => (Warn,    Job,    NotNeeded),
        JobHoldsManyObjects           => (Warn,    Job,    NotNeeded),
        PredictionContradicted        => (Warn,    Job,    NotNeeded),
        ContainerMemlockLow           => (Warn,    Job,    NotNeeded),
        UverbsMissing                 => (Fail,    Node,   Access),
        DeviceNodeMissing             => (Fail,    Node,   Access),
        DeviceNodeClosed              => (Fail,    Node,   Access),
        DeviceNodeRestricted          => (Unknown, Node,   NotNeeded),
        ProviderMissing               => (Fail,    Node,   Trial),
        LibibverbsMissing             => (Fail,    Node,   Trial),
        NetnsExclusive                => (Warn,    Node,   NotNeeded),
        NoDevices                     => (Warn,    Node,   NotNeeded),
        NoActivePort                  => (Fail,    Node,   Ports),
        NoSubnetManager               => (Fail,    Node,   Ports),
        RoceGidMissing                => (Fail,    Node,   Addresses),
        PortLost                      => (Fail,    Node,   Ports),
        DeviceInContainer             => (Info,    Node,   NotNeeded),
        DeviceGone                    => (Fail,    Node,   Ports),
        PcieLinkDegraded              => (Warn,    Node,   NotNeeded),
        TooFewActivePorts             => (Fail,    Node,   Class),
        PortRateLow                   => (Fail,    Node,   Class),
        GpuPeerMemoryMissing          => (Fail,    Node,   Class),
        RailDown                      => (Fail,    Node,   Ports),
        RailSlow                      => (Warn,    Node,   NotNeeded),
        LinkFlapping                  => (Fail,    Node,   Steady),
        LinkErrors                    => (Warn,    Node,   NotNeeded),
        MtuDiffers                    => (Warn,    Node,   NotNeeded),
        GidIndexWrong                 => (Fail,    Node,   Addresses),
        GidIndexMoved                 => (Warn,    Node,   NotNeeded),
        PkeyUnusable                  => (Fail,    Node,   Addresses),
        SelectedDeviceMissing         => (Warn,    Node,   NotNeeded),
        LinkLayersMixed               => (Warn,    Node,   NotNeeded),
        NonRailSelected               => (Info,    Node,   NotNeeded),
        ClassMismatch                 => (Fail,    Node,   Class),
        AcsRedirect                   => (Warn,    Node,   NotNeeded),
        NoUserContexts                => (Fail,    Node,   Ports),
        TrialFailed                   => (Fail,    Node,   Trial),
        TrialStuck                    => (Unknown, Node,   NotNeeded),
        TrialCrashed                  => (Unknown, Node,   NotNeeded),
        SourceUnreadable              => (Unknown, Node,   NotNeeded),
    };
    Entry { gravest, widest, mended_by }
}

pub fn named(word: &str) -> Option<Code> {
    Code::ALL.iter().copied().find(|code| code.as_str() == word)
}

/// A finding that is as grave, and of as wide a scope, as its code can be.
pub fn raise(code: Code, summary: impl Into<String>) -> Finding {
    let Entry { gravest, widest, .. } = entry(code);
    match gravest {
        Grade::Fail => Finding::new(code, Severity::Fail, widest, summary),
        Grade::Warn => Finding::new(code, Severity::Warn, widest, summary),
        Grade::Info => Finding::new(code, Severity::Info, widest, summary),
        Grade::Unknown => Finding::unknown(code, widest, summary),
    }
}

pub trait Soften {
    fn at_most(self, severity: Severity) -> Self;
    fn no_wider_than(self, scope: Scope) -> Self;
    /// Neither failed nor passed.
    fn undecided(self) -> Self;
    /// A failure that rests on something unknown is unknown too. `why` is a sentence.
    fn unless_in_doubt(self, why: Option<String>) -> Self;
}

impl Soften for Finding {
    fn at_most(self, severity: Severity) -> Self {
        Self { severity: self.severity.max(severity), ..self }
    }

    fn no_wider_than(self, scope: Scope) -> Self {
        Self { scope: self.scope.max(scope), ..self }
    }

    fn undecided(self) -> Self {
        Self { severity: Severity::Info, leaves_unknown: true, ..self }
    }

    fn unless_in_doubt(self, why: Option<String>) -> Self {
        match why.filter(|_| self.severity == Severity::Fail) {
            Some(why) => Self { summary: format!("{} {why}", self.summary), ..self }.undecided(),
            None => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_codes_that_can_drain_have_a_proof() {
        for &code in Code::ALL {
            let has_proof = entry(code).mended_by != Proof::NotNeeded;
            assert_eq!(raise(code, "").fails_node(), has_proof, "{code:?}");
        }
    }
}
