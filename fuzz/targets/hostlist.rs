//! Compressing host names into ranges such as `n[1-3]` and expanding them gives the same names.

#![no_main]

use std::collections::BTreeSet;

use rdma_health::hostlist::{Hostlist, fold};

/// Longer lists would only slow the search.
const MAX_NAMES: usize = 64;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(list) = Hostlist::parse(text) else { return };
    let names: BTreeSet<String> = list.iter().take(MAX_NAMES).collect();
    assert!(list.contains(&names.first().unwrap().to_ascii_uppercase()));
    let folded = fold(&names);
    let mut again: Vec<String> = Hostlist::parse(&folded).expect(&folded).iter().collect();
    again.sort();
    assert_eq!(again, Vec::from_iter(names), "{folded}");
});
