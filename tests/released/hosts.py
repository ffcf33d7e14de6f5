"""Made-up hosts, which both versions read through --path.*."""

import shutil
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20


class Host:
    """Debian with one InfiniBand card, and an sshd whose logins have no limit."""

    def __init__(self, parent: Path, name: str):
        self.name, self.root = name, parent / name / "root"
        self.config = parent / name / "config.toml"
        self.options = [
            f"--config={self.config}",
            f"--path.rootfs={self.root}",
            f"--path.procfs={self.root}/proc",
            f"--path.sysfs={self.root}/sys",
        ]
        self.write(
            {
                "/proc/sys/kernel/hostname": name,
                "/proc/sys/fs/nr_open": "1048576",
                "/proc/uptime": "7200.00 7000.00",
                "/proc/meminfo": "MemTotal: 134217728 kB",
                "/etc/os-release": "ID=debian\nVERSION_ID=12",
                "/etc/passwd": "root:x:0:0::/root:/bin/sh\nuser1:x:1001:1001::/home/user1:/bin/sh",
                "/etc/group": "root:x:0:\nuser1:x:1001:",
                "/etc/systemd/system.conf": "[Manager]\nDefaultLimitMEMLOCK=8M",
                "/etc/ssh/sshd_config": "UsePAM yes",
                "/etc/pam.d/sshd": "session required pam_limits.so",
            }
        )
        self.config.write_text("")
        self.limit_logins("unlimited")
        self.add_process(1, "systemd", "unlimited")
        self.add_service(400, "sshd", "ssh.service", 8 * MIB)
        self.add_device("mlx5_0", bus=0x31)

    def write(self, files: dict[str, str]):
        for name, text in files.items():
            path = self.root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        return self

    def limit_logins(self, kib):
        return self.write({"/etc/security/limits.conf": f"* - memlock {kib}"})

    def add_process(self, pid, name, memlock, uid=0):
        limits = {
            "stack size": (8 * MIB, "unlimited", "bytes"),
            "processes": (500000, 500000, "processes"),
            "open files": (65536, 524288, "files"),
            "locked memory": (memlock, memlock, "bytes"),
            "address space": ("unlimited", "unlimited", "bytes"),
        }
        rows = [f"Max {what:22}{a:<21}{b:<21}{unit}" for what, (a, b, unit) in limits.items()]
        status = {"Name": name, "State": "S", "Tgid": pid, "PPid": int(pid != 1)}
        status["Uid"] = f"{uid}\t{uid}\t{uid}\t{uid}"
        self.write(
            {
                f"/proc/{pid}/comm": name,
                f"/proc/{pid}/limits": "\n".join(rows),
                f"/proc/{pid}/status": "\n".join(f"{k}:\t{v}" for k, v in status.items()),
            }
        )
        (self.root / f"proc/{pid}/cmdline").write_text(name + "\0")
        return self

    def add_service(self, pid, name, unit, memlock):
        setting = "infinity" if memlock == "unlimited" else memlock
        return self.add_process(pid, name, memlock).write(
            {
                f"/proc/{pid}/cgroup": f"0::/system.slice/{unit}",
                f"/lib/systemd/system/{unit}": f"[Service]\nLimitMEMLOCK={setting}",
            }
        )

    def add_slurm_client(self, conf="/etc/slurm/slurm.conf"):
        return self.write({conf: "ClusterName=blue"})

    def add_slurmd(self, memlock="unlimited", **client):
        return self.add_slurm_client(**client).add_service(500, "slurmd", "slurmd.service", memlock)

    def add_sge_execd(self, memlock):
        return self.add_service(600, "sge_execd", "gridengine-exec.service", memlock)

    def add_device(self, name, bus, firmware="22.36.1010"):
        address = f"0000:{bus:02x}:00.0"
        card, device = f"sys/devices/{address}", f"sys/class/infiniband/{name}"
        self.write(
            {
                f"{card}/vendor": "0x15b3",
                f"{card}/current_link_width": "16",
                f"{card}/max_link_width": "16",
                f"{card}/current_link_speed": "16.0 GT/s PCIe",
                f"{card}/max_link_speed": "16.0 GT/s PCIe",
                f"{device}/board_id": "MT_0000000223",
                f"{device}/fw_ver": firmware,
                f"{device}/hca_type": "MT4123",
                f"{device}/node_guid": f"0200:0000:0000:00{bus:02x}",
                f"{device}/ports/1/link_layer": "InfiniBand",
                f"{device}/ports/1/rate": "200 Gb/sec (4X HDR)",
            }
        )
        (self.root / card / "driver").symlink_to("../../bus/pci/drivers/mlx5_core")
        (self.root / device / "device").symlink_to(f"../../../devices/{address}")
        return self.set_port(name, up=True)

    def set_port(self, device, up):
        port = f"/sys/class/infiniband/{device}/ports/1"
        state, physical = ("4: ACTIVE", "5: LinkUp") if up else ("1: DOWN", "2: Polling")
        return self.write({f"{port}/state": state, f"{port}/phys_state": physical})

    def remove_device(self, name):
        device = self.root / "sys/class/infiniband" / name
        shutil.rmtree((device / "device").resolve())
        shutil.rmtree(device)
        return self

    def configure(self, text):
        self.config.write_text(text)
        return self


# The status that the released version gives each host, and how the host is made.
KINDS = {
    "healthy": ("ok", lambda host: host.add_slurmd()),
    "classed": (
        "ok",
        lambda host: host.add_slurmd().configure('[[class]]\nname = "big"\nhosts = "classed"'),
    ),
    "drifted": ("ok", lambda host: host.add_slurmd().add_device("mlx5_1", 0x32, "22.31.1014")),
    "limited": ("warn", lambda host: host.add_slurmd(1024 * MIB)),
    "low": ("fail", lambda host: host.add_slurmd(64 * KIB)),
    "down": ("fail", lambda host: host.add_slurmd().set_port("mlx5_0", up=False)),
    "head": ("fail", lambda host: host.add_slurm_client().limit_logins(64)),
    "grid": (
        "fail",
        lambda host: host.add_sge_execd(64 * KIB).configure('sge.execd_params = "none"'),
    ),
    # Nothing says what Grid Engine does to a job's limits.
    "unasked": ("unknown", lambda host: host.add_sge_execd("unlimited")),
}


def make(kind: str, parent: Path) -> Host:
    return KINDS[kind][1](Host(parent, kind))
