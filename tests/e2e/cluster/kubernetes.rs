//! `--kubernetes-nodes` outside a pod, with a stand-in for kubectl.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};

use serde_json::{Value, json};

use super::{answering, report, response};

fn with_kubectl(script: &str, args: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let kubectl = folder.path().join("kubectl");
    std::fs::write(&kubectl, format!("#!/bin/sh\n{script}")).unwrap();
    std::fs::set_permissions(&kubectl, std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
    command.env_clear().env("PATH", folder.path());
    command.args(["cluster", "--json"]).args(args).output().unwrap()
}

fn page(name: &str, address: &str, next: &str) -> Value {
    let addresses =
        json!([{"type": "Hostname", "address": ""}, {"type": "InternalIP", "address": address}]);
    let node = json!({"metadata": {"name": name}, "status": {"addresses": addresses}});
    json!({"metadata": {"continue": next}, "items": [node]})
}

#[test]
fn every_page_of_nodes_is_asked_and_a_silent_one_goes_by_its_name() {
    let address = answering(response("200 OK", &report("n1")));
    let port = address.rsplit(':').next().unwrap();
    let (first, second) = (page("n1", "127.0.0.1", "a/b"), page("n2", "127.0.0.2", ""));
    let script = format!(
        "case $4 in *labelSelector=pool%3Dgpu*continue=a%2Fb) echo '{second}' ;;
         *labelSelector=pool%3Dgpu*) echo '{first}' ;; esac"
    );
    let output = with_kubectl(&script, &["--kubernetes-nodes=pool=gpu", "--kubernetes-port", port]);
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(summary["groups"][0]["hosts"]["list"], "n1");
    assert_eq!(summary["unread"][0]["hosts"]["list"], "n2");
}

#[test]
fn a_cluster_that_gives_no_node_is_unknown() {
    for (script, cause) in [
        ("echo 'nodes is forbidden' >&2; exit 1", "kubectl: nodes is forbidden"),
        (r#"echo '{"metadata": {}, "items": []}'"#, "no node of the cluster"),
        ("echo '<html>'", "cannot get /api/v1/nodes"),
    ] {
        let output = with_kubectl(script, &["--kubernetes-nodes"]);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(3) && complaint.contains(cause), "{complaint}");
    }
}
