//! What the runner stores. Each thing goes on record before it is made, and stays until it is seen to be gone.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use pillion_schemas::kinds::node::{NodeResult, NodeState};
use pillion_schemas::kinds::workload::{Driver, Mapping, WorkloadSpec};
use pillion_schemas::{Fault, Stamp};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A time is in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    pub(crate) fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
    }

    /// Returns what is left of `span`, counted from `self`. A clock that was set back makes nothing wait.
    pub(crate) fn left_of(self, span: Duration, now: Self) -> Option<Duration> {
        span.checked_sub(Duration::from_millis(now.0.checked_sub(self.0)?)).filter(|left| !left.is_zero())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GroupRecord {
    /// An admitted group was started while the node was eligible, so it is not new work.
    pub(crate) is_admitted: bool,
    /// The group last ran with this spec, which stays in force while a newer one is blocked.
    pub(crate) spec: Option<WorkloadSpec>,
    pub(crate) ports: BTreeMap<String, Mapping>,
    pub(crate) network: Option<NetworkRecord>,
    #[serde(rename = "parts")]
    pub(crate) children: BTreeMap<String, ChildRecord>,
    pub(crate) tasks: BTreeMap<String, TaskRecord>,
    /// Each of these proxies has been stopped for a restart, and goes on with this count of them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) restarting: BTreeMap<String, u32>,
    pub(crate) stopping_since: Option<Time>,
    pub(crate) deregistered_at: Option<Time>,
}

/// This record covers a network namespace, and what CNI has been asked to put into it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NetworkRecord {
    pub(crate) signature: String,
    #[serde(rename = "has_holder")]
    pub(crate) has_pause_container: bool,
    /// The configuration is copied, since its file may be gone when it has to be undone.
    pub(crate) configuration: Value,
    pub(crate) ports: Vec<Mapping>,
    /// This many plugins have answered, and `result` is from the last of them.
    pub(crate) added: usize,
    pub(crate) result: Option<Value>,
    /// The address is set once all plugins have answered.
    pub(crate) address: Option<IpAddr>,
}

/// A child is an `image`, `proxy` or `claim` that the group publishes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ChildRecord {
    /// A child with no spec is being deleted.
    pub(crate) spec: Option<Value>,
    /// The generation and the time are set once the spec, or the tombstone, is published.
    pub(crate) sent: Option<(u64, Time)>,
    /// The last result for this spec is kept, so that tasks can be restarted while NATS is away.
    pub(crate) result: Option<Map<String, Value>>,
    /// The result is from the status with this revision, so a lower one shows a rewind. Publishing resets it to 0.
    pub(crate) revision: u64,
    /// An earlier spec had a result, so there is something to undo even if NATS has lost every trace of that.
    pub(crate) was_served: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TaskRecord {
    pub(crate) driver: Driver,
    pub(crate) signature: String,
    pub(crate) is_proxy: bool,
    /// A proxy that 0.1.0 has started is not, and reaches Consul through the group's socket until it is restarted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_relayed: bool,
    pub(crate) kill_timeout: Duration,
    /// This maps each claim's key to the path that the task has mounted.
    pub(crate) volumes: BTreeMap<String, PathBuf>,
    pub(crate) started_at: Time,
    pub(crate) restarts: u32,
    /// Only failures in a row count.
    pub(crate) failures: u32,
    pub(crate) last_failure: Option<Fault>,
    /// This is set from a failure until the next start.
    pub(crate) failed_at: Option<Time>,
}

impl TaskRecord {
    pub(crate) fn start(&mut self, outcome: Result<(), Fault>, now: Time) {
        if self.failed_at.take().is_some() {
            self.restarts += 1;
        }
        self.started_at = now;
        if let Err(fault) = outcome {
            self.fail(fault, now);
        }
    }

    /// Once a task has run for a minute, its earlier failures no longer count.
    pub(crate) fn fail(&mut self, fault: Fault, now: Time) {
        let was_steady = self.started_at != Time(0) && self.started_at.left_of(Duration::from_secs(60), now).is_none();
        self.failures = if was_steady { 1 } else { self.failures.saturating_add(1) };
        (self.last_failure, self.failed_at) = (Some(fault), Some(now));
    }
}

/// The runner stores what it needs of the node's facts, for a start without NATS.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeFacts {
    pub(crate) networks: BTreeMap<String, Vec<IpAddr>>,
    pub(crate) is_eligible: bool,
    pub(crate) is_draining: bool,
    /// Only the node's `connect.*` meta is kept.
    pub(crate) meta: BTreeMap<String, String>,
    /// The facts are from the status with this revision and time.
    pub(crate) source: Stamp,
}

impl NodeFacts {
    pub(crate) fn new(facts: &NodeResult, source: Stamp) -> Self {
        let mut meta = facts.meta.clone();
        meta.retain(|key, _| key.starts_with("connect."));
        let is_draining = facts.status == NodeState::Draining;
        Self { networks: facts.networks.clone(), is_eligible: facts.eligible, is_draining, meta, source }
    }
}

impl GroupRecord {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns a text field of a child's result.
    pub(crate) fn result(&self, child: &str, field: &str) -> Option<&str> {
        self.children.get(child)?.result.as_ref()?.get(field)?.as_str()
    }
}
