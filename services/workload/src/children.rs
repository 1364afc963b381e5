//! A group's children are its `image`, `proxy` and `claim` resources. The runner publishes them like any other client.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use pillion_bus::{Bus, Consumer, Error, Grants, Stored, Stream};
use pillion_runtime::Resources;
use pillion_schemas::kinds::node::{AGENT, Node};
use pillion_schemas::kinds::workload::{PART_OF, Workload};
use pillion_schemas::{Code, Fault, Key, Kind, Name, Reason, Segment, State, Status, kinds};
use serde_json::{Map, Value, json};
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
    let filters = filters(&children.node);
    let subscriptions = filters.iter().map(|filter| children.bus.status_changes(filter));
    let mut changes = futures::stream::select_all(futures::future::try_join_all(subscriptions).await?);
    while let Some(body) = changes.next().await {
        let Ok(status) = serde_json::from_slice::<Status>(&body) else { continue };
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
    pub(crate) bus: Bus,
    node: Segment,
    /// This is notified when a child's service says that NATS has gone back in time.
    pub(crate) rewound: Notify,
    /// All listings go through one consumer.
    listing: Mutex<()>,
}

/// A snapshot is what NATS holds of one child, each half with its revision. In a cluster, either can be out of date.
#[derive(Default)]
pub(crate) struct ChildSnapshot {
    message: Option<(u64, Vec<u8>)>,
    status: Option<(u64, Status)>,
}

impl ChildSnapshot {
    fn take(&mut self, stream: Stream, Stored { revision, body, .. }: Stored) {
        let body = body.unwrap_or_default();
        if stream == Stream::Status {
            self.status = serde_json::from_slice(&body).ok().map(|status| (revision, status));
        } else {
            self.message = Some((revision, body.to_vec()));
        }
    }

    /// A child with no message has the generation 0.
    pub(crate) fn generation(&self) -> u64 {
        self.message.as_ref().map_or(0, |(generation, _)| *generation)
    }

    fn body(&self) -> Value {
        self.message.as_ref().and_then(|(_, body)| serde_json::from_slice(body).ok()).unwrap_or_default()
    }

    pub(crate) fn spec(&self) -> Option<Value> {
        self.body().get_mut("spec").map(Value::take)
    }

    pub(crate) fn group(&self) -> Option<Name> {
        let of_status = self.status.as_ref().and_then(|(_, status)| status.labels.get(PART_OF));
        self.body()["labels"][PART_OF].as_str().or(of_status.map(String::as_str))?.parse().ok()
    }

    /// Returns the status, unless it is about another message than the one that NATS holds.
    fn answer(&self) -> Option<&(u64, Status)> {
        let message = self.message.as_ref();
        self.status.as_ref().filter(|(_, status)| message.is_none_or(|(at, body)| status.answers(*at, body)))
    }

    /// A child is alive if its service keeps anything for it, or may.
    pub(crate) fn is_alive(&self) -> bool {
        self.spec().is_some() || self.answer().is_some_and(|(_, status)| status.is_rewound())
    }
}

fn bus_fault(error: Error) -> Fault {
    match error {
        Error::Denied(_) => Fault::stalled(Reason::NatsDenied, error.to_string()),
        Error::Conflict => Fault::passing(Reason::PartPending, "a part's last message is not the one that was read"),
        _ => Fault::passing(Reason::StateUnavailable, format!("cannot reach the group's parts: {error}")),
    }
}

fn message(group: &Name, spec: Option<&Value>) -> Value {
    let labels = json!({PART_OF: group});
    spec.map_or_else(|| json!({"deleted": true, "labels": labels}), |spec| json!({"spec": spec, "labels": labels}))
}

impl Children {
    pub(crate) fn new(bus: Bus, node: Segment) -> Self {
        Self { bus, node, rewound: Notify::new(), listing: Mutex::new(()) }
    }

    pub(crate) async fn state(&self, group: &Name, key: &str, child: &ChildRecord) -> ChildState {
        let read = futures::try_join!(self.bus.read(Stream::Desired, key), self.bus.read(Stream::Status, key));
        let (message, status) = match read {
            Ok(both) => both,
            Err(error) => return ChildState::Held(bus_fault(error)),
        };
        let mut snapshot = ChildSnapshot::default();
        message.into_iter().for_each(|stored| snapshot.take(Stream::Desired, stored));
        status.into_iter().for_each(|stored| snapshot.take(Stream::Status, stored));
        snapshot.state(group, key, child)
    }

    async fn replay(&self, stream: Stream, filter: &str, take: impl FnMut(Stored)) -> Result<(), Fault> {
        let _guard = self.listing.lock().await;
        self.bus.replay(stream, filter, Consumer::Named(&consumer(&self.node)), take).await.map_err(bus_fault)
    }

    /// Lists the children of all the node's groups, by key.
    pub(crate) async fn list(&self) -> Result<BTreeMap<String, ChildSnapshot>, Fault> {
        let mut all = BTreeMap::<_, ChildSnapshot>::new();
        for filter in filters(&self.node) {
            for stream in [Stream::Desired, Stream::Status] {
                self.replay(stream, &filter, |stored| all.entry(stored.key.clone()).or_default().take(stream, stored))
                    .await?;
            }
        }
        Ok(all)
    }

    /// Reads the node agent's status, with the time at which NATS stored it.
    pub(crate) async fn node_status(&self) -> Result<Option<Stored>, Fault> {
        let mut last = None;
        self.replay(Stream::Status, &agent(&self.node), |stored| last = Some(stored)).await?;
        Ok(last)
    }

    /// Publishes `spec`, or else a tombstone, if the child's generation is `last`. Returns the new generation.
    pub(crate) async fn send(&self, group: &Name, key: &str, spec: Option<&Value>, last: u64) -> Result<u64, Fault> {
        let body = message(group, spec).to_string();
        self.bus.write(Stream::Desired, key, body.into(), Some(last)).await.map_err(bus_fault)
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
                && self.body() == message(group, child.spec.as_ref())
                && !self.answer().is_some_and(|(revision, status)| status.is_rewound() || *revision < child.revision)
        };
        let Some((_, sent_at)) = child.sent.filter(is_current) else { return ChildState::Send(self.generation()) };
        let is_overdue = sent_at.left_of(ANSWER_TIMEOUT, Time::now()).is_none();
        let Some((revision, status)) = self.answer() else {
            return match (is_overdue, &self.status, &child.spec) {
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
        let reason = match (status.state, &status.reason) {
            (State::Ready, _) => return ChildState::Ready(status.result.clone(), *revision),
            (State::Deleted, _) => return ChildState::Deleted,
            (_, None) => return pending(),
            (_, Some(Code::Known(reason))) => *reason,
            (_, Some(Code::Newer(_))) => Reason::PartPending,
        };
        let fault = if status.state == State::Reconciling { Fault::passing } else { Fault::stalled };
        let fault = fault(reason, format!("its {kind}: {}", status.message.as_deref().unwrap_or_default()));
        ChildState::Held(fault.with_policy(status.policy.as_deref()).with_hint(match reason {
            Reason::VolumeInUse => "Stop what holds it. For a workload's claim, delete that workload or drain its node",
            _ => status.hint.as_deref().unwrap_or(reason.fix()),
        }))
    }
}
