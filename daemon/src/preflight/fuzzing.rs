//! The fuzzer's way in: what a rank sends goes through the wire, the blame and every view.

use super::wire::{self, Answer};
use crate::preflight::campaign::{Attempt, Campaign};
use crate::preflight::results::Pairs;
use crate::preflight::view as present;

/// Each line of `bytes` is one frame. Gives how many ranks they describe.
pub fn receive(bytes: &[u8]) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let calls = runtime.block_on(wire::receive_every_way(bytes));
    let examination = |call: wire::Call| match call.answer? {
        Answer::Examined(examination) => Some(examination),
        _ => None,
    };
    let mut campaign =
        Campaign::new(calls.into_iter().map(examination).collect(), Pairs::All, true);
    while let Some(wave) = campaign.next_wave() {
        for link in wave.links {
            campaign.record(link, Attempt::default());
        }
    }
    let run = campaign.conclude(&[], None);
    assert!(!present::text(&run).contains(|c: char| c.is_control() && c != '\n'));
    present::json(&run, &mut std::io::sink()).expect("JSON");
    std::hint::black_box((present::metrics(&run), present::html(&run)));
    run.ranks.len()
}

#[test]
fn damaged_frames_cause_no_panic() {
    let seed = include_bytes!("../../../fuzz/seeds/preflight_wire/run");
    assert_eq!(receive(seed), 3);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut bytes = seed.to_vec();
        bytes[random.usize(..seed.len())] = random.u8(..);
        assert!((1..=3).contains(&receive(&bytes)));
    }
}
