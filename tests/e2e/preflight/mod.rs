//! Runs real `preflight` ranks over loopback. Their devices are fake, so no RDMA traffic is tested.

mod agreement;
mod files;
mod rendezvous;
mod ssh;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::host::Host;

const UNKNOWN: Option<i32> = Some(3);
const FAIL: Option<i32> = Some(2);
const COMMAND: [&str; 3] = ["--", "/bin/echo", "started"];

struct Job {
    host: Host,
    ranks: u32,
    place: String,
}

/// A host that requires such low limits that any account running the tests meets them.
fn modest_host(rails: u32) -> Host {
    let host = Host::with_rails(rails);
    let silence = "[[silence]]\ncode = 'memlock_limited'";
    host.write(
        "config.toml",
        &format!("required_memlock = '64KiB'\nrequired_nofile = 16\n{silence}"),
    );
    host
}

/// Runs `command` after a line of shell.
fn after(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().current_dir(command.get_current_dir().unwrap());
    shell.args(["-c", &format!("{script}; exec \"$@\""), "sh"]);
    if rustix::process::geteuid().is_root() {
        // CAP_IPC_LOCK is dropped, because no memlock limit binds a process that has it.
        shell.args(["/usr/bin/setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]);
    }
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

impl Job {
    fn new(ranks: u32) -> Self {
        // A random loopback address is used, as another test could take a free port of 127.0.0.1.
        let address = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        let place = TcpListener::bind((address, 0)).unwrap().local_addr().unwrap().to_string();
        Self { host: modest_host(2), ranks, place }
    }

    /// Starts a rank that is numbered by flags, and takes itself to be on the host `n<rank>`.
    fn start(&self, rank: u32, script: &str, arguments: &[&str]) -> Child {
        let position = [format!("--rank={rank}"), format!("--ranks={}", self.ranks)];
        let mut command = self.host.looking(&["preflight", "--json", "--rendezvous", &self.place]);
        command.args(position).args(arguments);
        let mut command = after(&format!("export SLURMD_NODENAME=n{rank}; {script}"), &command);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Starts a rank as a launcher would. `script` sets the launcher's variables.
    fn launch(&self, script: &str, arguments: &[&str]) -> Child {
        let mut command = self.host.looking(&["preflight"]);
        let mut command = after(script, command.args(arguments));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.host.path(file)).unwrap()
    }

    fn start_all(&self, script: &str, arguments: &[&str]) -> Vec<Child> {
        (0..self.ranks).map(|rank| self.start(rank, script, arguments)).collect()
    }

    fn connect(&self) -> TcpStream {
        let wait = |_: &_| std::thread::sleep(Duration::from_millis(20));
        (0..3000).find_map(|_| TcpStream::connect(&self.place).inspect_err(wait).ok()).unwrap()
    }

    /// Starts a rank, and returns once rank 0 has admitted it.
    fn join(&self, rank: u32, arguments: &[&str]) -> Child {
        let mut twins = [(); 2].map(|()| self.start(rank, ":", arguments));
        let refused = (0..6000).find(|tick| {
            std::thread::sleep(Duration::from_millis(10));
            twins[tick % 2].try_wait().unwrap().is_some()
        });
        twins.swap(0, refused.unwrap() % 2);
        let [refused, admitted] = twins;
        assert!(stderr(&refused.wait_with_output().unwrap()).contains("another process has that"));
        admitted
    }
}

fn finish(ranks: impl IntoIterator<Item = Child>) -> Vec<Output> {
    ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect()
}

/// Which ranks started [`COMMAND`].
fn started(outputs: &[Output]) -> Vec<bool> {
    outputs.iter().map(|it| it.stdout == b"started\n").collect()
}

fn with_command<'a>(options: &[&'a str]) -> Vec<&'a str> {
    [options, &COMMAND].concat()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

fn result(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// The code and ranks of each failure.
fn failures(output: &Output) -> Value {
    let result = result(output);
    let all = result["findings"].as_array().unwrap().iter();
    all.filter(|it| it["severity"] == "fail").map(|it| json!([it["code"], it["ranks"]])).collect()
}

#[test]
fn rank_0_prints_and_every_rank_exits_with_the_status() {
    let job = Job::new(3);
    let scripts = [":", "ulimit -l 16", ":"];
    let ranks = (0..).zip(scripts).map(|(rank, it)| job.start(rank, it, &["--bad-hosts=bad"]));
    let outputs = finish(Vec::from_iter(ranks));
    assert_eq!(failures(&outputs[0]), json!([["memlock_low", [1]]]));
    assert!(outputs.iter().all(|it| it.status.code() == FAIL));
    assert!(outputs[1..].iter().all(|it| it.stdout.is_empty()));
    assert_eq!(std::fs::read_to_string(job.host.path("bad")).unwrap(), "n1\n");
}

#[test]
fn without_traffic_a_run_is_not_ok() {
    let saved = modest_host(1).look(&["preflight"]);
    assert_eq!(saved.status.code(), UNKNOWN);
    assert!(String::from_utf8_lossy(&saved.stdout).contains("saved"));
    assert_eq!(
        failures(&modest_host(0).look(&["preflight", "--json"])),
        json!([["no_active_port", [0]]])
    );
}

#[test]
fn strangers_and_another_run_disturb_nothing() {
    let job = Job::new(2);
    let leader = job.start(0, ":", &[]);
    let noises =
        [&b"GET / HTTP/1.0\r\n\r\n"[..], b"rdmahlth\0\x02sixteen bytes...\xff\xff\xff\xff", b""];
    let strangers = noises.map(|noise| {
        let mut stream = job.connect();
        stream.write_all(noise).unwrap();
        stream
    });
    let _crowd = Vec::from_iter((0..150).map(|_| job.connect()));
    let other = job.start(1, ":", &["--run-id=other", "--timeout=6s"]).wait_with_output().unwrap();
    assert!(stderr(&other).contains("another run"), "{other:?}");
    let outputs = finish([leader, job.start(1, ":", &[])]);
    assert_eq!((failures(&outputs[0]), outputs[1].status.code()), (json!([]), UNKNOWN));
    let mut heard = Vec::new();
    let _ = (&strangers[2]).read_to_end(&mut heard);
    assert_eq!(heard.len(), 26, "only the greeting");
}

#[test]
fn ranks_that_never_come_die_or_hang_are_named_and_the_rest_judged() {
    let (job, timeout) = (Job::new(5), ["--timeout=8s"]);
    let (leader, low) = (job.start(0, ":", &timeout), job.start(1, "ulimit -l 16", &timeout));
    let [mut dead, mut hung] = [2, 3].map(|rank| job.join(rank, &timeout));
    dead.kill().unwrap();
    kill_process(Pid::from_child(&hung), Signal::STOP).unwrap();
    let outputs = finish([leader, low]);
    hung.kill().unwrap();
    finish([dead, hung]);
    let missing = |rank| json!(["rank_missing", [rank]]);
    assert_eq!(
        failures(&outputs[0]),
        json!([["memlock_low", [1]], missing(2), missing(3), missing(4)])
    );
    assert_eq!(outputs[1].status.code(), FAIL);
}

#[test]
fn a_rank_that_loses_rank_0_says_so_and_starts_nothing() {
    let job = Job::new(3);
    job.host.write("bad", "n9\n");
    let mut leader = job.start(0, ":", &["--bad-hosts=bad"]);
    let other = job.join(1, &COMMAND);
    leader.kill().unwrap();
    let outputs = finish([leader, other]);
    assert_eq!((outputs[1].status.code(), outputs[1].stdout.len()), (FAIL, 0));
    assert!(stderr(&outputs[1]).contains("rank_missing: rank 0"));
    assert_eq!(std::fs::read(job.host.path("bad")).unwrap(), b"", "an earlier run's list");
}

#[test]
fn rank_0_serves_more_ranks_than_it_has_descriptors() {
    let outputs = finish(Job::new(48).start_all("ulimit -n 40", &[]));
    assert_eq!(failures(&outputs[0]), json!([]));
    outputs.iter().for_each(|it| assert_eq!(it.status.code(), UNKNOWN, "{}", stderr(it)));
}

#[test]
fn the_command_gets_all_that_it_would_have_without() {
    const SHOW: &str = "/bin/cat - /proc/$$/limits; /usr/bin/env; /bin/ls /proc/$$/fd; \
                        /bin/grep -E 'SigBlk|Umask' /proc/self/status; /bin/bash -c trap; exit 7";
    let job = Job::new(1);
    job.host.write("input", "the input\n");
    for setting in ["ulimit -S -n 99; exec <input 8<input", "trap '' HUP TERM PIPE; exec <input"] {
        let guarded = finish([job.start(0, setting, &["--", "/bin/sh", "-c", SHOW])]).remove(0);
        let mut plain = Command::new("/bin/sh");
        plain.args(["-c", SHOW]).current_dir(job.host.path(""));
        let plain =
            after(&format!("export SLURMD_NODENAME=n0; {setting}"), &plain).output().unwrap();
        assert!(plain.stdout.starts_with(b"the input\n"));
        assert_eq!(String::from_utf8(guarded.stdout), String::from_utf8(plain.stdout));
        assert_eq!(guarded.status.code(), Some(7));
    }
}

#[test]
fn the_command_starts_on_no_rank_after_a_failure() {
    let (job, command) = (Job::new(2), COMMAND);
    for output in finish([job.start(0, ":", &command), job.start(1, "ulimit -l 16", &command)]) {
        assert_eq!((output.status.code(), output.stdout.len()), (FAIL, 0));
    }
    let refusing = with_command(&["--fail-status=86", "--requeue"]);
    let refused = finish(Job::new(1).start_all("ulimit -l 16", &refusing)).remove(0);
    assert!(refused.status.code() == Some(86) && stderr(&refused).contains("Not requeued"));
    let missing = finish(Job::new(1).start_all(":", &["--", "/no/such/program"]));
    assert_eq!(missing[0].status.code(), Some(127));
}

#[test]
fn the_advice_for_a_low_limit_fits_the_place() {
    for (script, mark, advice) in [
        ("ulimit -l 16", None, "~/.bashrc, in ~/.profile"),
        ("ulimit -S -l 16", None, "ulimit -S -l"),
        ("export SLURM_JOB_ID=7; ulimit -l 16", None, "in its script"),
        ("export SLURM_JOB_ID=7; ulimit -S -l 16", None, "--propagate"),
        ("ulimit -l 16", Some("/.dockerenv"), "--ulimit memlock=-1:-1"),
        ("export KUBERNETES_SERVICE_HOST=k; ulimit -l 16", None, "IPC_LOCK"),
    ] {
        let job = Job::new(1);
        mark.inspect(|mark| job.host.file(mark, ""));
        let fix = result(&finish(job.start_all(script, &[]))[0])["findings"][0]["fix"].take();
        assert!(fix["summary"].as_str().unwrap().contains(advice), "{script}: {fix}");
        assert_eq!(fix["commands"], json!([]));
    }
}

#[test]
fn the_jobs_own_settings_choose_its_ports() {
    for (script, rails, failed) in [
        (":", json!(["mlx5_0", "mlx5_1"]), json!([])),
        ("export NCCL_IB_HCA=mlx5_1", json!(["mlx5_1"]), json!([])),
        ("export UCX_NET_DEVICES=mlx5_0:1", json!(["mlx5_0"]), json!([])),
        (
            "export NCCL_IB_HCA=mlx5_0 NCCL_IB_GID_INDEX=2",
            json!(["mlx5_0"]),
            json!([["gid_index_wrong", [0]]]),
        ),
    ] {
        let output = finish(Job::new(1).start_all(script, &[])).remove(0);
        assert_eq!(
            (result(&output)["rails"].take(), failures(&output)),
            (rails, failed),
            "{script}"
        );
    }
}

#[test]
fn a_setting_that_keeps_a_library_off_the_rails_is_named() {
    for (settings, has_gpu, expected) in [
        ("UCX_TLS=rc_x,sm", false, json!([])),
        ("UCX_TLS=^tcp", false, json!([])),
        ("UCX_TLS=tcp,self", true, json!([])),
        ("UCX_TLS=tcp,self", false, json!([["no_active_port", "warn"]])),
        ("UCX_TLS=sm,self", false, json!([["no_active_port", "fail"]])),
        (
            "UCX_IB_GID_INDEX=abc",
            false,
            json!([["no_active_port", "fail"], ["setting_misread", "warn"]]),
        ),
        (
            "UCX_NET_DEVICES=mlx5_0:1 NCCL_IB_HCA=mlx5_0 NCCL_IB_GID_INDEX=2",
            false,
            json!([["gid_index_wrong", "warn"]]),
        ),
        (
            "UCX_NET_DEVICES=mlx5_0:1 NCCL_IB_HCA=mlx5_0 UCX_IB_GID_INDEX=2",
            true,
            json!([["gid_index_wrong", "warn"]]),
        ),
    ] {
        let job = Job::new(1);
        if has_gpu {
            job.host.file("/sys/module/nvidia/version", "580\n");
        }
        let result = result(&finish(job.start_all(&format!("export {settings}"), &[]))[0]);
        let alarms =
            result["findings"].as_array().unwrap().iter().filter(|it| it["severity"] != "info");
        assert_eq!(
            Value::from_iter(alarms.map(|it| json!([it["code"], it["severity"]]))),
            expected,
            "{settings}"
        );
    }
}

#[test]
fn a_fault_that_the_job_brings_to_every_host_excludes_none() {
    let job = Job::new(3);
    let ranks =
        (0..).zip([16, 16, 32]).map(|(n, kib)| job.start(n, &format!("ulimit -l {kib}"), &[]));
    let outputs = finish(Vec::from_iter(ranks));
    assert_eq!(failures(&outputs[0]), json!([["memlock_low", [0, 1]], ["memlock_low", [2]]]));
    assert_eq!(result(&outputs[0])["bad_hosts"]["count"], 0);
}

#[test]
fn a_warning_does_not_hide_an_unknown() {
    let job = Job::new(1);
    let output =
        finish([job.launch(
            "export UCX_NET_DEVICES=mlx5_0:1 NCCL_IB_HCA=mlx5_0 NCCL_IB_GID_INDEX=2",
            &[],
        )])
        .remove(0);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.lines().next().unwrap().ends_with("WARN AND UNKNOWN"), "{text}");
    assert_eq!(output.status.code(), Some(1));
}
