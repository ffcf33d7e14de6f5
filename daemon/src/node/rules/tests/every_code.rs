//! For each finding code, a node that raises it, and how gravely.

use rdma_health_probes::FaultKind;
use rdma_health_probes::devices::{Pci, TranslationTable};
use rdma_health_probes::kernel_log::Refusal;

use super::*;
use crate::node::facts::Redirect;
use crate::node::facts::seen::SeenDevice;
use crate::node::facts::setup::PcieErrors;
use crate::report::Code;
use crate::report::notice::PortBlame;

const STATE: [&str; 2] =
    ["/sys/class/infiniband/mlx5_0/ports/1/state", "/sys/class/infiniband/mlx5_1/ports/1/state"];

const GPU: (&str, &str) = ("/sys/module/nvidia/version", "580\n");
const NCCL_CONF: &str = "/etc/nccl.conf";
const UCX_CONF: &str = "/etc/ucx/ucx.conf";

fn slurmd_with(memlock: &str) -> Rig {
    Rig::new(&[(SLURMD_LIMITS, &NO_LIMIT.replace("unlimited", memlock))], "")
}

fn logins_with(lines: &str) -> Rig {
    Rig::new(&[(LIMITS_CONF, lines)], "")
}

fn head_with(files: Files) -> Rig {
    Rig::new(&[&[("/proc/812/comm", NO_FILE)], files].concat(), "")
}

fn of_class(needs: &str) -> Rig {
    let rate = "/sys/class/infiniband/mlx5_0/ports/1/rate";
    Rig::new(
        &[(rate, "200 Gb/sec\n")],
        &format!("[[class]]\nname = 'gpu'\nhosts = 'n004'\n{needs}"),
    )
}

fn with_node(node: Result<(u32, u32), FaultKind>) -> Rig {
    Rig::healthy().with(Rig::untried).with(|rig| {
        let node = node.map(|(mode, gid)| access::Node { mode, uid: 0, gid, has_acl: false });
        let node = node.map_err(|kind| kind.because(""));
        rig.device().access =
            Access::Through(Uverbs { path: "/dev/x".into(), numbers: None, node });
    })
}

fn having_had(name: &str, files: Files) -> Rig {
    let device = SeenDevice { ports: [(1, true)].into(), ..SeenDevice::default() };
    Rig::new(files, "").with(|rig| {
        let hardware = &mut rig.observation.facts.hardware;
        hardware.seen.insert(name.into(), device);
        crate::node::collect::tests::choose_rails_again(hardware);
    })
}

/// A node whose only rail is the RoCE port of mlx5_1. Its GID table has a link-local address,
/// followed by `addresses`.
fn roce(addresses: &[&str], files: Files) -> Rig {
    let port = |file: &str| format!("/sys/class/infiniband/mlx5_1/ports/1/{file}");
    let mut own = vec![(port("link_layer"), "Ethernet\n".to_owned())];
    for (index, address) in ["fe80::1"].iter().chain(addresses).enumerate() {
        let mapped =
            address.parse().unwrap_or_else(|_| format!("::ffff:{address}").parse().unwrap());
        let groups = std::net::Ipv6Addr::segments(&mapped).map(|group| format!("{group:04x}"));
        own.push((port(&format!("gids/{index}")), groups.join(":") + "\n"));
        own.push((port(&format!("gid_attrs/types/{index}")), "RoCE v2\n".into()));
        own.push((port(&format!("gid_attrs/ndevs/{index}")), "eth1\n".into()));
    }
    let own: Vec<_> = own.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect();
    Rig::new(&[&own, files].concat(), "rails = ['mlx5_1']")
}

fn interrupted(kind: FaultKind) -> Rig {
    let outcome = Outcome::Interrupted { step: Step::Qp, fault: kind.because("") };
    Rig::healthy().with(|rig| rig.trial().outcome = outcome)
}

