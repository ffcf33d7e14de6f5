//! Puts a Slurm job back into the queue, without the hosts that a run has blamed.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use rdma_health_probes::child::Runner;
use rdma_health_probes::signals;

use crate::units::hostlist::{self, Hostlist};

/// A busy controller can take MessageTimeout to answer, which is 10 s by default.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// The job's variables and Slurm's commands, so that tests can fake both.
trait Slurm {
    fn variable(&self, name: &str) -> Option<String>;
    fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String>;
}

struct Live(Runner);

impl Slurm for Live {
    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|value| !value.is_empty())
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        self.0.output(program, Command::new(program).args(arguments)).map_err(|it| it.detail)
    }
}

/// Returns the line that tells the job's owner what was done, or why nothing was. `tries` is the
/// most times that the job is to be started.
pub fn requeue(bad_hosts: &[String], tries: u32) -> String {
    // A requeue signals every process of the job, and the exclusions can be set only after it.
    signals::ignore_sigterm();
    act(&Live(Runner::new(COMMAND_TIMEOUT)), bad_hosts, tries)
        .unwrap_or_else(|why| format!("Not requeued: {why}."))
}

/// Reads a field of `scontrol show job`. The first line is skipped, as it has the job's name. Other
/// text of the user's comes after the fields that are read here.
fn field<'a>(shown: &'a str, name: &str) -> Result<&'a str, String> {
    let mut words = shown.lines().skip(1).flat_map(str::split_whitespace);
    let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| format!("`scontrol show job` gives no {name}"))
}

fn hosts(list: &str) -> Result<BTreeSet<String>, String> {
    match list.trim() {
        "" | "(null)" => Ok(BTreeSet::new()),
        list => Ok(Hostlist::parse(list).map_err(|it| it.to_string())?.iter().collect()),
    }
}

