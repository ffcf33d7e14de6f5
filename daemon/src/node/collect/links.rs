//! Counts the flaps and errors of each rail's link.

use std::collections::BTreeMap;

use rdma_health_probes::counters::{self, CARRIER_DROPS, CRC_ERRORS, FLAPS, INFINIBAND_ERRORS};

use super::TimedReader;
use super::rises::Rises;
use crate::node::facts::Devices;
use crate::node::facts::reading::Reading;
use crate::node::state::seen::CycleContext;
use crate::report::rail::{Rail, Transport};

/// The name of a flap counter of our own: how often a cycle has found the port down. Some drivers
/// have no such counter, and InfiniBand's stops at 255.
const SEEN_DOWN: &str = "seen down";
/// An Ethernet port also reads as down for a moment while its driver changes the interface's
/// queues. A link that has really dropped needs at least this long to come back.
const RETRAINING_SECONDS: u64 = 3;

#[derive(Default)]
pub struct LinkCounters(BTreeMap<(String, u32), Link>);

#[derive(Default)]
struct Link {
    /// The counters that answered when the port was first active. The others are not read again,
    /// since a driver may log each read that it refuses.
    readable: Option<Vec<&'static str>>,
    last: BTreeMap<&'static str, u64>,
    was_active: bool,
    /// When the port was first found down. Cleared once the outage has been counted as a flap.
    down_since: Option<u64>,
    /// The flaps that the kernel had counted before the first sample.
    earlier_flaps: u64,
    /// By counter: the flaps since the first sample. Each counter sees the same flaps, but not
    /// always in the same cycle.
    flaps: BTreeMap<&'static str, u64>,
    errors: BTreeMap<&'static str, Rises>,
}

struct Sample {
    is_active: bool,
    is_down: bool,
    /// Whether the port is on a real Ethernet card, whose carrier can drop while the link stays up.
    is_ethernet_card: bool,
    values: BTreeMap<&'static str, u64>,
}

impl LinkCounters {
    /// Sets each rail's `counters` and `recent` errors. New flaps go to `new_flaps`, since they are
    /// counted in `seen.json`, which outlives the daemon.
    pub fn count(
        &mut self,
        reader: &mut TimedReader,
        context: &CycleContext,
        devices: &Devices,
        mut rails: Vec<Rail>,
    ) -> Vec<Rail> {
        self.0.retain(|(name, _), _| devices.gap.is_some() || devices.named(name).is_some());
        for rail in &mut rails {
            let Some((device, port)) = devices.port(&rail.device, rail.port) else { continue };
            // The device might manage an NVLink switch, and reading counters then floods dmesg.
            if device.doubt.is_some() {
                continue;
            }
            let link = self.0.entry((rail.device.clone(), rail.port)).or_default();
            let names = link.readable.clone().unwrap_or_else(|| watched(rail));
            let (name, number, netdev) = (rail.device.clone(), rail.port, rail.netdev.clone());
            let values = reader.sources().read_part("counters", &rail.name(), move |roots| {
                Ok(counters::read(&roots.sysfs, &name, number, netdev.as_deref(), &names))
            });
            // Skip a failed read. No errors are lost: the next sample is compared with the last.
            let Reading::Value(values) = values else { continue };
            let is_down = port.state.as_deref() == Some("down");
            let is_ethernet_card = port.is_ethernet() && !device.sysfs.is_software();
            let sample = Sample { is_active: rail.active, is_down, is_ethernet_card, values };
            link.take(sample, context.time.since_boot, context.config.links.window.as_secs(), rail);
        }
        rails
    }
}

fn watched(rail: &Rail) -> Vec<&'static str> {
    match rail.transport {
        Transport::Infiniband | Transport::OmniPath => [&FLAPS[..1], &INFINIBAND_ERRORS].concat(),
        Transport::Roce | Transport::Iwarp => [&FLAPS[..], &[CARRIER_DROPS, CRC_ERRORS]].concat(),
        Transport::Efa | Transport::Other => Vec::new(),
    }
}

impl Link {
    fn total_flaps(&self) -> u64 {
        self.flaps.values().copied().max().unwrap_or(0)
    }

    /// Whether this cycle shows that the port has been down for `least` seconds. Each outage
    /// counts once.
    fn completes_outage(&mut self, sample: &Sample, now: u64, least: u64) -> bool {
        if self.was_active && sample.is_down {
            self.down_since = Some(now);
        }
        let is_long = self.down_since.is_some_and(|since| now.abs_diff(since) >= least);
        if is_long || !sample.is_down {
            self.down_since = None;
        }
        is_long
    }

