//! The `image`, `proxy` and `claim` resources of a group, published and followed as by any other client.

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
use crate::memory::{Part, Time};

/// How long a part's service may take to say anything at all.
const PATIENCE: Duration = Duration::from_secs(10);

fn filters(node: &Segment) -> [String; 3] {
    [format!("image.{node}.{NAME}.>"), format!("proxy.{node}.{NAME}.>"), format!("claim.{node}.*.{NAME}.>")]
}

fn agent(node: &Segment) -> String {
    format!("{}.{node}.{AGENT}", Node::NAME)
}

fn consumer(node: &Segment) -> String {
    format!("{NAME}_{node}_parts")
}

pub(crate) fn needs(grants: &mut Grants, node: &Segment) {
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

/// Wakes a group when one of its parts has a new status. After a disconnect, the runtime wakes them all.
pub(crate) async fn follow(parts: &Children, groups: &Resources<Workload>) -> anyhow::Result<()> {
    let filters = filters(&parts.node);
    let changes = futures::future::try_join_all(filters.iter().map(|filter| parts.bus.status_changes(filter))).await?;
    let mut changes = futures::stream::select_all(changes);
    while let Some(body) = changes.next().await {
        let Ok(status) = serde_json::from_slice::<Status>(&body) else { continue };
        if status.is_rewound() {
            parts.rewound.notify_one();
        }
        let key = status.labels.get(PART_OF).and_then(|name| Key::new(Workload::NAME, parts.node.as_str(), name).ok());
        key.inspect(|key| groups.wake(key));
    }
    anyhow::bail!("the connection to NATS was closed")
}

pub(crate) struct Children {
    pub(crate) bus: Bus,
    node: Segment,
    /// Rung when a part's service says that NATS has gone back in time.
    pub(crate) rewound: Notify,
    /// All listings go through one consumer.
    listing: Mutex<()>,
}

/// What NATS holds of one part. In a cluster, either half can be out of date.
#[derive(Default)]
pub(crate) struct Reading {
    /// Each with its revision.
    message: Option<(u64, Vec<u8>)>,
    status: Option<(u64, Status)>,
}

impl Reading {
    fn take(&mut self, stream: Stream, Stored { revision, body, .. }: Stored) {
        let body = body.unwrap_or_default();
        if stream == Stream::Status {
            self.status = serde_json::from_slice(&body).ok().map(|status| (revision, status));
        } else {
            self.message = Some((revision, body.to_vec()));
        }
    }

    /// Of the message, and 0 with none.
    pub(crate) fn generation(&self) -> u64 {
        self.message.as_ref().map_or(0, |(generation, _)| *generation)
    }

    fn body(&self) -> Value {
        self.message.as_ref().and_then(|(_, body)| serde_json::from_slice(body).ok()).unwrap_or_default()
    }

    pub(crate) fn spec(&self) -> Option<Value> {
        self.body().get_mut("spec").map(Value::take)
    }

    /// The name of its workload.
    pub(crate) fn group(&self) -> Option<Name> {
        let of_status = self.status.as_ref().and_then(|(_, status)| status.labels.get(PART_OF));
        self.body()["labels"][PART_OF].as_str().or(of_status.map(String::as_str))?.parse().ok()
    }

    /// The status, unless it is about another message than the one that NATS holds.
    fn answer(&self) -> Option<&(u64, Status)> {
        let message = self.message.as_ref();
        self.status.as_ref().filter(|(_, status)| message.is_none_or(|(at, body)| status.answers(*at, body)))
    }

    /// Whether its service keeps anything for it, or may.
    pub(crate) fn is_alive(&self) -> bool {
        self.spec().is_some() || self.answer().is_some_and(|(_, status)| status.is_rewound())
    }
}

fn trouble(error: Error) -> Fault {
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

    pub(crate) async fn read(&self, key: &str) -> Result<Reading, Fault> {
        let (message, status) =
            futures::try_join!(self.bus.read(Stream::Desired, key), self.bus.read(Stream::Status, key))
                .map_err(trouble)?;
        let mut reading = Reading::default();
        message.into_iter().for_each(|stored| reading.take(Stream::Desired, stored));
        status.into_iter().for_each(|stored| reading.take(Stream::Status, stored));
        Ok(reading)
    }

    async fn replay(&self, stream: Stream, filter: &str, take: impl FnMut(Stored)) -> Result<(), Fault> {
        let _alone = self.listing.lock().await;
        self.bus.replay(stream, filter, Consumer::Named(&consumer(&self.node)), take).await.map_err(trouble)
    }

    /// Those of all the node's groups, by key.
    pub(crate) async fn list(&self) -> Result<BTreeMap<String, Reading>, Fault> {
        let mut all = BTreeMap::<_, Reading>::new();
        for filter in filters(&self.node) {
            for stream in [Stream::Desired, Stream::Status] {
                self.replay(stream, &filter, |stored| all.entry(stored.key.clone()).or_default().take(stream, stored))
                    .await?;
            }
        }
        Ok(all)
    }

    /// The node agent's status, with the time at which NATS stored it.
    pub(crate) async fn node_status(&self) -> Result<Option<Stored>, Fault> {
        let mut last = None;
        self.replay(Stream::Status, &agent(&self.node), |stored| last = Some(stored)).await?;
        Ok(last)
    }

    /// Returns the generation.
    pub(crate) async fn send(
        &self,
        group: &Name,
        key: &str,
        spec: Option<&Value>,
        expected: u64,
    ) -> Result<u64, Fault> {
        self.bus
            .write(Stream::Desired, key, message(group, spec).to_string().into(), Some(expected))
            .await
            .map_err(trouble)
    }
}

pub(crate) enum Progress {
    /// With the generation to expect.
    Send(u64),
    /// With the status's revision.
    Ready(Map<String, Value>, u64),
    Deleted,
    Held(Fault),
}

/// No I/O.
pub(crate) fn progress(group: &Name, key: &str, part: &Part, reading: &Reading, now: Time) -> Progress {
    let (kind, scope, _) = Key::split(key).unwrap_or_default();
    let named = key.replacen('.', " ", 2);
    let pending = || Progress::Held(Fault::passing(Reason::PartPending, format!("waiting for {named}")));
    // A message or a status that is older than the one on record is a stale read, or NATS has gone back in time.
    // The write is conditional, so sending again is right for both.
    let is_current = |(ours, _): &(u64, Time)| {
        reading.generation() >= *ours
            && reading.body() == message(group, part.spec.as_ref())
            && !reading.answer().is_some_and(|(revision, status)| status.is_rewound() || *revision < part.revision)
    };
    let Some((_, sent_at)) = part.sent.filter(is_current) else { return Progress::Send(reading.generation()) };
    let is_overdue = sent_at.left_of(PATIENCE, now).is_none();
    let Some((revision, status)) = reading.answer() else {
        return match (is_overdue, &reading.status, &part.spec) {
            (false, ..) => pending(),
            // Nothing has ever served it, as for a misspelt plugin. The tombstone stays for whatever does.
            (true, None, None) if !part.was_served => Progress::Deleted,
            (true, ..) => {
                let command = kinds::find(kind).map_or("", |kind| kind.served_by).replace("{scope}", scope);
                Progress::Held(
                    Fault::stalled(Reason::PartPending, format!("nothing answers {named}"))
                        .with_hint(format!("Run `{command}`")),
                )
            }
        };
    };
    let reason = match (status.state, &status.reason) {
        (State::Ready, _) => return Progress::Ready(status.result.clone(), *revision),
        (State::Deleted, _) => return Progress::Deleted,
        (_, None) => return pending(),
        (_, Some(Code::Known(reason))) => *reason,
        (_, Some(Code::Newer(_))) => Reason::PartPending,
    };
    let fault = if status.state == State::Reconciling { Fault::passing } else { Fault::stalled };
    let fault = fault(reason, format!("its {kind}: {}", status.message.as_deref().unwrap_or_default()));
    Progress::Held(fault.with_policy(status.policy.as_deref()).with_hint(match reason {
        Reason::VolumeInUse => "Stop what holds it. For a workload's claim, delete that workload or drain its node",
        _ => status.hint.as_deref().unwrap_or(reason.fix()),
    }))
}
