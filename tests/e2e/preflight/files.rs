//! The files that rank 0 writes.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

#[test]
fn no_way_to_end_leaves_an_earlier_list_of_bad_hosts() {
    for (script, arguments, status) in [
        ("export RDMA_HEALTH_NO_SUCH_KEY=1", &["--bad-hosts=bad"][..], 64),
        (":", &["--bad-hosts=bad", "--rank=1"], 64),
        (":", &["--timeout=soon", "--bad-hosts", "bad"], 64),
        (":", &["--min-gbps=0", "--bad-hosts=bad"], 64),
        (":", &["--min-gbps", "-5", "--bad-hosts=bad"], 64),
        (":", &["--min-gbps=NaN", "--bad-hosts=bad"], 64),
        (":", &["--min-gbps=inf", "--bad-hosts=bad"], 64),
        (":", &["--no-such-flag", "--bad-hosts=link"], 64),
    ] {
        let job = Job::new(1);
        job.host.write("bad", "n9\n");
        symlink("bad", job.host.path("link")).unwrap();
        let output = finish([job.launch(script, arguments)]).remove(0);
        assert_eq!(
            (output.status.code(), job.read("bad")),
            (Some(status), "".into()),
            "{arguments:?}"
        );
    }
}

#[test]
fn the_commands_own_arguments_clear_nothing() {
    let job = Job::new(1);
    job.host.write("bad", "n9\n");
    finish([job.launch(":", &["--no-such-flag", "--", "train", "--bad-hosts=bad"])]);
    assert_eq!(job.read("bad"), "n9\n");
}

#[test]
fn a_rank_without_rank_0_clears_the_list_unless_it_is_on_it() {
    for (earlier, left) in [("n9\n", ""), ("n[1,9]\n", "n[1,9]\n")] {
        let job = Job::new(2);
        job.host.write("bad", earlier);
        finish([job.start(1, ":", &["--timeout=2s", "--bad-hosts=bad"])]);
        assert_eq!(job.read("bad"), left);
    }
}

#[test]
fn a_file_that_cannot_be_written_costs_neither_the_others_nor_the_command() {
    let job = Job::new(2);
    let outputs = finish(job.start_all(":", &with_command(&["--bad-hosts=no/bad", "--html=page"])));
    assert_eq!(started(&outputs), [true; 2]);
    assert!(stderr(&outputs[0]).contains("cannot write no/bad"));
    assert!(job.read("page").contains("Preflight"));
}

#[test]
fn the_metrics_keep_their_mode_and_new_ones_are_for_all_to_read() {
    let job = Job::new(1);
    let file = job.host.path("run.prom");
    let mode_after_a_run = || {
        finish(job.start_all("umask 077", &["--metrics=run.prom"]));
        file.metadata().unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode_after_a_run(), 0o644);
    std::fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    assert_eq!(mode_after_a_run(), 0o640);
}
