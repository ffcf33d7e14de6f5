//! A host's mute and its silences in words. The caller escapes them.

use itertools::Itertools;

use crate::report::notice::Mute;
use crate::report::silence::Silence;
use crate::units::time::local_time;

fn local(time: &str) -> String {
    humantime::parse_rfc3339(time).map_or_else(|_| time.into(), local_time)
}

pub fn mute(Mute { until, reason }: &Mute) -> String {
    format!("until {}: {reason}", local(until))
}

pub fn silence(Silence { code, launcher, device, until, hides }: &Silence) -> String {
    let scope = [("under", launcher.clone()), ("on", device.clone())]
        .into_iter()
        .chain([("until", until.as_deref().map(local))])
        .filter_map(|(word, value)| Some(format!(" {word} {}", value?)))
        .join("");
    let hidden = hides.iter().sorted().dedup_with_count().map(|(count, code)| match count {
        1 => code.to_string(),
        _ => format!("{code} ({count} times)"),
    });
    let hidden = if hides.is_empty() { "nothing".into() } else { hidden.format(", ").to_string() };
    format!("{}{scope}. It now hides {hidden}.", code.as_deref().unwrap_or("every finding"))
}
