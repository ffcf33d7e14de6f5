use std::cell::OnceCell;

use super::process::{Host, Process};
use super::{Overrides, Rendezvous, find_for};

#[derive(Default)]
struct Fake {
    name: &'static str,
    uid: u32,
    files: Vec<(&'static str, Vec<u8>)>,
}

impl Host for Fake {
    fn uid(&self) -> u32 {
        self.uid
    }

    fn pid(&self) -> u32 {
        50
    }

    fn name(&self) -> String {
        self.name.into()
    }

    fn has_terminal(&self) -> bool {
        true
    }

    fn resolves(&self, name: &str) -> bool {
        !name.starts_with("alias")
    }

    fn is_own(&self, name: &str) -> bool {
        name == self.name
    }

    fn exists(&self, path: &str) -> bool {
        self.read(path).is_ok()
    }

    fn peer(&self, descriptor: i32) -> Option<std::net::IpAddr> {
        (descriptor == 7).then_some([192, 0, 2, 7].into())
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        let file = self.files.iter().find(|(name, _)| *name == path);
        file.map(|(_, bytes)| bytes.clone()).ok_or(format!("{path} is missing"))
    }

    fn output(&self, _: &str, _: &[&str]) -> Result<String, String> {
        Ok("NodeName=alias1 NodeAddr=192.0.2.1 NodeHostName=real1".into())
    }

    fn pmix_hosts(&self, count: u32) -> Result<Vec<String>, String> {
        Ok((0..count).map(|rank| format!("p{rank}")).collect())
    }
}

/// `words` are variables and flags. If a variable is given twice, the later value holds.
fn meet_on(host: &Fake, words: &str) -> Result<Rendezvous, String> {
    let (flags, variables): (Vec<_>, Vec<_>) =
        words.split_whitespace().partition(|it| it.starts_with("--"));
    let variables = variables.iter().map(|it| it.split_once('=').unwrap());
    let variables = variables.map(|(name, value)| (name.into(), value.into())).collect();
    let flag = |name: &str| flags.iter().find_map(|it| it.strip_prefix(name));
    let overrides = Overrides {
        rank: flag("--rank=").map(|it| it.parse().unwrap()),
        ranks: flag("--ranks=").map(|it| it.parse().unwrap()),
        leader: flag("--rendezvous=").map(|it| it.parse().unwrap()),
        run_id: flag("--run-id=").map(Into::into),
        timeout: None,
    };
    let process = Process { variables, host, pmix_hosts: OnceCell::new() };
    let rendezvous = find_for(&process, &overrides, || ())?;
    rendezvous.error.clone().map_or(Ok(rendezvous), Err)
}

fn meet(words: &str) -> Result<Rendezvous, String> {
    meet_on(&Fake { name: "n2", ..Fake::default() }, words)
}

fn position(rendezvous: Result<Rendezvous, String>) -> String {
    rendezvous.map_or_else(
        |why| why,
        |it| format!("{} of {} at {}", it.rank, it.ranks, it.hosts.join(",")),
    )
}

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-3] SLURM_PROCID=3 \
    SLURM_STEP_NUM_TASKS=5 SLURM_NPROCS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURMD_NODENAME=n2 SLURM_LOCALID=1";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1";
const VERSION_4: &str = "OMPI_MCA_orte_hnp_uri=9.0;tcp://127.0.0.1,192.0.2.9:5 \
    OMPI_MCA_orte_local_daemon_uri=9.2;tcp://192.0.2.2:6 OMPI_MCA_orte_node_regex=head,n[2:1-2]@0(3)";
const TORCH: &str = "RANK=9 WORLD_SIZE=16 MASTER_ADDR=gpu1 MASTER_PORT=29500";
const POD: &str = "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 PET_MASTER_ADDR=job-master-0";
const INTEL: &str = "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=1 HYDRA_BSTRAP_UPSTREAM_FD=7";

