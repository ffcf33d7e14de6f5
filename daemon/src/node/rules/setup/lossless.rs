//! RoCE traffic that misses the lossless class. Small tests pass, and under load a job slows down or
//! times out. A port without any PFC is not judged, since lossy RoCE is a valid design.

use itertools::Itertools;
use rdma_health_probes::network::dcb::Dcb;

use super::Outcome;
use crate::node::facts::reading::Reading;
use crate::node::libraries::{Libraries, Library, Nccl, Ucx};
use crate::node::rules::Case;
use crate::node::rules::library_settings::{rewrite, setting};
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, SettingEdit, Severity};
use crate::units::hostlist;

/// The DSCP that NVIDIA's and Broadcom's guides use for RoCE.
const USUAL_DSCP: u8 = 26;

/// An active RoCE rail that the library opens.
struct Port<'a> {
    rail: &'a Rail,
    is_mlx5: bool,
    forced: Option<u32>,
    dcb: Option<&'a Reading<Dcb>>,
}

fn ports<'a>(case: &Case<'a>, library: Library) -> impl Iterator<Item = Port<'a>> + use<'a> {
    let (hardware, setup) = (case.hardware, &case.facts.setup);
    let is_used = move |rail: &&Rail| {
        rail.transport == Transport::Roce && library.choice(rail).is_some_and(|it| it.used)
    };
    hardware.active_rails().filter(is_used).filter_map(|rail| {
        let device = hardware.device(&rail.device)?;
        let forced = device.port_wiring(rail.port)?.traffic_class;
        let dcb = rail.netdev.as_ref().and_then(|name| setup.dcb.get(name));
        Some(Port { rail, is_mlx5: device.is_mlx5(), forced, dcb })
    })
}

/// The two low bits of a traffic class are ECN's.
const fn dscp(class: u32) -> u8 {
    class as u8 >> 2
}

/// A bit for each priority on which a packet may leave, or `None` if the driver has rules of its own.
///
/// mlx5 goes by DSCP exactly when its table has entries (en_dcbnl.c), and otherwise by the service
/// level (hw/mlx5/qp.c). A DSCP without an entry has the firmware's default priority, or 0 if its
/// entry was deleted.
fn priorities(dcb: &Dcb, is_mlx5: bool, class: u32, service_level: u32) -> Option<u8> {
    match dcb.dscp.get(&dscp(class)) {
        Some(&mapped) => Some(mapped),
        None if !is_mlx5 => None,
        None if dcb.dscp.is_empty() => Some(1 << (service_level & 7)),
        None => Some(1 | 1 << (dscp(class) >> 3)),
    }
}

fn listed(priorities: u8, separator: &str) -> String {
    (0..8).filter(|priority| priorities >> priority & 1 == 1).join(separator)
}

/// One kind of a library's traffic.
struct Traffic {
    library: Library,
    sender: String,
    class_setting: &'static str,
    level_setting: &'static str,
    service_level: u32,
    /// The class, if no port forces another on this traffic.
    own_class: Option<u32>,
}

pub fn classes<'a>(case: &Case<'a>) -> Outcome<'a> {
    let libraries = Libraries::new(&case.hardware.library_files);
    let nccl = |sender: &str, class_setting, own_class| Traffic {
        library: Library::Nccl,
        sender: sender.into(),
        class_setting,
        level_setting: Nccl::SERVICE_LEVEL,
        service_level: libraries.nccl.service_level(),
        own_class,
    };
    let mut all = vec![nccl("NCCL", Nccl::TRAFFIC_CLASS, None)];
    // NCCL's control messages are left out, since sites give them a lossy class on purpose.
    let gin = libraries.nccl.other_classes().find(|&(name, _)| name == Nccl::GIN_CLASS);
    all.extend(gin.map(|(name, class)| nccl("NCCL's GPU-initiated traffic", name, Some(class))));
    all.push(Traffic {
        library: Library::Ucx,
        sender: "UCX".into(),
        class_setting: Ucx::TRAFFIC_CLASS,
        level_setting: Ucx::SERVICE_LEVEL,
        service_level: libraries.ucx.service_level(),
        own_class: None,
    });
    let job_library = case.hardware.library_files.job_library;
    let mut findings = Vec::new();
    for traffic in all {
        if job_library.is_some_and(|it| it != traffic.library)
            || case.runs(traffic.library) == Ok(false)
        {
            continue;
        }
        let mut lossy = Vec::new();
        for port in ports(case, traffic.library) {
            let Some(dcb) = port.dcb.map(Reading::optional).transpose()?.flatten() else {
                continue;
            };
            let chosen = traffic.library.choice(port.rail).and_then(|it| it.traffic_class);
            let Some(class) = traffic.own_class.or(chosen).filter(|_| dcb.pfc != 0) else {
                continue;
            };
            let on = priorities(dcb, port.is_mlx5, class, traffic.service_level);
            lossy.extend(on.filter(|on| on & dcb.pfc == 0).map(|on| (port, dcb, class, on)));
        }
        let finding = not_lossless(case, &libraries, &traffic, &lossy);
        findings.extend(finding.map(|it| traffic.library.weigh(case, it)));
    }
    Ok(findings)
}

