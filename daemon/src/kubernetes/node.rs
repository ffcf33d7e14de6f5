//! A Node object, and the condition, the taint and the label that this program sets on it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::Api;

/// The condition is true when the node is broken, as with node-problem-detector's conditions.
const CONDITION: &str = "RDMAUnhealthy";
const TAINT: &str = "rdma-health/unhealthy";
/// The label that is set and removed together with our taint. A selector can match a label but not
/// a taint, so the label lets us count the tainted nodes without listing the whole cluster.
pub const MARK: &str = "rdma-health/tainted";
/// The prefix of the label's value while a node competes for a taint (see `cap.rs`). The Unix time
/// of the claim follows it.
const CLAIM: &str = "claimed-";
/// A claim normally lasts for seconds. An older claim than this was left by a process that died.
const CLAIM_LIFETIME: Duration = Duration::from_secs(600);
const PATH: &str = "/api/v1/nodes";
const MAX_CONFLICTS: usize = 5;

/// Whether a node has our label and our taint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark<'a> {
    None,
    /// The node has only the label, while it competes for a taint.
    Claim,
    /// The label, and the taint with this finding's code.
    Taint(&'a str),
}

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
    /// In the metadata of a list: the token for the next page, or empty on the last page.
    r#continue: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    /// Kept as raw JSON, because a patch must write other programs' taints back unchanged.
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

    fn claimed_at(&self) -> Option<u64> {
        self.metadata.labels.get(MARK)?.strip_prefix(CLAIM)?.parse().ok()
    }

    pub fn is_claiming(&self) -> bool {
        self.claimed_at().is_some()
    }

    pub fn has_abandoned_claim(&self) -> bool {
        self.claimed_at().is_some_and(|time| time.abs_diff(now()) > CLAIM_LIFETIME.as_secs())
    }

    /// The value of the taint, if the label shows that we set it.
    pub fn our_taint(&self) -> Option<&str> {
        self.taint().filter(|_| self.is_marked() && !self.is_claiming())
    }

    /// The value of the taint with our key, whoever has set it.
    pub fn taint(&self) -> Option<&str> {
        let taint = self.spec.taints.iter().find(|taint| has_our_key(taint))?;
        Some(taint["value"].as_str().unwrap_or_default())
    }

    /// The address at which a pod on the host's network is reached, or else the node's name.
    pub fn address(&self) -> &str {
        let mut addresses = self.status.addresses.iter();
        let internal = addresses.find(|it| it.get("type").is_some_and(|it| it == "InternalIP"));
        internal.and_then(|it| it.get("address")).unwrap_or(&self.metadata.name)
    }

    /// A patch replaces the whole list of taints, so it names the `resourceVersion` that it is
    /// based on. If somebody else set a taint with our key, that taint stays and the node gets no
    /// label.
    pub(super) fn mark_patch(&self, mark: Mark) -> Value {
        let is_anothers = self.taint().is_some() && self.our_taint().is_none();
        let mut taints = self.spec.taints.clone();
        taints.retain(|taint| is_anothers || !has_our_key(taint));
        let label = match if is_anothers { Mark::None } else { mark } {
            Mark::None => None,
            Mark::Claim => Some(format!("{CLAIM}{}", now())),
            Mark::Taint(code) => {
                taints.push(json!({"key": TAINT, "value": code, "effect": "NoSchedule"}));
                Some("true".into())
            }
        };
        json!({
            "metadata": {"resourceVersion": self.metadata.resource_version, "labels": {MARK: label}},
            "spec": {"taints": taints},
        })
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn has_our_key(taint: &Value) -> bool {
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
        let query = crate::http::query(&[
            ("labelSelector", selector),
            ("limit", "250"),
            ("continue", &from),
        ]);
        let page: Page = api.get(&format!("{PATH}?{query}"))?;
        nodes.extend(page.items);
        from = page.metadata.r#continue;
        if from.is_empty() {
            return Ok(nodes);
        }
    }
}

/// The API server merges conditions by their type, so the node's other conditions stay as they are.
pub fn set_condition(api: &Api, name: &str, condition: Option<Condition>) -> Result<(), String> {
    let entry = condition.map_or(json!({"type": CONDITION, "$patch": "delete"}), |it| json!(it));
    let patch = json!({"status": {"conditions": [entry]}});
    let is_done = api.patch(&format!("{PATH}/{name}/status"), &patch)?;
    is_done.then_some(()).ok_or_else(|| format!("{name} changed as its condition was set"))
}

pub fn set_mark(api: &Api, name: &str, mark: Mark) -> Result<(), String> {
    for _ in 0..MAX_CONFLICTS {
        let patch = get(api, name)?.mark_patch(mark);
        if api.patch(&format!("{PATH}/{name}"), &patch)? {
            return Ok(());
        }
    }
    Err(format!("{name} kept changing as its taints were set"))
}
