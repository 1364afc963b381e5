//! A node's resource, which a rollout has made or wants to make. No I/O.

use std::time::Duration;

use pillion_client::{Outcome, StoredResource, WITHDRAWN};
use pillion_schemas::kinds::rollout::{MADE_BY, owner_in};
use pillion_schemas::{Fault, Key, Labels, Reason, Severity, Stamp, State};
use serde_json::json;
use tokio::time::Instant;

/// This label names the rollout's message for which a child was sent. The child's service remembers it through a rewind
/// of NATS, and so shows when the rollout's own message is outdated.
const STAMP: &str = "pillion-rollout-stamp";

/// What a child's message says.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Content {
    /// The spec is JSON.
    Spec(String),
    Tombstone,
    /// Nobody waits for this tombstone, since no service has ever answered for the child.
    Withdrawal,
}

impl Content {
    pub(crate) fn body(&self, rollout: &Key, stamp: Stamp) -> String {
        let owner = format!("{}.{}", rollout.scope, rollout.name);
        let mut labels = json!({MADE_BY: owner, STAMP: format!("{}@{}", stamp.generation, stamp.stored_at)});
        if *self == Self::Withdrawal {
            labels[WITHDRAWN] = "true".into();
        }
        match self {
            Self::Spec(spec) => format!(r#"{{"labels":{labels},"spec":{spec}}}"#),
            Self::Tombstone | Self::Withdrawal => format!(r#"{{"labels":{labels},"deleted":true}}"#),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Health {
    Absent,
    /// The name belongs to a resource that this rollout has not made.
    Taken,
    Pending,
    Ready,
    Failed(Fault),
    /// The deadline has passed with no answer at all.
    Unanswered,
    /// NATS has lost the child's newest message, so it has to be sent again.
    Lost,
}

pub(crate) struct Child {
    pub(crate) stored: StoredResource,
    pub(crate) owner: Option<Key>,
    pub(crate) stamp: Option<Stamp>,
    pub(crate) is_leaving: bool,
    /// The deadline runs from the message, or from when the child was last ready.
    waiting_since: Instant,
}

impl Child {
    pub(crate) fn new(key: String) -> Self {
        let stored = StoredResource::new(key);
        Self { stored, owner: None, stamp: None, is_leaving: false, waiting_since: Instant::now() }
    }

    pub(crate) fn update(&mut self, change: impl FnOnce(&mut StoredResource)) {
        let (generation, was_ready) = (self.stored.generation(), self.stored.is_in(State::Ready));
        change(&mut self.stored);
        if was_ready || self.stored.generation() != generation {
            self.waiting_since = Instant::now();
        }
        let labels = self.stored.labels();
        (self.owner, self.stamp) = (owner_in(&labels), stamp_in(&labels));
        self.is_leaving = self.stored.is_tombstone();
    }

    /// Says whether the last message is what [`Content::body`] makes of `spec`.
    pub(crate) fn holds(&self, spec: &str) -> bool {
        let before_spec = || self.stored.message.as_ref()?.body.strip_suffix(b"}")?.strip_suffix(spec.as_bytes());
        before_spec().is_some_and(|start| start.ends_with(br#"},"spec":"#))
    }

    pub(crate) fn health(&self, rollout: &Key, deadline: Duration) -> Health {
        if self.owner.as_ref() != Some(rollout) {
            return Health::Taken;
        }
        if self.stored.message.is_none() || self.stored.is_rewound() {
            return Health::Lost;
        }
        let is_overdue = self.waiting_since.elapsed() >= deadline;
        let Some(status) = self.stored.current_status() else {
            return if is_overdue { Health::Unanswered } else { Health::Pending };
        };
        let late = || format!("not ready within {}", humantime::format_duration(deadline));
        match Outcome::of(status, Reason::NodeFailed) {
            Outcome::Ready => Health::Ready,
            Outcome::Deleted => Health::Absent,
            Outcome::Failed(fault) if fault.severity == Severity::Stalled => Health::Failed(fault),
            Outcome::Failed(fault) if is_overdue => Health::Failed(fault.with_prefix(&late())),
            Outcome::Pending if is_overdue => Health::Failed(Fault::stalled(Reason::NodeFailed, late())),
            Outcome::Failed(_) | Outcome::Pending => Health::Pending,
        }
    }

    /// Gives the message without the rollout's marks, unless it has no spec that is known to be in force.
    pub(crate) fn orphaned(&self) -> Option<String> {
        let message = self.stored.message.as_ref().filter(|_| !self.stored.is_rewound())?;
        let spec = pillion_schemas::decode::tree(&message.body).ok()?.get_mut("spec")?.take();
        Some(json!({"spec": spec}).to_string())
    }
}

fn stamp_in(labels: &Labels) -> Option<Stamp> {
    let (generation, stored_at) = labels.get(STAMP)?.split_once('@')?;
    Some(Stamp { generation: generation.parse().ok()?, stored_at: stored_at.parse().ok()? })
}
