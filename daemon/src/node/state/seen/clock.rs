//! Keeps the times in `seen.json` correct when the wall clock is set, as NTP does after a boot.

use std::time::SystemTime;

use rustix::time::{ClockId, clock_gettime};

use super::CycleContext;
use crate::node::facts::seen::{Boot, Seen, SeenDevice};

/// Both clocks are rounded down to seconds, so their difference varies by this much.
const ROUNDING: u64 = 2;

/// One reading of two clocks, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Time {
    /// The wall clock, since 1970.
    pub wall: u64,
    /// The uptime, which nobody can set.
    pub since_boot: u64,
}

impl Time {
    pub fn now() -> Self {
        Self {
            wall: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs()),
            since_boot: clock_gettime(ClockId::Boottime).tv_sec.unsigned_abs(),
        }
    }

    fn booted_at(self) -> i64 {
        (self.wall as i64).saturating_sub_unsigned(self.since_boot)
    }
}

/// If the wall clock was stepped since the last cycle, moves the times in `seen` by that step.
pub fn follow(seen: &mut Seen, context: &CycleContext) {
    let Ok(id) = context.host.boot_id.optional() else { return };
    let boot = Boot { id: id.cloned(), at: context.time.booted_at() };
    for device in seen.values_mut() {
        match device.boot.as_ref().filter(|last| last.id == boot.id) {
            Some(last) if last.at.abs_diff(boot.at) <= ROUNDING => {}
            last => {
                let step = last.map_or(0, |last| boot.at.saturating_sub(last.at));
                shift(device, context.time.wall, step);
                device.boot = Some(boot.clone());
            }
        }
        forget_the_future(device, context);
    }
}

/// Moves the times by `step`, except those that lay in the future before the step. They were noted
/// before a reboot set the clock back, and the step may be what corrects the clock again.
fn shift(device: &mut SeenDevice, now: u64, step: i64) {
    let before_step = now.saturating_add_signed(step.saturating_neg()).saturating_add(ROUNDING);
    let times = device.rails.values_mut().flat_map(|it| it.flaps.iter_mut().chain([&mut it.since]));
    for time in times.filter(|time| **time <= before_step) {
        *time = time.saturating_add_signed(step);
    }
}

/// Drops times that lie in the future, once the node has been up for a whole `links.window`. They
/// are from before the boot, and would be too old to count even with a correct clock.
fn forget_the_future(device: &mut SeenDevice, context: &CycleContext) {
    let Time { wall, since_boot } = context.time;
    if since_boot < context.config.links.window.as_secs() {
        return;
    }
    let is_future = |time: u64| time > wall.saturating_add(ROUNDING);
    for rail in device.rails.values_mut() {
        rail.flaps.retain(|&time| !is_future(time));
        if is_future(rail.since) {
            rail.since = wall.saturating_sub(since_boot);
        }
    }
}

pub fn is_in_window(time: u64, context: &CycleContext) -> bool {
    let now = context.time.wall;
    time <= now.saturating_add(ROUNDING)
        && now.saturating_sub(time) < context.config.links.window.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::node::facts::reading::Reading;
    use crate::node::facts::seen::SeenRail;

    const NOON: u64 = 1_800_000_000;
    const YEAR: u64 = 365 * 86_400;

    /// A rail flaps at noon, ten minutes after boot "a". Each later cycle has a boot, a wall clock
    /// and an uptime. Returns for each whether the flap still counts.
    fn counts(cycles: &[(&str, u64, u64)]) -> Vec<bool> {
        let rail = SeenRail { since: NOON, flaps: vec![NOON], ..SeenRail::default() };
        let device = SeenDevice { rails: [(1, rail)].into(), ..SeenDevice::default() };
        let (mut seen, config) = (Seen::from([("mlx5_0".into(), device)]), Config::default());
        let mut host = crate::node::rules::tests::bare_host().facts.host;
        let cycle = |&(boot, wall, since_boot): &(&str, u64, u64)| {
            host.boot_id = Reading::Value(boot.into());
            let context =
                CycleContext { config: &config, host: &host, time: Time { wall, since_boot } };
            follow(&mut seen, &context);
            seen["mlx5_0"].rails[&1].flaps.iter().any(|&time| is_in_window(time, &context))
        };
        [("a", NOON, 600)].iter().chain(cycles).map(cycle).skip(1).collect()
    }

    #[test]
    fn a_flap_counts_for_an_hour_however_the_clock_is_set() {
        for set_to in [NOON, NOON + 7200, NOON - 1800, NOON + YEAR, NOON - YEAR] {
            let cycles = [30, 3590, 3610].map(|later| ("a", set_to + later, 600 + later));
            assert_eq!(counts(&cycles), [true, true, false], "{set_to}");
        }
    }

    #[test]
    fn a_reboot_is_no_step_of_the_clock() {
        assert_eq!(counts(&[("b", NOON + 300, 60), ("b", NOON + 3610, 3370)]), [true, false]);
    }

    #[test]
    fn a_flap_outlasts_a_boot_with_a_clock_that_is_behind_until_it_is_corrected() {
        assert_eq!(counts(&[("b", 60, 60), ("b", NOON + 300, 90)]), [false, true]);
    }

    #[test]
    fn a_clock_that_stays_behind_does_not_meet_the_flap_again() {
        let cycles = [60, 4000, 7300].map(|uptime| ("b", NOON - 7200 + uptime, uptime));
        assert_eq!(counts(&cycles), [false; 3]);
    }
}
