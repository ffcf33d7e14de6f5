//! The one table of finding codes. A released code keeps its meaning.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Resource, Scope, words};

/// What a code is about, which also says who can raise it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// One host, as any new job would find it.
    Host,
    /// Other users or running jobs on one host. Such a finding does not affect a new job.
    OtherJobs,
    /// A difference between hosts, which no host sees by itself.
    Peers,
    /// The traffic between ranks, which only `preflight` sees. A host has such a finding only if
    /// a run has told it of a blame.
    Traffic,
}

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
    /// The given limit of a job is known.
    Limit(Resource),
    /// Each device's node in /dev has been checked.
    Access,
    /// A trial has passed on each device.
    Trial,
    /// A trial has passed on each device. If trials are off and the fault was a cgroup's limit,
    /// none is needed.
    Capacity,
    /// As many ports are active as before.
    Ports,
    /// As many ports are active as before, and the code is not raised even as a warning. A rebooted
    /// diskless node forgets its old addresses, so a missing one then only warns.
    Addresses,
    /// As many ports are active as before, and no rail has flapped for a whole `links.window`.
    Steady,
    /// As many ports are active as before, and the host still belongs to a class.
    Class,
    /// A trusted run of `preflight` has passed this test on the blamed port.
    Retest(TrafficTest),
}

/// The tests of `preflight` whose blame a node remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrafficTest {
    /// The test of each link, which every run makes.
    Reach,
    Speed,
    Gpu,
}

/// What a job's owner, who is not root, is told about a finding of `preflight` on their own host.
/// `node/rules/advice.rs` puts it into words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Advice {
    /// Run on other nodes, and tell an admin.
    AskAdmin,
    Raise(Resource),
    /// Give the container the device nodes.
    MountDev,
    /// Get permission to open the devices.
    GetAccess,
    /// Provide libibverbs and its providers.
    AddVerbs,
    /// Get a device into the job, or select a port that is there.
    FindPorts,
    /// Select exactly the ports that are meant.
    NameRails,
    SetGid,
    /// Make the `edit` of the finding's fix. If the fix has none, ask an admin.
    EditSetting,
    FewerRanks,
    /// Free or enlarge /dev/shm.
    FreeShm,
    Retry,
}

// The kinds of fault that end a job, used to match an error in a job's log with a host's findings.
words! {
    #[derive(PartialOrd, Ord)]
    Cause {
        Memlock = "memlock",
        DeviceCapacity = "device_capacity",
        Provider = "provider",
        Access = "access",
        GpuMemory = "gpu_memory",
        Nofile = "nofile",
        Network = "network",
        NoDevice = "no_device",
        AddressSpace = "address_space",
        Gid = "gid",
        Mtu = "mtu",
        Pkey = "pkey",
        Link = "link",
        Path = "path",
        DeviceSelection = "device_selection",
        Pcie = "pcie",
        Socket = "socket",
        SharedMemory = "shared_memory",
        Application = "application",
        _ => Undetermined = "undetermined"
    }
}

/// One row of the table.
pub struct Entry {
    pub subject: Subject,
    pub gravest: Grade,
    pub widest: Scope,
    pub mended_by: Proof,
    pub advice: Advice,
    /// The errors in a job's log that such a finding can account for.
    pub explains: Option<Cause>,
}

macro_rules! codes {
    ($($code:ident: $subject:expr, $gravest:expr, $widest:expr, $proof:expr, $advice:expr, $cause:expr;)+) => {
        /// Users see each code as its name in snake case, such as `memlock_low`.
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash,
            strum::Display, strum::EnumString, strum::IntoStaticStr,
        )]
        #[strum(serialize_all = "snake_case")]
        pub enum Code {
            $($code,)+
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code,)+];

            pub const fn entry(self) -> Entry {
                use {Advice::*, Grade::*, Proof::*, Resource::*, Scope::*, Subject::*, TrafficTest::*};
                match self {
                    $(Self::$code => Entry {
                        subject: $subject,
                        gravest: $gravest,
                        widest: $widest,
                        mended_by: $proof,
                        advice: $advice,
                        explains: $cause,
                    },)+
                }
            }
        }
    };
}