/// `lossy` has each port with its settings, the class that is sent there, and its priorities.
fn not_lossless(
    case: &Case,
    libraries: &Libraries,
    traffic: &Traffic,
    lossy: &[(Port, &Dcb, u32, u8)],
) -> Option<Finding> {
    let &(ref port, dcb, class, on) = lossy.first()?;
    let (conf, by_dscp) = (traffic.library.conf(libraries), !dcb.dscp.is_empty());
    let name = if by_dscp { traffic.class_setting } else { traffic.level_setting };
    let is_forced = by_dscp && traffic.own_class.is_none() && port.forced == Some(class);
    let (cause, is_certain) = match conf.get(name) {
        _ if is_forced => (format!("With the traffic class {class} that the driver forces"), true),
        Some(line) => (format!("With {}", setting(line)), true),
        // Many sites leave the setting to each job's environment.
        None if case.inside_job => (format!("Without {name}"), true),
        None => (format!("Unless a job sets {name}"), false),
    };
    let summary = format!(
        "{cause}, {} leaves {} on priority {}, and PFC is on only for {}. Under load its packets \
         are dropped, and jobs slow down or time out.",
        traffic.sender,
        hostlist::fold(lossy.iter().map(|(port, ..)| &port.rail.device).dedup()),
        listed(on, " or "),
        listed(dcb.pfc, " and "),
    );
    let evidence = lossy.iter().map(|(port, dcb, class, on)| {
        let by = match dcb.dscp.is_empty() {
            true => format!("service level {}", traffic.service_level),
            false => format!("DSCP {}", dscp(*class)),
        };
        Evidence::new(port.rail.to_string(), format!("{by}, priority {}", listed(*on, " or ")))
            .expecting(format!("priority {}", listed(dcb.pfc, " or ")))
    });
    // Switches map classes too, so a value is only written to a file if it is the only one that fits.
    let suits = |class: u8, level: u8| {
        let on = |(port, dcb, ..): &(Port, &Dcb, u32, u8)| {
            priorities(dcb, port.is_mlx5, class.into(), level.into())
                .is_some_and(|on| on & !dcb.pfc == 0)
        };
        lossy.iter().all(on)
    };
    let values = match by_dscp {
        true => dcb
            .dscp
            .keys()
            .filter(|&&it| it < 64)
            .map(|it| it << 2)
            .filter(|&it| suits(it, 0))
            .collect_vec(),
        false => (0..8).filter(|&level| suits(class as u8, level)).collect(),
    };
    let best = values.iter().find(|&&it| by_dscp && it >> 2 == USUAL_DSCP).or(values.first());
    let fix = match best {
        Some(value) if is_forced => Fix::advice(format!(
            "Write a lossless class, such as {value}, to tc/{}/traffic_class of each device in \
             /sys/class/infiniband, also at boot.",
            port.rail.port
        )),
        Some(&value) => {
            let fix = SettingEdit::SetClass(vec![(name.into(), value)]).for_admin();
            let check = Fix::advice("The switches must treat that class as lossless too.");
            match values.len() {
                1 => rewrite(fix, conf, name, Some(&value.to_string())).and(check),
                _ => fix.and(check),
            }
        }
        None => Fix::advice(
            "Map the jobs' DSCP to a priority that has PFC, on every rail: see dcb-app(8).",
        ),
    };
    let finding = Finding::new(Code::ClassNotLossless, summary).for_rail(port.rail);
    Some(finding.at_most(Severity::warn_if(is_certain)).with_evidence(evidence).with_fix(fix))
}

/// The driver forces its class on the queue pairs that it makes itself. Those that a GPU drives are
/// made through DevX, and have `NCCL_GIN_IB_TC`, or else `NCCL_IB_TC`, or else 0.
pub fn escapes<'a>(case: &Case<'a>) -> Outcome<'a> {
    let nccl = Libraries::new(&case.hardware.library_files).nccl;
    let (name, own) = nccl.gpu_initiated_class();
    let escaped = |port: Port<'a>| {
        let forced = port.forced.filter(|&forced| dscp(forced) != dscp(own))?;
        let is_lossless = |dcb: &Dcb| {
            priorities(dcb, true, own, nccl.service_level()).is_some_and(|on| on & !dcb.pfc == 0)
        };
        (!port.dcb.is_some_and(|it| it.is_known_to(is_lossless))).then_some((port.rail, forced))
    };
    let all = ports(case, Library::Nccl).filter_map(escaped).collect_vec();
    let Some(&(first, forced)) = all.first().filter(|_| case.facts.host.nvidia_gpu.is_true())
    else {
        return Ok(Vec::new());
    };
    let summary = format!(
        "The driver forces the traffic class {forced} on {}, but queue pairs that a GPU drives escape \
         that, and have the class {own}. Jobs that use NCCL's device API or NVSHMEM can lose packets \
         and hang.",
        hostlist::fold(all.iter().map(|(rail, _)| &rail.device).dedup())
    );
    let fix = SettingEdit::SetClass(vec![(name.into(), forced as u8)]).for_admin();
    let fix = rewrite(fix, nccl.conf, name, Some(&forced.to_string()))
        .and(Fix::advice(format!("NVSHMEM needs NVSHMEM_IB_TRAFFIC_CLASS={forced} exported.")));
    Ok(vec![Finding::new(Code::ForcedClassEscaped, summary).for_rail(first).with_fix(fix)])
}
