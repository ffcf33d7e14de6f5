//! The fuzzer's entry point: what a rank sends goes through the protocol, the blame and every view.

use super::campaign::{Attempt, Campaign, Scope};
use super::protocol::{Request, receive_every_way};
use super::results::Pairs;
use super::view;

/// Takes each line of `bytes` as one frame, and returns how many ranks the frames describe.
pub fn receive(bytes: &[u8]) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let examination = |request: Request| request.result?.try_as_examined();
    let examinations = runtime.block_on(receive_every_way(bytes)).into_iter().map(examination);
    let mut campaign = Campaign::new(
        examinations.collect(),
        Scope { pairs: Pairs::All, with_bandwidth: true, ..Scope::default() },
    );
    while let Some(wave) = campaign.next_wave() {
        for link in wave.links {
            campaign.record_attempt(link, Attempt::default());
        }
    }
    let run = campaign.conclude(&[], None, None);
    assert!(!view::text(&run).contains(|c: char| c.is_control() && c != '\n'));
    view::json(&run, &mut std::io::sink()).expect("JSON");
    std::hint::black_box((view::metrics(&run), view::html(&run)));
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
