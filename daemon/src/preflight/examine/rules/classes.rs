//! The traffic classes in which a job's library sends on one port.

use crate::node::libraries::Libraries;
use crate::preflight::results::{Library, TrafficClass};
use crate::report::rail::{Choice, Transport};

/// The class of the library's data, and the other classes that it uses. `forced` is the class that
/// the driver gives to every queue pair of the port.
pub fn of_port(
    libraries: &Libraries,
    library: Library,
    transport: Transport,
    choice: &Choice,
    forced: Option<u32>,
) -> (TrafficClass, Vec<TrafficClass>) {
    let (level, class_setting, level_setting) = match library {
        Library::Nccl => (libraries.nccl.service_level(), "NCCL_IB_TC", "NCCL_IB_SL"),
        Library::Ucx => (libraries.ucx.service_level(), "UCX_IB_TRAFFIC_CLASS", "UCX_IB_SL"),
    };
    // The libraries truncate both values to a byte, and a packet has 4 service level bits.
    let class = |value: u32, setting: Option<&str>| TrafficClass {
        value: value as u8,
        service_level: level as u8 & 0xf,
        setting: setting.map(Into::into),
    };
    let asked = choice.traffic_class.unwrap_or(0);
    match (transport, forced) {
        (Transport::Efa, _) => (TrafficClass::default(), Vec::new()),
        // NCCL's GPU-initiated queue pairs escape a forced class. Ours cannot, so that class is
        // not tested.
        (Transport::Roce, Some(forced)) => (class(forced, None), Vec::new()),
        (Transport::Roce, None) => {
            let data = class(asked, Some(class_setting));
            let named = libraries.nccl.other_classes().filter(|_| library == Library::Nccl);
            // A class is listed for each variable that names it, so that a fix changes them all.
            (data, named.map(|(name, value)| class(value, Some(name))).collect())
        }
        // Within an InfiniBand subnet, the service level alone chooses a packet's lane.
        _ => (class(asked, Some(level_setting)), Vec::new()),
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use rdma_health_probes::library_conf::parse_nccl;

    use super::*;
    use crate::node::facts::LibraryFiles;
    use crate::report::rail::Rail;

    #[test]
    fn each_class_is_listed_with_each_setting_that_can_change_it() {
        use Transport::{Infiniband, Roce};
        let all = "NCCL_IB_TC=104 NCCL_IB_FIFO_TC=192 NCCL_GIN_IB_TC=0x60 NCCL_IB_SL=3";
        for (transport, settings, forced, expected) in [
            (Roce, "", None, "0/0 NCCL_IB_TC"),
            (Roce, all, None, "104/3 NCCL_IB_TC, 192/3 NCCL_IB_FIFO_TC, 96/3 NCCL_GIN_IB_TC"),
            (Roce, all, Some(106), "106/3 forced"),
            (Infiniband, all, Some(106), "0/3 NCCL_IB_SL"),
            (
                Roce,
                "NCCL_IB_TC=104 NCCL_IB_FIFO_TC=0",
                None,
                "104/0 NCCL_IB_TC, 0/0 NCCL_IB_FIFO_TC",
            ),
            (
                Roce,
                "NCCL_IB_TC=104 NCCL_IB_FIFO_TC=-1 NCCL_GIN_IB_TC=104",
                None,
                "104/0 NCCL_IB_TC, 104/0 NCCL_GIN_IB_TC",
            ),
            (
                Roce,
                "NCCL_IB_FIFO_TC=8 NCCL_GIN_IB_TC=8",
                None,
                "0/0 NCCL_IB_TC, 8/0 NCCL_IB_FIFO_TC, 8/0 NCCL_GIN_IB_TC",
            ),
            (Roce, "NCCL_IB_TC=360 NCCL_IB_FIFO_TC=AUTO NCCL_IB_SL=19", None, "0/0 NCCL_IB_TC"),
        ] {
            let nccl = parse_nccl(&settings.replace(' ', "\n"), "nccl.conf");
            let files = LibraryFiles { nccl, ..LibraryFiles::default() };
            let libraries = Libraries::new(&files);
            let choice = libraries.nccl.choose(&Rail { transport, ..Rail::default() }).unwrap();
            let (data, others) = of_port(&libraries, Library::Nccl, transport, &choice, forced);
            let text = |it: &TrafficClass| {
                let setting = it.setting.as_deref().unwrap_or("forced");
                format!("{}/{} {setting}", it.value, it.service_level)
            };
            let listed = [&data].into_iter().chain(&others).map(text).join(", ");
            assert_eq!(listed, expected, "{settings}");
        }
    }
}
