//! A node's resource, which a rollout has made or wants to make. No I/O.

use std::ops::Range;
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
    /// These two are worked out once for each change, since both take the message's digest.
    is_lost: bool,
    is_answered: bool,
    sent_at: Instant,
    /// These are about the last message.
    ready_since: Option<Instant>,
    last_ready_spell: Option<Range<Instant>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) deadline: Duration,
    /// A child that has been ready for less than this is still pending.
    pub(crate) min_ready: Duration,
}

impl Child {
    pub(crate) fn new(key: String) -> Self {
        let stored = StoredResource::new(key);
        let (owner, stamp, is_leaving, is_answered, ready_since, last_ready_spell) = Default::default();
        let sent_at = Instant::now();
        Self { stored, owner, stamp, is_leaving, is_lost: true, is_answered, sent_at, ready_since, last_ready_spell }
    }

    pub(crate) fn update(&mut self, change: impl FnOnce(&mut StoredResource)) {
        let (generation, now) = (self.stored.generation(), Instant::now());
        change(&mut self.stored);
        if self.stored.generation() != generation {
            (self.sent_at, self.ready_since, self.last_ready_spell) = (now, None, None);
        }
        if self.stored.is_in(State::Ready) {
            self.ready_since.get_or_insert(now);
        } else if let Some(since) = self.ready_since.take() {
            self.last_ready_spell = Some(since..now);
        }
        self.is_lost = self.stored.message.is_none() || self.stored.is_rewound();
        self.is_answered = self.stored.current().is_some();
        let labels = self.stored.labels();
        (self.owner, self.stamp) = (owner_in(&labels), stamp_in(&labels));
        self.is_leaving = self.stored.is_tombstone();
    }

    /// Says whether the last message is what [`Content::body`] makes of `spec`.
    pub(crate) fn holds(&self, spec: &str) -> bool {
        let before_spec = || self.stored.message.as_ref()?.body.strip_suffix(b"}")?.strip_suffix(spec.as_bytes());
        before_spec().is_some_and(|start| start.ends_with(br#"},"spec":"#))
    }

    /// Says whether the message and the record are both gone, so that there is no spec and no owner to respect.
    fn is_only_a_name(&self) -> bool {
        let is_damaged = self.stored.status().is_some_and(|status| status.reason == Some(Reason::RecordDamaged.into()));
        is_damaged && self.stored.message.is_none() && self.owner.is_none()
    }

    pub(crate) fn health(&self, rollout: &Key, Timing { deadline, min_ready }: Timing) -> Health {
        if self.owner.as_ref() != Some(rollout) {
            return if self.is_only_a_name() { Health::Absent } else { Health::Taken };
        }
        if self.is_lost {
            return Health::Lost;
        }
        // The deadline runs from when the child last counted as ready. A short spell, as in a crash loop, does not count.
        let spell = self.last_ready_spell.as_ref().filter(|spell| spell.end - spell.start >= min_ready);
        let is_overdue = spell.map_or(self.sent_at, |spell| spell.end).elapsed() >= deadline;
        let Some(status) = self.stored.status().filter(|_| self.is_answered) else {
            return if is_overdue { Health::Unanswered } else { Health::Pending };
        };
        let late = || format!("not ready within {}", humantime::format_duration(deadline));
        match Outcome::of(status, Reason::NodeFailed) {
            Outcome::Ready if self.ready_since.is_some_and(|since| since.elapsed() < min_ready) => Health::Pending,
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
        let tree = pillion_schemas::decode::tree(&message.body).ok()?;
        // The status of a rejected child keeps its old labels, so only the message shows that they have been removed.
        tree["labels"].get(MADE_BY)?;
        Some(json!({"spec": tree.get("spec")?}).to_string())
    }
}

fn stamp_in(labels: &Labels) -> Option<Stamp> {
    let (generation, stored_at) = labels.get(STAMP)?.split_once('@')?;
    Some(Stamp { generation: generation.parse().ok()?, stored_at: stored_at.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use pillion_bus::Stored;
    use pillion_client::StoredStatus;

    use super::*;

    fn stored(body: String) -> Stored {
        Stored { key: String::new(), revision: 5, at: None, body: Some(body.into()), author: None }
    }

    #[tokio::test(start_paused = true)]
    async fn a_crash_loop_never_counts_as_ready_and_misses_its_deadline() {
        let (rollout, mut child) = ("rollout.shop.a".parse().unwrap(), Child::new("image.n1.a".into()));
        let timing = Timing { deadline: Duration::from_secs(30), min_ready: Duration::from_secs(10) };
        child.update(|it| it.set_message(stored(Content::Spec("{}".into()).body(&rollout, Stamp::default()))));
        let mut after = async |state: &str, seconds| {
            let status = json!({
                "format": 1, "kind": "image", "scope": "n1", "name": "a", "generation": 5, "state": state,
                "since": "2026-01-01T00:00:00Z",
            });
            child.update(|it| it.stored_status = StoredStatus::read(&stored(status.to_string())).unwrap());
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            child.health(&rollout, timing)
        };
        for _ in 0..3 {
            assert_eq!([after("ready", 8).await, after("reconciling", 1).await], [Health::Pending, Health::Pending]);
        }
        assert!(matches!(after("reconciling", 3).await, Health::Failed(_)));
        assert_eq!([after("ready", 10).await, after("reconciling", 29).await], [Health::Ready, Health::Pending]);
    }
}
