//! All ranks start the command, or none does.

use std::fs::File;

use super::*;

fn signal(rank: &Child, signal: Signal) {
    kill_process(Pid::from_child(rank), signal).unwrap();
}

/// Starts all ranks, and returns once rank 0 has its result and hangs while it writes the page.
fn held_at_the_end(job: &Job, timeout: &str) -> Vec<Child> {
    let made = Command::new("mkfifo").arg(job.host.path("page")).status().unwrap();
    assert!(made.success());
    let ranks = job.start_all(":", &with_command(&[timeout, "--metrics=done", "--html=page"]));
    let wait = |_: &_| std::thread::sleep(Duration::from_millis(10));
    assert!((0..6000).inspect(wait).any(|_| job.host.path("done").exists()));
    ranks
}

fn release(job: &Job) -> File {
    File::options().read(true).write(true).open(job.host.path("page")).unwrap()
}

#[test]
fn a_signal_to_any_rank_while_rank_0_writes_stops_all() {
    for (rank, which) in [(0, Signal::TERM), (1, Signal::TERM), (2, Signal::KILL)] {
        let job = Job::new(3);
        let ranks = held_at_the_end(&job, "--timeout=60s");
        signal(&ranks[rank], which);
        let _page = release(&job);
        let outputs = finish(ranks);
        assert_eq!(started(&outputs), [false; 3], "{outputs:?}");
        assert!(stderr(&outputs[0]).contains(&format!("since rank {rank} ")), "{outputs:?}");
        assert_eq!(outputs[0].status.code(), UNKNOWN);
    }
}

#[test]
fn a_rank_that_ignores_sigterm_still_starts() {
    let job = Job::new(2);
    let leader = job.start(0, "trap '' TERM", &COMMAND);
    job.connect();
    signal(&leader, Signal::TERM);
    assert_eq!(started(&finish([leader, job.start(1, ":", &COMMAND)])), [true; 2]);
}

#[test]
fn a_file_that_hangs_delays_all_ranks_and_stops_none() {
    let job = Job::new(2);
    let outputs = finish(held_at_the_end(&job, "--timeout=6s"));
    assert_eq!(started(&outputs), [true; 2], "{outputs:?}");
    assert!(stderr(&outputs[0]).contains("cannot write page: it hung"));
}

#[test]
fn rank_0_that_was_suspended_neither_starts_alone_nor_blames() {
    // Rank 1 joins either before rank 0 is suspended, or afterwards, when it gets no answer.
    for was_admitted in [true, false] {
        let job = Job::new(3);
        let options = with_command(&["--timeout=6s", "--bad-hosts=bad"]);
        let leader = job.start(0, ":", &options);
        job.connect();
        let early = was_admitted.then(|| job.join(1, &options));
        signal(&leader, Signal::STOP);
        let other = finish([early.unwrap_or_else(|| job.start(1, ":", &options))]).remove(0);
        signal(&leader, Signal::CONT);
        let outputs = [finish([leader]).remove(0), other];
        assert_eq!(started(&outputs), [false; 2], "{outputs:?}");
        assert!(stderr(&outputs[0]).contains("rank 0 was suspended"), "{outputs:?}");
        assert_eq!(job.read("bad"), "");
    }
}
