//! A group's children are its `image`, `proxy` and `claim` resources. The runner publishes them like any other client.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use pillion_bus::{Bus, Consumer, Error, Grants, Stored, Stream};
use pillion_client::{Client, Fleet, Outcome, StoredResource, StoredStatus, body_of};
use pillion_runtime::Resources;
use pillion_schemas::kinds::node::{AGENT, Node};
use pillion_schemas::kinds::workload::{PART_OF, Workload};
use pillion_schemas::{Change, Desired, Fault, Key, Kind, Name, Reason, Segment, State, Status, kinds};
use serde_json::{Map, Value};
use tokio::sync::{Mutex, Notify};

use crate::NAME;
use crate::record::{ChildRecord, Time};

/// A child's service may take this long to say anything at all.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

fn filters(node: &Segment) -> [String; 3] {
    [format!("image.{node}.{NAME}.>"), format!("proxy.{node}.{NAME}.>"), format!("claim.{node}.*.{NAME}.>")]
}

fn agent(node: &Segment) -> String {
    format!("{}.{node}.{AGENT}", Node::NAME)
}

fn consumer(node: &Segment) -> String {
    format!("{NAME}_{node}_parts")
}

pub(crate) fn permissions(grants: &mut Grants, node: &Segment) {
    for filter in filters(node) {
        grants.write(Stream::Desired, &filter);
        for stream in [Stream::Desired, Stream::Status] {
            grants.read(stream, &filter);
            grants.watch(stream, &filter, Consumer::Named(&consumer(node)));
        }
        grants.hear_statuses(&filter);
    }
    grants.watch(Stream::Status, &agent(node), Consumer::Named(&consumer(node)));
}

/// Wakes a group when one of its children has a new status. After a disconnect, the runtime wakes them all.
pub(crate) async fn follow(children: &Children, groups: &Resources<Workload>) -> anyhow::Result<()> {
    let mut changes = children.client.status_changes(&filters(&children.node)).await?;
    while let Some(status) = changes.next().await {
        if status.is_rewound() {
            children.rewound.notify_one();
        }
        let Some(name) = status.labels.get(PART_OF) else { continue };
        let Ok(key) = Key::new(Workload::NAME, children.node.as_str(), name) else { continue };
        groups.wake(&key);
    }
    anyhow::bail!("the connection to NATS was closed")
}

pub(crate) struct Children {
    pub(crate) client: Client,
    node: Segment,
    /// This is notified when a child's service says that NATS has gone back in time.
    pub(crate) rewound: Notify,
    /// All listings go through one consumer.
    listing: Mutex<()>,
}

/// A snapshot is what NATS holds of one child.
pub(crate) struct ChildSnapshot(StoredResource);

impl ChildSnapshot {
    pub(crate) fn generation(&self) -> u64 {
        self.0.generation()
    }

    fn body(&self) -> Value {
        self.0.message.as_ref().and_then(|message| serde_json::from_slice(&message.body).ok()).unwrap_or_default()
    }

    pub(crate) fn spec(&self) -> Option<Value> {
        self.body().get_mut("spec").map(Value::take)
    }

    pub(crate) fn group(&self) -> Option<Name> {
        let of_status = self.0.status().and_then(|status| status.labels.get(PART_OF));
        self.body()["labels"][PART_OF].as_str().or(of_status.map(String::as_str))?.parse().ok()
    }

    /// A child is alive if its service keeps anything for it, or may.
    pub(crate) fn is_alive(&self) -> bool {
        self.spec().is_some() || self.0.current_status().is_some_and(Status::is_rewound)
    }
}

fn bus_fault(error: Error) -> Fault {
    match error {
        Error::Denied(_) => Fault::stalled(Reason::NatsDenied, error.to_string()),
        Error::Conflict => Fault::passing(Reason::PartPending, "a part's last message is not the one that was read"),
        _ => Fault::passing(Reason::StateUnavailable, format!("cannot reach the group's parts: {error}")),
    }
}

fn desired(group: &Name, spec: Option<&Value>) -> Desired<Value> {
    let change = spec.cloned().map_or(Change::Delete, Change::Apply);
    Desired { change, labels: [(PART_OF.into(), group.to_string())].into() }
}

impl Children {
    pub(crate) fn new(bus: Bus, node: Segment) -> Self {
        let client = Client::with_consumer(bus, consumer(&node));
        Self { client, node, rewound: Notify::new(), listing: Mutex::new(()) }
    }

