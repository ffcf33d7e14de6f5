//! Ranks that cannot reach rank 0, and the keys that keep others out.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// An address of loopback at which nothing listens.
fn unused_address() -> String {
    Job::new(1).place.split_once(':').unwrap().0.into()
}

/// Exports the variables of a Slurm job step that has one task on each of two hosts.
fn step(task: usize) -> String {
    format!(
        "export SLURM_JOB_ID={} SLURM_JOB_UID=1 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={task} \
         SLURM_STEP_NODELIST=n0,127.0.0.1 SLURM_STEP_TASKS_PER_NODE=1,1 SLURMD_NODENAME={}",
        std::process::id(),
        ["n0", "127.0.0.1"][task]
    )
}

#[test]
fn a_rank_0_that_nobody_reaches_leaves_the_answer_unknown() {
    let mut job = Job::new(3);
    let options = ["--timeout=2s", "--bad-hosts=bad"];
    let port = job.place.split_once(':').unwrap().1.to_owned();
    let leader = job.start(0, ":", &options);
    job.place = Job::new(1).place;
    let outputs = finish([leader, job.start(1, ":", &options), job.start(2, ":", &options)]);
    assert!(outputs.iter().all(|it| it.status.code() == UNKNOWN), "{outputs:?}");
    let result = result(&outputs[0]);
    let findings = result["findings"].as_array().unwrap();
    let found = findings.iter().find(|it| it["code"] == "rendezvous_unreachable").unwrap();
    assert!(found["summary"].as_str().unwrap().contains(&format!("port {port} ")));
    assert_eq!((failures(&outputs[0]), job.read("bad")), (json!([]), "".into()));
    assert!(stderr(&outputs[1]).contains(&job.place));
}

#[test]
fn ranks_that_cannot_meet_all_start_whatever_each_finds_in_itself() {
    let (mut job, options) = (Job::new(3), with_command(&["--timeout=4s", "--bad-hosts=bad"]));
    let leader = job.start(0, "ulimit -l 16", &options);
    job.place = Job::new(1).place;
    let outputs =
        finish([leader, job.start(1, "ulimit -l 16", &options), job.start(2, ":", &options)]);
    assert_eq!((started(&outputs), job.read("bad")), (vec![true; 3], "".into()), "{outputs:?}");
    assert!(outputs[..2].iter().all(|it| stderr(it).contains("memlock_low")));
}

#[test]
fn a_launcher_that_does_not_tell_where_rank_0_is_stops_no_job() {
    let job = Job::new(2);
    let rank =
        |rank: u32, arguments| job.launch(&format!("export PMI_SIZE=2 PMI_RANK={rank}"), arguments);
    let outputs = finish([rank(0, &COMMAND[..]), rank(1, &COMMAND)]);
    assert_eq!(started(&outputs), [true; 2]);
    assert!(outputs.iter().all(|it| stderr(it).contains("UNKNOWN rendezvous_unreachable")));
    assert_eq!(finish([rank(0, &[])])[0].status.code(), Some(64));
}

#[test]
fn rank_0_calls_a_rank_that_cannot_reach_it_and_both_hear_the_result() {
    for (script, starts) in [(":", true), ("ulimit -l 16", false)] {
        let job = Job::new(2);
        let rank = |task, script| {
            let place = format!("--rendezvous={}", unused_address());
            let variables = format!("{}; export RDMA_HEALTH_RUN_KEY=called; {script}", step(task));
            job.launch(&variables, &with_command(&[&place, "--timeout=16s"]))
        };
        let outputs = finish([rank(0, ":"), rank(1, script)]);
        assert_eq!(started(&outputs), [starts; 2], "{outputs:?}");
        assert!(stderr(&outputs[0]).contains("connected the other way"), "{outputs:?}");
    }
}

