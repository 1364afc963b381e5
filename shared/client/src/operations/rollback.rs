//! Which earlier spec `rollback` sends again.

use anyhow::{Context, bail, ensure};
use pillion_schemas::kinds::claim::Claim;
use pillion_schemas::kinds::node::Node;
use pillion_schemas::kinds::volume::Volume;
use pillion_schemas::kinds::{self, Size};
use pillion_schemas::{Change, Desired, HistoryEntry, Key, Kind, State};
use serde_json::Value;

use super::owners::refuse_owned;
use crate::text::words;
use crate::{Client, History, Message, body_of};

/// With no generation given, the spec is the last one which was `ready` and differs from the current one.
pub async fn rollback(client: &Client, key: &Key, to: Option<u64>) -> anyhow::Result<Message> {
    let History { entries, current } = client.history(&key.to_string()).await?;
    if entries.is_empty() {
        bail!("{} was not found", words(key));
    }
    refuse_owned(client, &current).await?;
    let see = format!("see `pillion history {}`", words(key));
    let last_accepted = entries.iter().find(|entry| entry.outcome != State::Rejected);
    let last_spec = last_accepted.and_then(|entry| entry.spec.clone()).unwrap_or_default();
    // A spec that is rejected, or that NATS has gone back to, is not the one in force.
    let current_spec = entries[0].spec.as_ref().filter(|_| !current.is_rewound());
    let to_send = |entry: &HistoryEntry| entry.spec.clone().map(|spec| with_standing_fields(key, spec, &last_spec));
    let is_other_good_spec = |entry: &&HistoryEntry| {
        let is_other = |spec: Value| Some(&spec) != current_spec && !is_declaration(key, &spec);
        entry.outcome == State::Ready && to_send(entry).is_some_and(is_other)
    };
    let entry = match to {
        Some(generation) => entries
            .iter()
            .find(|entry| entry.stamp.generation == generation)
            .with_context(|| format!("generation {generation} is not kept; {see}"))?,
        None => entries
            .iter()
            .find(is_other_good_spec)
            .with_context(|| format!("no other spec of {} is known to have been ready; {see}", words(key)))?,
    };
    let generation = entry.stamp.generation;
    let spec = to_send(entry)
        .with_context(|| format!("generation {generation} has no spec: it was rejected, or a deletion"))?;
    ensure!(
        !is_declaration(key, &spec),
        "generation {generation} declared what was true of a node or a mount at its time; if that is true now, use `pillion volume detach` for a node, or apply the claim again for a mount"
    );
    let kept = if entry.spec.as_ref() == Some(&spec) { "" } else { STANDING_FIELDS };
    client.note(format_args!("going back to the spec of generation {generation}{kept}: {spec}"));
    let desired = Desired { change: Change::Apply(spec), labels: entry.labels.clone() };
    (kinds::find(key.kind.as_str())?.validate)(key, &body_of(&desired))
        .with_context(|| format!("this version refuses the spec of generation {generation}"))?;
    Ok(Message::replacing(Some(&current), key.clone(), desired))
}

/// To say again that a node is off, when it may only be cut off, would let a second writer in.
fn is_declaration(key: &Key, spec: &Value) -> bool {
    let fields = ["node_is_off", "assume_detached", "existing"];
    key.kind.as_str() == Claim::NAME && fields.iter().any(|field| spec.get(field).is_some())
}

const STANDING_FIELDS: &str = ", but for `drain`, `on_delete` or `capacity`, which a rollback leaves as they are";

/// A rollback neither drains nor undrains a node, does not arm a volume's destruction, and cannot shrink a volume.
fn with_standing_fields(key: &Key, mut spec: Value, last: &Value) -> Value {
    let capacity = |spec: &Value| Size::try_from(spec["create"]["capacity"].clone()).ok();
    let field = match key.kind.as_str() {
        Node::NAME => "drain",
        Volume::NAME if spec["on_delete"] == "destroy" => "on_delete",
        _ => "",
    };
    if let Some(fields) = spec.as_object_mut().filter(|_| !field.is_empty()) {
        fields.remove(field);
        fields.extend(last.get(field).map(|value| (field.into(), value.clone())));
    }
    if key.kind.as_str() == Volume::NAME && capacity(&spec).is_some() && capacity(&spec) < capacity(last) {
        spec["create"]["capacity"] = last["create"]["capacity"].clone();
    }
    spec
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_drain_a_kept_volume_and_a_grown_one_stay_as_they_are() {
        let sent = |key: &str, spec, last| with_standing_fields(&key.parse().unwrap(), spec, &last);
        let (drained, meta) = (json!({"drain": true}), json!({"meta": {"a": "b"}}));
        assert_eq!(sent("node.n.agent", drained.clone(), meta.clone()), json!({}));
        assert_eq!(sent("node.n.agent", meta, drained), json!({"meta": {"a": "b"}, "drain": true}));

        let doomed = json!({"create": {"capacity": "16MiB"}, "on_delete": "destroy"});
        let grown = json!({"create": {"capacity": "32MiB"}});
        assert_eq!(sent("volume.p.v", doomed.clone(), grown.clone()), grown);
        assert_eq!(sent("volume.p.v", grown.clone(), doomed.clone()), grown);
        assert_eq!(sent("volume.p.v", doomed.clone(), doomed.clone()), doomed);
    }
}
