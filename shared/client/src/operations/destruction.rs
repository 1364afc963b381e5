//! What deleting a volume does to its data, and when a tombstone could destroy data that is meant to stay.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::ensure;
use pillion_schemas::kinds::volume::{OnDelete, Volume};
use pillion_schemas::{Change, Key, Kind, State, Status, decode};
use serde_json::Value;

use crate::fleet::filters;
use crate::text::words;
use crate::{Client, Fleet, Message, StoredResource, holders};

/// This becomes of the data of a volume that is deleted with `on_delete: destroy`.
#[derive(Clone, Debug, PartialEq)]
pub enum DataFate {
    Destroyed,
    /// This other resource names the same volume.
    LeftFor(Key),
}

impl fmt::Display for DataFate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Destroyed => f.write_str("its data is destroyed"),
            Self::LeftFor(other) => write!(f, "its data is left, since {} names it", words(other)),
        }
    }
}

/// Checks whether the controller has last reported `on_delete: destroy`.
pub(super) fn has_destroy_in_force(status: &Status) -> bool {
    status.kind == Volume::NAME
        && status.enforced.as_ref().map_or(status.state, |enforced| enforced.state) != State::Deleted
        && status.result.get("on_delete").is_some_and(|value| value == "destroy")
}

fn would_destroy(stored: &StoredResource) -> bool {
    let is_asked = || stored.spec::<Volume>().is_some_and(|spec| spec.on_delete == OnDelete::Destroy);
    stored.status().is_some_and(has_destroy_in_force) || (!stored.is_in(State::Rejected) && is_asked())
}

fn id_of(stored: &StoredResource) -> Option<&str> {
    stored.status()?.result.get("external_id")?.as_str().filter(|id| !id.is_empty())
}

/// The stream keeps one message for each resource, so a tombstone can replace a change to `on_delete: keep` that the
/// controller has not taken up. It would then go by the spec before, and destroy the data. An orphaning, or a message
/// that cannot be read, may itself have replaced such a change.
fn refuse_unmeant_destruction(stored: &StoredResource) -> anyhow::Result<()> {
    let says_destroy = |tree: Value| tree["spec"]["on_delete"] == "destroy";
    let is_meant = stored.change() == Some(Change::Delete)
        || stored.message.as_ref().is_none_or(|message| decode::tree(&message.body).is_ok_and(says_destroy));
    let fix = match stored.spec::<Volume>() {
        Some(_) => "wait until that is `ready`",
        None => "apply it with the `on_delete` that you mean and wait until that is `ready`",
    };
    ensure!(
        is_meant || !stored.status().is_some_and(has_destroy_in_force),
        "{} still has `on_delete: destroy` in force, although its last message does not, so nothing was deleted; \
         {fix}, or keep the data with `pillion delete --orphan`",
        words(&stored.key)
    );
    Ok(())
}

/// Lists the volumes that will be declared by `external_id`, with that id, once the messages are published.
fn declared_ids(messages: &[Message], volumes: &Fleet) -> Vec<(Key, String)> {
    let sent = BTreeSet::from_iter(messages.iter().map(|message| &message.key));
    let in_message = |message: &Message| match &message.desired.change {
        Change::Apply(spec) if message.key.kind.as_str() == Volume::NAME => {
            Some((message.key.clone(), spec["external_id"].as_str()?.into()))
        }
        _ => None,
    };
    let others = volumes.in_order().into_iter().filter(|(key, it)| !sent.contains(key) && !it.is_in(State::Rejected));
    let stored = others.filter_map(|(key, stored)| Some((key, stored.spec::<Volume>()?.external_id?)));
    messages.iter().filter_map(in_message).chain(stored).collect()
}

/// Says in each tombstone what becomes of its volume's data, or refuses them all. `fleet` has the messages' resources.
pub(super) async fn foresee(client: &Client, messages: &mut [Message], fleet: &Fleet) -> anyhow::Result<()> {
    let doomed = |message: &Message| {
        let is_deletion = message.key.kind.as_str() == Volume::NAME && message.desired.change == Change::Delete;
        fleet.get(&message.key).filter(|stored| is_deletion && would_destroy(stored))
    };
    messages.iter().filter_map(doomed).try_for_each(refuse_unmeant_destruction)?;
    let scopes = filters(messages.iter().filter(|message| doomed(message).is_some()).map(|message| &message.key));
    let volumes = client.list(scopes).await?;
    let declared = declared_ids(messages, &volumes);
    for message in messages {
        let Some(stored) = doomed(message) else { continue };
        let names_it =
            |(key, id): &&(Key, String)| key.scope == message.key.scope && Some(id.as_str()) == id_of(stored);
        let Some((heir, _)) = declared.iter().find(names_it) else {
            message.data = Some(DataFate::Destroyed);
            continue;
        };
        // The controller rejects a new id for a volume that is held, and would then see nobody who wants the data.
        let holds_another = |other: &StoredResource| {
            id_of(other) != id_of(stored) && other.status().is_some_and(|status| !holders(status).is_empty())
        };
        ensure!(
            !volumes.get(heir).is_some_and(holds_another),
            "{} cannot take over the data of {} while a claim holds it, so nothing was sent; release its claims first",
            words(heir),
            words(&message.key)
        );
        message.data = Some(DataFate::LeftFor(heir.clone()));
    }
    Ok(())
}