    pub(crate) async fn state(&self, group: &Name, key: &str, child: &ChildRecord) -> ChildState {
        match self.client.get(key).await {
            Ok(stored) => ChildSnapshot(stored).state(group, key, child),
            Err(error) => ChildState::Held(bus_fault(error)),
        }
    }

    /// Lists the children of all the node's groups, by key.
    pub(crate) async fn list(&self) -> Result<BTreeMap<String, ChildSnapshot>, Fault> {
        let mut fleet = Fleet::default();
        for filter in filters(&self.node) {
            for stream in [Stream::Desired, Stream::Status] {
                let _guard = self.listing.lock().await;
                self.client.replay(&mut fleet, stream, &filter).await.map_err(bus_fault)?;
            }
        }
        Ok(fleet.0.into_iter().map(|(key, stored)| (key, ChildSnapshot(stored))).collect())
    }

    /// Reads the node agent's status, with the time at which NATS stored it.
    pub(crate) async fn node_status(&self) -> Result<Option<Stored>, Fault> {
        let _guard = self.listing.lock().await;
        let (key, name, mut last) = (agent(&self.node), consumer(&self.node), None);
        let replay = self.client.bus.replay(Stream::Status, &key, Consumer::Named(&name), |stored| last = Some(stored));
        replay.await.map_err(bus_fault)?;
        Ok(last)
    }

    /// Publishes `spec`, or else a tombstone, if the child's generation is `last`. Returns the new generation.
    pub(crate) async fn send(&self, group: &Name, key: &str, spec: Option<&Value>, last: u64) -> Result<u64, Fault> {
        self.client.publish(key, &desired(group, spec), last).await.map_err(bus_fault)
    }
}

#[derive(Clone)]
pub(crate) enum ChildState {
    /// The child has to be published, in place of the message with this generation.
    Send(u64),
    /// The result comes with its status's revision.
    Ready(Map<String, Value>, u64),
    Deleted,
    Held(Fault),
}

impl ChildSnapshot {
    /// Judges the child, given what its group has on record.
    pub(crate) fn state(&self, group: &Name, key: &str, child: &ChildRecord) -> ChildState {
        let (kind, scope, _) = Key::split(key).unwrap_or_default();
        let named = key.replacen('.', " ", 2);
        let pending = || ChildState::Held(Fault::passing(Reason::PartPending, format!("waiting for {named}")));
        // A message or a status that is older than the one on record is a stale read, or NATS has gone back in time.
        // The write is conditional, so sending again is right for both.
        let is_current = |(ours, _): &(u64, Time)| {
            self.generation() >= *ours
                && self.body() == body_of(&desired(group, child.spec.as_ref()))
                && !self
                    .0
                    .current()
                    .is_some_and(|stored| stored.status.is_rewound() || stored.revision < child.revision)
        };
        // A tombstone would take back the override with which someone is freeing a claim that is stuck.
        let is_overridden = self.spec().is_some_and(|spec| spec["assume_detached"] == true);
        if child.spec.is_none()
            && is_overridden
            && self.0.current_status().is_none_or(|it| it.state == State::Reconciling)
        {
            return pending();
        }
        let Some((_, sent_at)) = child.sent.filter(is_current) else { return ChildState::Send(self.generation()) };
        let is_overdue = sent_at.left_of(ANSWER_TIMEOUT, Time::now()).is_none();
        let Some(StoredStatus { revision, status, .. }) = self.0.current() else {
            return match (is_overdue, self.0.status(), &child.spec) {
                (false, ..) => pending(),
                // Nothing has ever served the child, as for a misspelt plugin. The tombstone stays for whatever does.
                (true, None, None) if !child.was_served => ChildState::Deleted,
                (true, ..) => {
                    let command = kinds::find(kind).map_or("", |kind| kind.served_by).replace("{scope}", scope);
                    let silent = Fault::stalled(Reason::PartPending, format!("nothing answers {named}"));
                    ChildState::Held(silent.with_hint(format!("Run `{command}`")))
                }
            };
        };
        let mut fault = match Outcome::of(status, Reason::PartPending) {
            Outcome::Ready => return ChildState::Ready(status.result.clone(), *revision),
            Outcome::Deleted => return ChildState::Deleted,
            Outcome::Pending => return pending(),
            Outcome::Failed(fault) => fault.with_prefix(&format!("its {kind}")),
        };
        if fault.reason == Reason::VolumeInUse {
            fault =
                fault.with_hint("Stop what holds it. For a workload's claim, delete that workload or drain its node");
        }
        ChildState::Held(fault)
    }
}
