//! An entry that is written out, as a fix would write it, keeps its meaning. CRLF line ends change
//! only whether a value has trailing words.

#![no_main]

use rdma_health_fuzz::with_crlf;
use rdma_health_probes::limits_conf::{Action, Entry, parse};

fn without_trailing_words(text: &str) -> Vec<Entry> {
    let mut entries = parse("limits.conf", text);
    for entry in &mut entries {
        if let Action::Set(setting) = &mut entry.action {
            assert!(setting.limit().is_some());
            setting.trailing_words = false;
        }
    }
    entries
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let entries = without_trailing_words(&text);
    assert_eq!(entries, without_trailing_words(&with_crlf(&text)));
    for entry in entries {
        let again = parse("limits.conf", &entry.text_with(&entry.domain));
        let [again] = &again[..] else { panic!("{entry:?} became {again:?}") };
        assert_eq!((&again.domain, &again.action), (&entry.domain, &entry.action));
    }
});