    fn take(&mut self, sample: Sample, now: u64, window: u64, rail: &mut Rail) {
        let least = if sample.is_ethernet_card { RETRAINING_SECONDS } else { 0 };
        let outages = u64::from(self.completes_outage(&sample, now, least));
        let Sample { is_active, is_ethernet_card, values, .. } = sample;
        let counts_flaps = |name: &str| {
            FLAPS.contains(&name)
                || name == SEEN_DOWN
                || (name == CARRIER_DROPS && !is_ethernet_card)
        };
        if self.last.is_empty() {
            let mut names = FLAPS.into_iter().chain([CARRIER_DROPS]).filter(|it| counts_flaps(it));
            self.earlier_flaps = names.find_map(|name| values.get(name)).copied().unwrap_or(0);
        }
        if is_active {
            self.readable.get_or_insert_with(|| values.keys().copied().collect());
        }
        // A counter that has fallen was reset, and has no rise.
        let rise = |(&name, &value): (&&'static str, &u64)| {
            Some((name, value.checked_sub(*self.last.get(name)?)?))
        };
        let rises = values.iter().filter_map(rise).chain([(SEEN_DOWN, outages)]);
        let (flaps, errors): (Vec<_>, Vec<_>) = rises.partition(|(name, _)| counts_flaps(name));
        let before = self.total_flaps();
        for (name, rise) in flaps {
            let total = self.flaps.entry(name).or_default();
            *total = total.saturating_add(rise);
        }
        rail.new_flaps = self.total_flaps() - before;
        // A link that goes down or trains causes a burst of errors, which is not counted.
        let is_steady = self.was_active && is_active && rail.new_flaps == 0;
        let counts = |&(name, rise): &(&str, u64)| rise > 0 && (is_steady || name == CARRIER_DROPS);
        for (name, rise) in errors.into_iter().filter(|it| counts(it)) {
            self.errors.entry(name).or_default().add(rise, now, window);
        }
        for (name, &value) in values.iter().filter(|(name, _)| !counts_flaps(name)) {
            let rises = self.errors.entry(name).or_default();
            rail.counters.insert((*name).into(), value);
            rail.recent.insert((*name).into(), rises.within(now, window));
        }
        rail.counters
            .insert(Rail::FLAPS.into(), self.earlier_flaps.saturating_add(self.total_flaps()));
        self.last.extend(values);
        self.was_active = is_active;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a link `cycles` of (port state, counter values), 30 s apart. Returns the number of
    /// flaps and the number of symbol errors within `window`.
    fn after(cycles: &[(&str, &[(&'static str, u64)])], window: u64) -> (u64, u64) {
        let (mut link, mut rail, mut flaps) = (Link::default(), Rail::default(), 0);
        for (&(state, values), now) in cycles.iter().zip((0..).step_by(30)) {
            let values = values.iter().copied().collect();
            link.take(
                Sample {
                    is_active: state == "up",
                    is_down: state == "down",
                    is_ethernet_card: false,
                    values,
                },
                now,
                window,
                &mut rail,
            );
            flaps += rail.new_flaps;
        }
        (flaps, rail.recent.get("symbol_error").copied().unwrap_or(0))
    }

    #[test]
    fn a_flap_counts_once_whichever_counters_show_it_and_whenever() {
        let (port, carrier) = (FLAPS[0], CARRIER_DROPS);
        let flaps = |cycles: &[(&str, &[_])]| after(cycles, 3600).0;
        assert_eq!(flaps(&[("up", &[(port, 212)]), ("up", &[(port, 212)])]), 0);
        assert_eq!(flaps(&[("up", &[(port, 3)]), ("up", &[(port, 13)])]), 10);
        assert_eq!(flaps(&[("up", &[(port, 9)]), ("up", &[(port, 0)]), ("up", &[(port, 1)])]), 1);
        assert_eq!(flaps(&[("up", &[(port, 255)]), ("down", &[(port, 255)]), ("down", &[])]), 1);
        assert_eq!(flaps(&[("up", &[]), ("init", &[]), ("up", &[])]), 0);
        let late: [(_, &[_]); 3] = [
            ("up", &[(port, 0), (carrier, 7)]),
            ("down", &[(port, 0), (carrier, 8)]),
            ("up", &[(port, 1), (carrier, 8)]),
        ];
        assert_eq!(after(&late, 3600).0, 1);
    }

    #[test]
    fn on_an_ethernet_card_only_its_own_counter_and_long_outages_are_flaps() {
        // Each cycle is (seconds, port state, the port's flap counter, count of carrier drops).
        let flaps_and_drops = |cycles: &[(u64, &str, u64, u64)]| {
            let (mut link, mut rail, mut flaps) = (Link::default(), Rail::default(), 0);
            for &(now, state, own, drops) in [(0, "up", 0, 0)].iter().chain(cycles) {
                let values = [(FLAPS[0], own), (CARRIER_DROPS, drops)].into();
                let (is_active, is_down) = (state == "up", state == "down");
                let sample = Sample { is_active, is_down, is_ethernet_card: true, values };
                link.take(sample, now, 3600, &mut rail);
                flaps += rail.new_flaps;
            }
            (flaps, rail.recent[CARRIER_DROPS])
        };
        for (cycles, expected) in [
            (&[(30, "up", 0, 5)][..], (0, 5)),
            (&[(30, "down", 0, 1), (31, "up", 0, 1), (40, "down", 0, 2), (41, "up", 0, 2)], (0, 2)),
            (&[(30, "up", 5, 5)], (5, 5)),
            (&[(30, "down", 0, 1), (31, "down", 0, 1), (35, "up", 0, 1)], (1, 1)),
            (
                &[(30, "down", 0, 1), (60, "down", 0, 1), (90, "down", 0, 1), (95, "up", 0, 1)],
                (1, 1),
            ),
            (&[(30, "down", 1, 1), (35, "up", 1, 1)], (1, 1)),
        ] {
            assert_eq!(flaps_and_drops(cycles), expected, "{cycles:?}");
        }
    }

    #[test]
    fn errors_count_within_the_window_and_not_around_a_flap() {
        let at = |errors, flaps| [("symbol_error", errors), (FLAPS[0], flaps)];
        let rising: [(_, &[_]); 4] =
            [("up", &at(50, 0)), ("up", &at(60, 0)), ("up", &at(65, 0)), ("up", &at(65, 0))];
        assert_eq!([after(&rising, 3600).1, after(&rising, 60).1], [15, 5]);
        assert_eq!(after(&[("up", &at(0, 0)), ("up", &at(65535, 1))], 3600), (1, 0));
    }
}