fn act(slurm: &dyn Slurm, bad_hosts: &[String], tries: u32) -> Result<String, String> {
    let own_id = slurm.variable("SLURM_JOB_ID").ok_or("this is no job of Slurm's")?;
    // The last task of an array has the array's own id, which would stand for all of its tasks.
    let task = slurm.variable("SLURM_ARRAY_JOB_ID").zip(slurm.variable("SLURM_ARRAY_TASK_ID"));
    let id = task.map_or(own_id, |(array, task)| format!("{array}_{task}"));
    let restarts = slurm.variable("SLURM_RESTART_COUNT").and_then(|it| it.parse::<u32>().ok());
    let attempt = restarts.unwrap_or(0).saturating_add(1);
    let refuse_if = |holds: bool, why: String| if holds { Err(why) } else { Ok(()) };
    refuse_if(bad_hosts.is_empty(), "no host is to blame, so other hosts would not help".into())?;
    refuse_if(attempt >= tries, format!("this was try {attempt} of {tries}"))?;
    refuse_if(slurm.variable("SLURM_HET_SIZE").is_some(), "the job is heterogeneous".into())?;

    let shown = slurm.run("scontrol", &["show", "job", &id])?;
    let nodes = hosts(field(&shown, "NodeList")?)?;
    let bad = BTreeSet::from_iter(bad_hosts.iter().filter(|it| nodes.contains(*it)).cloned());
    let (named, folded) = (hostlist::fold(bad_hosts), hostlist::fold(&bad));
    refuse_if(bad.is_empty(), format!("the job has no node named {named}"))?;
    refuse_if(field(&shown, "BatchFlag")? == "0", "only a job of sbatch can be requeued".into())?;
    refuse_if(field(&shown, "Requeue")? == "0", "give sbatch the option --requeue".into())?;
    let required = &hosts(field(&shown, "ReqNodeList")?)? & &bad;
    let why = format!("the job's --nodelist asks for {}", hostlist::fold(&required));
    refuse_if(!required.is_empty(), why)?;
    let excluded = &hosts(field(&shown, "ExcNodeList")?)? | &bad;

    // Without enough other nodes, the job would wait for ever. If sinfo cannot tell, it is tried.
    let partition = field(&shown, "Partition")?;
    let listed = slurm.run("sinfo", &["--all", "--noheader", "--format=%N", "-p", partition]);
    let all = listed.and_then(|it| hosts(&it)).ok().filter(|all| all.is_superset(&nodes));
    let why = format!("{partition} has too few nodes without {}", hostlist::fold(&excluded));
    refuse_if(all.is_some_and(|all| all.difference(&excluded).count() < nodes.len()), why)?;

    slurm.run("scontrol", &["requeue", &id])?;
    let update = [format!("JobId={id}"), format!("ExcNodeList={}", hostlist::fold(&excluded))];
    Ok(match slurm.run("scontrol", &["update", &update[0], &update[1]]) {
        Ok(_) => format!("Requeued without {folded}; this was try {attempt} of {tries}."),
        Err(why) => {
            format!("Requeued after try {attempt} of {tries}, but not without {folded}: {why}.")
        }
    })
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const JOB: &str = "JobId=7 JobName=a ExcNodeList=fake Requeue=0
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   Partition=gpu AllocNode:Sid=head:1
   ReqNodeList=(null) ExcNodeList=n[8-9]
   NodeList=n[1-4]
   Comment=ExcNodeList=n1";

    struct Fake {
        variables: &'static str,
        job: String,
        changes: RefCell<Vec<String>>,
    }

    impl Slurm for Fake {
        fn variable(&self, name: &str) -> Option<String> {
            let mut all = self.variables.split(' ');
            all.find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        }

        fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
            Ok(match (program, arguments[0]) {
                ("sinfo", _) => "n[1-9]\n".into(),
                (_, "show") => self.job.clone(),
                _ => {
                    self.changes.borrow_mut().push(arguments.join(" "));
                    String::new()
                }
            })
        }
    }

    fn requeued(variables: &'static str, job: &str, bad: &str) -> Result<Vec<String>, String> {
        let slurm = Fake { variables, job: job.into(), changes: RefCell::default() };
        let outcome = act(&slurm, &Vec::from_iter(hosts(bad).unwrap()), 3);
        assert_eq!(outcome.is_ok(), !slurm.changes.borrow().is_empty());
        outcome.map(|_| slurm.changes.take())
    }

    #[test]
    fn the_job_keeps_its_own_exclusions_and_an_array_its_other_tasks() {
        let second_try = requeued("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", JOB, "n3,stranger");
        assert_eq!(second_try.unwrap(), ["requeue 7", "update JobId=7 ExcNodeList=n[3,8-9]"]);
        let task = requeued("SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=2", JOB, "n3");
        assert_eq!(task.unwrap()[0], "requeue 7_2");
    }

    #[test]
    fn a_job_that_a_requeue_would_not_help_is_left_alone() {
        let id = "SLURM_JOB_ID=7";
        for (variables, job, bad, why) in [
            ("", JOB.into(), "n3", "no job"),
            (id, JOB.into(), "", "no host is to blame"),
            ("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=2", JOB.into(), "n3", "try 3 of 3"),
            ("SLURM_JOB_ID=7 SLURM_HET_SIZE=2", JOB.into(), "n3", "heterogeneous"),
            (id, JOB.into(), "n3-ib", "no node named n3-ib"),
            (id, JOB.into(), "n[1-4]", "too few nodes"),
            (id, JOB.replace("BatchFlag=1", "BatchFlag=0"), "n3", "sbatch"),
            (id, JOB.replace("Requeue=1", "Requeue=0"), "n3", "--requeue"),
            (id, JOB.replace("List=(null)", "List=n[2-3]"), "n3", "asks for n3"),
            (id, "JobId=7".into(), "n3", "gives no NodeList"),
        ] {
            let refusal = requeued(variables, &job, bad).unwrap_err();
            assert!(refusal.contains(why), "{refusal}");
        }
    }
}