codes! {
    //                             subject    gravest  widest  mended by       advice          explains
    // Limits
    MemlockLow:                    Host,      Fail,    Node,   Limit(Memlock), Raise(Memlock), Some(Cause::Memlock);
    MemlockLimited:                Host,      Warn,    Node,   NotNeeded,      Raise(Memlock), Some(Cause::Memlock);
    MemlockLowForSomeUsers:        OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       Some(Cause::Memlock);
    NofileLow:                     Host,      Fail,    Node,   Limit(Nofile),  Raise(Nofile),  Some(Cause::Nofile);
    AddressSpaceLow:               Host,      Fail,    Node,   Limit(As),      Raise(As),      Some(Cause::AddressSpace);
    SessionDenied:                 Host,      Fail,    Node,   Limit(Memlock), AskAdmin,       None;
    SettingHasNoEffect:            Host,      Warn,    Node,   NotNeeded,      EditSetting,    None;
    SettingMisread:                Host,      Warn,    Node,   NotNeeded,      EditSetting,    None;
    RestartLowersLimit:            Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    RestartPending:                Host,      Info,    Node,   NotNeeded,      AskAdmin,       None;
    // Submit hosts
    SlurmPropagatesLowMemlock:     Host,      Fail,    Submit, NotNeeded,      AskAdmin,       Some(Cause::Memlock);
    SlurmPropagatesLimitedMemlock: Host,      Warn,    Submit, NotNeeded,      AskAdmin,       Some(Cause::Memlock);
    SlurmPropagatesLowNofile:      Host,      Warn,    Submit, NotNeeded,      AskAdmin,       Some(Cause::Nofile);
    SubmitShellMemlockLow:         OtherJobs, Warn,    Submit, NotNeeded,      AskAdmin,       Some(Cause::Memlock);
    // Capacity
    DeviceExhausted:               Host,      Fail,    Node,   Capacity,       FewerRanks,     Some(Cause::DeviceCapacity);
    DeviceNearlyFull:              Host,      Warn,    Node,   NotNeeded,      FewerRanks,     Some(Cause::DeviceCapacity);
    FirmwareRefused:               OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       Some(Cause::DeviceCapacity);
    TranslationTableSmall:         Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::DeviceCapacity);
    NoUserContexts:                Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::DeviceCapacity);
    // Running jobs
    JobNearLimit:                  OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       None;
    JobHoldsManyObjects:           OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       Some(Cause::DeviceCapacity);
    PredictionContradicted:        OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       None;
    ContainerMemlockLow:           OtherJobs, Warn,    Job,    NotNeeded,      AskAdmin,       None;
    // Access to devices
    UverbsMissing:                 Host,      Fail,    Node,   Access,         AskAdmin,       Some(Cause::Access);
    DeviceNodeMissing:             Host,      Fail,    Node,   Access,         MountDev,       Some(Cause::Access);
    DeviceNodeClosed:              Host,      Fail,    Node,   Access,         GetAccess,      Some(Cause::Access);
    DeviceNodeRestricted:          Host,      Unknown, Node,   NotNeeded,      AskAdmin,       Some(Cause::Access);
    ProviderMissing:               Host,      Fail,    Node,   Trial,          AddVerbs,       Some(Cause::Provider);
    LibibverbsMissing:             Host,      Fail,    Node,   Trial,          AddVerbs,       Some(Cause::Provider);
    NetnsExclusive:                Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Access);
    // Ports and links
    NoDevices:                     Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::NoDevice);
    NoActivePort:                  Host,      Fail,    Node,   Ports,          FindPorts,      Some(Cause::Link);
    NoSubnetManager:               Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::Link);
    PortLost:                      Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::Link);
    DeviceInContainer:             Host,      Info,    Node,   NotNeeded,      AskAdmin,       None;
    DeviceGone:                    Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::NoDevice);
    RailDown:                      Host,      Fail,    Node,   Ports,          AskAdmin,       Some(Cause::Link);
    RailSlow:                      Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    LinkFlapping:                  Host,      Fail,    Node,   Steady,         AskAdmin,       Some(Cause::Link);
    LinkErrors:                    Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Link);
    // Addresses and library settings
    RoceGidMissing:                Host,      Fail,    Node,   Addresses,      AskAdmin,       Some(Cause::Gid);
    MtuDiffers:                    Host,      Warn,    Node,   NotNeeded,      EditSetting,    Some(Cause::Mtu);
    GidIndexWrong:                 Host,      Fail,    Node,   Addresses,      SetGid,         Some(Cause::Gid);
    GidIndexMoved:                 Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Gid);
    ArpAmbiguous:                  Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Path);
    PkeyUnusable:                  Host,      Fail,    Node,   Addresses,      EditSetting,    Some(Cause::Pkey);
    SelectedDeviceMissing:         Host,      Warn,    Node,   NotNeeded,      FindPorts,      Some(Cause::DeviceSelection);
    LinkLayersMixed:               Host,      Warn,    Node,   NotNeeded,      NameRails,      Some(Cause::DeviceSelection);
    NonRailSelected:               Host,      Info,    Node,   NotNeeded,      NameRails,      Some(Cause::DeviceSelection);
    // Hardware, and what the host's class requires
    PcieLinkDegraded:              Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    AcsRedirect:                   Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Pcie);
    GpuPeerMemoryMissing:          Host,      Fail,    Node,   Class,          AskAdmin,       Some(Cause::GpuMemory);
    TooFewActivePorts:             Host,      Fail,    Node,   Class,          AskAdmin,       Some(Cause::Link);
    PortRateLow:                   Host,      Fail,    Node,   Class,          AskAdmin,       None;
    ClassMismatch:                 Host,      Fail,    Node,   Class,          AskAdmin,       None;
    // A host's set-up
    CardWithoutDevice:             Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::NoDevice);
    CardDown:                      Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    GuidMissing:                   Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    PcieErrors:                    Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    IommuTranslates:               Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Pcie);
    IbgdaUnavailable:              Host,      Info,    Node,   NotNeeded,      AskAdmin,       None;
    FabricManagerStopped:          Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    ClassNotLossless:              Host,      Warn,    Node,   NotNeeded,      EditSetting,    Some(Cause::Path);
    ForcedClassEscaped:            Host,      Info,    Node,   NotNeeded,      EditSetting,    None;
    RdmaCmMissing:                 Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    MemoryUnpinnable:              Host,      Warn,    Node,   NotNeeded,      AskAdmin,       None;
    PtraceRestricted:              Host,      Info,    Node,   NotNeeded,      AskAdmin,       None;
    SocketInterfaceMissing:        Host,      Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Socket);
    // Trials and reads
    TrialFailed:                   Host,      Fail,    Node,   Trial,          AskAdmin,       None;
    TrialStuck:                    Host,      Unknown, Node,   NotNeeded,      Retry,          None;
    TrialCrashed:                  Host,      Unknown, Node,   NotNeeded,      Retry,          None;
    SourceUnreadable:              Host,      Unknown, Node,   NotNeeded,      Retry,          None;
    // Differences between hosts
    RailsUnreachable:              Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Path);
    MtuUnlikePeers:                Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Mtu);
    GidIndexUnlikePeers:           Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Gid);
    PkeyUnlikePeers:               Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Pkey);
    AddressDuplicate:              Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Path);
    RailsSwapped:                  Peers,     Warn,    Node,   NotNeeded,      AskAdmin,       Some(Cause::Path);
    // Traffic between the ranks of a job
    SettingRefused:                Traffic,   Fail,    Job,    NotNeeded,      EditSetting,    None;
    SharedMemoryLow:               Traffic,   Warn,    Job,    NotNeeded,      FreeShm,        Some(Cause::SharedMemory);
    PathDead:                      Traffic,   Fail,    Node,   Retest(Reach),  AskAdmin,       Some(Cause::Path);
    PathMtu:                       Traffic,   Fail,    Node,   Retest(Reach),  AskAdmin,       Some(Cause::Mtu);
    PathLossy:                     Traffic,   Fail,    Node,   Retest(Reach),  AskAdmin,       Some(Cause::Path);
    TransferFailed:                Traffic,   Fail,    Node,   Retest(Reach),  AskAdmin,       None;
    LinkSlow:                      Traffic,   Fail,    Node,   Retest(Speed),  AskAdmin,       None;
    SocketUnreachable:             Traffic,   Fail,    Job,    NotNeeded,      AskAdmin,       Some(Cause::Socket);
    GpuDirectFailed:               Traffic,   Fail,    Node,   Retest(Gpu),    AskAdmin,       Some(Cause::GpuMemory);
    GpuDirectUnused:               Traffic,   Info,    Job,    NotNeeded,      AskAdmin,       None;
    GpuCountDiffers:               Traffic,   Info,    Job,    NotNeeded,      AskAdmin,       None;
    SrdUnavailable:                Traffic,   Info,    Job,    NotNeeded,      AskAdmin,       None;
    RankMissing:                   Traffic,   Fail,    Job,    NotNeeded,      AskAdmin,       None;
    RendezvousUnreachable:         Traffic,   Unknown, Job,    NotNeeded,      AskAdmin,       None;
    VersionDiffers:                Traffic,   Unknown, Job,    NotNeeded,      AskAdmin,       None;
    RailMissing:                   Traffic,   Warn,    Job,    NotNeeded,      AskAdmin,       None;
    RailsIsolated:                 Traffic,   Fail,    Job,    NotNeeded,      AskAdmin,       Some(Cause::Path);
    TrafficUntested:               Traffic,   Unknown, Job,    NotNeeded,      AskAdmin,       None;
}

