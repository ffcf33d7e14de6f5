//! The metrics of rails and events. No label holds an address, so that the series of different
//! hosts can be compared.

use std::collections::BTreeMap;

use super::{Series, seconds_since_epoch};
use crate::report::Report;
use crate::report::network::{Network, has_partitions, job_gid};
use crate::report::rail::{Rail, Transport};

pub fn add(series: &mut Series, report: &Report) {
    series.count("rails", &[], report.rails.as_ref().map(|rails| rails.len() as u64));
    report.rails().iter().for_each(|each| rail(series, each));
    if let Some(version) = &report.class_min_firmware {
        series.flag("class_min_firmware_info", &[("firmware", version)], true);
    }
    let mut last = BTreeMap::new();
    for event in &report.events {
        last.insert((event.kind.as_str(), event.device.as_deref().unwrap_or_default()), event);
    }
    for ((kind, device), event) in last {
        let labels = [("kind", kind), ("device", device)];
        series.add("last_event_timestamp_seconds", &labels, seconds_since_epoch(&event.time));
    }
}

fn rail(series: &mut Series, rail: &Rail) {
    let port = rail.port.to_string();
    let labels = [("device", rail.device.as_str()), ("port", &port)];
    let with = |name, value| [labels[0], labels[1], (name, value)];
    let network = Network::of(rail).map(|it| it.to_string()).unwrap_or_default();
    let kind = [("transport", rail.transport.as_str()), ("network", &network)];
    series.flag("rail_info", &[labels, kind].concat(), true);
    series.flag("rail_active", &labels, rail.active);
    series.add("rail_mtu_bytes", &labels, rail.mtu.map(f64::from));
    series.add("rail_routable_gid_index", &labels, job_gid(rail).map(|gid| gid.index.into()));
    for (library, choice) in [("nccl", &rail.nccl), ("ucx", &rail.ucx)] {
        let Some(choice) = choice else { continue };
        let index = choice.gid_index.filter(|_| rail.transport == Transport::Roce);
        series.add("rail_gid_index", &with("library", library), index.map(f64::from));
        let pkey = choice.pkey.filter(|_| has_partitions(rail));
        series.add("rail_pkey", &with("library", library), pkey.map(|pkey| pkey.key.into()));
    }
    for (counter, &total) in &rail.counters {
        match counter.as_str() {
            Rail::FLAPS => series.count("rail_link_downed_total", &labels, Some(total)),
            error => series.count("rail_errors_total", &with("counter", error), Some(total)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::config::Config;
    use crate::report::Report;

    fn lines(mut report: serde_json::Value) -> Vec<String> {
        (report["schema"], report["host"], report["status"]) = (1.into(), "n1".into(), "ok".into());
        let report: Report = serde_json::from_value(report).unwrap();
        let text = crate::server::metrics::render(&report, &Config::default(), 1);
        let new = |line: &&str| ["_rail", "_event", "_min_"].iter().any(|it| line.contains(it));
        let lines = text.lines().filter(new).filter(|line| !line.starts_with("# HELP"));
        let lines = lines.filter(|line| !line.ends_with(" gauge"));
        lines.map(|line| line.replace("rdma_health_", "").replace('"', "")).collect()
    }

    #[test]
    fn a_rail_has_the_series_of_its_transport_and_none_for_what_is_unknown() {
        let gid = json!({"index": 5, "address": "::ffff:192.0.2.1", "roce_version": 2});
        let roce = json!({
            "device": "a", "port": 1, "transport": "roce", "active": true, "mtu": 4096,
            "gids": [gid], "nccl": {"gid_index": 3}, "ucx": {"gid_index": 5, "gid": gid},
            "counters": {"link_downed": 2, "rx_crc_errors": 7},
        });
        let ucx = json!({"gid_index": 0, "gid": {"index": 0, "address": "fe80::9"}, "pkey": {"key": 32769}});
        let infiniband = json!({"device": "b", "port": 2, "transport": "infiniband", "ucx": ucx});
        let expected = [
            "rails 2",
            "rail_info{device=a,port=1,transport=roce,network=ipv4} 1",
            "rail_info{device=b,port=2,transport=infiniband,network=0xfe80000000000000} 1",
            "rail_active{device=a,port=1} 1",
            "rail_active{device=b,port=2} 0",
            "rail_mtu_bytes{device=a,port=1} 4096",
            "rail_routable_gid_index{device=a,port=1} 5",
            "rail_gid_index{device=a,port=1,library=nccl} 3",
            "rail_gid_index{device=a,port=1,library=ucx} 5",
            "rail_pkey{device=b,port=2,library=ucx} 32769",
            "# TYPE rail_link_downed_total counter",
            "rail_link_downed_total{device=a,port=1} 2",
            "# TYPE rail_errors_total counter",
            "rail_errors_total{device=a,port=1,counter=rx_crc_errors} 7",
        ];
        assert_eq!(lines(json!({"rails": [roce, infiniband]})), expected);
        assert_eq!(lines(json!({"rails": []})), ["rails 0"]);
        assert!(lines(json!({})).is_empty());
    }

    #[test]
    fn the_last_event_of_each_kind_and_device_is_dated() {
        let event = |second, what| json!({"time": format!("1970-01-01T00:00:{second}Z"), "kind": "port", "device": "a", "what": what});
        let events = [event(10, "state"), event(20, "mtu")];
        let expected = [
            "class_min_firmware_info{firmware=28.1} 1",
            "last_event_timestamp_seconds{kind=port,device=a} 20",
        ];
        assert_eq!(lines(json!({"events": events, "class_min_firmware": "28.1"})), expected);
    }
}