#[test]
fn each_launcher_gives_a_position() {
    for (words, expected) in [
        (String::new(), "0 of 1 at "),
        ("--rank=1 --ranks=2 --rendezvous=192.0.2.1:10792".into(), "1 of 2 at 192.0.2.1"),
        (SRUN.into(), "3 of 5 at n1"),
        (format!("{SRUN} SLURM_PROCID=0"), "3 of 5 at n1"),
        (format!("{SRUN} SLURM_PROCID=4 SLURM_DISTRIBUTION=cyclic"), "4 of 5 at n1"),
        (format!("{SRUN} SLURM_STEP_NODELIST=alias1,n[2-3]"), "3 of 5 at 192.0.2.1,real1,alias1"),
        (format!("{SRUN} --rendezvous=n1-eth"), "3 of 5 at n1-eth"),
        // A batch script, salloc's shell and `srun --pty bash` each run as a single rank.
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=5".into(), "0 of 1 at "),
        (format!("{SRUN} SLURM_STEP_ID=4294967290"), "0 of 1 at "),
        (format!("{SRUN} SLURM_PTY_PORT=9 SLURM_TASK_PID=49"), "0 of 1 at "),
        (format!("{MPIRUN} {VERSION_4} OMPI_MCA_orte_num_nodes=3"), "1 of 2 at head,192.0.2.9"),
        (format!("{MPIRUN} {VERSION_4} OMPI_MCA_orte_num_nodes=2"), "1 of 2 at n01,head,192.0.2.9"),
        (format!("{SRUN} {MPIRUN} PMIX_NAMESPACE=prterun-head-5@1"), "1 of 2 at p0"),
        (format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2"), "1 of 2 at 127.0.0.1"),
        (format!("{SRUN} PMI_RANK=3 PMI_SIZE=5 PMI_JOBID=7.0"), "3 of 5 at n1"),
        ("PMI_RANK=1 PMI_SIZE=4 --rendezvous=n1".into(), "1 of 4 at n1"),
        (TORCH.into(), "9 of 16 at gpu1"),
        (format!("{SRUN} {TORCH} TORCHELASTIC_RUN_ID=a"), "9 of 16 at gpu1"),
        (format!("{SRUN} {TORCH}"), "3 of 5 at n1"),
        (INTEL.into(), "1 of 4 at 192.0.2.7"),
        (format!("{SRUN} {INTEL} SLURM_JOB_NODELIST=n[1-3]"), "1 of 4 at 192.0.2.7,n1"),
        (format!("{INTEL} PMI_RANK=0 SLURM_JOB_NODELIST=n[2-3]"), "0 of 4 at n2"),
        // A PyTorchJob, a TrainJob, and the workers of a launcher inside either.
        (format!("{POD} {TORCH} RANK=1"), "1 of 2 at job-master-0"),
        (format!("{POD} JOB_COMPLETION_INDEX=1"), "1 of 2 at job-master-0"),
        (format!("{POD} PET_NNODES=2:2"), "1 of 2 at job-master-0"),
        (format!("{POD} {TORCH} LOCAL_RANK=1"), "9 of 16 at gpu1"),
        // An elastic job's pod and an indexed Job's init container each run as a single rank.
        (format!("{POD} {TORCH} PET_NNODES=1:4"), "0 of 1 at "),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=job-worker-0:23456".into(), "0 of 1 at "),
        ("JOB_COMPLETION_INDEX=2".into(), "0 of 1 at "),
        ("JOB_COMPLETION_INDEX=2 --ranks=1".into(), "0 of 1 at "),
    ] {
        assert_eq!(position(meet(&words)), expected, "{words}");
    }
}

#[test]
fn launchers_that_tell_by_a_file_give_a_position() {
    let hosts = b"10.1.0.7\ttrain-2.ranks.lab.svc.cluster.local\ttrain-2\n".into();
    let pod = Fake { name: "train-2", files: vec![("/etc/hosts", hosts)], uid: 0 };
    let rendezvous = meet_on(&pod, "JOB_COMPLETION_INDEX=2 --ranks=4");
    assert_eq!(position(rendezvous), "2 of 4 at train-0.ranks.lab.svc.cluster.local");

    let proxy = b"/usr/bin/hydra_pmi_proxy\0--control-port\0n1:40111\0".into();
    let files = vec![("/proc/50/status", b"PPid:\t49\n".into()), ("/proc/49/cmdline", proxy)];
    assert_eq!(position(meet_on(&Fake { files, ..pod }, "PMI_RANK=1 PMI_SIZE=4")), "1 of 4 at n1");
}

#[test]
fn pals_gives_a_position_unless_its_file_is_cut_short() {
    let mut file = vec![0; 112];
    file[..4].copy_from_slice(&1i32.to_ne_bytes());
    for (at, number) in [(64, 12u64), (72, 112), (80, 2), (88, 68), (96, 136), (104, 1)] {
        file[at..at + 8].copy_from_slice(&number.to_le_bytes());
    }
    file.resize(136 + 68, 0);
    file[140..144].copy_from_slice(b"nid7");
    for length in 0..=file.len() {
        let host = Fake { files: vec![("/apinfo", file[..length].into())], ..Fake::default() };
        let position = position(meet_on(&host, "PALS_RANKID=1 PALS_APINFO=/apinfo"));
        assert_eq!(position == "1 of 2 at nid7", length == file.len(), "{position}");
    }
}

#[test]
fn what_cannot_be_told_names_its_cause_and_the_flag() {
    for (words, cause, flag) in [
        ("--rank=1".into(), "no launcher", "--ranks"),
        ("--rank=1 --ranks=2".into(), "no launcher", "--rendezvous"),
        ("--rank=2 --ranks=2 --rendezvous=n1".into(), "not below", "--rank"),
        ("JOB_COMPLETION_INDEX=2 --rendezvous=n1".into(), "completions", "--ranks"),
        (format!("{POD} PET_NNODES=two"), "PET_NNODES is \"two\"", "--ranks"),
        (format!("{INTEL} HYDRA_BSTRAP_UPSTREAM_FD=8"), "an open connection", "--rendezvous"),
        (format!("{INTEL} PMI_RANK=0"), "put rank 0 on n2", "--rendezvous"),
        ("PMI_RANK=1 PMI_SIZE=4".into(), "PMI does not tell", "--rendezvous"),
        (format!("{TORCH} WORLD_SIZE=many"), "WORLD_SIZE is \"many\"", "--ranks"),
        (format!("{TORCH} --rendezvous=gpu1:29500"), "MASTER_PORT", "--rendezvous"),
        (format!("{SRUN} SLURM_STEP_TASKS_PER_NODE=9(x999999)"), "TASKS_PER_NODE", "--rank"),
    ] {
        let words: String = words;
        let message = position(meet(&words));
        assert!(message.contains(cause) && message.contains(flag), "{words}: {message}");
    }
}

#[test]
fn ranks_of_one_run_share_a_key_that_no_other_run_has() {
    let key = |words: &str| meet(words).unwrap().key;
    let first = format!("{SRUN} SLURMD_NODENAME=n1 SLURM_PROCID=0 SLURM_LOCALID=0");
    assert_eq!(key(SRUN), key(&first));
    assert_eq!(meet(&first).unwrap().expected_hosts, ["n1", "n1", "n2", "n2", "n3"]);
    for other in ["SLURM_JOB_ID=8", "SLURM_STEP_ID=1", "--run-id=b", "RDMA_HEALTH_RUN_KEY=x"] {
        assert_ne!(key(SRUN), key(&format!("{SRUN} {other}")), "{other}");
    }
    assert_ne!(key(INTEL), key(&format!("{INTEL} I_MPI_HYDRA_UUID=453c")));
    assert_ne!(key(TORCH), key(&format!("{TORCH} MASTER_PORT=29501")));
    assert_ne!(key(TORCH), meet_on(&Fake { uid: 9, ..Fake::default() }, TORCH).unwrap().key);
}

#[test]
fn munge_is_used_only_where_all_ranks_can_be_expected_to_have_it() {
    let step = format!("{SRUN} SLURM_JOB_UID=1000");
    let torchrun = format!("{step} {TORCH} TORCHELASTIC_RUN_ID=a");
    for (words, expected) in [
        (step.clone(), true),
        (torchrun.clone(), true),
        (format!("{torchrun} SLURM_STEP_NODELIST=n2"), false),
        (format!("{step} RDMA_HEALTH_RUN_KEY=x"), false),
        (format!("{step} SLURM_HET_SIZE=2"), false),
        (format!("{step} {MPIRUN} PMIX_NAMESPACE=a"), false),
        (format!("{step} --rank=1 --ranks=2 --rendezvous=n1"), false),
    ] {
        assert_eq!(meet(&words).unwrap().has_munge, expected, "{words}");
    }
    let auth_slurm = Fake { files: vec![("/run/slurm/sack.socket", vec![])], ..Fake::default() };
    assert!(!meet_on(&auth_slurm, &step).unwrap().has_munge);
}

#[test]
fn no_rank_looks_for_rank_0_where_it_listens_itself() {
    for job in 0..100 {
        let rendezvous = meet(&format!("{SRUN} SLURM_JOB_ID={job}")).unwrap();
        assert!(!rendezvous.ports.contains(&rendezvous.callback_port.unwrap()));
    }
    assert_eq!(meet(&format!("{SRUN} --rendezvous=n1:7")).unwrap().callback_port, None);
}

#[test]
fn a_rank_with_another_run_key_looks_at_the_same_ports() {
    let plain = meet(SRUN).unwrap();
    for key in 0..10 {
        let keyed = meet(&format!("{SRUN} RDMA_HEALTH_RUN_KEY={key}")).unwrap();
        assert!(keyed.ports == plain.ports && keyed.key != plain.key);
    }
}
