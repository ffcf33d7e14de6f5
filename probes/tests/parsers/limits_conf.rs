use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rdma_health_probes::limit::{Limit, Resource};
use rdma_health_probes::limits_conf::{Action, Domain, parse};

use crate::layout::{jumble, layout};

const WORDS: &[&str] =
    &["\n* - memlock ", "\n@", "\nbob -", " soft ", " hard ", "nofile ", "-1", "64G"];

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn settings_are_read_back_in_any_layout(lines in vec((
        r"\*|@?[a-zA-Z]{1,6}|@?[0-9]{1,4}:[0-9]{0,4}",
        select(&[("soft", true, false), ("hard", false, true), ("-", true, true)][..]),
        select(&Resource::ALL[..]),
        prop::option::of(0..1_u64 << 40),
        select(&["unlimited", "infinity", "-1"][..]),
        layout(" #* - memlock 1"),
    ), 0..8)) {
        let (mut text, mut written) = (String::new(), Vec::new());
        for (domain, (kind, soft, hard), resource, number, no_limit, layout) in lines {
            let value = number.map_or(no_limit.into(), |number| number.to_string());
            let rest = layout.any_case(&[kind, resource.name(), &value].join(layout.gap));
            let line = layout.write(&mut text, &[domain.as_str(), &rest].join(layout.gap));
            let limit = match (number, resource) {
                (None, _) => Limit::Unlimited,
                (Some(count), Resource::Nofile | Resource::Nproc) => Limit::Finite(count),
                (Some(kib), _) => Limit::Finite(kib << 10),
            };
            // If the line has a comment, the carriage return is stripped with the comment.
            let keeps_return = layout.end == "\r\n" && !layout.tail.contains('#');
            written.push((line, domain, soft, hard, resource, limit, keeps_return));
        }
        let read = parse("f", &text).into_iter().map(|entry| {
            let Action::Set(set) = &entry.action else { panic!("{entry:?}") };
            let limit = set.limit().unwrap().0;
            (entry.at.line, entry.domain, set.soft, set.hard, set.resource, limit, set.trailing_words)
        });
        prop_assert_eq!(Vec::from_iter(read), written);
    }

    #[test]
    fn a_suffix_changes_no_value(kib in 0..1_u64 << 40, suffix in "[a-zA-Z.][a-zA-Z0-9]{0,2}") {
        let entries = parse("f", &format!("* - memlock {kib}{suffix}"));
        let Action::Set(setting) = &entries[0].action else { panic!("{entries:?}") };
        prop_assert_eq!(setting.limit(), Some((Limit::Finite(kib << 10), suffix.as_str())));
    }

    #[test]
    fn ranges_of_ids_are_read_back(min: u32, max: u32) {
        for (text, domain) in [
            (format!("{min}:{max}"), Domain::Uids(min..=max)),
            (format!("{min}:"), Domain::Uids(min..=u32::MAX)),
            (format!(":{max}"), Domain::Uids(max..=max)),
            (format!("@{min}:{max}"), Domain::PrimaryGids(min..=max)),
            (format!("@:{max}"), Domain::GroupId(max)),
        ] {
            prop_assert_eq!(Domain::parse(&text), Some(domain));
        }
    }

    #[test]
    fn any_entry_can_be_written_out_and_read_again(text in jumble(WORDS)) {
        for entry in parse("f", &text) {
            let line = entry.text_with(&entry.domain);
            let again = parse("f", &line).into_iter().map(|again| again.text_with(&again.domain));
            prop_assert_eq!(Vec::from_iter(again), [line]);
        }
    }
}
