//! What NATS holds for one resource, its last message and its status, and what the two together mean.

use std::sync::Arc;
use std::time::SystemTime;

use pillion_bus::Stored;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::rollout::MADE_BY;
use pillion_schemas::kinds::volume::Holder;
use pillion_schemas::{
    Change, Code, Desired, Fault, Invalid, Key, Kind, Labels, Reason, Stamp, State, Status, decode, kinds,
};
use serde_json::Value;

/// This label marks a tombstone that no service is expected to answer.
pub const WITHDRAWN: &str = "pillion-withdrawn";

/// A message as the stream holds it. A generation alone does not identify one, since a rewound NATS gives it out again.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredMessage {
    pub generation: u64,
    pub body: Arc<[u8]>,
}

impl StoredMessage {
    pub(crate) fn is_answered_by(&self, status: &Status) -> bool {
        status.answers(self.generation, &self.body)
    }
}

#[derive(Clone)]
pub struct StoredStatus {
    pub revision: u64,
    pub at: SystemTime,
    pub status: Status,
}

impl StoredStatus {
    /// Reads a value of the status bucket. A delete marker gives `None`.
    pub fn read(Stored { revision, at, body, .. }: &Stored) -> serde_json::Result<Option<Box<Self>>> {
        let status = body.as_deref().map(serde_json::from_slice).transpose()?;
        Ok(status.map(|status| Box::new(Self { revision: *revision, at: at.unwrap_or_else(SystemTime::now), status })))
    }
}

/// Either half can be missing: the status until a service has answered, and the message after NATS has lost its data.
#[derive(Clone, Default)]
pub struct StoredResource {
    /// The key is text, because a message with an invalid name still gets a status.
    pub key: String,
    pub message: Option<StoredMessage>,
    pub published_at: Option<SystemTime>,
    pub author: Option<String>,
    pub stored_status: Option<Box<StoredStatus>>,
}

impl StoredResource {
    pub fn new(key: String) -> Self {
        Self { key, ..Self::default() }
    }

    /// Takes in a message of the desired stream. The body is copied, since it would otherwise keep the connection's
    /// whole read buffer alive.
    pub fn set_message(&mut self, Stored { revision, at, body, author, .. }: Stored) {
        self.message = Some(StoredMessage { generation: revision, body: body.as_deref().unwrap_or_default().into() });
        (self.published_at, self.author) = (Some(at.unwrap_or_else(SystemTime::now)), author);
    }

    pub fn status(&self) -> Option<&Status> {
        self.stored_status.as_ref().map(|stored| &stored.status)
    }

    /// Returns the generation that a conditional write has to expect, which is 0 if there is no message.
    pub fn generation(&self) -> u64 {
        self.message.as_ref().map_or(0, |message| message.generation)
    }

    /// Returns the status, unless it is about another message than the one that NATS holds.
    pub fn current(&self) -> Option<&StoredStatus> {
        let stored = self.stored_status.as_deref()?;
        self.message.as_ref().is_none_or(|message| message.is_answered_by(&stored.status)).then_some(stored)
    }

    pub fn current_status(&self) -> Option<&Status> {
        self.current().map(|stored| &stored.status)
    }

    pub fn is_in(&self, state: State) -> bool {
        self.current_status().is_some_and(|status| status.state == state)
    }

    /// NATS has lost the newest message if the service says so, or if the status is about a later message.
    pub fn is_rewound(&self) -> bool {
        let Some(status) = self.status() else { return false };
        let stamp = Stamp::new(self.generation(), self.published_at);
        let is_status_ahead = self.message.is_some() && stamp.precedes(status.stamp());
        is_status_ahead || (status.is_rewound() && self.current().is_some())
    }

    /// A resource is withdrawn if its message was taken back before any service had answered it.
    pub fn is_withdrawn(&self) -> bool {
        self.status().is_none() && self.is_tombstone() && self.labels().contains_key(WITHDRAWN)
    }

    /// Reads the last message as its service does.
    pub fn desired(&self) -> Option<Result<Desired<Value>, Invalid>> {
        let validate = |message: &StoredMessage| {
            let key: Key = self.key.parse()?;
            let validate = kinds::find(key.kind.as_str())?.validate;
            Ok(validate(&key, &decode::tree(&message.body)?)?.desired)
        };
        self.message.as_ref().map(validate)
    }

    /// Returns the spec in the last message, unless that is a tombstone or invalid.
    pub fn spec<K: Kind>(&self) -> Option<K::Spec> {
        let desired = Desired::decode::<K>(&self.key.parse().ok()?, &self.message.as_ref()?.body).ok()?;
        let Change::Apply(spec) = desired.change else { return None };
        Some(spec)
    }

    pub(crate) fn change(&self) -> Option<Change<Value>> {
        Some(self.desired()?.ok()?.change)
    }

    pub fn is_tombstone(&self) -> bool {
        matches!(self.change(), Some(Change::Delete | Change::Orphan))
    }

