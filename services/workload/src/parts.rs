//! The `image`, `proxy` and `claim` resources of a group, published and followed as by any other client.

use std::time::Duration;

use futures::StreamExt;
use pillion_bus::{Bus, Error, Grants, Stream};
use pillion_runtime::Resources;
use pillion_schemas::kinds::workload::{PART_OF, Workload};
use pillion_schemas::{Code, Fault, Key, Kind, Name, Reason, State, Status, Token, kinds};
use serde_json::{Map, Value, json};

use crate::NAME;
use crate::memory::{Part, Time};

/// How long a part's service may take to say anything at all.
const PATIENCE: Duration = Duration::from_secs(10);

fn filters(node: &Token) -> [String; 3] {
    [format!("image.{node}.{NAME}.>"), format!("proxy.{node}.{NAME}.>"), format!("claim.{node}.*.{NAME}.>")]
}

pub(crate) fn needs(grants: &mut Grants, node: &Token) {
    for filter in filters(node) {
        grants.write(Stream::Desired, &filter);
        grants.read(Stream::Desired, &filter);
        grants.read(Stream::Status, &filter);
        grants.hear_statuses(&filter);
    }
}

/// Wakes a group when one of its parts has a new status. After a disconnect, the runtime wakes them all.
pub(crate) async fn follow(bus: &Bus, node: &Token, groups: &Resources<Workload>) -> anyhow::Result<()> {
    let filters = filters(node);
    let changes = futures::future::try_join_all(filters.iter().map(|filter| bus.status_changes(filter))).await?;
    let mut changes = futures::stream::select_all(changes);
    while let Some(body) = changes.next().await {
        let name = serde_json::from_slice::<Status>(&body).ok().and_then(|mut status| status.labels.remove(PART_OF));
        name.and_then(|name| Key::new(Workload::NAME, node.as_str(), &name).ok()).inspect(|key| groups.wake(key));
    }
    anyhow::bail!("the connection to NATS was closed")
}

pub(crate) struct Parts {
    pub(crate) bus: Bus,
}

/// What NATS holds of one part. In a cluster, either half can be out of date.
#[derive(Default)]
pub(crate) struct Reading {
    message: Option<(u64, Value)>,
    status: Option<Status>,
}

fn trouble(error: Error) -> Fault {
    match error {
        Error::Denied(_) => Fault::stalled(Reason::NatsDenied, error.to_string()),
        _ => Fault::passing(Reason::StateUnavailable, format!("cannot reach the group's parts: {error}")),
    }
}

fn message(group: &Name, spec: Option<&Value>) -> Value {
    let labels = json!({PART_OF: group});
    spec.map_or_else(|| json!({"deleted": true, "labels": labels}), |spec| json!({"spec": spec, "labels": labels}))
}

impl Parts {
    pub(crate) async fn read(&self, key: &str) -> Result<Reading, Fault> {
        let (message, status) =
            futures::try_join!(self.bus.read(Stream::Desired, key), self.bus.read(Stream::Status, key))
                .map_err(trouble)?;
        Ok(Reading {
            message: message.map(|stored| {
                (stored.revision, serde_json::from_slice(&stored.body.unwrap_or_default()).unwrap_or_default())
            }),
            status: status.and_then(|stored| serde_json::from_slice(&stored.body?).ok()),
        })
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
    Ready(Map<String, Value>),
    Deleted,
    Held(Fault),
}

/// No I/O.
pub(crate) fn progress(group: &Name, key: &str, part: &Part, reading: &Reading, now: Time) -> Progress {
    let (kind, scope, _) = Key::split(key).unwrap_or_default();
    let named = key.replacen('.', " ", 2);
    let pending = || Progress::Held(Fault::passing(Reason::PartPending, format!("waiting for {named}")));
    let (generation, sent_at) = match (&reading.message, part.sent) {
        (Some((revision, _)), Some((ours, _))) if *revision < ours => return pending(),
        (Some((revision, body)), Some((_, at))) if *body == message(group, part.spec.as_ref()) => (*revision, at),
        (last, _) => return Progress::Send(last.as_ref().map_or(0, |(revision, _)| *revision)),
    };
    let is_overdue = sent_at.left_of(PATIENCE, now).is_none();
    let Some(status) = reading.status.as_ref().filter(|status| status.generation == generation) else {
        return match (is_overdue, &reading.status, &part.spec) {
            (false, ..) => pending(),
            // Nothing has ever served it, as for a misspelt plugin. The tombstone stays for whatever does.
            (true, None, None) => Progress::Deleted,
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
        (State::Ready, _) => return Progress::Ready(status.result.clone()),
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
