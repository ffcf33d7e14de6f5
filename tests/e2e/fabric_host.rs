//! Made-up RoCE cards, which lie in sysfs where the kernel puts them.

use crate::host::Host;

impl Host {
    /// A compute node with `count` RoCE rails, each behind its own PCIe root port.
    pub fn with_rails(count: u32) -> Self {
        let host = Self::new();
        host.write("config.toml", "roles = ['compute']\njob_launchers = ['ssh']\n");
        host.file("/proc/sys/kernel/hostname", "n004\n");
        host.file("/proc/uptime", "86400.00 1.00\n");
        host.file("/etc/ssh/sshd_config", "");
        host.process(700, "sshd", "unlimited");
        for number in 0..count {
            host.roce_card(number, "MT4129", 400);
        }
        host
    }

    /// `mlx5_NUMBER` on `ethNUMBER`. Returns its PCI folder.
    pub fn roce_card(&self, number: u32, model: &str, gbps: u32) -> String {
        let address = format!("0000:{:02x}:00.0", number + 1);
        let above = format!("devices/pci0001:{number:02x}/0001:{number:02x}:01.0");
        let (pci, name, netdev) =
            (format!("{above}/{address}"), format!("mlx5_{number}"), format!("eth{number}"));
        let (device, interface) =
            (format!("{pci}/infiniband/{name}"), format!("{pci}/net/{netdev}"));
        let value = |folder: &str, file: &str, text: &str| {
            self.file(&format!("/sys/{folder}/{file}"), &format!("{text}\n"));
        };
        for function in [&above, &pci] {
            for end in ["current", "max"] {
                value(function, &format!("{end}_link_width"), "16");
                value(function, &format!("{end}_link_speed"), "32.0 GT/s PCIe");
            }
        }
        value(&pci, "vendor", "0x15b3");
        value(&interface, "mtu", "9000");
        value(&interface, "carrier_down_count", "1");
        for (file, text) in [
            ("hca_type", model),
            ("fw_ver", "28.39.1002"),
            ("node_type", "1: CA"),
            ("ports/1/state", "4: ACTIVE"),
            ("ports/1/link_layer", "Ethernet"),
            ("ports/1/rate", &format!("{gbps} Gb/sec (4X NDR)")),
            ("ports/1/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0001"),
            ("ports/1/gids/1", &format!("0000:0000:0000:0000:0000:ffff:0a{number:02x}:0004")),
            ("ports/1/gids/2", "0000:0000:0000:0000:0000:0000:0000:0000"),
        ] {
            value(&device, file, text);
        }
        for index in 0..2 {
            value(&device, &format!("ports/1/gid_attrs/types/{index}"), "RoCE v2");
            value(&device, &format!("ports/1/gid_attrs/ndevs/{index}"), &netdev);
        }
        self.link(&format!("/sys/{pci}/driver"), "../../../../bus/pci/drivers/mlx5_core");
        self.link(&format!("/sys/{device}/device"), &format!("../../../{address}"));
        self.link(&format!("/sys/class/infiniband/{name}"), &format!("../../{device}"));
        self.link(&format!("/sys/class/net/{netdev}"), &format!("../../{interface}"));
        format!("/sys/{pci}")
    }

    /// Empties the GID table of card `number`, as disabling RoCE does. The port stays active.
    pub fn turn_roce_off(&self, number: u32) {
        let table = self.path(&format!("root/sys/class/infiniband/mlx5_{number}/ports/1/gids"));
        std::fs::rename(&table, self.path(&format!("gids{number}"))).unwrap();
        std::fs::create_dir(table).unwrap();
    }

    /// Builds an rdma-health command that reads this fake host's files and configuration.
    pub fn looking(&self, arguments: &[&str]) -> std::process::Command {
        let paths = ["--path.rootfs=root", "--path.procfs=root/proc", "--path.sysfs=root/sys"];
        self.program(&[arguments, &["--config=config.toml"], &paths].concat())
    }

    pub fn look(&self, arguments: &[&str]) -> std::process::Output {
        self.looking(arguments).output().unwrap()
    }
}
