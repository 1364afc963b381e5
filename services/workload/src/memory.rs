//! What is stored for a group. Each thing goes on record before it is made, and stays until it is seen to be gone.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use pillion_schemas::kinds::node::{NodeResult, NodeState};
use pillion_schemas::kinds::workload::{Dns, Driver, Mapping, WorkloadSpec};
use pillion_schemas::{Fault, Stamp};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    pub(crate) fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
    }

    /// What is left of `span` from `self`. A clock that was set back makes nothing wait.
    pub(crate) fn left_of(self, span: Duration, now: Self) -> Option<Duration> {
        span.checked_sub(Duration::from_millis(now.0.checked_sub(self.0)?)).filter(|left| !left.is_zero())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    /// It was started while the node was eligible, so it is not new work.
    pub(crate) is_admitted: bool,
    /// What it last ran as. That stays in force while a newer spec cannot be had.
    pub(crate) spec: Option<WorkloadSpec>,
    pub(crate) ports: BTreeMap<String, Mapping>,
    pub(crate) network: Option<Attachment>,
    /// By key.
    pub(crate) parts: BTreeMap<String, Part>,
    pub(crate) tasks: BTreeMap<String, Attempt>,
    pub(crate) stopping_since: Option<Time>,
    pub(crate) deregistered_at: Option<Time>,
}

/// A network namespace, and what CNI has been asked to put into it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Attachment {
    pub(crate) signature: String,
    /// Whether a Docker container holds it.
    pub(crate) has_holder: bool,
    /// As it was, since the file may be gone when it has to be undone.
    pub(crate) configuration: Value,
    pub(crate) ports: Vec<Mapping>,
    /// How many plugins have answered, and the last one's result.
    pub(crate) added: usize,
    pub(crate) result: Option<Value>,
    /// Set once all have.
    pub(crate) address: Option<IpAddr>,
    pub(crate) dns: Dns,
}

/// An `image`, `proxy` or `claim` that the group publishes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Part {
    /// With none, it is being deleted.
    pub(crate) spec: Option<Value>,
    /// With none, that has yet to be sent.
    pub(crate) sent: Option<(u64, Time)>,
    /// The last one for this spec, so that tasks can be restarted while NATS is away.
    pub(crate) result: Option<Map<String, Value>>,
    /// Of the status that the result is from, until the part is sent again. A lower one has come back with NATS.
    pub(crate) revision: u64,
    /// An earlier spec had a result, so there is something to undo even if NATS has lost every trace of that.
    pub(crate) was_served: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Attempt {
    pub(crate) driver: Driver,
    pub(crate) signature: String,
    pub(crate) is_proxy: bool,
    pub(crate) kill_timeout: Duration,
    /// By claim, the paths that it has mounted.
    pub(crate) volumes: BTreeMap<String, PathBuf>,
    pub(crate) started_at: Time,
    pub(crate) restarts: u32,
    /// In a row.
    pub(crate) failures: u32,
    pub(crate) last_failure: Option<Fault>,
    /// Set from a failure until the next start.
    pub(crate) failed_at: Option<Time>,
}

/// What the runner needs of the node's facts. It is stored, for a start without NATS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Standing {
    pub(crate) networks: BTreeMap<String, Vec<IpAddr>>,
    pub(crate) is_eligible: bool,
    pub(crate) is_draining: bool,
    /// The node's `connect.*` meta.
    pub(crate) meta: BTreeMap<String, String>,
    /// The revision and the time of the status that this is from.
    pub(crate) source: Stamp,
}

impl From<&NodeResult> for Standing {
    fn from(facts: &NodeResult) -> Self {
        let mut meta = facts.meta.clone();
        meta.retain(|key, _| key.starts_with("connect."));
        Self {
            networks: facts.networks.clone(),
            is_eligible: facts.eligible,
            is_draining: facts.status == NodeState::Draining,
            meta,
            source: Stamp::default(),
        }
    }
}

impl Memory {
    /// A text field in a part's result.
    pub(crate) fn result(&self, part: &str, field: &str) -> Option<&str> {
        self.parts.get(part)?.result.as_ref()?.get(field)?.as_str()
    }
}
