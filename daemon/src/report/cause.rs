//! The kinds of fault that end a job. They join a message in a job's log to a host's findings.

use super::words;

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
        _ => Undetermined = "undetermined"
    }
}
