//! A Node object, and the three things that are ours on it: a condition, a taint and a label.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{self, Api};

/// True is the bad state, as in node-problem-detector's conditions.
const CONDITION: &str = "RDMAUnhealthy";
const TAINT: &str = "rdma-health/unhealthy";
/// The label that comes and goes with our taint. Unlike a taint it can be selected, so counting
/// the tainted nodes does not list a whole cluster.
pub const MARK: &str = "rdma-health/tainted";
const PATH: &str = "/api/v1/nodes";
const MAX_CONFLICTS: usize = 5;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
    /// Of a list that has further pages.
    r#continue: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    /// Whole, since others' taints are written back.
    taints: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    addresses: Vec<BTreeMap<String, String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    pub status: State,
    reason: String,
    pub message: String,
    last_heartbeat_time: Option<String>,
    last_transition_time: Option<String>,
}

impl Condition {
    pub fn new(status: State, message: &str, before: Option<&Self>) -> Self {
        let now = Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
        let unchanged = before.filter(|before| before.status == status);
        let reason = match status {
            State::True => "NodeFails",
            State::False => "NoNodeFailure",
            State::Unknown => "NoVerdict",
        };
        Self {
            r#type: CONDITION.into(),
            status,
            reason: reason.into(),
            message: message.into(),
            last_transition_time: unchanged
                .map_or(now.clone(), |it| it.last_transition_time.clone()),
            last_heartbeat_time: now,
        }
    }
}

impl Node {
    pub fn condition(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == CONDITION)
    }

    pub fn is_marked(&self) -> bool {
        self.metadata.labels.contains_key(MARK)
    }

    /// The value of the taint with our key. Without the mark, somebody else has set it.
    pub fn taint(&self) -> Option<&str> {
        let taint = self.spec.taints.iter().find(|taint| is_our_kind(taint))?;
        Some(taint["value"].as_str().unwrap_or_default())
    }

    /// Where a pod on the host's network listens.
    pub fn address(&self) -> &str {
        let mut addresses = self.status.addresses.iter();
        let internal = addresses.find(|it| it.get("type").is_some_and(|it| it == "InternalIP"));
        internal.and_then(|it| it.get("address")).unwrap_or(&self.metadata.name)
    }

    /// Taints can only be replaced as a whole, so the patch holds for this version alone.
    /// `None` if the node has a taint with our key that we did not set.
    pub(super) fn taint_patch(&self, code: Option<&str>) -> Option<Value> {
        if self.taint().is_some() && !self.is_marked() {
            return None;
        }
        let others = self.spec.taints.iter().filter(|taint| !is_our_kind(taint)).cloned();
        let ours = code.map(|code| json!({"key": TAINT, "value": code, "effect": "NoSchedule"}));
        Some(json!({
            "metadata": {
                "resourceVersion": self.metadata.resource_version,
                "labels": {MARK: code.map(|_| "true")},
            },
            "spec": {"taints": others.chain(ours).collect::<Vec<_>>()},
        }))
    }
}

fn is_our_kind(taint: &Value) -> bool {
    taint["key"] == TAINT && taint["effect"] == "NoSchedule"
}

pub fn get(api: &Api, name: &str) -> Result<Node, String> {
    api.get(&format!("{PATH}/{name}"))
}

pub fn list(api: &Api, selector: &str) -> Result<Vec<Node>, String> {
    #[derive(Deserialize)]
    struct Page {
        metadata: Metadata,
        items: Vec<Node>,
    }
    let (mut nodes, mut from) = (Vec::new(), String::new());
    loop {
        let query =
            api::query(&[("labelSelector", selector), ("limit", "250"), ("continue", &from)]);
        let page: Page = api.get(&format!("{PATH}?{query}"))?;
        nodes.extend(page.items);
        from = page.metadata.r#continue;
        if from.is_empty() {
            return Ok(nodes);
        }
    }
}

/// Conditions are merged by their type, so no other is touched.
pub fn set_condition(api: &Api, name: &str, condition: Option<Condition>) -> Result<(), String> {
    let entry = condition.map_or(json!({"type": CONDITION, "$patch": "delete"}), |it| json!(it));
    let patch = json!({"status": {"conditions": [entry]}});
    let is_done = api.patch(&format!("{PATH}/{name}/status"), &patch)?;
    is_done.then_some(()).ok_or_else(|| format!("{name} changed as its condition was set"))
}

pub fn set_taint(api: &Api, name: &str, code: Option<&str>) -> Result<(), String> {
    for _ in 0..MAX_CONFLICTS {
        let Some(patch) = get(api, name)?.taint_patch(code) else { return Ok(()) };
        if api.patch(&format!("{PATH}/{name}"), &patch)? {
            return Ok(());
        }
    }
    Err(format!("{name} kept changing as its taints were set"))
}