#[test]
fn only_ranks_with_the_run_key_meet() {
    let job = Job::new(2);
    let leader = job.start(0, "export RDMA_HEALTH_RUN_KEY=0f3a", &COMMAND);
    job.connect();
    let stranger = finish([job.start(1, ":", &with_command(&["--timeout=4s"]))]);
    assert!(stderr(&stranger[0]).contains("another run") && started(&stranger) == [false]);
    let outputs = finish([leader, job.start(1, "export RDMA_HEALTH_RUN_KEY=0f3a", &COMMAND)]);
    assert_eq!(started(&outputs), [true; 2]);
}

/// Installs fake `munge` and `unmunge` that act for the user in `WHO`. The lab tests the real ones.
fn install_munge(job: &Job) {
    let unmunge = "read -r who secret\n\
        [ $who = $WHO ] || { echo 'unmunge: Error: Unauthorized credential' >&2; exit 18; }\n\
        printf 'UID: user (%s)\\n\\n%s' $(/usr/bin/id -u) $secret; exit 17";
    for (name, script) in [("munge", "echo $WHO $(/bin/cat)"), ("unmunge", unmunge)] {
        // A shell writes the script. If this process did, another test's fork could inherit the
        // open file, and running the script would fail with ETXTBSY.
        let write = format!("printf '#!/bin/sh\\n%s\\n' \"$0\" >{name}");
        let mut shell = Command::new("/bin/sh");
        assert!(
            shell
                .args(["-c", &write, script])
                .current_dir(job.host.path(""))
                .status()
                .unwrap()
                .success()
        );
        std::fs::set_permissions(job.host.path(name), std::fs::Permissions::from_mode(0o755))
            .unwrap();
    }
}

#[test]
fn under_slurm_a_rank_needs_the_secret_that_munge_holds_for_the_jobs_user() {
    let job = Job::new(2);
    install_munge(&job);
    let rank = |task, user: &str, timeout| {
        let variables = format!("{}; export PATH=$PWD WHO={user}", step(task));
        job.launch(&variables, &with_command(&["--rendezvous", &job.place, timeout]))
    };
    let leader = rank(0, "alice", "--timeout=60s");
    job.connect();
    let other_user = finish([rank(1, "bob", "--timeout=6s")]);
    assert!(stderr(&other_user[0]).contains("Unauthorized credential"), "{other_user:?}");
    let outputs = finish([leader, rank(1, "alice", "--timeout=60s")]);
    assert_eq!(started(&outputs), [true; 2]);
    assert!(outputs.iter().all(|it| !stderr(it).contains("rendezvous_unreachable")), "{outputs:?}");
}

#[test]
fn ranks_that_differ_in_munge_or_in_their_key_all_start_or_all_stop() {
    const MUNGE: &str = "PATH=$PWD WHO=alice";
    const NO_MUNGE: &str = "PATH=/none";
    const KEY: &str = "RDMA_HEALTH_RUN_KEY=a";
    let runs = [
        ([MUNGE, MUNGE, NO_MUNGE], true),
        ([NO_MUNGE, NO_MUNGE, MUNGE], true),
        ([KEY, KEY, MUNGE], false),
        ([MUNGE, MUNGE, KEY], false),
        ([KEY, KEY, "RDMA_HEALTH_RUN_KEY=b"], false),
    ];
    let runs = runs.map(|(variables, starts)| {
        let job = Job::new(3);
        install_munge(&job);
        let options =
            with_command(&["--rendezvous", &job.place, "--timeout=8s", "--bad-hosts=bad"]);
        let rank = |(task, own): (usize, _)| {
            let three = "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=1,2";
            let variables =
                format!("{}; export {three} SLURM_PROCID={task} {own}", step(task.min(1)));
            job.launch(&variables, &options)
        };
        let ranks: Vec<_> = (0..).zip(variables).map(rank).collect();
        (job, ranks, starts)
    });
    for (job, ranks, starts) in runs {
        let outputs = finish(ranks);
        assert_eq!(started(&outputs), [starts; 3], "{outputs:?}");
        let cause = if starts { "MUNGE" } else { "RDMA_HEALTH_RUN_KEY" };
        assert!([0, 2].iter().all(|&rank| stderr(&outputs[rank]).contains(cause)), "{outputs:?}");
        assert!(!starts || job.read("bad").trim().is_empty());
    }
}