/// A node that raises the code, and the expected grade and scope. A new code fails the tests until
/// it has a case here.
fn case(code: Code) -> (Rig, &'static str) {
    let healthy = Rig::healthy;
    match code {
        Code::MemlockLow => (slurmd_with("65536"), "fail node"),
        Code::MemlockLimited => (slurmd_with("1073741824"), "warn node"),
        Code::MemlockLowForSomeUsers => (logins_with("@students - memlock 64\n"), "warn job"),
        Code::NofileLow => (logins_with("* - nofile 256\n"), "warn node"),
        Code::AddressSpaceLow => {
            let limits = NO_LIMIT.replace("18446744073709551615", "1048576");
            (Rig::new(&[(SLURMD_LIMITS, &limits)], ""), "fail node")
        }
        Code::SessionDenied => {
            let files = [
                ("/etc/slurm/slurm.conf", "UsePAM=1"),
                ("/etc/pam.d/other", "session required pam_deny.so"),
            ];
            (Rig::new(&files, ""), "fail node")
        }
        Code::SettingHasNoEffect => {
            (logins_with("* soft memlock unlimited\n* hard memlock 999999\n"), "warn node")
        }
        Code::SettingMisread => (logins_with("* - memlock 64G\n"), "warn node"),
        Code::RestartLowersLimit => {
            (Rig::new(&[(SLURMD_UNIT, "[Service]\nLimitMEMLOCK=64K")], ""), "warn node")
        }
        Code::RestartPending => (slurmd_with("1073741824"), "info node"),
        Code::SlurmPropagatesLowMemlock => {
            (head_with(&[(LIMITS_CONF, "* - memlock 64")]), "fail submit")
        }
        Code::SlurmPropagatesLimitedMemlock => {
            (head_with(&[(LIMITS_CONF, "* - memlock 999999")]), "warn submit")
        }
        Code::SlurmPropagatesLowNofile => {
            (head_with(&[(LIMITS_CONF, "* soft nofile 256")]), "warn submit")
        }
        Code::SubmitShellMemlockLow => {
            (head_with(&[("/etc/profile", "ulimit -l 64")]), "warn submit")
        }
        Code::DeviceExhausted => (healthy().with(|rig| rig.fill(1000)), "fail node"),
        Code::DeviceNearlyFull => (healthy().with(|rig| rig.fill(950)), "warn node"),
        Code::FirmwareRefused => {
            let (device, command, status) =
                ("mlx5_1".into(), "CREATE_QP".into(), "no resources".into());
            let refusal = Refusal { device, command, status, seconds: 1, count: 1 };
            (
                healthy().with(|rig| rig.observation.facts.hardware.refusals.push(refusal)),
                "warn job",
            )
        }
        Code::TranslationTableSmall => {
            let table = TranslationTable {
                module: "mlx4_core",
                segments: 16,
                log_entries_per_segment: 0,
                page_bytes: 4096,
            };
            (healthy().with(|rig| rig.device().sysfs.translation_table = Some(table)), "fail node")
        }
        Code::JobNearLimit | Code::PredictionContradicted => {
            let fill = |rig: &mut Rig| {
                rig.run_job(Limit::Finite(65536)).process.pinned_bytes = Some(65536)
            };
            (healthy().with(fill), "warn job")
        }
        Code::ContainerMemlockLow => {
            (healthy().with(|rig| _ = containers::run_container(rig, None, false)), "warn job")
        }
        Code::DeviceInContainer => (Rig::new(&[containers::THIRD_DEVICE], ""), "info node"),
        Code::JobHoldsManyObjects => (
            healthy()
                .with(|rig| rig.run_job(Limit::Unlimited).objects = [("mr".into(), 1000)].into()),
            "info job",
        ),
        Code::UverbsMissing => {
            (healthy().with(|rig| rig.device().access = Access::NoUverbs), "fail node")
        }
        Code::DeviceNodeMissing => (with_node(Err(FaultKind::Absent)), "fail node"),
        Code::DeviceNodeClosed => (with_node(Ok((0o600, 0))), "fail node"),
        Code::DeviceNodeRestricted => (with_node(Ok((0o660, 44))), "unknown node"),
        Code::ProviderMissing => {
            (healthy().with(|rig| rig.refuse(Step::List, Errno::NotFound)), "fail node")
        }
        Code::LibibverbsMissing => (
            healthy().with(|rig| rig.trial().outcome = Outcome::NoLibrary(String::new())),
            "fail node",
        ),
        Code::NetnsExclusive => {
            (healthy().with(|rig| rig.device().access = Access::OtherNamespace), "warn node")
        }
        Code::NoDevices => (Rig::new(&[], "devices.include = ['hfi*']"), "warn node"),
        Code::NoActivePort => (Rig::new(&STATE.map(|file| (file, "1: DOWN")), ""), "fail node"),
        Code::NoSubnetManager => (having_had("mlx5_1", &[(STATE[1], "2: INIT")]), "fail node"),
        Code::RoceGidMissing => (roce(&[], &[]), "warn node"),
        Code::GidIndexWrong => {
            (roce(&["10.0.0.4"], &[(UCX_CONF, "UCX_IB_GID_INDEX=3")]), "fail node")
        }
        Code::GidIndexMoved => {
            let moved = |rig: &mut Rig| rig.record().gid.as_mut().unwrap().index = 0;
            (roce(&["10.0.0.4"], &[]).with(moved), "warn node")
        }
        Code::PkeyUnusable => {
            let key = ("/sys/class/infiniband/mlx5_1/ports/1/pkeys/0", "0xffff\n");
            (Rig::new(&[key, (UCX_CONF, "UCX_IB_PKEY=0x12")], ""), "fail node")
        }
        Code::SelectedDeviceMissing => {
            (Rig::new(&[GPU, (NCCL_CONF, "NCCL_IB_HCA=mlx5,ib0")], ""), "warn node")
        }
        Code::LinkLayersMixed => {
            let ethernet = ("/sys/class/infiniband/mlx5_1/ports/1/link_layer", "Ethernet\n");
            (Rig::new(&[GPU, ethernet], ""), "warn node")
        }
        Code::NonRailSelected => (Rig::new(&[GPU], "rails = ['mlx5_0']"), "info node"),
        Code::RailDown => (Rig::new(&[(STATE[1], "1: DOWN")], "rails = ['mlx5_*']"), "fail node"),
        Code::RailSlow => {
            let rate = |at: usize| STATE[at].replace("state", "rate");
            (Rig::new(&[(&rate(0), "400 Gb/sec\n"), (&rate(1), "10 Gb/sec\n")], ""), "warn node")
        }
        Code::LinkFlapping => (healthy().with(|rig| rig.record().flaps = vec![0; 5]), "fail node"),
        Code::LinkErrors => {
            let noisy = |rig: &mut Rig| rig.rail().recent = [("symbol_error".into(), 120)].into();
            (healthy().with(noisy), "warn node")
        }
        Code::MtuDiffers => {
            let differ = |rig: &mut Rig| {
                rig.observation.facts.hardware.rails[0].mtu = Some(4096);
                rig.rail().mtu = Some(1024);
            };
            (healthy().with(differ), "warn node")
        }
        Code::ArpAmbiguous => (super::arp::rig(&super::arp::strict()), "warn node"),
        Code::ClassMismatch => (of_class("link_layer = 'ethernet'"), "fail node"),
        Code::AcsRedirect => {
            let redirect =
                Redirect { gpu: "0000:03:00.0".into(), bridges: vec!["0000:02:00.0".into()] };
            (healthy().with(|rig| rig.device().redirect = Some(redirect)), "warn node")
        }
        Code::NoUserContexts => {
            (Rig::new(&[("/sys/class/infiniband/mlx5_1/nctxts", "0\n")], ""), "fail node")
        }
        Code::PortLost => (having_had("mlx5_1", &[(STATE[1], "1: DOWN")]), "fail node"),
        Code::DeviceGone => (having_had("mlx5_2", &[]), "fail node"),
        Code::PcieLinkDegraded => {
            let pci = Pci { width: Some(4), max_width: Some(16), ..Pci::default() };
            (healthy().with(|rig| rig.device().sysfs.pci = Some(pci)), "warn node")
        }
        Code::TooFewActivePorts => (of_class("active_ports = 3"), "fail node"),
        Code::PortRateLow => (of_class("active_ports = 2\nrate_gbps = 400"), "fail node"),
        Code::GpuPeerMemoryMissing => (of_class("gpu_peer_memory = true"), "fail node"),
        Code::CardWithoutDevice => {
            let file = |name| format!("/sys/bus/pci/devices/0000:10:00.0/{name}");
            let (class, vendor, id) = (file("class"), file("vendor"), file("device"));
            let files = [(&*class, "0x020700\n"), (&vendor, "0x15b3\n"), (&id, "0x1021\n")];
            (Rig::new(&files, "devices.exclude = ['mlx5_1']"), "warn node")
        }
        Code::CardDown => {
            let port = |file| format!("/sys/class/infiniband/mlx5_2/ports/1/{file}");
            let files = [(&*port("state"), "1: DOWN\n"), (&port("link_layer"), "InfiniBand\n")];
            (Rig::new(&files, ""), "warn node")
        }
        Code::GuidMissing => {
            let guid = ("/sys/class/infiniband/mlx5_1/node_guid", "0000:0000:0000:0000\n");
            (Rig::new(&[guid, (STATE[1], "1: DOWN")], ""), "info node")
        }
        Code::PcieErrors => {
            let (address, devices) = ("0000:10:00.0".into(), vec!["mlx5_1".into()]);
            let errors = PcieErrors {
                address,
                counter: "aer_dev_fatal",
                devices,
                total: 1,
                recent: Some(1),
            };
            (
                healthy().with(|rig| rig.observation.facts.setup.pcie_errors.push(errors)),
                "warn node",
            )
        }
        Code::IommuTranslates => {
            let domains = Reading::Value([("0000:10:00.0".into(), "DMA".into())].into());
            let translate = |rig: &mut Rig| rig.observation.facts.setup.iommu_domains = domains;
            (Rig::new(&[GPU], "").with(translate), "warn node")
        }
        Code::IbgdaUnavailable => {
            let model = ("/proc/driver/nvidia/gpus/0000:04:00.0/information", "Model: H100\n");
            let parameters = ("/proc/driver/nvidia/params", "RegistryDwords: \"\"\n");
            (Rig::new(&[model, parameters], ""), "info node")
        }
        Code::FabricManagerStopped => {
            let switch = ("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "");
            (Rig::new(&[GPU, switch], ""), "warn node")
        }
        Code::SocketInterfaceMissing => {
            let conf = ("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=bond0\n");
            (Rig::new(&[GPU, conf, ("/sys/class/net/lo/mtu", "65536\n")], ""), "warn node")
        }
        Code::ClassNotLossless => {
            let dcb = ("/sys/rdma-health-dcb.json", r#"{"eth1": {"pfc": 8, "dscp": {}}}"#);
            (roce(&["10.0.0.4"], &[dcb, (UCX_CONF, "UCX_IB_SL=2")]), "warn node")
        }
        Code::ForcedClassEscaped => {
            let forced = ("/sys/class/infiniband/mlx5_1/tc/1/traffic_class", "Global tclass=106\n");
            (roce(&["10.0.0.4"], &[GPU, forced]), "info node")
        }
        Code::RdmaCmMissing => (Rig::new(&[("/proc/misc", "235 autofs\n")], ""), "warn node"),
        Code::MemoryUnpinnable => {
            let memory = "MemTotal: 268435456 kB\nCmaTotal: 0 kB\nCmaFree: 940000 kB\n";
            (Rig::new(&[GPU, ("/proc/meminfo", memory)], ""), "warn node")
        }
        Code::PtraceRestricted => {
            let restrict = |rig: &mut Rig| {
                rig.rail().transport = crate::report::rail::Transport::Efa;
                rig.observation.facts.setup.ptrace_scope = Reading::Value(1);
            };
            (healthy().with(restrict), "info node")
        }
        Code::TrialFailed => {
            (healthy().with(|rig| rig.refuse(Step::Cq, Errno::Other("EIO".into()))), "fail node")
        }
        Code::TrialStuck => (interrupted(FaultKind::Timeout), "unknown node"),
        Code::TrialCrashed => (interrupted(FaultKind::Crashed), "unknown node"),
        Code::SourceUnreadable => (Rig::new(&[(STATE[1], "4: ACT")], ""), "unknown node"),
        _ if Code::of_blame().any(|it| it == code) => {
            let (code, device) = (code.into(), "mlx5_1".into());
            let blame =
                PortBlame { code, device, port: 1, confirmed: true, ..PortBlame::default() };
            (healthy().with(|rig| rig.observation.facts.marks.blames.push(blame)), "fail node")
        }
        _ => panic!("{code} has no case"),
    }
}

#[test]
fn each_code_is_raised_by_its_fault_and_none_by_a_healthy_node() {
    assert_eq!(Rig::healthy().ask(None, None).report.findings, []);
    for code in Code::of_hosts() {
        let (rig, expected) = case(code);
        let findings = rig.ask(None, None).report.findings;
        let finding = findings.iter().find(|it| it.code == code);
        let finding = finding.unwrap_or_else(|| panic!("no {code:?} in {findings:#?}"));
        assert_eq!(format!("{} {}", finding.grade(), finding.scope), expected, "{code:?}");
        assert!(!finding.fix.summary.is_empty(), "{code:?} has no fix");
    }
}

#[test]
fn a_node_is_resumed_from_each_drain_once_it_is_healthy_and_not_before() {
    for code in Code::of_hosts() {
        let (broken, _) = case(code);
        let verdict = broken.ask(Some("slurm"), None).verdict;
        let Some(reason) =
            verdict.line().strip_prefix("fail ").filter(|_| verdict.drains).map(String::from)
        else {
            continue;
        };
        assert!(broken.ask(Some("slurm"), Some(&reason)).verdict.drains, "{reason}");
        // The `DeviceGone` case loses a third device. The healthy node has two, so it stays out.
        let expected = if code == Code::DeviceGone { "unknown" } else { "ok" };
        let mut mended = of_class("").with(|rig| rig.observation.facts.hardware.time += 3600);
        let status = |rig: &Rig| rig.ask(Some("slurm"), Some(&reason)).verdict.status.as_str();
        if Code::of_blame().any(|it| it == code) {
            assert_eq!(status(&mended), "unknown", "{reason}");
            mended.observation.facts.marks.cleared.insert(code.into());
        }
        assert_eq!(status(&mended), expected, "{reason}");
    }
}

#[test]
fn a_finding_about_nccl_is_unknown_where_the_gpu_is() {
    let key = ("/sys/class/infiniband/mlx5_1/ports/1/pkeys/0", "0xffff\n");
    for (code, mut rig) in [
        (Code::GidIndexWrong, roce(&["10.0.0.4"], &[(NCCL_CONF, "NCCL_IB_GID_INDEX=3")])),
        (Code::PkeyUnusable, Rig::new(&[key, (NCCL_CONF, "NCCL_IB_PKEY=3")], "")),
        (Code::SelectedDeviceMissing, case(Code::SelectedDeviceMissing).0),
        (Code::LinkLayersMixed, case(Code::LinkLayersMixed).0),
    ] {
        let mut grade = |gpu| {
            rig.observation.facts.host.nvidia_gpu = gpu;
            let findings = rig.ask(None, None).report.findings;
            findings.iter().find(|it| it.code == code).map(|it| it.grade().to_string())
        };
        assert_eq!(grade(Reading::Fault(FaultKind::Denied.because(""))).unwrap(), "unknown");
        assert!(grade(Reading::Value(false)).is_none_or(|it| it == "info"), "{code:?}");
    }
}

#[test]
fn the_manual_has_a_section_for_every_code() {
    let manual = include_str!("../../../../../docs/findings.md");
    let mut headings: Vec<_> =
        manual.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    let mut codes: Vec<_> = Code::of_hosts().map(|code| code.as_str()).collect();
    headings.sort_unstable();
    codes.sort_unstable();
    assert_eq!(headings, codes);
}

#[test]
fn the_manual_lists_the_codes_that_can_take_a_node_out() {
    let manual = include_str!("../../../../../docs/findings.md");
    let section = manual.split("\n## ").find(|it| it.starts_with("What can take")).unwrap();
    for code in Code::of_hosts() {
        let can_drain = code.can_drain();
        assert_eq!(section.contains(&format!("`{}`", code.as_str())), can_drain, "{code:?}");
    }
}
