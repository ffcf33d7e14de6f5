//! The finding codes. A released code keeps its meaning. `judge/codes.rs` says how grave each is.

macro_rules! codes {
    ($($variant:ident = $word:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($variant,)+
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }
    };
}

codes! {
    // Limits
    MemlockLow = "memlock_low",
    MemlockLimited = "memlock_limited",
    MemlockLowForSomeUsers = "memlock_low_for_some_users",
    NofileLow = "nofile_low",
    AddressSpaceLow = "address_space_low",
    SettingHasNoEffect = "setting_has_no_effect",
    SettingMisread = "setting_misread",
    RestartLowersLimit = "restart_lowers_limit",
    RestartPending = "restart_pending",
    // Submit hosts
    SlurmPropagatesLowMemlock = "slurm_propagates_low_memlock",
    SlurmPropagatesLimitedMemlock = "slurm_propagates_limited_memlock",
    SlurmPropagatesLowNofile = "slurm_propagates_low_nofile",
    SubmitShellMemlockLow = "submit_shell_memlock_low",
    // Capacity
    DeviceExhausted = "device_exhausted",
    DeviceNearlyFull = "device_nearly_full",
    FirmwareRefused = "firmware_refused",
    TranslationTableSmall = "translation_table_small",
    // Running jobs
    JobNearLimit = "job_near_limit",
    JobHoldsManyObjects = "job_holds_many_objects",
    PredictionContradicted = "prediction_contradicted",
    // Access
    UverbsMissing = "uverbs_missing",
    DeviceNodeMissing = "device_node_missing",
    DeviceNodeClosed = "device_node_closed",
    DeviceNodeRestricted = "device_node_restricted",
    ProviderMissing = "provider_missing",
    LibibverbsMissing = "libibverbs_missing",
    NetnsExclusive = "netns_exclusive",
    // Ports and hardware
    NoDevices = "no_devices",
    NoActivePort = "no_active_port",
    NoSubnetManager = "no_subnet_manager",
    RoceGidMissing = "roce_gid_missing",
    PortLost = "port_lost",
    DeviceGone = "device_gone",
    PcieLinkDegraded = "pcie_link_degraded",
    TooFewActivePorts = "too_few_active_ports",
    PortRateLow = "port_rate_low",
    GpuPeerMemoryMissing = "gpu_peer_memory_missing",
    // What could not be established
    TrialFailed = "trial_failed",
    TrialStuck = "trial_stuck",
    TrialCrashed = "trial_crashed",
    SourceUnreadable = "source_unreadable",
    // New codes go last, so that the others keep their numbers.
    SessionDenied = "session_denied",
    RailDown = "rail_down",
    RailSlow = "rail_slow",
    LinkFlapping = "link_flapping",
    LinkErrors = "link_errors",
    MtuDiffers = "mtu_differs",
    GidIndexWrong = "gid_index_wrong",
    GidIndexMoved = "gid_index_moved",
    PkeyUnusable = "pkey_unusable",
    SelectedDeviceMissing = "selected_device_missing",
    LinkLayersMixed = "link_layers_mixed",
    NonRailSelected = "non_rail_selected",
    ClassMismatch = "class_mismatch",
    AcsRedirect = "acs_redirect",
    NoUserContexts = "no_user_contexts",
    ContainerMemlockLow = "container_memlock_low",
    DeviceInContainer = "device_in_container",
}
