//! Jobs in containers, devices that containers have taken, and the advice inside one.

use rdma_health_probes::FaultKind;
use rdma_health_probes::containers::{Container, Privileges, Runtime};

use super::measured_job::unlimited_process;
use super::*;
use crate::node::facts::container::Contained;
use crate::node::facts::process_env::{ProcessEnv, Wrapper};
use crate::node::facts::seen::SeenDevice;
use crate::node::view;
use crate::server::page;

const UID: &str = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
pub const THIRD_DEVICE: (&str, &str) = ("/sys/class/infiniband_verbs/uverbs2/ibdev", "mlx5_2\n");

/// A job that can pin 8 MiB, in a container that was given IPC_LOCK.
pub fn run_container<'a>(rig: &'a mut Rig, pod: Option<&str>, user_namespace: bool) -> &'a mut Job {
    let (mut container, mut privileges) = (Container::default(), Privileges::default());
    (container.runtime, container.id) = (Some(Runtime::Podman), Some("ab".repeat(32)));
    container.pod_uid = pod.map(|_| UID.into());
    (privileges.granted_ipc_lock, privileges.user_namespace) = (true, user_namespace);
    let (pod_name, privileges) = (pod.map(Into::into), Reading::Value(privileges));
    let job = rig.run_job(Limit::Finite(8 << 20));
    (job.scheduled, job.container) = (None, Some(Contained { container, pod_name, privileges }));
    job
}

#[test]
fn a_starved_container_is_warned_of_unless_ipc_lock_really_frees_it() {
    let with = |user_namespace, is_freed| {
        let mut rig = Rig::healthy();
        run_container(&mut rig, None, user_namespace).process.ipc_lock = is_freed;
        rig
    };
    assert_eq!(with(false, true).verdict(), "ok");
    let summaries = [false, true].map(|user_namespace| {
        let rig = with(user_namespace, false);
        assert_eq!(rig.verdict(), "ok, container_memlock_low job");
        rig.ask(None, None).report.findings[0].summary.clone()
    });
    assert!(summaries.iter().all(|it| it.contains("podman abababababab")), "{summaries:?}");
    assert_ne!(summaries[0], summaries[1], "each says why IPC_LOCK does not help");
}

#[test]
fn a_pods_name_is_text_and_is_withheld_with_other_names() {
    let mut rig = Rig::healthy();
    run_container(&mut rig, Some("ml/<b>\u{1b}train"), false);
    let shown = |hide_names| {
        let question = Question { hide_names, ..Question::default() };
        let Judgement { report, verdict } = evaluate(&rig.observation, &rig.config, &question);
        let json = serde_json::to_string(&report).unwrap();
        let page = page::render(&report, &verdict, Duration::from_secs(30));
        [view::text(&report, None), page, json]
    };
    let [text, page, json] = shown(false);
    assert!(text.contains("RUNNING IN") && text.contains("pod ml/<b>"), "{text}");
    assert!(page.contains("<th>pod ml/&lt;b&gt;") && !page.contains("<b>"), "{page}");
    assert!(json.contains(r#""pod":"ml/<b>"#) && !(text + &page).contains('\u{1b}'));
    for output in shown(true) {
        assert!(output.contains(UID) && !output.contains("train"), "{output}");
    }
}

#[test]
fn a_device_is_gone_unless_something_shows_it_elsewhere() {
    const CLASS: &str = "[[class]]\nname = 'a'\nhosts = 'n004'\nactive_ports = 3";
    let had_three = |rig: &mut Rig| {
        let hardware = &mut rig.observation.facts.hardware;
        hardware.namespaces_exclusive = true;
        let device = SeenDevice { ports: [(1, true)].into(), ..Default::default() };
        hardware.seen.insert("mlx5_2".into(), device);
    };
    assert_eq!(Rig::new(&[THIRD_DEVICE], CLASS).with(had_three).verdict(), "ok");
    assert_eq!(
        Rig::new(&[], CLASS).with(had_three).verdict(),
        "drain, device_gone node, too_few_active_ports node"
    );
    let never_seen = Rig::new(&[THIRD_DEVICE], CLASS);
    assert_eq!(never_seen.verdict(), "unknown, too_few_active_ports node");
    let unread = Rig::new(&[(THIRD_DEVICE.0, "mlx5")], "").with(had_three);
    assert_eq!(unread.verdict(), "unknown, device_gone node");
}

#[test]
fn a_wrapper_is_blamed_for_missing_devices_only_if_it_made_its_own_dev() {
    let advice = |is_enroot, has_own_dev| {
        let rig = Rig::healthy();
        let own =
            ProcessEnv { wrapper: Some(Wrapper { is_enroot, has_own_dev }), ..unlimited_process() };
        let closed = ["mlx5_0", "mlx5_1"].map(|it| (it.into(), FaultKind::Absent.because("")));
        let findings = crate::node::rules::of_caller(&rig.observation, &rig.config, &own, &closed);
        findings[0].fix.summary.clone()
    };
    let (apptainer, enroot) = (advice(false, true), advice(true, true));
    assert!(apptainer.contains("`--contain`") && apptainer.contains("--bind /dev/infiniband"));
    assert!(enroot.contains("ENROOT_RESTRICT_DEV") && enroot.contains("VISIBLE_DEVICES=all"));
    for advice in [advice(false, false), advice(true, false)] {
        assert!(advice.contains("`rdma-health check`") && !advice.contains("/dev"), "{advice}");
    }
}