    /// A resource is gone once nothing is declared and nothing is left to clean up. A node never reaches `deleted`,
    /// because its tombstone only resets its spec.
    pub fn is_gone(&self) -> bool {
        let is_node = self.current_status().is_some_and(|status| status.kind == Node::NAME && !status.is_rewound());
        self.is_in(State::Deleted) || self.is_withdrawn() || (is_node && self.is_tombstone())
    }

    /// A spec is lost if a service keeps it in force and NATS no longer has it.
    pub(crate) fn is_spec_lost(&self) -> bool {
        let is_in_force = |status: &Status| status.generation > 0 && status.state != State::Deleted;
        self.message.is_none() && self.status().is_some_and(is_in_force)
    }

    /// A bare tombstone, and a message that is invalid, lost or outdated, leave the labels as the status has them.
    pub fn labels(&self) -> Labels {
        let of_status = self.status().map(|status| status.labels.clone()).unwrap_or_default();
        match self.desired() {
            _ if self.is_rewound() && !of_status.is_empty() => of_status,
            Some(Ok(Desired { change, labels })) if matches!(change, Change::Apply(_)) || !labels.is_empty() => labels,
            // No status has the labels of a resource whose every message was rejected.
            Some(Err(_)) if of_status.is_empty() => self.labels_as_sent().unwrap_or_default(),
            _ => of_status,
        }
    }

    /// Gives the label of the rollout that has sent an invalid message, so that it can replace that message.
    fn labels_as_sent(&self) -> Option<Labels> {
        let tree = decode::tree(&self.message.as_ref()?.body).ok()?;
        Some([(MADE_BY.into(), tree["labels"][MADE_BY].as_str()?.into())].into())
    }
}

/// What a status means to a service that depends on the resource.
pub enum Outcome {
    /// Only in this state does the status's `result` belong to the message, and not to an earlier one.
    Ready,
    Deleted,
    Pending,
    Failed(Fault),
}

impl Outcome {
    /// Judges a current status. `if_unknown` stands in for a reason that only a newer version knows.
    pub fn of(status: &Status, if_unknown: Reason) -> Self {
        let reason = match (status.state, &status.reason) {
            (State::Ready, _) => return Self::Ready,
            (State::Deleted, _) => return Self::Deleted,
            (_, None) => return Self::Pending,
            (_, Some(Code::Known(reason))) => *reason,
            (_, Some(Code::Newer(_))) => if_unknown,
        };
        let new_fault = if status.state == State::Reconciling { Fault::passing } else { Fault::stalled };
        let fault = new_fault(reason, status.message.as_deref().unwrap_or_default());
        let hint = status.hint.as_deref().unwrap_or(reason.fix());
        Self::Failed(fault.with_hint(hint).with_policy(status.policy.as_deref()))
    }
}

/// Returns the claims that hold the volume whose status this is.
pub fn holders(status: &Status) -> Vec<Holder> {
    status.result.get("holders").and_then(|all| serde_json::from_value(all.clone()).ok()).unwrap_or_default()
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use serde_json::json;

    use super::*;

    pub(crate) const SPEC: &str = r#"{"spec":{},"labels":{"team":"a"}}"#;

    /// Makes an image whose message and status each have a generation, which is also their time in seconds.
    pub(crate) fn image(message: Option<(u64, &str)>, status: Option<(u64, &str, State)>) -> StoredResource {
        let time = |generation| UNIX_EPOCH + Duration::from_secs(generation);
        let stored_status = |(generation, body, state): (u64, &str, State)| {
            let status = json!({
                "format": 1, "kind": "image", "scope": "n1", "name": "web", "state": state,
                "generation": generation, "stored_at": generation * 1_000_000, "since": "1970-01-01T00:00:00Z",
                "digest": format!("{:016x}", pillion_schemas::digest(body.as_bytes())),
            });
            Box::new(StoredStatus {
                revision: 1,
                at: time(generation),
                status: serde_json::from_value(status).unwrap(),
            })
        };
        StoredResource {
            key: "image.n1.web".into(),
            message: message.map(|(generation, body)| StoredMessage { generation, body: body.as_bytes().into() }),
            published_at: message.map(|(generation, _)| time(generation)),
            author: None,
            stored_status: status.map(stored_status),
        }
    }

    #[test]
    fn a_status_is_current_only_for_the_very_message_that_it_answers() {
        let ready = Some((5, SPEC, State::Ready));
        assert!(image(Some((5, SPEC)), ready).is_in(State::Ready));
        assert!(image(Some((6, SPEC)), ready).current().is_none());
        assert!(image(Some((5, r#"{"spec":{}}"#)), ready).current().is_none());
    }

    #[test]
    fn a_status_that_is_ahead_of_the_stream_shows_what_nats_has_lost() {
        let ready = Some((5, SPEC, State::Ready));
        assert!(image(Some((4, SPEC)), ready).is_rewound() && !image(Some((6, SPEC)), ready).is_rewound());
        assert!(image(None, ready).is_spec_lost() && !image(None, Some((5, SPEC, State::Deleted))).is_spec_lost());
    }
}