impl Code {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// The codes that a host's own report can have, and that its configuration may thus name.
    pub fn of_hosts() -> impl Iterator<Item = Self> {
        let is_local =
            |code: &Self| matches!(code.entry().subject, Subject::Host | Subject::OtherJobs);
        Self::ALL.iter().copied().filter(is_local).chain(Self::of_blame())
    }

    /// The codes of `preflight` that a node remembers.
    pub fn of_blame() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|code| matches!(code.entry().mended_by, Proof::Retest(_)))
    }

    pub fn of_hosts_named(word: &str) -> Option<Self> {
        Self::of_hosts().find(|code| code.as_str() == word)
    }

    pub fn can_drain(self) -> bool {
        self.entry().mended_by != Proof::NotNeeded
    }
}

/// The code of a finding, which may come from a newer release than this one.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[schemars(transparent)]
pub struct FindingCode(String);

impl FindingCode {
    pub fn known(&self) -> Option<Code> {
        self.0.parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The test that clears a blame with this code, if a node remembers such a blame.
    pub fn traffic_test(&self) -> Option<TrafficTest> {
        match self.known()?.entry().mended_by {
            Proof::Retest(test) => Some(test),
            _ => None,
        }
    }
}

impl From<Code> for FindingCode {
    fn from(code: Code) -> Self {
        Self(code.to_string())
    }
}

impl From<String> for FindingCode {
    fn from(word: String) -> Self {
        Self(word)
    }
}

impl PartialEq<Code> for FindingCode {
    fn eq(&self, code: &Code) -> bool {
        self.0 == code.as_str()
    }
}

impl std::fmt::Display for FindingCode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Finding;

    #[test]
    fn exactly_the_codes_that_can_fail_a_node_have_a_proof_of_repair() {
        for &code in Code::ALL {
            assert_eq!(Finding::new(code, "").fails_node(), code.can_drain(), "{code}");
        }
    }

    #[test]
    fn the_code_of_a_newer_release_is_kept() {
        for (json, known) in [(r#""pkey_unusable""#, Some(Code::PkeyUnusable)), (r#""x_y""#, None)]
        {
            let code: FindingCode = serde_json::from_str(json).unwrap();
            assert_eq!((code.known(), serde_json::to_string(&code).unwrap()), (known, json.into()));
        }
    }
}
